import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from probdr._core.variates import STEP_NOISE, bartlett_factor, bartlett_noise, inverse_gaussian_step, log_gamma

N = 20_000


@pytest.mark.parametrize("n", [3, 10, 10**7])
def test_the_bartlett_factor_gives_a_wishart(rng, n):
    factors = jax.jit(jax.vmap(bartlett_factor, (0, None)))(rng.normal(size=(N, *bartlett_noise(3))), n)
    factors = np.asarray(factors, float)
    assert stats.kstest(np.sum((factors @ [0.6, 0, 0.8]) ** 2, axis=1), stats.chi2(n).cdf).pvalue > 1e-3
    assert stats.kstest(factors[:, 2, 2] ** 2, stats.chi2(n - 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("power", "a", "b"), [(10, 30.0, 20.0), (0, 0.5, 0.5), (-5, 1.0, 0.3), (-60, 1.0, 20.0)])
def test_steps_from_far_out_reach_the_generalised_inverse_gaussian(rng, power, a, b):
    noise = rng.normal(size=(40, STEP_NOISE, 4000))
    draws = jax.lax.scan(lambda t, e: (inverse_gaussian_step(e, t, power, a, b), None), jnp.full(4000, 100.0), noise)[0]
    target = stats.geninvgauss(power / 2, np.sqrt(a * b), scale=np.sqrt(b / a))
    assert stats.ks_2samp(draws, target.rvs(N, random_state=rng)).pvalue > 1e-3


@pytest.mark.parametrize("shape", [0.01, 1.0, 3e5])
def test_log_gamma_has_its_distribution(shape):
    logs = jax.jit(log_gamma)(jax.random.key(0), np.full(100_000, shape))
    assert stats.kstest(np.asarray(logs, float), stats.loggamma(shape).cdf).pvalue > 1e-3
