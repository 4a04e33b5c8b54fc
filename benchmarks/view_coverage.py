"""The studies of calibration.py for GroupFactorAnalysis."""

import runpy
import types
from pathlib import Path

import numpy as np
from mixed_coverage import mean_and_error, quiet_infer
from scipy.linalg import orthogonal_procrustes
from sparse_coverage import in_band

import probdr

planted = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests" / "planted_views.py")))
BOUND, N_ROWS = 15, 150
DESIGNS = "complete", "a fifth missing", "third view absent from a third", "binary and count views"


def spoiled(design, rng, views, loadings, z):
    """The model, and the views as this design leaves them."""
    model = probdr.GroupFactorAnalysis(BOUND)
    if design == DESIGNS[3]:
        return model.replace(likelihood={"c": "poisson"}), planted.with_discrete(rng, views, loadings, z)
    if design == DESIGNS[1]:
        return model, planted.with_gaps(rng, views)
    return model, planted.without_third(views) if design == DESIGNS[2] else views


def ranks(n_datasets=100):
    """How often `fit` finds the planted factors."""
    found, model = {}, probdr.GroupFactorAnalysis(BOUND)
    for design in DESIGNS:
        rng, found[f"Six factors, {design}"] = np.random.default_rng(1), []
        for views, loadings, _, z in (planted.plant(rng) for _ in range(n_datasets)):
            own, views = spoiled(design, rng, views, loadings, z)
            found[f"Six factors, {design}"].append(planted.has_pattern(own.fit(views)))
    noise = ({name: rng.normal(size=(N_ROWS, d)) for name, d in planted.WIDTHS.items()} for _ in range(n_datasets))
    found["Three views of noise"] = [model.fit(views).n_active == 0 for views in noise]
    for rank in (0, 1, 3, 8):
        tables = (planted.plant(rng, N_ROWS, {"x": 30}, np.ones((1, rank)))[0] for _ in range(n_datasets))
        found[f"One table of 30 columns, rank {rank}"] = [model.fit(own).n_active == rank for own in tables]
    print(f"\n| Planted | Right, of {n_datasets} |\n|---|---|")
    print("\n".join(f"| {name} | {sum(own)} |" for name, own in found.items()))
    return all(np.mean(own) >= 0.9 for own in found.values())


def groups():
    """Regions of the six active factors, intervals of their shares of variance, and predictions of an absent view."""
    print("\n| Views | Training rows | New rows | Shares | Absent view | Volume | Warned |\n" + "|---" * 7 + "|")
    passed = []
    for design, n_datasets in zip(DESIGNS, (24, 24, 24, 12), strict=True):  # Discrete views take five times as long.
        rng = np.random.default_rng(2)
        *shares, volumes, doubts = np.transpose([_trial(design, rng, key) for key in range(n_datasets)])
        cells = design, *map(mean_and_error, shares), f"{volumes.mean():.1e}", f"{doubts.sum():.0f} of {n_datasets}"
        print(f"| {' | '.join(cells)} |", flush=True)
        passed.append(in_band(*np.mean(shares, axis=1)[[0, 1, 3] if design != DESIGNS[3] else [0, 1]]))
    return all(passed)


def _trial(design, rng, key):
    """The volume is relative to that of the prior's region."""
    whole, loadings, noise, z = planted.plant(rng, 2 * N_ROWS)
    model, both = spoiled(design, rng, whole, loadings, z)
    training, new = ({name: own[part] for name, own in both.items()} for part in np.s_[:N_ROWS, N_ROWS:])
    post, doubt = quiet_infer(model, training, key)
    if design == DESIGNS[3]:
        loadings, whole = loadings | {"c": loadings["c"] / 2}, both
        noise |= {"b": np.pi / 3**0.5, "c": 1.0}
    truth = {name: own / np.hypot(np.linalg.norm(own, axis=1), noise[name])[:, None] for name, own in loadings.items()}
    turn = _turn(np.vstack(list(truth.values())), post.reference)
    coverages = []
    for rows, coordinates in [(new, z[N_ROWS:]), (training, z[:N_ROWS])]:
        points = post.embed(rows)
        points = probdr.Embedding(points.mean[:, :6], points.cov[:, :6, :6], points.kind)
        coverages.insert(0, np.mean(points.contains(coordinates @ turn)))
    shares = np.array([np.mean((own @ turn) ** 2, axis=0) for own in truth.values()])
    low, high = (np.asarray(own)[:, :6] for own in post.interval("explained_variance_ratio"))
    coverages.append(np.mean(((low <= shares) & (shares <= high))[shares > 0]))
    low, high = post.impute({"a": new["a"], "b": new["b"]})["c"].interval()
    coverages.append(np.mean((low <= whole["c"][N_ROWS:]) & (whole["c"][N_ROWS:] <= high)))
    return *coverages, np.mean(np.sqrt(np.linalg.det(np.asarray(points.cov, float)))), doubt


def _turn(truth, fit):
    """The map of the true z to the fit's, from the standardised loadings alone: a rotation within each true pattern."""
    target, turn = np.vstack(list(fit.standardized_loadings.values()))[:, :6], np.zeros((6, 6))
    found = np.asarray(fit.explained_variance_ratio)[:, :6] > 0.01
    for pattern in np.unique(planted.PATTERN, axis=1).T:
        ours, theirs = (np.flatnonzero(np.all(pattern == own.T, axis=1)) for own in (planted.PATTERN, found))
        if len(ours) == len(theirs):  # Otherwise the fit has missed the pattern, and its regions miss the truth.
            turn[np.ix_(ours, theirs)] = orthogonal_procrustes(truth[:, ours], target[:, theirs])[0]
    return turn
