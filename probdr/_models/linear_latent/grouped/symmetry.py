"""Which factors are in use, their order, and how a draw is carried onto the fit."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._linalg import lapack
from probdr._linalg.orthogonal import best_permutation
from probdr._models.framework.symmetry import Orthogonal, Parameters
from probdr._models.linear_latent.generalized.predictor import LINK_VARIANCE

LEAST_SHARE = 0.01
"""A factor is active in a view if it explains more of it than this."""
ACTIVITY = "_activity"
"""Beside the parameters: (views, k), with ones where a factor of the point estimate is active."""


def standardized(parameters: Parameters) -> Array:
    """(..., m, k): the loadings of η plus noise, scaled to unit variance."""
    loadings = parameters["loadings"]
    return loadings / jnp.sqrt(parameters[LINK_VARIANCE] + jnp.sum(loadings**2, axis=-1))[..., None]


def variance_shares(parameters: Parameters, sizes: tuple[int, ...]) -> Array:
    """(..., views, k): the mean of the squared `standardized` loadings, over views that have so many outputs."""
    views = jnp.split(standardized(parameters) ** 2, np.cumsum(sizes)[:-1], axis=-2)
    return jnp.stack([own.mean(axis=-2) for own in views], axis=-2)


@dataclasses.dataclass(frozen=True)
class ViewRotation(Orthogonal):
    """Any reordering and flips of the factors, and any rotation among those that are active in the same views.

    The prior tells other factors apart, so that a rotation between those is real uncertainty, which is kept.
    """

    def comparable(self, parameters: Parameters, reference: Parameters) -> Array:
        variances = reference[LINK_VARIANCE] + jnp.sum(reference["loadings"] ** 2, axis=1)
        return parameters["loadings"] / jnp.sqrt(variances)[:, None]

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        """Deal the factors among the reference's sets of like ones, and then solve each set's Procrustes problem."""
        activity, identity = reference[ACTIVITY], jnp.eye(reference[ACTIVITY].shape[1])
        is_active = activity.any(axis=0)
        are_alike = jnp.all(activity[:, :, None] == activity[:, None], axis=0) & is_active[None]
        overlaps = self.comparable(parameters, reference).T @ self.comparable(reference, reference)
        order = best_permutation(jnp.sqrt(overlaps**2 @ are_alike.astype(float)))
        return order @ lapack.polar(jnp.where(are_alike, order.T @ overlaps, identity))
