import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import sparse, stats
from scipy.special import xlogy
from support import assert_close, assert_identical, planted_topics

import probdr
from probdr import Counts, LatentDirichletAllocation

WORDS = [f"w{j}" for j in range(30)]
PRIOR = np.array([0.8, 0.4, 0.2])


@pytest.fixture(scope="module")
def corpus():
    return planted_topics(np.random.default_rng(0), prior=PRIOR)


@pytest.fixture(scope="module")
def fit(corpus):
    return LatentDirichletAllocation(3).fit(Counts(corpus[0], WORDS), key=0)


def distance(fit, topics):
    """The largest total variation between a topic and its planted one. The priors put both in the same order."""
    return np.abs(fit.topics - topics).sum(axis=1).max() / 2


def test_planted_topics_and_their_prior_come_back(fit, corpus):
    x, topics, z = corpus
    assert distance(fit, topics) < 0.05
    assert np.abs(fit.transform(x) - z).mean() < 0.05
    assert_allclose(fit.doc_topic_prior, PRIOR, rtol=0.25)
    assert all(topics[j, WORDS.index(word)] > 0 for j, words in enumerate(fit.top_words(7)) for word in words)
    assert_allclose(fit.info.objective, -np.sum(x * np.log(fit.transform(x) @ fit.topics)), rtol=1e-3)


def test_minibatches_find_the_same_topics(fit, corpus):
    assert distance(LatentDirichletAllocation(3, batch_size=48).fit(corpus[0], key=0), fit.topics) < 0.01


@pytest.mark.slow
def test_the_prior_on_words_is_learned(rng):
    for truth in (0.05, 0.5):
        x = rng.multinomial(200, rng.dirichlet(np.full(4, 0.1), 300) @ rng.dirichlet(np.full(200, truth), 4))
        fit = LatentDirichletAllocation(4, topic_word_prior=None).fit(x, key=0)
        assert_allclose(fit.topic_word_prior, truth, rtol=0.25)


@pytest.mark.slow
def test_more_starts_keep_the_best(rng):
    x = planted_topics(rng, n_words=90, k=8, length=15)[0]
    one, many = (LatentDirichletAllocation(8, n_init=n) for n in (1, 6))
    gains = [one.fit(x, key=key).info.objective - many.fit(x, key=key).info.objective for key in range(5)]
    assert min(gains) > -0.1
    assert max(gains) > 1


@pytest.mark.slow
def test_a_fit_goes_on_from_an_earlier_one_whose_words_are_in_another_order(fit, corpus):
    resumed = fit.model.fit(Counts(corpus[0][:, ::-1], WORDS[::-1]), key=1, init=fit)
    assert resumed.info.n_iter < 10
    assert distance(resumed, fit.topics[:, ::-1]) < 0.005


@pytest.mark.slow
def test_one_topic_is_the_smoothed_frequencies(corpus, x64):
    counts = corpus[0].sum(axis=0) + 2.0
    fit = LatentDirichletAllocation(1, topic_word_prior=2).fit(corpus[0], key=0)
    assert_close(fit.topics[0], counts / counts.sum(), 1e-12)
    assert np.all(np.array(fit.embed(corpus[0]).interval()) == 1)


def test_an_empty_document_gets_the_prior(fit, corpus):
    points, prior = fit.embed(corpus[0] * (np.arange(200) > 0)[:, None]), np.asarray(fit.doc_topic_prior, float)
    assert_close(points.mean[0], stats.dirichlet(prior).mean(), 1e-5)
    assert_close(points.cov[0], stats.dirichlet(prior).cov(), 1e-5)
    assert_close(
        np.array(points.interval(0.8))[:, 0], np.array(stats.beta(prior, prior.sum() - prior).interval(0.8)), 1e-5
    )


@pytest.mark.slow
def test_regions_hold_their_share_of_the_simplex(fit, corpus, rng):
    points = fit.embed(corpus[0])
    draws = np.array([rng.dirichlet(row, 20) for row in np.asarray(points.concentration)]).swapaxes(0, 1)
    assert abs(np.mean([points.contains(z, 0.8) for z in draws]) - 0.8) < 0.02
    assert not points.contains(points.mean * 1.01).any()


def test_a_vocabulary_in_another_order_is_matched_by_word(fit, corpus):
    x, z = corpus[0], fit.transform(corpus[0])
    assert_close(fit.transform(Counts(sparse.csr_array(x[:, ::-1]), WORDS[::-1])), z, 1e-5)
    assert_close(fit.transform(pd.DataFrame(x, columns=WORDS)[sorted(WORDS)]), z, 1e-5)
    with pytest.raises(ValueError, match="missing 'w0'; unexpected 'owl'"):
        fit.transform(Counts(x, ["owl", *WORDS[1:]]))


def test_a_word_that_training_never_saw_moves_no_document(fit, corpus):
    seen = corpus[0] * (np.arange(30) < 29)
    other = fit.model.fit(seen, key=0)
    assert_close(other.transform(corpus[0]), other.transform(seen), 1e-5)


def test_perplexity_is_of_unseen_tokens_and_ignores_the_size_of_the_test_set(fit, corpus, rng):
    z = rng.dirichlet(PRIOR, 200)
    x = rng.multinomial(80, z @ corpus[1])
    once, oracle = fit.perplexity(x, key=0), np.exp(-np.sum(xlogy(x, z @ corpus[1])) / x.sum())
    assert oracle < once < 1.06 * oracle
    assert_allclose(fit.perplexity(np.tile(x, (10, 1)), key=0), once, rtol=0.02)
    assert_allclose(fit.replace(topics=np.full((3, 30), 1 / 30)).perplexity(x, key=0), 30, rtol=1e-4)


def test_transform_has_a_gradient(fit, corpus):
    row = corpus[0][:1] + 2.0
    slopes = jax.jit(jax.grad(lambda x: fit.transform(x)[0, 1]))(row)
    steps = np.eye(30)[[0, 8, 29]]
    moves = fit.transform(np.vstack([row + steps, row - steps]))[:, 1]
    assert_close(slopes[0, np.array([0, 8, 29])], (moves[:3] - moves[3:]) / 2, 0.01)


def test_the_numpyro_model_has_the_density_of_its_definition(corpus, rng):
    x, topics, z = corpus[0][:5], rng.dirichlet(np.ones(30), 3), rng.dirichlet(np.ones(3), 5)
    expected = stats.lognorm(1, scale=np.exp(-1.5)).logpdf(PRIOR).sum() + stats.dirichlet(PRIOR).logpdf(z.T).sum()
    expected += stats.dirichlet(np.full(30, 0.01)).logpdf(topics.T).sum()
    expected += stats.multinomial.logpmf(x, 80, z @ topics).sum()
    sites = {"topics": topics, "z": z, "doc_topic_prior": PRIOR}
    density = jax.jit(lambda sites: log_density(LatentDirichletAllocation(3).generative, (x,), {}, sites)[0])
    assert_allclose(density(sites), expected, rtol=1e-5)


def test_the_key_decides_the_fit(fit, corpus):
    assert_identical(fit.model.fit(sparse.csc_array(corpus[0]), key=0).topics, fit.topics)
    with pytest.raises(TypeError, match="needs a key"):
        fit.model.fit(corpus[0])


def test_bad_input_is_refused(fit, corpus):
    with pytest.raises(ValueError, match="no tokens"):
        fit.model.fit(np.zeros((3, 4)), key=0)
    with pytest.raises(ValueError, match="memory limit"):
        LatentDirichletAllocation(1000).fit(sparse.eye_array(5, 10**7), key=0)
    with pytest.raises(ValueError, match="doc_topic_prior must be positive"):
        LatentDirichletAllocation(3, doc_topic_prior=0)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: fit.model.fit(x, key=0).topics[0, 0])(jnp.ones((3, 4)))


@pytest.mark.slow
def test_select_finds_the_number_of_topics(corpus):
    assert probdr.select(LatentDirichletAllocation(1), corpus[0], n_components=[2, 3, 5], key=0).best == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_a_key_gives_one_start_in_either_precision(rng):
    x, model = rng.poisson(1, (20, 12)), LatentDirichletAllocation(3, max_iter=1)
    single = np.asarray(model.fit(x, key=0).topics)
    with jax.enable_x64(True):
        assert_close(np.asarray(model.fit(x, key=0).topics), single, 1e-4)
