"""Taking a rotation out of a model's position, so that neither a search nor a sampler wanders along it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._linalg import lapack
from probdr._models.framework.site_groups import OrthogonalGroup
from probdr._models.general.program import Program


class Triangle(NamedTuple):
    """Takes out a `Rotation`, by holding the turning sites lower triangular in a fixed basis.

    Attributes:
        places: (m, k), where the entries of those sites, one above another, lie in a position.
        axes: (m, k), orthonormal.
        units: (m, 1), in which the sites have deviations of about 1 given z.
    """

    places: Array
    axes: Array
    units: Array

    @classmethod
    def of(cls, program: Program, position: Array, scales: Array) -> "Triangle | None":
        """A basis in which `position` is already triangular, by QL factorisation; or `None` if nothing can turn."""
        if (places := _turning_places(program)) is None:
            return None
        units = jnp.sqrt(jnp.mean(scales[places] ** 2, axis=1, keepdims=True))
        q, r = lapack.qr((position[places] / units)[:, ::-1])
        axes = (q * jnp.where(jnp.diagonal(r) < 0, -1, 1)[None])[:, ::-1]
        return cls(jnp.asarray(places), axes, units)

    @property
    def basis(self) -> Array:
        """The (m, k) axes, in the units of a position."""
        return self.axes * self.units

    @property
    def dual(self) -> Array:
        """(m, k), with dualᵀ basis = I."""
        return self.axes / self.units

    def without_turn(self, position: Array) -> Array:
        """The position with its upper triangle at zero."""
        upper = jnp.triu(self.dual.T @ position[self.places], 1)
        return position.at[self.places].add(-self.basis @ upper, unique_indices=True)

    def apply(self, position: Array) -> tuple[Array, Array]:
        """The same with a positive diagonal; and its log-Jacobian, with a normal density for the unused entries."""
        along = self.dual.T @ position[self.places]
        diagonal = jax.nn.softplus(jnp.diagonal(along))
        position = position.at[self.places].add(
            self.basis @ (jnp.diag(diagonal) - jnp.triu(along)), unique_indices=True
        )
        log_jacobian = jnp.arange(len(along))[::-1] * jnp.log(diagonal) + jax.nn.log_sigmoid(jnp.diagonal(along))
        return position, log_jacobian.sum() - jnp.sum(jnp.triu(along, 1) ** 2) / 2


def _turning_places(program: Program) -> np.ndarray | None:
    """The (m, k) places in a position of the sites that a `Rotation` turns, if it leaves room to wander."""
    symmetry, k = program.model._symmetry, program.model.n_components
    if not isinstance(symmetry, OrthogonalGroup) or k == 1:
        return None
    sizes = {name: own.size for name, own in program.unconstrained(None).items()}
    parts = np.split(np.arange(sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1])
    places = dict(zip(sizes, parts, strict=True))
    stacked = np.concatenate([places[name] for name in symmetry.sites]).reshape(-1, k)
    return stacked if len(stacked) >= k else None
