"""Blocked Gibbs sampling: every token's topic at once, then the priors, then the proportions and the topics."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.blocks import round_up
from probdr._core.kernel import kernel
from probdr._core.pauses import pausable
from probdr._core.pytree import Struct, is_traced
from probdr._core.status import nan_unless
from probdr._core.variates import as_proportions, dirichlet, log_gamma
from probdr._data.counts import Counts
from probdr._data.padding import padded_capacity
from probdr._linalg.sparse import apart, over_components, sampled_product, take
from probdr._models.factorization.topics.priors import TopicPriors
from probdr._models.factorization.topics.tallies import fold_in, normalized, tallies_under
from probdr._models.framework.symmetry import Parameters

_MAX_REPEATS = 64
N_DRAWS = 500
_DISPERSION = 4


class _Entries(NamedTuple):
    rows: Array
    columns: Array
    values: Array


class Tokens(Struct):
    """A corpus one token at a time, but for entries with large counts, which stay in `bulk`.

    A fraction of a count is one token of that weight.
    """

    single: _Entries | None
    bulk: _Entries | None

    @classmethod
    def of(cls, corpus: Counts, capacity: Callable[[int], int] = round_up) -> "Tokens":
        """`capacity` gives the length that so many entries are padded to."""
        if is_traced(corpus):
            return cls(None, _Entries(corpus.rows, corpus.columns, corpus.values))
        rows, columns, values = map(np.asarray, (corpus.rows, corpus.columns, corpus.values))
        large = values > _MAX_REPEATS
        repeats = np.where(large, 0, np.ceil(values)).astype(int)
        entries = np.repeat(np.arange(len(values)), repeats)
        earlier = np.arange(len(entries)) - (np.cumsum(repeats) - repeats)[entries]
        single = rows[entries], columns[entries], np.minimum(values[entries] - earlier, 1).astype(values.dtype)
        return cls(_padded(capacity, *single), _padded(capacity, rows[large], columns[large], values[large]))

    def assign(self, key: Array, proportions: Array, words: Array) -> tuple[Array, Array]:
        """Draw each token's topic, and count them by document and by word. Both arguments have k columns."""
        single_key, bulk_key = jax.random.split(key)
        by_document, by_word, words = jnp.zeros_like(proportions), jnp.zeros_like(words), normalized(words)
        if self.single is not None:
            rows, columns, values = self.single
            topics = _choose(single_key, proportions, words, rows, columns)
            by_document, by_word = _count(by_document, rows, topics, values), _count(by_word, columns, topics, values)
        if self.bulk is not None:
            rows, columns, values = self.bulk
            chances = normalized(proportions[rows] * words[columns] + jnp.finfo(words.dtype).tiny)
            whole = jnp.ceil(values)
            counts = jax.random.multinomial(bulk_key, whole, chances) * (values / jnp.maximum(whole, 1))[:, None]
            by_document, by_word = by_document.at[rows].add(counts), by_word.at[columns].add(counts)
        return by_document, by_word


def _padded(capacity: Callable[[int], int], *parts: np.ndarray) -> _Entries | None:
    n = len(parts[0])
    return _Entries(*(jax.device_put(np.pad(part, (0, capacity(n) - n))) for part in parts)) if n else None


def _choose(key: Array, proportions: Array, words: Array, rows: Array, columns: Array) -> Array:
    def walk(carry: tuple[Array, Array], a: Array, b: Array) -> tuple[Array, Array]:
        left = carry[0] - take(a, rows) * take(b, columns)
        return left, carry[1] + (left > 0)

    def search(targets: Array, a: Array, b: Array) -> Array:
        return over_components(walk, (targets, jnp.zeros_like(rows)), a.T[:-1], b.T[:-1])[1]

    targets = jax.random.uniform(key, rows.shape) * sampled_product(proportions, words, rows, columns)
    return apart(rows, search, targets, proportions, words)


def _count(table: Array, owners: Array, topics: Array, values: Array) -> Array:
    return table.at[owners, topics].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


class _State(NamedTuple):
    proportions: Array
    words: Array
    priors: TopicPriors


class TopicSweep(Struct):
    """A `Chain`. It starts near the fitted counts of each topic in the `documents` and the `words`."""

    tokens: Tokens
    settings: TopicPriors
    documents: Array
    words: Array
    priors: TopicPriors

    @classmethod
    def near(cls, reference: Parameters, corpus: Counts, settings: TopicPriors) -> "TopicSweep":
        priors = TopicPriors(reference["doc_topic_prior"], reference["topic_word_prior"])
        documents, words = tallies_under(corpus, reference["topics"], priors.doc_topic_prior)
        return cls(Tokens.of(corpus), settings, documents.counts, words.counts, priors)

    def start(self, key: Array) -> _State:
        return self._draw(key, self.documents / _DISPERSION, self.words, self.priors)

    def step(self, key: Array, state: _State) -> _State:
        token_key, prior_key, draw_key = jax.random.split(key, 3)
        counts = self.tokens.assign(token_key, state.proportions, state.words)
        return self._draw(draw_key, *counts, self.settings.resample(prior_key, state.priors, *counts))

    def read(self, state: _State) -> Parameters:
        return {"topics": state.words.T, **state.priors._asdict()}

    def _draw(self, key: Array, documents: Array, words: Array, priors: TopicPriors) -> _State:
        logs = log_gamma(key, jnp.vstack([documents + priors.doc_topic_prior[None], words + priors.topic_word_prior]))
        return _State(as_proportions(logs[: len(documents)]), as_proportions(logs[len(documents) :], axis=0), priors)


def sample_proportions(corpus: Counts, topics: Array, prior: Array, draws: Parameters, n_real: int | None) -> Array:
    """(draws, documents, k) proportions: a chain that takes a few sweeps under each of the draws in turn.

    `n_real` is the number of documents that a padded corpus was made from.
    """
    tokens = Tokens.of(corpus, round_up if n_real is None else lambda n_entries: padded_capacity(n_entries, n_real))
    n_tokens = sum(len(part.values) for part in (tokens.single, tokens.bulk) if part is not None)
    return _sample_proportions(corpus, tokens, topics, prior, draws, min(20, 3 + math.ceil(400_000 / (1 + n_tokens))))


@kernel()
def _sample_proportions(
    corpus: Counts, tokens: Tokens, topics: Array, prior: Array, draws: Parameters, n_sweeps: int
) -> Array:
    n_chains, n_draws = draws["topics"].shape[:2]

    def under_draw(proportions: Array, task: tuple[Array, Any]) -> tuple[Array, Array]:
        key, place = task
        words, prior = (draws[name][place // n_draws, place % n_draws].T for name in ("topics", "doc_topic_prior"))

        def sweep(i: Array, proportions: Array) -> Array:
            token_key, draw_key = jax.random.split(jax.random.fold_in(key, i))
            return dirichlet(draw_key, tokens.assign(token_key, proportions, words)[0] + prior[None])

        return (lax.fori_loop(0, n_sweeps, sweep, proportions),) * 2

    start = normalized(fold_in(corpus, topics.T, prior).counts + prior[None])
    tasks = jax.random.split(jax.random.key(0), N_DRAWS), np.arange(N_DRAWS) * (n_chains * n_draws) // N_DRAWS
    with pausable(N_DRAWS * len(corpus.values) * len(prior)):
        proportions = lax.scan(under_draw, start, tasks)[1]
    return jax.vmap(nan_unless, (None, 0))(corpus._valid, proportions)
