import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, batched_lapack_calls, finite_difference

import probdr
from probdr._linalg import dense, lapack, lowrank


def positive_definite(a):
    return a.T @ a + np.eye(a.shape[1])


def signed_squares(u, values, v):
    """What no choice of signs changes."""
    return u**2, values, v**2


# Each is a function of a (7, 4) matrix, by probdr and by NumPy.
ROUTINES = {
    "qr": (lapack.qr, np.linalg.qr),
    "invert_upper": (lambda a: lapack.invert_upper(jnp.triu(a[:4])), lambda a: np.linalg.inv(np.triu(a[:4]))),
    "cholesky": (lambda a: lapack.cholesky(positive_definite(a)), lambda a: np.linalg.cholesky(positive_definite(a)).T),
    "eigh": tuple(
        lambda a, eigh=eigh: [own**2 for own in eigh(positive_definite(a))] for eigh in (lapack.eigh, np.linalg.eigh)
    ),
    "tall svd": (
        lambda a: signed_squares(*lapack.svd(a)),
        lambda a: signed_squares(*(own.T if i == 2 else own for i, own in enumerate(np.linalg.svd(a, False)))),
    ),
    "wide svd": (
        lambda a: signed_squares(*lapack.svd(a.T)),
        lambda a: signed_squares(*(own.T if i == 2 else own for i, own in enumerate(np.linalg.svd(a.T, False)))),
    ),
    "singular_values": (lapack.singular_values, np.linalg.svdvals),
    "pseudoinverse": (lapack.pseudoinverse, np.linalg.pinv),
}


@pytest.mark.parametrize("name", ROUTINES)
def test_values_and_gradients_are_numpys_under_two_vmaps_and_no_call_is_batched(rng, x64, name):
    (ours, theirs), (stack, directions) = ROUTINES[name], rng.normal(size=(2, 2, 3, 7, 4))

    def scalar(routine, a):
        return sum(
            (leaf * np.cos(np.arange(leaf.size)).reshape(leaf.shape)).sum() for leaf in jax.tree.leaves(routine(a))
        )

    mapped = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(lambda a: scalar(ours, a))))).trace(stack)
    assert list(batched_lapack_calls(mapped.jaxpr)) == []
    values, slopes = map(np.asarray, mapped.lower().compile()(stack))
    for i in np.ndindex(2, 3):
        assert_close(values[i], scalar(theirs, stack[i]), 1e-10)
        expected = finite_difference(lambda a: scalar(theirs, a), stack[i], directions[i])
        assert_close(np.vdot(slopes[i], directions[i]), expected, 1e-5)


def test_a_batched_call_would_be_seen():
    assert list(batched_lapack_calls(jax.make_jaxpr(jax.vmap(jnp.linalg.qr))(np.ones((2, 3, 3))).jaxpr)) == ["qr"]


def test_two_large_batches_of_fits_in_one_program_both_end(rng):
    """With batched LAPACK calls, jaxlib 0.10 hangs here on two cores."""
    tables = rng.standard_normal((2, 5000, 12, 10), "f4")
    top = jax.vmap(lambda x: probdr.PCA(1).fit(x).explained_variance[0])
    centred, both = tables - tables.mean(axis=2, keepdims=True), jax.jit(lambda a, b: jnp.stack([top(a), top(b)]))
    for _ in range(5):
        found = jax.block_until_ready(both(*tables))
    assert_close(found, np.linalg.svdvals(centred)[..., 0] ** 2 / 11, 1e-4)


@pytest.mark.parametrize("spread", [1, 1e4], ids=["by the normal equations", "by QR"])
def test_a_large_design_is_conditioned_accurately_whatever_its_condition(rng, spread):
    design = rng.normal(size=(2100, 4)) * [spread, 1, 1, 1] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    design, targets = design.astype("f4"), rng.standard_normal((3, 2100), "f4")
    latent, covariance = (
        jax.jit(lowrank.condition)(design, targets),
        np.linalg.inv(positive_definite(design.astype(float))),
    )
    tol = 30 * spread * np.finfo("f4").eps  # The normal equations would err by the square of the spread.
    assert_close(latent.mean, targets @ design.astype(float) @ covariance, tol)
    assert_close(latent.covariance[0], covariance, tol)


def test_the_inverse_root_of_a_large_matrix_is_right_and_stays_finite_if_it_is_singular(rng):
    a, invert = rng.normal(size=(200, 40)), jax.jit(dense.inverse_root)
    root = np.asarray(invert(a.T @ a))
    assert_close(root.T @ root, np.linalg.inv(a.T @ a), 1e-5)
    a[:, -1] = a[:, 0]
    assert np.isfinite(invert(a.T @ a)).all()
