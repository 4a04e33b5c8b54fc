"""Models, which are settings, and Fits, which are what they learn."""

import abc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import as_count, as_positive
from probdr._core.kernel import Trimmed, float_dtype, trim
from probdr._core.pauses import showing_steps
from probdr._core.pytree import Struct, brief, is_traced, static
from probdr._core.status import ConvergenceWarning, DataWarning, Info, Status, nan_unless, warn
from probdr._data.names import Names, column_order
from probdr._data.rows import Rows, read_new_rows
from probdr._data.sharded import rowwise_kernel
from probdr._data.sparse import is_sparse
from probdr._data.tables import read_floats
from probdr._models.symmetry import Symmetry

_METHODS_OF_FITS = {
    "transform",
    "fit_transform",
    "inverse_transform",
    "distance",
    "embed",
    "impute",
    "log_prob",
    "sample",
    "transform_y",
    "predict",
    "predict_proba",
    "predict_x",
    "predict_y",
    "perplexity",
    "recommend",
    "top_words",
}


class Model(Struct, abc.ABC):
    """Frozen settings. Continuous ones are the leaves of a pytree, so `vmap` sweeps them."""

    n_components: int = static()

    _engines: ClassVar[tuple[str, ...]]
    """The engines that give this model's posterior, best first."""
    _no_engine: ClassVar[str] = "as it estimates nothing that has error bars"
    _takes_y: ClassVar[bool] = False
    _has_score: ClassVar[bool] = True
    """Whether `select` can score it on held-out rows."""
    _is_sparse: ClassVar[bool] = False
    """Whether it reads stored entries. Its parameters are then many, and its chains gain nothing from `vmap`."""
    _resamples_subsets: ClassVar[bool] = False
    """Whether the bootstrap must not repeat a row, which would be its own nearest neighbour."""
    _symmetry: ClassVar[Symmetry]

    def __post_init__(self) -> None:
        self._coerce(as_count, "n_components")

    @abc.abstractmethod
    def _read(self, x: Any, y: Any = None, weights: Any = None) -> Any:
        """Check training data on the host."""

    @abc.abstractmethod
    def _solve(self, data: Any, init: Any = None, key: Any = None) -> "Fit":
        """Fit checked data. This neither warns nor raises, so an engine can trace it."""

    def _check_posterior(self, data: Any) -> None:
        """Refuse a posterior that would pass the memory limit, before any time goes to the fit."""

    def _fit(self, data: Any, *arguments: Any, progress: bool = False, **options: Any) -> Any:
        """`_solve` as a user calls it: with a progress bar, and checked unless it is traced."""
        with self._showing_steps(progress):
            fit = self._solve(data, *arguments, **options)
        return fit if is_traced(fit) else fit._check_status()

    def _showing_steps(self, progress: bool) -> AbstractContextManager[None]:
        """A progress bar around `_solve`, if that iterates."""
        return nullcontext()

    def _for_scoring(self) -> "Model":
        """The model whose fits `select` scores in place of this one's."""
        return self

    def _require_single(self) -> None:
        if any(np.ndim(leaf) for leaf in jax.tree.leaves(self)):
            raise ValueError(f"{self} holds several values of a setting. Give one, or map over them with jax.vmap.")
        if not is_traced(self):
            self.replace()  # Checks the settings again, which JAX skips when an optimiser steps them.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            message = f"{type(self).__name__} has no attribute {name!r}."
            if name in _METHODS_OF_FITS or (name.endswith("_") and not name.startswith("_")):
                message += (
                    " A model only holds settings, and fit returns a new object with the results:"
                    " fit = model.fit(x), then fit.transform(x)."
                )
            raise AttributeError(message)


class IterativeModel(Model):
    """A model whose fit repeats a step until it settles. A `tol` of `None` follows the precision."""

    _: KW_ONLY
    max_iter: int = static(default=1000)
    tol: float | Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_count, "max_iter")
        self._coerce(as_positive, "tol")

    def _showing_steps(self, progress: bool) -> AbstractContextManager[None]:
        return showing_steps(self.max_iter, type(self).__name__, progress)


class Fit(Struct, Trimmed, abc.ABC):
    """What a model learned: a frozen pytree of arrays, with methods.

    Attributes:
        model: The settings that it was fitted with.
        info: How the fit ended.
        columns: The training table's column names, or `None`.
    """

    model: Model
    info: Info
    columns: Names | None

    _axes: ClassVar[dict[str, tuple[str, ...]]]
    """The fitted parameters, which are the fields that a Posterior draws, and what their axes run over."""
    _derived: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Likewise, properties that a Posterior reports beside them."""
    _unlisted: ClassVar[tuple[str, ...]] = ()
    """The parameters that a summary leaves out."""
    _takes_gaps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._coerce(lambda _, value: value if isinstance(value, Array) else jnp.asarray(value, float), *self._axes)

    def _trimmed(self) -> Self:
        """A kernel sees only the model's static settings, as a `None` that became a number would recompile it."""
        return self._assemble(**trim(vars(self)) | {"model": jax.tree.map(lambda _: None, self.model)})

    def _read(self, x: Any, y: Any = None) -> Any:
        """Check new rows against the training columns."""
        self._require_usable(x)
        if y is not None:
            raise TypeError(f"{type(self.model).__name__} places a row from x alone, and takes no y here.")
        return self._read_x(x)

    def _require_usable(self, *tables: Any) -> None:
        """Refuse a stack. Outside the scope that enabled float64, also warn if float32 spoils these tables."""
        self._require_single()
        if getattr(self.info.objective, "dtype", None) == np.dtype(np.float64) != float_dtype():
            for table in tables:
                if not (table is None or isinstance(table, Struct) or is_sparse(table)):
                    read_floats(table, "x", training=True)

    def _read_x(self, x: Any) -> Any:
        return read_new_rows(x, self.columns, self._width, gaps=self._takes_gaps)

    @abc.abstractmethod
    def _locate(self, rows: Any) -> tuple[Array, Array | None]:
        """The (n, k) coordinates of checked rows, and their (n, k, k) covariance if they are latent."""

    def _check_resampling(self) -> None:
        """Refuse the bootstrap if resamples of this fit's rows would mislead."""

    def _for_resamples(self) -> "Fit | None":
        """What the bootstrap starts each refit from."""
        return self

    def _as_init(self, rows: Any, k: int) -> Array:
        """This fit's `components`, as the start of a fit of `rows`."""
        self._require_single()
        components = self._parameters["components"]
        if components.shape != (k, rows.width):
            raise ValueError(f"init must have components of shape {(k, rows.width)}, not {components.shape}.")
        if not is_traced(components) and not np.isfinite(components).all():
            raise ValueError("init is a fit that failed.")
        order = column_order(rows.columns, rows.width, self.columns, rows.width)
        return components if order is None else components[:, np.asarray(order)]

    def _debias(self, draws: dict[str, Array]) -> dict[str, Array]:
        """Corrected (chain, draw, ...) bootstrap draws of the parameters that are known to be biased."""
        return {}

    def _degeneracy(self) -> str:
        """What `Status.DEGENERATE` means for this fit, and the remedy."""
        return "x has too few directions for this fit. Ask for fewer components."

    def _invalidity(self) -> str:
        """What `Status.INVALID_INPUT` means."""
        labels = ", too few classes" * hasattr(self, "classes")
        return (
            f"{type(self.model).__name__} was given invalid input: a NaN or infinite cell, a bad weight or setting, "
            f"an empty column{labels} or too few rows. A traced or sharded table with gaps needs probdr.Masked."
        )

    def _names(self, axis: str) -> Names | None:
        """The names along one of the axes of the parameters."""
        return {"column": self.columns, "column_y": getattr(self, "columns_y", None)}.get(axis)

    def _shown(self) -> dict[str, Any]:
        return {name: value for name, value in self._parameters.items() if name in self._listed}

    @property
    def _public(self) -> dict[str, tuple[str, ...]]:
        """What a user can ask of the draws, with the axes of each."""
        return {name: axes for name, axes in (self._axes | self._derived).items() if not name.startswith("_")}

    @property
    def _listed(self) -> dict[str, tuple[str, ...]]:
        """What a summary of draws shows, with the axes of each."""
        return {name: axes for name, axes in self._public.items() if name not in self._unlisted}

    @property
    def _width(self) -> int:
        return len(self._parameters["mean"])

    def check(self) -> Self:
        """Raise if the fit failed or has since been broken, warn if it is doubtful, and otherwise return it.

        An ordinary `fit` calls this itself. Call it on a fit that comes out of `jit` or `vmap`.
        """
        if is_traced(self.info.status):
            raise TypeError("check() needs to see the status. Call it outside jit and vmap.")
        return self._check_status()._check_parameters()

    def _check_status(self) -> Self:
        statuses = np.asarray(self.info.status)
        for status in sorted(map(Status, np.unique(statuses)), reverse=True):
            where = np.argwhere(statuses == status)
            self._report(status, f"{len(where)} of the stacked fits, first {where[0]}: " * bool(statuses.ndim))
        return self

    def _check_parameters(self) -> Self:
        """The status knows nothing of what was done to a fit afterwards, as by an optimiser."""
        for name, value in self._learned.items():
            if is_traced(value):
                continue
            if not np.isfinite(value).all() or (name == "noise_variance" and np.any(np.asarray(value) < 0)):
                fault = "negative" if np.isfinite(value).all() else "NaN or infinite"
                raise ValueError(
                    f"This {type(self).__name__} is broken: its {name.lstrip('_')} has an entry that is {fault}. "
                    "It was changed after it was fitted, as by an optimiser whose steps were too large."
                )
        return self

    def _report(self, status: Status, prefix: str) -> None:
        name = type(self.model).__name__
        if status == Status.INVALID_INPUT:
            raise ValueError(prefix + self._invalidity())
        if status == Status.NUMERICAL_FAILURE:
            raise ValueError(
                f"{prefix}{name} met a numerical failure: a variance is out of the range of {float_dtype()}. "
                f"Rescale x{', or set standardize=True' * hasattr(self.model, 'standardize')}."
            )
        if status == Status.MAX_ITER:
            remedy = " Raise max_iter, or fit again with init=fit." * hasattr(self.model, "max_iter")
            n_iter = np.max(self.info.n_iter)
            warn(f"{prefix}{name} had not converged after {n_iter} iterations.{remedy}", ConvergenceWarning)
        if status == Status.DEGENERATE:
            warn(prefix + self._degeneracy(), DataWarning)

    @property
    def _parameters(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self._axes}

    @property
    def _learned(self) -> dict[str, Array]:
        """The arrays that must be finite."""
        return self._parameters

    @property
    def _size(self) -> int:
        return sum(values.size for values in self._parameters.values())

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        name, axes = next(iter(self._axes.items()))
        shape = np.shape(getattr(self, name))
        return shape[: len(shape) - len(axes)]

    def _require_single(self) -> None:
        if self._stack_shape:
            raise ValueError(
                f"This {type(self).__name__} is a stack of shape {self._stack_shape}. Map a function over "
                "it with jax.vmap, or over a posterior's draws with post.map."
            )

    def __repr__(self) -> str:
        shown = [repr(self.model), *(f"{name}={brief(value)}" for name, value in self._shown().items())]
        shown += [f"columns={self.columns}"] * (self.columns is not None) + [repr(self.info)]
        return f"{type(self).__name__}(\n" + "".join(f"    {line},\n" for line in shown) + ")"


@rowwise_kernel()
def project(mean: Array, components: Array, rows: Rows) -> Array:
    """The coordinates of rows under a linear map."""
    return nan_unless(rows.finite, (rows.values - mean[None]) @ components.T)
