"""The NumPyro model. Importing this file imports NumPyro, so that waits until it is needed."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from probdr._core.kernel import precise
from probdr._data.ratings import Ratings
from probdr._models.factorization.ratings.gibbs import SPARE_FREEDOM, Priors
from probdr._models.factorization.ratings.table import expected


@precise
def sites(k: int, biases: bool, priors: Priors, centre: Any, ratings: Ratings, observe: bool) -> dict[str, Array]:
    """Sample the parameters, and then the entries of `ratings`, whose values count only if they are to be observed.

    The items' inverse-Wishart covariance is drawn in parts: the variance of a bias, the slope of the factors on
    it, and the precision of the factors about that line.
    """
    (n_users, n_items), scale = ratings.shape, priors.scale
    wishart = dist.Wishart(float(k + biases + SPARE_FREEDOM), scale_matrix=jnp.eye(k) / scale**2)
    drawn = {"item_precision": (precision := numpyro.sample("item_precision", wishart))}
    if precision.ndim != 2:
        raise ValueError("generative cannot run inside a plate. Call it for each group, under handlers.scope.")

    def sample(name: str, distribution: dist.Distribution, **options: Any) -> Array:
        return drawn.setdefault(name, numpyro.sample(name, distribution, **options))

    mean, slope, user_bias, item_bias = jnp.zeros(()), jnp.zeros(k), jnp.zeros(n_users), jnp.zeros(n_items)
    if biases:
        mean = sample("mean", dist.Normal(centre, priors.mean_scale))
        slope = sample("item_slope", dist.MultivariateNormal(slope, precision_matrix=scale**2 * precision))
        spread = dist.InverseGamma((1 + SPARE_FREEDOM) / 2, scale**2 / 2)
        user_variance, item_variance = sample("user_bias_variance", spread), sample("item_bias_variance", spread)
    with numpyro.plate("users", n_users):
        z = sample("z", dist.Normal().expand([k]).to_event(1))
        user_bias = sample("user_bias", dist.Normal(0, jnp.sqrt(user_variance))) if biases else user_bias
    with numpyro.plate("items", n_items):
        item_bias = sample("item_bias", dist.Normal(0, jnp.sqrt(item_variance))) if biases else item_bias
        factors = sample(
            "item_factors", dist.MultivariateNormal(jnp.outer(item_bias, slope), precision_matrix=precision)
        )
    noise_variance = sample("noise_variance", dist.Gamma(0.5, 0.5 / priors.noise_scale**2))

    sides = jnp.column_stack([z, user_bias]), jnp.column_stack([factors, item_bias])
    cells = dist.Normal(mean + expected(*sides, ratings.rows, ratings.columns, k), jnp.sqrt(noise_variance))
    with numpyro.plate("ratings", len(ratings.rows)):
        sample("x", cells.mask(ratings._weights > 0), obs=jnp.asarray(ratings.values) if observe else None)
    known = {"user_factors": z} | ({} if observe else {"rows": ratings.rows, "columns": ratings.columns})
    known = {name: numpyro.deterministic(name, jnp.asarray(value)) for name, value in known.items()}
    return {"mean": mean, "user_bias": user_bias, "item_bias": item_bias} | drawn | known
