import numpy as np
import pytest
from gensim.corpora import Dictionary
from gensim.models import CoherenceModel
from numpy.testing import assert_allclose
from scipy import spatial
from sklearn import manifold

import probdr
from probdr.metrics import procrustes_error, topic_coherence, trustworthiness

WORDS = list("abcdefgh")


def test_npmi_is_gensims_when_its_window_is_a_whole_document(rng):
    x, topics = rng.poisson(rng.exponential(size=(60, 1)), (60, 8)), [list("cahf"), list("bdea")]
    x = x[x.any(axis=1)]
    texts = [np.repeat(WORDS, row).tolist() for row in x]
    options = {"dictionary": Dictionary(texts), "coherence": "c_npmi", "window_size": 999, "topn": 3, "processes": 1}
    expected = CoherenceModel(topics=topics, texts=texts, **options).get_coherence_per_topic()
    assert_allclose(topic_coherence(topics, probdr.Counts(x, WORDS), n=3), expected, rtol=1e-8)


def test_umass_divides_by_the_more_probable_word():
    x = [[1, 1, 0], [5, 0, 0], [2, 0, 0], [1, 0, 1], [0, 0, 1]]
    assert_allclose(topic_coherence([[0, 1], [1, 0], [1, 2]], x, measure="umass"), np.log([2 / 4, 2 / 1, 1 / 1]))


def test_a_fit_is_scored_by_its_words_in_any_order_of_columns(rng):
    topics, x = rng.dirichlet(np.ones(8), 2), rng.poisson(0.7, (40, 8))
    info, counts = probdr.Info(np.int32(0), np.int32(0), np.float32(0)), probdr.Counts(x, WORDS)
    model = probdr.LatentDirichletAllocation(2)
    fit = probdr.LatentDirichletAllocationFit(model, info, counts.words, topics, np.ones(2), 1.0, None)
    expected = topic_coherence(np.argsort(-topics), x, n=4)
    assert_allclose(topic_coherence(fit, probdr.Counts(x[:, ::-1], WORDS[::-1]), n=4), expected)


@pytest.mark.parametrize(
    ("topics", "message"),
    [
        ([["a", "z"]], "no column for 'z'"),
        ([["a", "c"]], "holds 'c'"),
        (["ab"], "list of words"),
        ([["a"]], "two words"),
    ],
)
def test_words_that_cannot_be_scored_are_named(topics, message):
    with pytest.raises((TypeError, ValueError), match=message):
        topic_coherence(topics, probdr.Counts([[1, 2, 0]], WORDS[:3]))


def test_amari_distance_runs_from_a_scaled_permutation_to_a_flat_matrix(rng):
    mixing = rng.normal(size=(5, 3))
    unmixing = np.linalg.pinv(mixing)
    assert probdr.metrics.amari_distance(unmixing[::-1] * [[2], [-1], [9]], mixing) < 1e-12
    assert probdr.metrics.amari_distance(np.ones((3, 3)) @ unmixing, mixing) == pytest.approx(1)
    with pytest.raises(ValueError, match="unmixing must be"):
        probdr.metrics.amari_distance(mixing, unmixing)
    with pytest.raises(ValueError, match="no row or column of zeros"):
        probdr.metrics.amari_distance(0 * unmixing, mixing)


def test_trustworthiness_is_scikit_learns(rng):
    x = rng.normal(size=(400, 5))
    expected = manifold.trustworthiness(x, x[:, :2], n_neighbors=7)
    for given in (x, x + 100, probdr.Distances(spatial.distance.pdist(x))):
        assert_allclose(trustworthiness(given, x[:, :2], n_neighbors=7), expected, atol=1e-5)
    with pytest.raises(ValueError, match="less than half"):
        trustworthiness(x, x, n_neighbors=200)


def test_the_procrustes_error_is_scipys_and_ignores_a_rigid_motion(rng):
    z, target = rng.normal(size=(2, 30, 3))
    assert_allclose(procrustes_error(z, target, scale=True) ** 2, spatial.procrustes(target, z)[2], rtol=1e-5)
    moved = target @ np.linalg.qr(z[:3])[0] + 7
    assert procrustes_error(moved, target) < 1e-5
    assert_allclose(procrustes_error(1.5 * moved, target), 0.5, rtol=1e-5)
    with pytest.raises(ValueError, match="same points"):
        procrustes_error(z[1:], target)


def test_ties_in_the_data_do_not_flatter_a_map_of_noise(rng):
    classes = rng.integers(0, 10, 200)
    x, noise = np.eye(10)[classes], rng.normal(size=(200, 2))
    broken_at_random = [manifold.trustworthiness(x + 1e-6 * rng.normal(size=x.shape), noise) for _ in range(20)]
    assert abs(trustworthiness(x, noise) - np.mean(broken_at_random)) < 0.015
    assert trustworthiness(x, 100 * classes[:, None] + noise) == 1
