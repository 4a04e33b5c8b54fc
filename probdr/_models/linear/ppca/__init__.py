"""Probabilistic PCA."""

from probdr._models.linear.ppca.model import PPCA, PPCAFit

__all__ = ["PPCA", "PPCAFit"]
