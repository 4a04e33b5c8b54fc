"""The NumPyro model. Importing this file imports NumPyro, so that waits until it is needed."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from probdr._core.kernel import precise
from probdr._data.rows import Rows
from probdr._models.general.cells import support_of
from probdr._models.general.conditional import condition
from probdr._models.general.program import Context, Likelihood, Program


@precise
def sites(program: Program, n: int, data: Rows | None, marginalize: bool, context: Context) -> dict[str, Any]:
    """Sample the parameters, then the rows. `data` of `None` simulates them."""
    parameters = program.prior()
    likelihood = Likelihood(program.model, parameters, program.d)
    drawn = dict(parameters) if isinstance(parameters, dict) else {}
    values, observed = (None, None) if data is None else (jnp.asarray(data.values), data.observed)
    with numpyro.plate("rows", n):
        if not marginalize:
            drawn["z"] = numpyro.sample("z", dist.Normal().expand([program.k]).to_event(1))
            if drawn["z"].ndim != 2:
                raise ValueError("generative cannot run inside a plate. Call it for each group, under handlers.scope.")
        rows = _Rows(likelihood, n, None if marginalize else drawn["z"], observed, jax.tree.map(jnp.asarray, context))
        return drawn | {"x": numpyro.sample("x", rows, obs=values)}


class _Rows(dist.Distribution):
    """The observed cells of n rows: given their (n, k) z, or with z integrated out if it is `None`."""

    pytree_data_fields = ("likelihood", "z", "observed", "context")

    def __init__(self, likelihood: Likelihood, n: int, z: Array | None, observed: Any, context: Context) -> None:
        self.likelihood, self.z, self.observed, self.context = likelihood, z, observed, context
        super().__init__((n,), (likelihood.d,))

    @dist.constraints.dependent_property(event_dim=1)
    def support(self) -> Any:
        first = jax.tree.map(lambda part: part[0], self.context)
        cells = self.likelihood.cells(jnp.zeros(self.likelihood.model.n_components), first)
        return dist.constraints.independent(support_of(cells), 1)

    @precise
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (z_key, cells_key), size = jax.random.split(key), math.prod(sample_shape)
        shape = size, *self.batch_shape, self.likelihood.model.n_components
        z = jax.random.normal(z_key, shape) if self.z is None else jnp.broadcast_to(self.z, shape)
        context = jax.tree.map(lambda part: jnp.concatenate([part] * size), self.context)
        return self.likelihood.sample(cells_key, z.reshape(-1, shape[-1]), context).reshape(self.shape(sample_shape))

    @precise
    def log_prob(self, value: Array) -> Array:
        def of_table(values: Array) -> Array:
            rows = Rows(values.astype(float), self.observed, context=self.context)
            if self.z is None:
                return condition(self.likelihood, rows).log_evidence
            return jnp.sum(jax.vmap(self.likelihood.of_cells)(self.z, rows), 1, where=rows.observed)

        return jnp.vectorize(of_table, signature="(n,d)->(n)")(value)
