"""The symmetries that a user declares, by naming the sample sites that move with z."""

import dataclasses
from collections.abc import Container, Iterable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._linalg.eigen import peak_signs, principal_rotation
from probdr._linalg.orthogonal import best_permutation, procrustes
from probdr._models.framework.symmetry import Parameters, Symmetry


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class SiteSymmetry(Symmetry):
    """A group of (k, k) orthogonal matrices R that leave a model the same, acting as z → zR and site → site·R."""

    sites: tuple[str, ...]
    unsigned: tuple[str, ...]

    def __init__(self, *sites: str) -> None:
        self._name_sites(sites, ())

    def _name_sites(self, sites: tuple[str, ...], unsigned: tuple[str, ...]) -> None:
        kind, names = type(self).__name__, sites + unsigned
        if not sites or not all(isinstance(name, str) for name in names):
            raise TypeError(f'{kind} takes the names of sample sites, such as {kind}("loadings"), not {names!r}.')
        if len(set(names)) < len(names):
            raise ValueError(f"{kind} names a site twice: {names!r}.")
        vars(self).update(sites=sites, unsigned=unsigned)

    @property
    def moved(self) -> tuple[str, ...]:
        """Every site that it names."""
        return self.sites + self.unsigned

    def restricted_to(self, names: Container[str]) -> Self:
        """The same group, acting only on those of its sites that are among `names`."""
        own = object.__new__(type(self))
        vars(own).update({part: tuple(name for name in every if name in names) for part, every in vars(self).items()})
        return own

    def stacked(self, parameters: Parameters) -> Array:
        """The signed sites, one above another, as one matrix of k columns."""
        return jnp.vstack([parameters[name].reshape(-1, parameters[name].shape[-1]) for name in self.sites])

    def move(self, parameters: Parameters, matrix: Array) -> Parameters:
        signed = {name: parameters[name] @ matrix for name in self.sites}
        return parameters | signed | {name: parameters[name] @ jnp.abs(matrix) for name in self.unsigned}

    def standard(self, parameters: Parameters) -> Parameters:
        """With the components in decreasing order of size, where they can be ordered, and each one's peak positive."""
        stacked = self.stacked(parameters)
        matrix = self._ordering(stacked)
        return self.move(parameters, matrix * peak_signs(stacked @ matrix)[None])

    def _ordering(self, stacked: Array) -> Array:
        return jnp.eye(stacked.shape[1])

    def generators(self, k: int) -> np.ndarray:
        """(m, k, k) members that leave a density unchanged only if the whole group does. Here, each single flip."""
        return np.eye(k)[None] * (1 - 2 * np.eye(k))[:, None]

    def __repr__(self) -> str:
        arguments = [*map(repr, self.sites), *[f"unsigned={self.unsigned!r}"] * bool(self.unsigned)]
        return f"{type(self).__name__}({', '.join(arguments)})"


class Rotation(SiteSymmetry):
    """Any rotation or reflection of z leaves the model the same, once the named sites are turned with it.

    It holds where `decode` uses z only through products such as `loadings @ z`, and the prior of those sites is
    spherical. Each draw is aligned by orthogonal Procrustes (Schönemann, 1966), and the engines leave out the
    directions in which a sampler would only turn.

    Args:
        sites: The names of the sample sites whose last axis runs over the components.

    >>> import probdr
    >>> probdr.symmetries.Rotation("loadings")
    Rotation('loadings')
    """

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        return procrustes(self.stacked(parameters), self.stacked(reference))

    def _ordering(self, stacked: Array) -> Array:
        return principal_rotation(stacked)

    def generators(self, k: int) -> np.ndarray:
        """Two reflections in mirrors at random."""
        normals = np.random.default_rng(0).normal(size=(2, k, 1))
        return np.eye(k)[None] - 2 * normals * normals.mT / (normals.mT @ normals)


class Signs(SiteSymmetry):
    """Flipping the sign of any component leaves the model the same, as when each has a prior scale of its own.

    Args:
        sites: The names of the sample sites whose last axis runs over the components, and that flip with z.
    """

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        overlaps = jnp.sum(self.stacked(parameters) * self.stacked(reference), axis=0)
        return jnp.diag(jnp.where(overlaps < 0, -1.0, 1.0))


class SignedPermutation(SiteSymmetry):
    """Reordering the components, or flipping their signs, leaves the model the same, as under a sparse prior.

    Each draw's components are matched to the reference's by the inner products of the signed sites.

    Args:
        sites: The names of the sample sites whose last axis runs over the components, and that flip with z.
        unsigned: The names of further sites, such as scales, that are reordered and never flipped.
    """

    def __init__(self, *sites: str, unsigned: Iterable[str] = ()) -> None:
        self._name_sites(sites, (unsigned,) if isinstance(unsigned, str) else tuple(unsigned))

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        overlaps = self.stacked(parameters).T @ self.stacked(reference)
        return best_permutation(jnp.abs(overlaps)) * jnp.where(overlaps < 0, -1, 1)

    def _ordering(self, stacked: Array) -> Array:
        return jnp.eye(stacked.shape[1])[:, jnp.argsort(-jnp.sum(stacked**2, axis=0))]

    def generators(self, k: int) -> np.ndarray:
        """A flip, a cycle and a swap."""
        identity = np.eye(k)
        return np.stack(
            [super().generators(k)[0], np.roll(identity, 1, 0), identity[[*range(min(k, 2))[::-1], *range(2, k)]]]
        )


class Identity(SiteSymmetry):
    """No symmetry: draws are left as they are. Use it where the prior already fixes the frame of z."""

    def __init__(self) -> None:
        vars(self).update(sites=(), unsigned=())

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        return jnp.eye(0)  # It names no site, and `carry` does not use it.

    def standard(self, parameters: Parameters) -> Parameters:
        return parameters

    def carry(self, z: Array, parameters: Parameters, reference: Parameters) -> Array:
        return z
