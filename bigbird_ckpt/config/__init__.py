"""Every setting, declared once as a typed field, and the flags that are generated from them."""
