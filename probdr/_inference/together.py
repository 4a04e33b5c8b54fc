"""The posteriors of many small data sets, from one compiled call where that is faster than a call for each."""

import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from probdr._core.kernel import kernel
from probdr._core.platform import block_entries
from probdr._data.masked import Masked
from probdr._inference.default import infer
from probdr._inference.diagnostics import Diagnostics, mixed_well
from probdr._inference.doubts import members_of
from probdr._inference.mcmc import gibbs
from probdr._inference.posterior import Posterior
from probdr._inference.prepare import read_data
from probdr._models.framework.model import Model

_LEAST_DATASETS = 100
"""With fewer, the longer compilation takes back what the batch saves."""
_MOST_CELLS = 2**11
"""Of one table. A larger one keeps a CPU busy by itself."""
_MOST_AT_ONCE = 256
_PARAMETERS_AT_ONCE = 2**15
"""Of each of which `gibbs` keeps 2,000 draws."""


def batch_size(engine: Callable[..., Any], model: Model, shape: Any, n_datasets: int) -> int:
    """How many data sets of this shape to sample at once. It is 1 but for the default Gibbs sweeps of small tables."""
    declared = model._capabilities
    is_sweep = engine in (infer, gibbs) and declared.engines[:1] == ("gibbs",) and declared.vectorized_chains
    if not is_sweep or n_datasets < _LEAST_DATASETS:
        return 1
    n, *widths = cast(Any, model)._read_shape(shape)
    if n * (width := sum(widths)) > block_entries(_MOST_CELLS):
        return 1
    n_parameters = width * (model.n_components + 2 + width * declared.takes_y)  # Two views have noise covariances.
    most = max(1, min(_MOST_AT_ONCE, _PARAMETERS_AT_ONCE // n_parameters))
    return math.ceil(n_datasets / math.ceil(n_datasets / most))


def sample_together(model: Model, datasets: list[list[Any]], keys: Array, size: int) -> Iterator[Posterior | None]:
    """The unchecked posterior of each data set, or `None` where an ordinary call would do better or say more.

    Fewer than `size` are filled out with copies, so that every batch shares one program.
    """
    filled = np.minimum(np.arange(size), len(datasets) - 1)
    tables = (np.stack(view)[filled] for view in zip(*datasets, strict=True))
    stack = _sample(model, [Masked(own) if np.isnan(own).any() else own for own in tables], keys[filled])
    for _, post in members_of(stack, (len(datasets),)):
        is_sound = not post.reference.info.failed and mixed_well(post.info)
        yield post.replace(info=Diagnostics(**post.info._figures)) if is_sound else None


def checked(post: Posterior, x: Any, y: Any = None) -> Posterior:
    """With the warnings that an ordinary call on these data would have given."""
    post.model._check_posterior(read_data("gibbs", post.model, x, y))
    return post.check()


@kernel()
def _sample(model: Model, views: list[Any], keys: Array) -> Posterior:
    return jax.vmap(lambda views, key: gibbs(model, *views, key=key, progress=False))(views, keys)
