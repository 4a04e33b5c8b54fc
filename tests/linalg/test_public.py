"""`probdr.linalg`, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist
from support import assert_close, batched_lapack_calls, finite_difference, punch

from probdr import linalg
from probdr._linalg import lapack, stacks

GAPS = np.arange(28).reshape(7, 4) % 3 == 0


def top_two(matrix):
    values, vectors = (own[..., :-3:-1] for own in np.linalg.eigh(matrix))
    return values, vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), [0, 1]])


def by_regression(loadings, variances, x):
    means, covariances = [], []
    for row in x:
        seen = ~np.isnan(row)
        gain = np.linalg.solve((loadings @ loadings.T + np.diag(variances))[np.ix_(seen, seen)], loadings[seen]).T
        means.append(gain @ row[seen])
        covariances.append(np.eye(loadings.shape[1]) - gain @ loadings[seen])
    return np.array(means), np.array(covariances)


# Each is a function of a (7, 4) matrix: the arguments that it makes, and probdr's routine and a peer's.
ROUTINES = {
    "top_eigenpairs": (lambda a: [a[:4] + a[:4].T - 3 * np.eye(4)], lambda a: linalg.top_eigenpairs(a, 2), top_two),
    "whitening": (lambda a: [a.T @ a], linalg.whitening, lambda a: np.linalg.inv(scipy.linalg.sqrtm(a))),
    "procrustes": (
        lambda a: [a[:, :2], a[:, 2:]],
        linalg.procrustes,
        lambda *a: scipy.linalg.orthogonal_procrustes(*a)[0],
    ),
    "latent_posterior": (
        lambda a: [a[:2].T, 0.1 + a[2] ** 2, a + np.where(GAPS, np.nan, 0)],
        linalg.latent_posterior,
        by_regression,
    ),
    "pairwise_distances": (lambda a: [a[:3], a[3:]], linalg.pairwise_distances, cdist),
}


@pytest.mark.parametrize("name", ROUTINES)
def test_an_ordinary_call_agrees_with_the_peer(rng, name):
    arguments, ours, theirs = ROUTINES[name]
    given = arguments(rng.normal(size=(7, 4)))
    assert_close(ours(*given), theirs(*given), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTINES)
def test_batched_values_and_gradients_are_the_peers_and_a_bad_member_spoils_only_itself(rng, x64, name):
    (arguments, ours, theirs), (stack, directions) = ROUTINES[name], rng.normal(size=(2, 3, 7, 4))
    stack[2, 1, 1] = np.inf

    def scalar(routine, a):
        leaves = jax.tree.leaves(routine(*arguments(a)))
        return sum((leaf * np.cos(np.arange(leaf.size)).reshape(leaf.shape)).sum() for leaf in leaves)

    traced = jax.jit(jax.vmap(jax.value_and_grad(lambda a: scalar(ours, a)))).trace(stack)
    assert list(batched_lapack_calls(traced.jaxpr)) == []
    values, slopes = traced.lower().compile()(stack)
    assert not np.isfinite(values[2])
    for a, direction, value, slope in zip(stack[:2], directions, values, slopes, strict=False):
        assert_close(value, scalar(theirs, a), 1e-10)
        assert_close(np.vdot(slope, direction), finite_difference(lambda a: scalar(theirs, a), a, direction), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spectrum", [[5, 3, 1, 1, 1], [1, 0, -2, -2, -2], [5, 3] + [1] * 398], ids=["ties", "zero", "large"]
)
def test_the_top_eigenpairs_have_their_gradient_when_the_discarded_ones_tie(rng, x64, spectrum):
    axes, change = np.linalg.qr(rng.normal(size=(len(spectrum),) * 2))[0], rng.normal(size=(len(spectrum),) * 2)
    matrix, weights = axes * spectrum @ axes.T, rng.normal(size=(len(spectrum), 2))

    def scalar(values, vectors):
        return values.sum() + (weights * vectors).sum()

    assert_close(linalg.top_eigenpairs(matrix, 2), top_two(matrix), 1e-8)
    slope = jax.grad(lambda a: scalar(*linalg.top_eigenpairs(a, 2)))(matrix)
    expected = finite_difference(lambda a: scalar(*top_two(a)), matrix, change + change.T)
    assert_close(np.vdot(slope, change + change.T), expected, 1e-5)


@pytest.mark.slow
def test_ties_and_equal_rows_leave_the_other_gradients_right(rng):
    change, identity = rng.normal(size=(3, 3)).astype("f4"), np.eye(3, dtype="f4")
    assert_close(jax.jvp(linalg.whitening, (identity,), (change + change.T,))[1], -(change + change.T) / 2, 1e-5)
    assert_close(
        jax.jvp(lambda b: linalg.procrustes(identity, b), (identity,), (change,))[1], (change - change.T) / 2, 1e-5
    )
    assert np.isfinite(jax.grad(lambda a: linalg.pairwise_distances(a, a).sum())(change)).all()


@pytest.mark.slow
def test_small_eigenvalues_beside_a_huge_one_keep_their_gradient_and_a_tie_at_the_cut_has_none(rng):
    slope = jax.jit(jax.grad(lambda a: linalg.top_eigenpairs(a, 3)[1][2, 1]))
    assert_close(slope(np.diag([1e5, 1.5, 1, 0.1]))[1, 2], 1.0, 1e-5)  # Half of the inverse gap, as a is symmetrised.
    axes = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    assert np.isnan(slope(axes * [4, 3, 2, 2] @ axes.T)).all()


def test_units_offsets_and_the_order_of_named_columns_do_not_matter(rng):
    a, b = rng.normal(size=(3, 4)), rng.normal(size=(4, 4))
    for unit in (1e-30, 1e30):
        assert_close(linalg.pairwise_distances(unit * a, unit * b), unit * cdist(a, b), 1e-6)
    far = [(own + 1e4).astype("f4") for own in (a, b)]
    assert_close(linalg.pairwise_distances(*far), cdist(*far), 1e-6)
    named = pd.DataFrame(a, columns=list("pqrs")), pd.DataFrame(b, columns=list("pqrs"))[list("srpq")]
    assert_close(linalg.pairwise_distances(*named), cdist(a, b), 1e-6)
    assert linalg.pairwise_distances([[1e25], [0], [1]], [[0], [2]])[1:].tolist() == [[0, 2], [1, 1]]
    by_name = linalg.latent_posterior(pd.DataFrame(b[:, :2], index=list("pqrs")), 0.5, named[0][list("srpq")])
    assert_close(by_name, by_regression(b[:, :2], np.full(4, 0.5), a), 1e-5)
    x = np.vstack([punch(rng, a), np.full(4, np.nan)])
    assert_close(linalg.latent_posterior(b[:, :2], 0.5, x), by_regression(b[:, :2], np.full(4, 0.5), x), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.top_eigenpairs([[1000, 5], [-5, 1]], 1), "a is not symmetric"),
        (lambda: linalg.top_eigenpairs(np.eye(2), 3), "only 2 eigenvalues"),
        (lambda: linalg.top_eigenpairs(np.ones((3, 2, 2)), 1), r"jax\.vmap"),
        (lambda: linalg.whitening(np.ones((2, 3))), "must be square"),
        (lambda: linalg.whitening([[1, 0.1], [0.1, 0.01]]), "not positive definite"),
        (lambda: linalg.procrustes(np.eye(2), [[1, 0], [np.nan, 1]]), "b is not finite in row 1, column 0"),
        (lambda: linalg.procrustes(np.eye(2), np.eye(3)), "same shape"),
        (lambda: linalg.latent_posterior(np.eye(2), 0.0, np.eye(2)), "noise_variance must be positive"),
        (lambda: linalg.latent_posterior(np.eye(2), np.ones(3), np.eye(2)), r"shape \(2,\)"),
        (lambda: linalg.latent_posterior(np.eye(2), 1.0, np.eye(3)), "x has 3 columns"),
        (lambda: linalg.pairwise_distances(np.eye(2), np.eye(3)), "Expected 2 columns"),
        (lambda: linalg.pairwise_distances(*np.zeros((2, 10**5, 1))), "memory limit"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 3, 5])
def test_a_stack_of_stacks_of_tiny_matrices_is_factorised_as_lapack_would(rng, k):
    tall = rng.standard_normal((32, 16, 9, k), "f4") * np.geomspace(1e-25, 1e25, 16, dtype="f4")[:, None, None]
    square = rng.standard_normal((32, 16, k, k), "f4")
    square[0, 0], square[0, 1], square[0, 2, :, -1], square[0, 3, 0, 0] = 0, np.eye(k), 0, np.nan
    assert stacks.is_worthwhile(tall.shape)

    @jax.jit
    @jax.vmap
    @jax.vmap
    def factorise(tall, square):
        q, r = lapack.qr(tall)
        return q, lapack.invert_upper(r), lapack.polar(square)

    (q, inverse, turn), (expected, r) = factorise(tall, square), np.linalg.qr(tall.astype(float))
    assert_close(q, expected, 1e-5)
    assert_close(inverse @ jnp.asarray(r), np.broadcast_to(np.eye(k), r.shape), 1e-4)
    assert np.isnan(turn[0, 3]).all()
    turn, square = (np.delete(np.reshape(own, (-1, k, k)), 3, axis=0) for own in (turn, square))
    assert_close(turn.mT @ turn, np.broadcast_to(np.eye(k), turn.shape), 1e-5)
    assert_close(np.sum(turn * square, axis=(1, 2)), np.linalg.svdvals(square).sum(axis=1), 1e-5)
