"""The study of calibration.py for GPLVM."""

import data
import jax
import numpy as np
from mixed_coverage import mean_and_error
from sklearn.metrics import roc_auc_score

import probdr

N_ROWS, WIDTH, NOISE = 200, 10, 0.1


def curves(n_datasets=20):
    """Regions and intervals on random smooth surfaces, and then on the oil flow."""
    rng = np.random.default_rng(0)
    names = "Training rows, after flips and swaps", "The same, after the best affine map", "New rows, after that map"
    names += "New rows of the fitted function", "Hidden cells of training rows", "Hidden cells of new rows"
    shares = np.transpose([_trial(rng, key) for key in range(n_datasets)])
    print("\n| What is covered | Coverage |\n|---|---|")
    print("\n".join(f"| {name} | {mean_and_error(own)} |" for name, own in zip(names, shares, strict=True)))
    return all(0.85 < own.mean() < 0.95 for own in shares[3:]) & _oil_flow(np.random.default_rng(1))


def _hide(rng, x):
    return np.where(rng.random(x.shape) < 0.1, np.nan, x)


def _covered(post, seen, x):
    low, high = np.asarray(post.impute(seen).interval(0.9))
    return np.mean(((low <= x) & (x <= high))[np.isnan(seen)])


def _trial(rng, key):
    """Each column is a draw of a Gaussian process with a length scale of 1.5, by 500 random cosines."""
    z = rng.normal(size=(2 * N_ROWS, 2))
    waves = np.cos(z @ rng.normal(0, 1 / 1.5, (2, 500)) + rng.uniform(0, 2 * np.pi, 500))
    x = waves @ rng.normal(0, (2 / 500) ** 0.5, (500, WIDTH)) + NOISE * rng.normal(size=(len(z), WIDTH))
    (old, new), (old_seen, new_seen), (old_z, new_z) = (np.split(own, 2) for own in (x, _hide(rng, x), z))
    post = probdr.infer(probdr.GPLVM(2), old_seen, key=key, n_draws=10)
    points, fit = post.embed(), post.reference
    shuffle = np.asarray(fit.model._symmetry.between({"coordinates": old_z}, fit._parameters))
    affine = np.linalg.lstsq(np.c_[old_z, np.ones(N_ROWS)], np.asarray(points.mean))[0]
    own_z, own_rows = fit._simulate(jax.random.key(key), N_ROWS)
    pairs = [(points, old_z @ shuffle), (points, old_z @ affine[:2] + affine[2])]
    pairs += [(post.embed(new_seen), new_z @ affine[:2] + affine[2]), (post.embed(_hide(rng, own_rows)), own_z)]
    regions = [np.mean(own.contains(truth)) for own, truth in pairs]
    return *regions, _covered(post, old_seen, old), _covered(post, new_seen, new)


def _oil_flow(rng):
    x, model = data.oil_flow()[0], probdr.GPLVM(2)
    seen = _hide(rng, x)
    post, linear = probdr.infer(model, seen, key=0), probdr.FactorAnalysis(2).fit(seen)
    errors = [np.mean((own - x)[np.isnan(seen)] ** 2) ** 0.5 for own in (post.impute(seen).mean, linear.impute(seen))]
    earlier = probdr.infer(probdr.GPLVM(10), x[:800], key=0)
    scores = model.fit(x[:800]).log_prob(np.r_[x[800:], rng.permuted(x[800:], axis=0)])
    halved = _covered(earlier, np.where(np.arange(12) % 2, x[800:], np.nan), x[800:])
    coverage, area = _covered(post, seen, x), roc_auc_score(np.arange(400) < 200, scores)
    print(
        "\n| Oil flow | Error | FactorAnalysis's | Coverage | AUC | Coverage at k = 10, with every other gauge lost |\n"
        + "|---" * 6
        + "|"
    )
    print(f"| k = 2 | {errors[0]:.3f} | {errors[1]:.3f} | {coverage:.3f} | {area:.3f} | {halved:.3f} |")
    return errors[0] < 0.8 * errors[1] and 0.85 < coverage < 0.95 and area > 0.95
