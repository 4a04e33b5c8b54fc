"""Probabilistic CCA."""

from probdr._models.linear_latent.pcca.fit import PCCAFit
from probdr._models.linear_latent.pcca.model import PCCA

__all__ = ["PCCA", "PCCAFit"]
