"""The concentrations of the two Dirichlet priors, and how they are learned.

A learned concentration has a log-normal prior. The documents have one for each topic, and the topics one for all
words, as Wallach, Mimno and McCallum (2009) advise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln

from probdr._core.variates import log_gamma
from probdr._models.factorization.topics.tallies import Tally

LOG_CENTRE = -1.5
"""The mean of a learned concentration's logarithm, whose deviation is 1."""


class TopicPriors(NamedTuple):
    """The (k,) concentrations of a document's topics, and that of a topic's words. `None` is to be learned."""

    doc_topic_prior: Any
    topic_word_prior: Any

    def filled(self, k: int, learned: "TopicPriors | None" = None) -> "TopicPriors":
        """With each `None` taken from `learned`, or else at the centre of its prior."""
        learned = learned or TopicPriors(jnp.exp(LOG_CENTRE), jnp.exp(LOG_CENTRE - 1))
        alpha, eta = (other if own is None else own for own, other in zip(self, learned, strict=True))
        return TopicPriors(jnp.zeros(k) + alpha, jnp.zeros(()) + eta)

    def improve(self, current: "TopicPriors", documents: Tally, words: Tally) -> "TopicPriors":
        """A step toward the most probable value of each that is learned."""
        alpha, eta = current
        if self.doc_topic_prior is None:
            alpha = _balance(alpha, _tables(alpha[None], documents).sum(axis=0), _room(alpha.sum(), documents, 1))
        if self.topic_word_prior is None:
            width = len(words.counts)
            eta = _balance(eta, _tables(eta, words).sum(), width * _room(width * eta, words, 0))
        return TopicPriors(alpha, eta)

    def resample(self, key: Array, current: "TopicPriors", documents: Array, words: Array) -> "TopicPriors":
        """A Metropolis step on each that is learned, given whole counts, with the proportions integrated out."""
        (alpha, eta), (aid_key, alpha_key, eta_key) = current, jax.random.split(key, 3)
        if self.doc_topic_prior is None:
            # A beta variate for each document makes the k concentrations independent (Escobar and West, 1995).
            lengths = documents.sum(axis=1)
            pair = log_gamma(aid_key, jnp.stack([jnp.full_like(lengths, alpha.sum()), lengths + (lengths == 0)]))
            slope = jnp.where(lengths > 0, jax.nn.log_sigmoid(pair[0] - pair[1]), 0).sum()
            verdict_key, proposal = _propose(alpha_key, alpha, jnp.sum(documents > 0, axis=0))
            gain = _rise(proposal[None], alpha[None], documents).sum(axis=0) + slope * (proposal - alpha)
            alpha = _accept(verdict_key, alpha, proposal, gain)
        if self.topic_word_prior is None:
            verdict_key, proposal = _propose(eta_key, eta, jnp.sum(words > 0))
            totals = _rise(len(words) * proposal, len(words) * eta, words.sum(axis=0))
            eta = _accept(verdict_key, eta, proposal, _rise(proposal, eta, words).sum() - totals.sum())
        return TopicPriors(alpha, eta)


def log_hyperprior(concentration: Array) -> Array:
    """The log-density of its logarithm, up to a constant."""
    return -((jnp.log(concentration) - LOG_CENTRE) ** 2) / 2


def _tables(concentration: Array, tally: Tally) -> Array:
    """The expected tables of a Chinese restaurant, allowing that a count may be 0 (Teh, Kurihara and Welling, 2008)."""
    own = tally.own
    occupied = jnp.maximum(-jnp.expm1(-tally.counts / jnp.maximum(1 - own / 2 - own**2 / 2, 1e-3)), 1e-10)
    return concentration * occupied * (digamma(concentration + tally.counts / occupied) - digamma(concentration))


def _room(total: Array, tally: Tally, axis: int) -> Array:
    return jnp.sum(digamma(total + tally.counts.sum(axis=axis)) - digamma(total))


def _balance(concentration: Array, tables: Array, room: Array) -> Array:
    """Minka's (2000) fixed point, with the pull of the prior."""
    pull = LOG_CENTRE - jnp.log(concentration)
    return concentration * (tables + 1 + jnp.maximum(pull, 0)) / (concentration * room + 1 + jnp.maximum(-pull, 0))


def _rise(new: Array, old: Array, counts: Array) -> Array:
    """The change in log Γ(a + n) − log Γ(a)."""
    return jnp.where(counts > 0, gammaln(new + counts) - gammaln(old + counts) - (gammaln(new) - gammaln(old)), 0)


def _propose(key: Array, current: Array, n_occupied: Array) -> tuple[Array, Array]:
    """A key for the verdict, and a step in the logarithm of about the posterior's width."""
    step_key, verdict_key = jax.random.split(key)
    return verdict_key, current * jnp.exp(2.4 * jax.random.normal(step_key, current.shape) / jnp.sqrt(1 + n_occupied))


def _accept(key: Array, current: Array, proposal: Array, gain: Array) -> Array:
    gain += log_hyperprior(proposal) - log_hyperprior(current)
    return jnp.where(-jax.random.exponential(key, current.shape) < gain, proposal, current)
