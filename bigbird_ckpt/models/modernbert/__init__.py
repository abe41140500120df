"""ModernBERT (Warner et al., 2024), in ordinary Keras layers."""
