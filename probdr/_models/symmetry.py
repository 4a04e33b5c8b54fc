"""The changes of coordinates that leave a model the same, and so must be removed before draws are compared.

A symmetry finds the (k, k) matrix that carries one fit onto another. Coordinates move with it as `z @ matrix`.
"""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._linalg.eigen import principal_axes
from probdr._linalg.orthogonal import procrustes

Parameters = dict[str, Array]


class Symmetry(Protocol):
    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        """The member of the symmetry that brings `parameters` closest to `reference`."""

    def move(self, parameters: Parameters, matrix: Array) -> Parameters:
        """The same fit in the new coordinates."""

    def standard(self, parameters: Parameters) -> Parameters:
        """The same fit with its components in order and signed."""

    def doubt(self, draws: Parameters, reference: Parameters) -> str | None:
        """Why these aligned (chain, draw, ...) draws should not be read axis by axis, if there is a reason."""


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Any orthogonal map of the (d, k) field `loadings`, whose rows are in units of the field `scale`."""

    loadings: str
    scale: str

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        conversion = parameters[self.scale] / reference[self.scale]
        return procrustes(conversion[:, None] * parameters[self.loadings], reference[self.loadings])

    def move(self, parameters: Parameters, matrix: Array) -> Parameters:
        return parameters | {self.loadings: parameters[self.loadings] @ matrix}

    def standard(self, parameters: Parameters) -> Parameters:
        axes, lengths = principal_axes(parameters[self.loadings])
        return parameters | {self.loadings: axes * lengths[None]}

    def doubt(self, draws: Parameters, reference: Parameters) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Sign:
    """A flip of each row of the (k, d) field `components`, which are unit vectors."""

    components: str

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        overlap = jnp.sum(parameters[self.components] * reference[self.components], axis=1)
        return jnp.diag(jnp.where(overlap < 0, -1.0, 1.0))

    def move(self, parameters: Parameters, matrix: Array) -> Parameters:
        return parameters | {self.components: matrix @ parameters[self.components]}

    def standard(self, parameters: Parameters) -> Parameters:
        return parameters

    def doubt(self, draws: Parameters, reference: Parameters) -> str | None:
        cosines = np.einsum("cskd,kd->csk", draws[self.components], reference[self.components])
        loose = np.flatnonzero(np.mean(cosines < np.cos(np.radians(25)), axis=(0, 1)) > 0.05)
        if not loose.size:
            return None
        return (
            f"Components {loose.tolist()} turn by over 25° in more than 5% of the draws, as their eigenvalues "
            "are close to others. Their single axes mean little, and their intervals cover too little. "
            "PPCA's posterior is aligned by rotation, so ties among the kept components do not harm it."
        )
