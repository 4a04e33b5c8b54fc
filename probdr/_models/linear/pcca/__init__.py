"""Probabilistic CCA."""

from probdr._models.linear.pcca.fit import PCCAFit
from probdr._models.linear.pcca.model import PCCA

__all__ = ["PCCA", "PCCAFit"]
