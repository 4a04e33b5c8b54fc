"""The settings of a topic model, and its Fit."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import Key, as_count, as_key, as_positive, as_shape
from probdr._core.kernel import kernel
from probdr._core.limits import require_memory
from probdr._core.pytree import is_traced, static
from probdr._core.status import nan_unless
from probdr._data.counts import Counts, read_counts, read_new_counts
from probdr._data.names import Names, column_order
from probdr._linalg.orthogonal import best_permutation
from probdr._models.base import Fit
from probdr._models.embedding import Embedding
from probdr._models.factorization.topics.coordinates import Quantiles
from probdr._models.factorization.topics.gibbs import N_DRAWS, Sweep, sample_proportions
from probdr._models.factorization.topics.priors import Priors
from probdr._models.factorization.topics.solver import Plan, solve
from probdr._models.factorization.topics.tallies import fold_in, log_likelihood, normalized
from probdr._models.generative import GenerativeModel
from probdr._models.proportions import DirichletRows, SampledRows
from probdr._models.symmetry import Parameters, Symmetry
from probdr._models.variates import dirichlet

_TOLERANCE = 1e-3
_SVI_BATCH = 256


class _Permutation(Symmetry):
    """Topics are matched by their Bhattacharyya overlap."""

    def between(self, parameters: Parameters, reference: Parameters) -> Array:
        return best_permutation(jnp.sqrt(parameters["topics"]) @ jnp.sqrt(reference["topics"]).T)

    def move(self, parameters: Parameters, matrix: Array) -> Parameters:
        return parameters | {name: parameters[name][matrix.argmax(axis=0)] for name in ("topics", "doc_topic_prior")}

    def doubt(self, draws: Parameters, reference: Parameters) -> str | None:
        some = np.asarray(draws["topics"])[:, :: 1 + draws["topics"].shape[1] // 25]
        nearest = (np.sqrt(some) @ np.sqrt(reference["topics"]).T).argmax(axis=-1)
        loose = np.flatnonzero(np.mean(nearest != np.arange(nearest.shape[-1]), axis=(0, 1)) > 0.1)
        if not loose.size:
            return None
        return (
            f"In over 10% of the draws, topics {loose.tolist()} are closer to another topic of the reference than to "
            "their own, so their intervals blend several topics. Ask for fewer topics, or raise n_init."
        )


class LatentDirichletAllocation(GenerativeModel):
    """A topic model: each document mixes k distributions over the words (Blei, Ng and Jordan, 2003).

    Args:
        n_components: k, the number of topics.
        doc_topic_prior: The concentration of the Dirichlet prior on a document's proportions. A small one gives
            each document few topics. `None` learns one for each topic.
        topic_word_prior: Likewise for a topic's words. `None` learns one for all topics.
        n_init: The random starts, of which `fit` keeps the best.
        batch_size: The documents in a minibatch. By default `fit` takes them all at once, and `svi` 256.
        max_iter: The most passes over the corpus.
        tol: The fit stops when a pass moves less than this share of the tokens between topics: 0.001.

    >>> import probdr
    >>> x = probdr.Counts([[9, 6, 0, 0], [7, 5, 0, 0], [0, 0, 3, 8]], words=["ice", "snow", "sand", "sun"])
    >>> fit = probdr.LatentDirichletAllocation(2).fit(x, key=0)
    >>> fit.top_words(2), fit.transform(x).argmax(axis=1).tolist()
    ([['ice', 'snow'], ['sun', 'sand']], [0, 0, 1])
    """

    _: KW_ONLY
    doc_topic_prior: float | Array | None = None
    topic_word_prior: float | Array | None = 0.01
    n_init: int = static(default=1)
    batch_size: int | None = static(default=None)

    _engines: ClassVar = ("gibbs", "nuts", "svi")
    _is_sparse: ClassVar = True
    _symmetry: ClassVar = _Permutation()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_positive, "doc_topic_prior", "topic_word_prior")
        self._coerce(as_count, "n_init", *["batch_size"] * (self.batch_size is not None))

    def fit(
        self, x: Any, *, key: Key | None = None, init: "LatentDirichletAllocationFit | None" = None
    ) -> "LatentDirichletAllocationFit":
        """Find the topics of a corpus by collapsed variational Bayes.

        Args:
            x: (documents, words) counts: `Counts`, a SciPy sparse table, an array or a DataFrame.
            key: A JAX key or an integer seed, which is required.
            init: An earlier fit whose topics to start from, in place of the random starts.
        """
        return self._solve(self._read(x), init, self._require_key(key))._checked_if_concrete()

    def generative(self, x: Any = None, *, shape: Any = None, batch_size: int | None = None) -> dict[str, Any]:
        """The NumPyro model, with each token's topic summed out. It returns its sites as a dict.

        The sites are "topics", the proportions "z" in the plate "documents", "x", and each prior that is learned.

        Args:
            x: The counts to condition on.
            shape: (documents, words, length), to simulate a dense corpus instead.
            batch_size: Score this many random documents of `x`, scaled up to the whole, as for SVI.

        >>> import jax, numpyro, probdr
        >>> prior = numpyro.infer.Predictive(probdr.LatentDirichletAllocation(3).generative, num_samples=2)
        >>> prior(jax.random.key(0), shape=(4, 10, 25))["x"].sum(axis=2).tolist()
        [[25, 25, 25, 25], [25, 25, 25, 25]]
        """
        from probdr._models.factorization.topics.generative import observed, simulated

        self._require_single()
        if x is None:
            return simulated(self._priors, self.n_components, *_read_shape(shape))
        if shape is not None:
            raise ValueError("Give x to condition on it, or shape to simulate, but not both.")
        corpus = self._read(x)
        batch = None if batch_size is None else corpus._batch(as_count("batch_size", batch_size))
        return observed(self._priors, self.n_components, corpus, batch)

    @property
    def _priors(self) -> Priors:
        return Priors(self.doc_topic_prior, self.topic_word_prior)

    def _read(self, x: Any, y: Any = None, weights: Any = None) -> Counts:
        self._require_single()
        corpus = read_counts(x)
        if not is_traced(corpus) and not np.any(corpus.values):
            raise ValueError("x has no tokens: every count is 0.")
        require_memory(self.n_components * sum(corpus.shape), "The topics", "Drop the words that never occur")
        return corpus

    def _solve(self, data: Counts, init: Any = None, key: Any = None) -> "LatentDirichletAllocationFit":
        start, k = None, self.n_components
        if init is not None:
            self._require_fit("init", init, topics=(k, data.shape[1]))
            order = column_order(data.words, data.shape[1], init.words, data.shape[1])
            start = init._parameters | ({} if order is None else {"topics": init.topics[:, np.array(order)]})
        batch = None if self.batch_size is None else data._batch(self.batch_size)
        plan = Plan(k, self.n_init if init is None else 1, self.max_iter, batch)
        tol = _TOLERANCE if self.tol is None else self.tol
        info, parameters, word_counts = solve(data, self._priors, start, key, tol, plan)
        return LatentDirichletAllocationFit(self, info, data.words, **parameters, word_counts=word_counts)

    def _gibbs(self, rows: Counts, reference: Fit) -> Sweep:
        return Sweep.near(reference._parameters, rows, self._priors)

    def _density(self, rows: Counts, reference: Fit) -> Quantiles:
        return Quantiles.near(reference._parameters, rows, self._priors)

    def _approximation(self, rows: Counts, reference: Fit) -> Any:
        from probdr._models.factorization.topics.guide import Dirichlets

        return Dirichlets.near(reference._parameters, rows, self._priors, rows._batch(self.batch_size or _SVI_BATCH))

    def _from_sites(self, sites: dict[str, Any]) -> "LatentDirichletAllocationFit":
        settings = self._priors._asdict()
        info, values = self._read_sites(sites, "topics", *(name for name in settings if settings[name] is None))
        shape = values["topics"].shape
        for name, own in zip(settings, (shape[:-1], shape[:-2]), strict=True):
            values[name] = values[name] if name in values else jnp.full(own, settings[name], float)
        return LatentDirichletAllocationFit(self, info, None, **values, word_counts=None)

    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple[Fit, Array, list[Any]]:
        (n, n_words, length), (prior_key, rows_key) = _read_shape(shape), jax.random.split(key)
        truth = self._from_sites(self._draw_from_prior(prior_key, (1, n_words, 1))) if truth is None else truth
        self._require_fit("truth", truth, topics=(self.n_components, n_words))
        z, x = _simulate(truth, rows_key, n, length)
        return truth, z, [x]


class LatentDirichletAllocationFit(Fit):
    """The result of `LatentDirichletAllocation.fit`. Its `info.objective` is minus the tokens' log-probability.

    Attributes:
        topics: (k, words) probabilities, in order of the tokens that each topic explains.
        doc_topic_prior: (k,), as given or as learned.
        topic_word_prior: As given or as learned.
        word_counts: (words,), how often each occurred in training.
    """

    model: LatentDirichletAllocation
    topics: Array
    doc_topic_prior: Array
    topic_word_prior: Array
    word_counts: Array | None

    _axes: ClassVar = {"topics": ("component", "column"), "doc_topic_prior": ("component",), "topic_word_prior": ()}

    @property
    def words(self) -> Names | None:
        """The vocabulary, or `None`."""
        return self.columns

    def transform(self, x: Any) -> Array:
        """The (documents, k) expected proportions of the topics. An empty document gets the prior's."""
        return _transform(self, self._read(x))

    def embed(self, x: Any) -> Embedding:
        """A variational Dirichlet for each document's proportions, taking the topics as known.

        Its intervals are too narrow. `probdr.infer(model, x, key=key).embed(x)` has honest ones.
        """
        return _embed(self, self._read(x))

    def top_words(self, n: int = 10) -> list[list[Any]]:
        """Each topic's `n` most probable words, or their column numbers if there is no vocabulary."""
        words = range(self._width) if self.words is None else self.words
        return [[words[j] for j in columns] for columns in self._top_columns(n).tolist()]

    def perplexity(self, counts: Any, *, key: Key) -> Array:
        """exp(−mean log-probability) of held-out tokens, by document completion. Lower is better.

        A fair coin puts each token in one half of its document. One half gives the document's proportions, and the
        other is scored.
        """
        scores, n_scored = _complete(self, self._read(counts), as_key(key))
        if not is_traced(n_scored) and not n_scored:
            raise ValueError("counts has too few tokens: none fell in the half that is scored.")
        return jnp.exp(-scores.sum() / n_scored)

    def _top_columns(self, n: int) -> np.ndarray:
        self._require_single()
        if is_traced(self.topics):
            raise TypeError("Words live on the host, so they cannot come out of jit or vmap. Use fit.topics there.")
        return np.argsort(-np.asarray(self.topics), axis=1, kind="stable")[:, : as_count("n", n)]

    @property
    def _width(self) -> int:
        return self.topics.shape[-1]

    def _read_x(self, x: Any) -> Counts:
        return read_new_counts(x, self.words, self._width)

    def _informative(self, corpus: Counts) -> Counts:
        """Without the words that training never saw, which say nothing of a document's topics."""
        if self.word_counts is None:
            return corpus
        xp: Any = jnp if is_traced((corpus, self.word_counts)) else np
        return corpus.replace(values=corpus.values * (xp.asarray(self.word_counts) > 0)[corpus.columns])

    def _concentration(self, corpus: Counts) -> Array:
        counts = fold_in(self._informative(corpus), self.topics.T, self.doc_topic_prior).counts
        return nan_unless(corpus._valid, counts + self.doc_topic_prior[None])

    def _locate(self, rows: Counts) -> tuple[Array, Array]:
        points = _embed(self, rows)
        return points.mean, points.cov

    def _embed_under(self, draws: Parameters, rows: Counts, kind: str) -> Embedding:
        size = N_DRAWS * rows.shape[0] * self.model.n_components
        require_memory(size, "The draws of the proportions", "Embed fewer documents at a time")
        return SampledRows.of(
            sample_proportions(self._informative(rows), self.topics, self.doc_topic_prior, draws), kind
        )

    def _score(self, rows: Counts) -> Array:
        return _complete(self, rows, jax.random.key(0))[0]

    def _invalidity(self) -> str:
        return (
            "LatentDirichletAllocation was given invalid input: a count that is negative or not finite, no tokens, "
            "or a prior that is not positive."
        )


def _read_shape(shape: Any) -> tuple[int, ...]:
    sizes = as_shape(shape, "documents", "words", "length")
    require_memory(sizes[0] * max(sizes[1:]), "A simulated corpus", "Simulate fewer documents at a time")
    return sizes


@kernel()
def _transform(fit: LatentDirichletAllocationFit, corpus: Counts) -> Array:
    return normalized(fit._concentration(corpus))


@kernel()
def _embed(fit: LatentDirichletAllocationFit, corpus: Counts) -> Embedding:
    return DirichletRows.of(fit._concentration(corpus))


@kernel()
def _complete(fit: LatentDirichletAllocationFit, corpus: Counts, key: Array) -> tuple[Array, Array]:
    """Each document's log-probability of its second half, and the tokens in all of those halves."""
    whole, (whole_key, part_key) = jnp.floor(corpus.values), jax.random.split(key)
    given = jax.random.binomial(whole_key, whole, 0.5)
    given += (corpus.values - whole) * jax.random.bernoulli(part_key, shape=whole.shape)
    scored = corpus.replace(values=corpus.values - given)
    return log_likelihood(scored, _transform(fit, corpus.replace(values=given)), fit.topics), scored.values.sum()


@kernel("n", "length")
def _simulate(fit: LatentDirichletAllocationFit, key: Array, n: int, length: int) -> tuple[Array, Array]:
    z_key, x_key = jax.random.split(key)
    z = dirichlet(z_key, jnp.tile(fit.doc_topic_prior, (n, 1)))
    return z, jax.random.multinomial(x_key, jnp.full(n, float(length)), z @ fit.topics)
