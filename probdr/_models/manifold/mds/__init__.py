"""Multidimensional scaling by stress."""

from probdr._models.manifold.mds.fit import MDSFit
from probdr._models.manifold.mds.model import MDS

__all__ = ["MDS", "MDSFit"]
