"""Independent component analysis."""

from probdr._models.linear.ica.model import ICA, ICAFit

__all__ = ["ICA", "ICAFit"]
