"""Coverage for topic models and matrix factorisation."""

import functools
import warnings

import data
import numpy as np

import probdr

BAND = 0.87, 0.93
ENGINES = {"`gibbs`": probdr.gibbs, "`nuts`": probdr.nuts, "`svi`": probdr.svi}


def in_band(*shares):
    return all(BAND[0] <= share <= BAND[1] for share in shares)


def study(label, model, shape, engine, n_datasets, joint):
    """Print one row. Each data set draws its truth from the model's prior."""
    with warnings.catch_warnings(record=True) as caught:
        result = probdr.calibrate(model, shape=shape, key=0, engine=engine, n_datasets=n_datasets, joint=joint)
    unmixed = [str(doubt.message).split()[0] for doubt in caught if doubt.category is probdr.ConvergenceWarning]
    print(
        f"| {label} | {n_datasets} | {result.coverage:.3f} ± {result.standard_error:.3f} "
        f"| {result.new_coverage:.3f} ± {result.new_standard_error:.3f} | {result.volume:.2f} "
        f"| {unmixed[0] if unmixed else 0} |",
        flush=True,
    )
    return in_band(result.coverage, result.new_coverage)


def header(size):
    print(f"\n| Engine | Data sets | Training rows | New rows | {size} | Convergence warnings |\n" + "|---" * 6 + "|")


def topics():
    model = probdr.LatentDirichletAllocation(3, doc_topic_prior=0.3, topic_word_prior=0.1)
    check = functools.partial(study, shape=(60, 30, 40), n_datasets=50, joint=False)
    header("Width")
    passed = [check(label, model, engine=engine) for label, engine in ENGINES.items()]
    check("`fit.embed`", model, engine=lambda model, x, key: model.fit(x, key=key))
    check("`gibbs`, `doc_topic_prior` learned", model.replace(doc_topic_prior=None), engine=probdr.gibbs)
    return all(passed[:2])


def ratings():
    model = probdr.MatrixFactorization(2, prior_scale=1, noise_prior_scale=0.5)
    header("Area")
    passed = study("`gibbs`", model, (60, 40, 900), probdr.gibbs, 200, joint=True)
    study("`svi`", model, (60, 40, 900), probdr.svi, 200, joint=True)
    return passed


def films():
    """Held-out ratings of MovieLens 100K, with k = 10."""
    (train, test), model, passed = data.films(), probdr.MatrixFactorization(10), {}
    print("\n| Engine | Test RMSE | Coverage | Width | Diagnostics |\n" + "|---" * 5 + "|")
    for label in ("`gibbs`", "`svi`"):
        with warnings.catch_warnings(action="ignore", category=probdr.ConvergenceWarning):
            post = ENGINES[label](model, probdr.Ratings(*train), key=0)
        predicted = post.predict(*test[:2])
        low, high = np.array(predicted.interval(0.9))
        error, share = np.sqrt(np.mean((predicted.mean - test[2]) ** 2)), np.mean((low <= test[2]) & (test[2] <= high))
        info = ", ".join(f"{name} {value:.3g}" for name, value in vars(post.info).items() if value is not None)
        print(f"| {label} | {error:.4f} | {share:.3f} | {np.mean(high - low):.2f} | {info} |", flush=True)
        passed[label] = error <= 0.91 and in_band(share)
    return passed["`gibbs`"]
