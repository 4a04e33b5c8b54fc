"""Aligned draws of a model's Fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array

from probdr._core.arguments import as_count, as_probability, as_switch
from probdr._core.pytree import Struct, is_traced, static
from probdr._core.status import DataWarning, warn
from probdr._data.observations import Observations
from probdr._inference.diagnostics import Diagnostics, Transitions, diagnose_chains, warn_unless_mixed
from probdr._inference.draws import align_in_parts, consensus, map_draws, mixture_of_fills, mixture_of_locations
from probdr._inference.export import to_arviz
from probdr._inference.samples import align_sites, check_samples
from probdr._inference.summary import Text, tabulate_draws
from probdr._models.base import Fit, Model
from probdr._models.embedding import Embedding, central_quantiles, embedding_of
from probdr._models.prediction import Prediction
from probdr._models.protocols import Generative, Imputes, Maps, Pointwise, Recommends, SamplesRows
from probdr._models.symmetry import Parameters

T = TypeVar("T")


class Posterior(Struct):
    """Draws of a model's Fit, each moved by the model's symmetry to agree with one reference.

    Attributes:
        draws: A Fit whose parameters have the leading axes (chain, draw).
        reference: The Fit that they are aligned to. From an engine, it is the point estimate.
        info: The engine's diagnostics.
        method: "gibbs", "nuts", "svi", "laplace" or "bootstrap", or the name given to `from_samples`.

    >>> import numpy as np, probdr
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 6)) + 0.3 * rng.normal(size=(60, 6))
    >>> post = probdr.infer(probdr.PPCA(2), x, key=0)
    >>> post.draws.loadings.shape, post.embed(x).cov.shape
    ((4, 500, 6, 2), (60, 2, 2))
    """

    draws: Any
    reference: Any
    info: Diagnostics
    method: str = static()
    _transitions: Transitions | None = None
    _observations: Observations | None = None

    @classmethod
    def from_samples(
        cls, model: Model, samples: Mapping[str, Any], *, reference: Fit | None = None, method: str = "mcmc"
    ) -> "Posterior":
        """Align the draws of your own sampler of `model.generative`.

        Args:
            model: The model that was sampled.
            samples: The sites with leading axes (chain, draw), as from `mcmc.get_samples(group_by_chain=True)`.
                Sites that are not parameters of the Fit are left to `align`.
            reference: A Fit to align to, such as `model.fit(x)`, which also brings the column names. The
                default is the draws' own mean.
            method: The name to report.
        """
        if not isinstance(model, Generative):
            raise TypeError(f"{type(model).__name__} has no generative model to have been sampled.")
        draws = model._from_sites(dict(samples))
        check_samples(draws, reference)
        if reference is None:
            reference = draws.replace(**consensus(model._symmetry, draws._parameters))
        post = assemble(draws._parameters, reference.replace(model=model), method, Diagnostics(), chains=True)
        warn_unless_mixed(post.info, model)
        return post

    def align(
        self, samples: Mapping[str, Any], *, coordinates: Sequence[str] = (), coefficients: Sequence[str] = ()
    ) -> dict[str, Array]:
        """The named sites of a larger model, turned with each draw into the frame of `reference`.

        Args:
            samples: As for `from_samples`.
            coordinates: Sites whose last axis holds points of the latent space, such as "z".
            coefficients: Sites whose last axis multiplies such points, as the slopes in `z @ slopes` do.
        """
        return align_sites(self.reference, dict(samples), coordinates, coefficients)

    @property
    def model(self) -> Model:
        """The settings."""
        return self.reference.model

    def embed(self, x: Any = None, y: Any = None) -> Embedding:
        """The coordinates of (n, d) rows, with the uncertainty of the parameters as well as their own.

        PCCA places a row from either view or both, and CCA from either. With no argument, the posterior of a map,
        such as MDS or TSNE, gives its training points.
        """
        if x is None and y is None:
            if isinstance(self.model, Maps):
                return embedding_of(self.draws.coordinates, self.method)
            raise TypeError(
                f"A {type(self.model).__name__} posterior places the rows that it is given. Call post.embed(x)."
            )
        rows = self.reference._read(x, y)
        self._warn_if_narrow()
        if isinstance(self.reference, SamplesRows):
            return self.reference._embed_under(self.draws._parameters, rows, self.method)
        return Embedding(*mixture_of_locations(self.reference, self.draws._parameters, rows), self.method)

    def impute(self, x: Any = None, y: Any = None) -> Any:
        """A `Prediction` of each gap in (n, d) rows, in the training table's column order. PCCA gives a pair."""
        reference = self.reference
        if not isinstance(self.reference, Imputes):
            remedy = "post.predict" if isinstance(self.reference, Recommends) else "PPCA, FactorAnalysis or PCCA"
            raise TypeError(f"{type(self.model).__name__} has no model of missing cells. Use {remedy}.")
        return reference._with_names(mixture_of_fills(reference, self.draws._parameters, reference._read(x, y)))

    def predict(self, users: Any, items: Any) -> Prediction:
        """The rating of each pair of a user and an item, with the noise and the uncertainty of the parameters.

        An unknown user or item gets the baseline, with the spread that the known ones have about it.
        """
        cells = self._recommender._find_cells(users, items)
        return cells.map(lambda flat: mixture_of_fills(self.reference, self.draws._parameters, flat))

    def recommend(self, user: Any, n: int = 10) -> list[Any]:
        """The ids of at most `n` items that `user` has not rated, in order of expected rating."""
        return self._recommender._recommend(user, n, lambda items: self.predict(user, items).mean)

    @property
    def _recommender(self) -> Recommends:
        if not isinstance(self.reference, Recommends):
            raise TypeError(f"{type(self.model).__name__} predicts no ratings. Use MatrixFactorization.")
        return self.reference

    def top_words(self, n: int = 10) -> list[list[Any]]:
        """Each topic's `n` words of highest posterior mean."""
        return self._with_mean_topics().top_words(n)

    def _with_mean_topics(self) -> Any:
        if not hasattr(self.reference, "top_words"):
            raise TypeError(f"{type(self.model).__name__} has no topics. Use LatentDirichletAllocation.")
        return self.reference.replace(topics=np.mean(np.asarray(self.draws.topics), axis=(0, 1)))

    def predict_y(self, x: Any) -> Prediction:
        """The second view of each of (n, d) rows of the first, with the uncertainty of the parameters."""
        return self._both_views(x, None)[1]

    def predict_x(self, y: Any) -> Prediction:
        """The first view of each of (n, d_y) rows of the second, with the uncertainty of the parameters."""
        return self._both_views(None, y)[0]

    def _both_views(self, x: Any, y: Any) -> tuple[Prediction, Prediction]:
        if not hasattr(self.reference, "predict_y"):
            raise TypeError(f"{type(self.model).__name__} does not predict one view from another. Use PCCA.")
        return self.impute(x, y)

    def interval(self, name: str, prob: float = 0.9) -> tuple[Array, Array]:
        """The central interval (low, high) of each entry of the parameter `name`, by quantiles of the draws.

        The bootstrap's draws of CCA's correlations and Fisher's eigenvalues are first corrected for their upward bias.
        """
        if name not in (names := list(self.draws._public)):
            raise ValueError(f"{name!r} is not a fitted parameter. Choose from {names}.")
        self._warn_if_narrow()
        if name in (corrected := self._corrected):
            return central_quantiles(corrected[name], prob)
        draws = getattr(self.draws, name)
        if self.method == "bootstrap" and not self.model._resamples_subsets:
            self._warn_if_biased(name, draws)
        return central_quantiles(draws, prob)

    def _warn_if_narrow(self) -> None:
        if self.method == "svi" and self.model._is_sparse:
            warn(
                f"The regions and intervals that svi gives for {type(self.model).__name__} are too small, as it leaves "
                "out how the factors depend on each other. Use probdr.gibbs for error bars.",
                DataWarning,
            )

    def _warn_if_biased(self, name: str, resamples: Array) -> None:
        estimate, (least, most) = getattr(self.reference, name), central_quantiles(resamples, 0.9)
        strays = (estimate < least) | (estimate > most)
        if not is_traced(strays) and np.mean(strays) > 0.05:
            remedy = " The gibbs engine copes." if "gibbs" in self.model._engines else ""
            warn(
                f"The bootstrap is biased for {name}: the estimate lies outside the middle 90% of its own "
                f"resamples, so these intervals mislead. x has too few rows for it.{remedy}",
                DataWarning,
            )

    @property
    def _corrected(self) -> Parameters:
        return self.reference._debias(self.draws._parameters) if self.method == "bootstrap" else {}

    def map(self, function: Callable[[Any], T]) -> T:
        """`function` of each draw's Fit, stacked (chain, draw, ...). It runs under `vmap`, a block at a time."""
        return map_draws(function, self.reference, self.draws._parameters)

    def summary(self, prob: float = 0.9, *, max_rows: int = 20) -> str:
        """A table of each parameter's mean, deviation, interval and mixing, with `max_rows` entries of each."""
        arguments = as_probability("prob", prob), as_count("max_rows", max_rows), self.info.r_hat is not None
        return Text(f"{self!r}\n{tabulate_draws(self.draws.replace(**self._corrected), *arguments)}")

    def to_arviz(self, *, log_likelihood: bool = True) -> Any:
        """The aligned draws for ArviZ: an `InferenceData` before its version 1.0, and an `xarray.DataTree` since.

        Dimensions carry your column names, words, classes and ids. `posterior` has the parameters, `constant_data`
        those that no draw changes, and `sample_stats` the statistics of `nuts`. `info` is in the attributes.

        Args:
            log_likelihood: Add that of each training row, rating or distance under each draw, for `arviz.loo`.
                There is none for topics, for the bootstrap or for `from_samples`.
        """
        attrs = {"inference_library": "probdr", "method": self.method, "model": repr(self.model)}
        attrs |= {name: value for name, value in vars(self.info).items() if value is not None}
        seen = self._observations if as_switch("log_likelihood", log_likelihood) else None
        stats = vars(self._transitions) if self._transitions else {}
        return to_arviz(self.draws.replace(**self._corrected), self.reference, stats, seen, attrs)

    def __repr__(self) -> str:
        size = " × ".join(map(str, self.draws._stack_shape))
        return f"Posterior({self.model!r}, method={self.method!r}, draws={size}, {self.info!r})"


def assemble(
    draws: Parameters, reference: Fit, method: str, info: Diagnostics, data: Any = None, *, chains: bool
) -> Posterior:
    """Align raw (chain, draw, ...) draws, and warn if that is doubtful.

    `data` is what they are conditioned on, and `chains` asks for their mixing in `info`.
    """
    symmetry = reference.model._symmetry
    aligned = align_in_parts(symmetry, draws, reference._parameters)
    if not all(np.isfinite(chain).all() for values in aligned.values() for chain in np.asarray(values)):
        raise ValueError(
            f"{method} gave draws that are not finite. Ask for fewer components, standardise the columns, or "
            "enable float64."
        )
    if doubt := symmetry.doubt(aligned, reference._parameters):
        warn(doubt, DataWarning)
    info = diagnose_chains(aligned, reference, info) if chains else info
    seen = reference._observations(data) if data is not None and isinstance(reference, Pointwise) else None
    return Posterior(reference.replace(**aligned), reference, info, method, _observations=seen)
