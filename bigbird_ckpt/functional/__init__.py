"""A transformer layer's mathematics, as pure functions of tensors."""
