"""Token classification, such as finding names."""
