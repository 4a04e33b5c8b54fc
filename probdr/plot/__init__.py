"""Plots, by Matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from probdr.plot._components import loadings, scree
from probdr.plot._embedding import embedding

__all__ = ["embedding", "loadings", "scree"]
