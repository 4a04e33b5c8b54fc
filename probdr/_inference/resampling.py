"""The bootstrap."""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from probdr._core.arguments import Key, as_count, as_key
from probdr._core.devices import shard_over_devices, workers
from probdr._core.kernel import kernel
from probdr._core.pauses import progress_bar
from probdr._core.platform import block_entries
from probdr._core.status import ConvergenceWarning, DataWarning, Status, flag, warn
from probdr._data.labels import Labels
from probdr._data.rows import Rows
from probdr._inference.diagnostics import Diagnostics
from probdr._inference.posterior import Posterior, assemble
from probdr._inference.prepare import prepare, require_model
from probdr._models.framework.fit import Fit
from probdr._models.framework.model import Model
from probdr._models.framework.protocols import RefitsSubsets
from probdr._models.framework.symmetry import Parameters

_MAX_BATCH = 25
_BATCH_ENTRIES = 2**20
_KEPT_SHARE = 0.8


def bootstrap(
    model: Model, x: Any, y: Any = None, *, key: Key, n_draws: int | None = None, progress: bool = True
) -> Posterior:
    """Refit on rows resampled with replacement (Efron, 1979). Only a `LatentModel`'s fit uses a prior.

    A resample that cannot be fitted, say because it lacks a class or all of a column's cells, is replaced. NCA and
    LMNN are refitted on half of each class, with no row repeated. A map, such as Isomap, is refitted on 80% of the rows
    and places the rest. The regions of both kinds show stability, and claim no coverage.

    Args:
        model, x, y, key, progress: As for `gibbs`.
        n_draws: The resamples, held as one chain. The default is 500, but 100 for a map.
    """
    require_model(model)
    is_map = model._capabilities.resampling == "points"
    n_draws = (100 if is_map else 500) if n_draws is None else as_count("n_draws", n_draws)
    rows, reference = prepare("bootstrap", model, x, y, key, n_draws, progress)
    reference._check_resampling()
    rows, key = jax.device_put(rows), as_key(key)
    size = 1
    if model._capabilities.resampling == "rows":
        size = min(_MAX_BATCH, math.ceil(block_entries(_BATCH_ENTRIES) / math.prod(rows.shape)))
    mesh = None if is_map else workers(None, rows)
    size *= 1 if mesh is None else mesh.size
    batches: list[tuple[np.ndarray, Parameters]] = []
    n_kept, refit = 0, cast(Any, _refit_map) if is_map else functools.partial(_refit, mesh=mesh)
    with progress_bar(n_draws, "bootstrap", progress) as bar:
        while n_kept < n_draws:
            if len(batches) * size > 4 * max(n_draws, _MAX_BATCH):
                raise ValueError(
                    "Most resamples of x cannot be fitted. Drop the columns that have few observed cells, or the "
                    "classes that have few rows."
                )
            batches.append(jax.device_get(refit(model, reference, rows, key, len(batches) * size + np.arange(size))))
            n_usable = int(np.sum(batches[-1][0] < Status.NUMERICAL_FAILURE))
            n_kept += n_usable
            bar.update(n_usable)
    statuses, parameters = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    kept = np.flatnonzero(statuses < Status.NUMERICAL_FAILURE)[:n_draws]
    n_unconverged = int(np.count_nonzero(statuses[kept] == Status.MAX_ITER))
    if n_unconverged:
        warn(f"{n_unconverged} of {n_draws} resamples had not converged. Raise max_iter.", ConvergenceWarning)
    info = Diagnostics(n_redrawn=int(kept[-1]) + 1 - n_draws, n_unconverged=n_unconverged)
    draws = {name: values[None, kept] for name, values in parameters.items()}
    post = assemble(draws, reference, "bootstrap", info, chains=False)
    share = np.mean(statuses[kept] == Status.DEGENERATE)
    if share > 0.05 and reference.info.status != int(Status.DEGENERATE):
        warn(f"{share:.0%} of the resamples are degenerate, though x is not. {post.draws._degeneracy()}", DataWarning)
    return post


@kernel("mesh")
def _refit(
    model: Model, reference: Fit, rows: Rows, key: Array, indices: Any, mesh: Mesh | None
) -> tuple[Array, Parameters]:
    """A replicate depends on its index alone, and so not on the devices."""

    def of_device(shared: tuple[Model, Fit, Rows, Array], indices: Array) -> tuple[Array, Parameters]:
        replicate = functools.partial(_replicate, *shared)
        if len(indices) > 1:
            return jax.vmap(replicate)(indices)
        return jax.tree.map(lambda leaf: leaf[None], replicate(indices[0]))

    return shard_over_devices(of_device, mesh, (model, reference, rows, key), indices)


def _replicate(model: Model, reference: Fit, rows: Rows, key: Array, index: Array) -> tuple[Array, Parameters]:
    n, own_key = rows.shape[0], jax.random.fold_in(key, index)
    start = reference if model._capabilities.refits_from_estimate else None
    if model._capabilities.resampling == "class_halves":
        fit = model._solve(_half_of_each_class(rows, own_key), start)
        return fit.info.status, fit._parameters
    counts = jnp.bincount(jax.random.randint(own_key, (n,), 0, n, jnp.int32), length=n)
    fit = model._solve(rows.replace(weights=counts.astype(float)), start)
    return flag(Status.INVALID_INPUT, _lacks_a_class(rows, counts), fit.info.status), fit._parameters


def _refit_map(model: RefitsSubsets, reference: Fit, rows: Any, key: Array, indices: Any) -> tuple[Array, Parameters]:
    """One at a time, on the host, where graphs are built."""
    n = rows.shape[0]
    kept = np.asarray(jax.random.permutation(jax.random.fold_in(key, indices[0]), n))[: int(_KEPT_SHARE * n)]
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], model._refit(rows, np.sort(kept), reference))


def _half_of_each_class(rows: Rows, key: Array) -> Rows:
    """A smooth estimate varies as much between halves of the rows as between new samples of them all."""
    kept = jnp.lexsort((jax.random.uniform(key, rows.y.codes.shape, jnp.float32), rows.y.codes))[::2]
    return jax.tree.map(lambda leaf: leaf[kept], rows)


def _lacks_a_class(rows: Rows, counts: Array) -> Array:
    if not isinstance(rows.y, Labels):
        return jnp.array(False)
    return jnp.any(jnp.bincount(rows.y.codes, counts, length=rows.y.n_classes)[rows.y.codes] == 0)
