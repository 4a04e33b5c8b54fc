"""Random projections."""

from probdr._models.linear.projection.model import RandomProjection, RandomProjectionFit

__all__ = ["RandomProjection", "RandomProjectionFit"]
