"""Predicted values with their uncertainty."""

import jax.numpy as jnp
from jax import Array, lax

from probdr._core.pytree import Struct
from probdr._data.names import Names
from probdr._models.framework.embedding import central_interval


class Prediction(Struct):
    """Predictions in the data's units, noise included.

    Attributes:
        mean, std: (n, d) each, or (m,) for ratings. An observed cell of a table keeps its value, with no deviation.
        columns: The names of the columns, in the training table's order, or `None`.
    """

    mean: Array
    std: Array
    columns: Names | None = None

    def interval(self, prob: float = 0.9) -> tuple[Array, Array]:
        """The central interval (low, high) of a normal distribution with this mean and deviation."""
        return central_interval(self.mean, self.std, prob)


def extremes(readings: Array, tail: float) -> tuple[Array, Array]:
    """The lowest and the highest of the readings along the last axis, once this share of each end is left out."""
    rank = 1 + int(tail * readings.shape[-1] + 1e-6)
    both = jnp.stack([-readings, readings])
    ends = lax.optimization_barrier(lax.top_k(both.reshape(-1, both.shape[-1]), rank)[0])[:, -1].reshape(
        both.shape[:-1]
    )
    return -ends[0], ends[1]
