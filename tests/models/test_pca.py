import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.decomposition
from numpy.testing import assert_allclose
from support import assert_close, finite_difference, planted, with_spectrum

import probdr
from probdr import PCA
from probdr._core.stages import equations

NAMES = ["lifecyclesavings", "nutrimouse", "bfi_complete", "oil_flow", "tobamovirus", "penguins_complete", "foetal_ecg"]


@pytest.mark.parametrize("name", [*NAMES, "mnist5k"])
def test_it_gives_the_values_of_prcomp(real_table, from_r, double, name):
    x, reference = real_table(name), from_r[name]
    tol = 1e-9 if double else 1e-4
    for analysis in ["prcomp"] + ["prcomp_scaled"] * ("prcomp_scaled" in reference):
        expected = reference[analysis]
        fit = PCA(len(expected["sdev"]), standardize=analysis != "prcomp").fit(x)
        assert_close(np.sqrt(fit.explained_variance), np.array(expected["sdev"]), tol)
        if "rotation2" in expected:
            axes = np.array(expected["rotation2"]).T
            assert_close(fit.components[:2], axes * np.sign(np.sum(axes * fit.components[:2], 1))[:, None], tol)


@pytest.mark.parametrize("shape", [(60, 6), (12, 40)])
@pytest.mark.parametrize("whiten", [False, True])
def test_it_agrees_with_scikit_learn(rng, shape, whiten):
    x = planted(rng, *shape)
    fit, peer = PCA(2, whiten=whiten).fit(x), sklearn.decomposition.PCA(2, whiten=whiten).fit(x)
    for name in ("mean", "components", "explained_variance", "explained_variance_ratio"):
        assert_close(getattr(fit, name), getattr(peer, name + "_"), 1e-5)
    z = peer.transform(x)
    assert_close((fit.transform(x), fit.inverse_transform(z)), (z, peer.inverse_transform(z)), 1e-5)
    assert_close(fit.info.objective, np.sum((x - peer.inverse_transform(z)) ** 2) / (len(x) - 1), 1e-4)


def test_all_components_reconstruct_standardised_rows(rng):
    x = planted(rng) * [1, 10, 100, 1e-3, 5, 0]
    fit = PCA(6, standardize=True).fit(x)
    assert_close(fit.scale, np.r_[x.std(axis=0, ddof=1)[:5], 1], 1e-6)
    assert_close(fit.inverse_transform(fit.transform(x)), x, 1e-5)


@pytest.mark.parametrize("kind", ["mild", "steep", "singular", "tiny"])
def test_a_streamed_table_is_as_accurate_as_an_svd(rng, kind):
    deviations = np.geomspace(1, 1e-3 if kind == "steep" else 0.3, 8)
    x = rng.normal(size=(600_001, 8)) * deviations @ np.linalg.qr(rng.normal(size=(8, 8)))[0] + 10
    x[:, 6:] = np.c_[x[:, 0], np.ones(len(x))] if kind == "singular" else x[:, 6:]
    x, weights = (x * (1e-24 if kind == "tiny" else 1)).astype("f4"), rng.integers(0, 3, len(x))
    covariance = np.cov(x.T, fweights=weights)
    if kind == "tiny":
        covariance /= np.sqrt(np.outer(*[np.diag(covariance)] * 2))
    fit = PCA(6, standardize=kind == "tiny").fit(x, weights=weights)
    assert_allclose(fit.explained_variance, np.linalg.eigvalsh(covariance)[::-1][:6], rtol=1e-4)


def test_a_big_table_can_be_closed_over_by_jit(rng):
    x = rng.standard_normal((600_001, 8), "f4") * np.arange(1, 9, dtype="f4")
    assert_allclose(jax.jit(lambda: PCA(1).fit(x))().explained_variance, [64], rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2100, 2000), (2000, 2100)])
def test_a_table_that_is_large_both_ways_forms_no_square(rng, shape):
    jaxpr = jax.make_jaxpr(PCA(3).fit)(jax.ShapeDtypeStruct(shape, "f4")).jaxpr
    shapes = {getattr(out.aval, "shape", ()) for equation in equations(jaxpr) for out in equation.outvars}
    assert shape in shapes
    assert not shapes & {(2000, 2000), (2100, 2100)}
    singular = np.linspace(100, 50, 200)
    fit = PCA(3).fit(with_spectrum(rng, *shape, singular)[0] + 5)
    assert_allclose(fit.explained_variance, singular[:3] ** 2 / (shape[0] - 1), rtol=1e-4)


def test_a_large_offset(rng):
    x = rng.normal(size=(1000, 3)) * [3, 2, 1]
    expected = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    assert_allclose(PCA(3).fit((x + 1e4).astype("f4")).explained_variance, expected, atol=1e-3)
    with pytest.warns(probdr.DataWarning, match="erases the spread of columns 0, 1, 2"):
        PCA(3).fit(x + 1e9)
    with jax.enable_x64(True):
        assert_allclose(PCA(3).fit(x + 1e9).explained_variance, expected, atol=1e-3)


def test_a_nearly_null_direction_is_whitened_or_zero(rng, double):
    x = (rng.normal(size=(500, 4)) * [1, 1e-3, 1e-6, 1e-10]) @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    if double:
        fit = PCA(4, whiten=True).fit(x)
    else:
        with pytest.warns(probdr.DataWarning, match="rank 2"):
            fit = PCA(4, whiten=True).fit(x)
    assert_allclose(np.std(fit.transform(x), axis=0, ddof=1), [1, 1, double, double], rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_variances_out_of_range_are_an_error(rng, unit):
    with pytest.raises(ValueError, match="out of the range of float32"):
        PCA(2).fit(unit * planted(rng))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [PCA, probdr.PPCA])
@pytest.mark.parametrize("kind", ["plain", "constant columns", "wide", "standardised", "tied"])
def test_the_gradient_agrees_with_finite_differences(x64, rng, cls, kind):
    x = planted(rng, *((6, 10) if kind == "wide" else (20, 6)))
    if kind == "tied":
        x = with_spectrum(rng, 20, 3, np.sqrt([3, 1, 1]))[0]
    direction, probe = rng.normal(size=(2, *x.shape))
    if kind in ("constant columns", "standardised"):
        x[:, -2:] = 3.0
    if kind == "standardised":  # Standardising jumps as a constant column starts to vary.
        direction[:, -2:] = 0
    model = cls(1 if kind == "tied" else 2, standardize=kind == "standardised")

    def loss(x):
        fit = model.fit(x)
        return jnp.sum(jnp.sin(fit.transform(probe))) + fit.info.objective + fit.explained_variance_ratio[0]

    slope = np.vdot(jax.jit(jax.grad(loss))(x), direction)
    assert_allclose(slope, finite_difference(loss, x, direction), rtol=1e-5)


def test_the_gradient_in_the_weights_holds_at_zero(x64, rng):
    x, weights = planted(rng), np.r_[0.0, np.ones(59)]

    def loss(weights):
        return PCA(2).fit(x, weights=weights).explained_variance.sum()

    step = 1e-7 * np.eye(60)
    expected = [(loss(weights + step[i]) - loss(weights)) / 1e-7 for i in (0, 1)]
    assert_allclose(jax.jit(jax.grad(loss))(weights)[:2], expected, rtol=1e-4)
