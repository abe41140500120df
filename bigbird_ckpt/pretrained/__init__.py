"""Weights from files."""

from bigbird_ckpt.pretrained.loading import LoadReport, load_weights

__all__ = ["LoadReport", "load_weights"]
