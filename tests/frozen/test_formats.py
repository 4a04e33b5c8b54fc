"""A file saved by any release opens whole in this one.

`PYTHONPATH=tests python tests/frozen/test_formats.py` writes the files that are missing for the current format. None
is ever rewritten.
"""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from own_models import NormalFactors
from scipy.spatial.distance import cdist
from support import BUILT_IN_MODELS

import probdr

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("format_*/*.npz"))
MODELS = BUILT_IN_MODELS

X = pd.DataFrame(
    np.sin(np.arange(1, 97) ** 2).reshape(24, 4) + np.arange(24)[:, None] % 3, columns=["a", "é", 3, ("d", 4)]
)
VIEW, LABELS = np.cos(X.to_numpy()[:, :3]), np.array(["cat", "owl", "yak"])[np.arange(24) % 3]
RATINGS = probdr.Ratings(np.repeat(np.arange(24) + 2**40, 4), [*"pqrs"] * 24, X.to_numpy().ravel())


def training(name):
    """The data of the file or the model of this name."""
    if "distances" in name:
        return [probdr.Distances(cdist(X, X, "cityblock"))]
    if "Latent" in name or "Matrix" in name:
        return [RATINGS if "Matrix" in name else (3 * X).abs().round()]
    if "mixed" in name:
        cells = X.assign(a=(3 * X["a"]).abs().round(), é=LABELS, grade=np.arange(24) % 4).mask(
            X.to_numpy()[:, [0] * 5] > 2.9
        )
        return [probdr.Table(cells, covariates=LABELS[np.arange(24) // 8], offset=VIEW[:, 0] / 10)]
    if "views" in name and "moments" not in name:
        return [{"first": X, "second": pd.DataFrame({"label": LABELS, "size": VIEW[:, 0]})}]
    if "CCA" in name:
        return [X, VIEW]
    return [X, LABELS] if any(own in name for own in ("Fisher", "PullPush", "MMC", "NCA", "LMNN")) else [X]


def use(name, obj):
    """Some numbers that depend on all that the object is for."""
    x = training(name)[0]
    if isinstance(obj, dict):
        return [use(name, own) for own in obj["fits"]]
    if isinstance(obj, probdr.Model):
        return jax.tree.leaves(obj)
    if isinstance(obj, probdr.Moments):
        return obj.merge(obj).covariance
    if isinstance(obj, probdr.Neighbors):
        return obj.distances + obj.indices
    if isinstance(obj, probdr.Embedding):
        assert obj.to_frame().index[2] == ("row 1", 0)
        return obj.interval(0.8)
    if isinstance(obj, probdr.Posterior):
        return obj.embed().std if "MDS" in name else obj.embed(x).std
    x = x + 0.1 if x is X else x
    return jax.vmap(lambda fit: fit.transform(x))(obj) if "stack" in name else obj.transform(x)


def samples():
    for cls in MODELS:
        model = cls(2, **{probdr.TSNE: {"perplexity": 5}, probdr.GPLVM: {"n_inducing": 6}}.get(cls, {}))
        yield f"fit-{cls.__name__}", model.fit(*training(cls.__name__), key=0)
    for kind in ("sparse", "hadamard"):
        yield f"fit-RandomProjection-{kind}", probdr.RandomProjection(2, kind=kind).fit(X, key=0)
    for model in (probdr.ClassicalMDS(2), probdr.MDS(2, kind="ordinal"), probdr.LLE(2)):
        yield f"fit-{type(model).__name__}-distances", model.fit(*training("distances"))
    yield "fit-KernelPCA-landmarks", probdr.KernelPCA(2, n_landmarks=8).fit(X)
    yield "neighbors", (near := probdr.Neighbors(X, 10, metric="cosine"))
    yield "fit-Isomap-cosine", probdr.Isomap(2).fit(near)
    yield "fit-stack", jax.vmap(lambda ridge: probdr.CCA(1, ridge=ridge).fit(X, VIEW))(np.array([0.0, 0.5]))
    yield "model", probdr.PPCA(2, standardize=True, prior_scale=0.5)
    for name, y in [("rows", None), ("views", VIEW), ("labels", LABELS)]:
        yield f"moments-{name}", probdr.Moments.from_data(X, y)
    short = {"key": 0, "n_draws": 4, "n_warmup": 10, "n_chains": 2}
    yield "posterior-PPCA-gibbs", probdr.gibbs(probdr.PPCA(2), X.mask(X > 2.9), **short)
    yield "posterior-MatrixFactorization-gibbs", probdr.gibbs(probdr.MatrixFactorization(1), RATINGS, **short)
    mixed = probdr.GeneralizedFactorAnalysis(1, likelihood={"a": "negative_binomial", "grade": "ordinal"})
    yield "posterior-mixed-gibbs", probdr.gibbs(mixed, *training("mixed"), **short)
    yield "posterior-views-gibbs", probdr.gibbs(probdr.GroupFactorAnalysis(2), *training("views"), **short)
    yield "posterior-GPLVM-svi", probdr.svi(probdr.GPLVM(1, n_inducing=6), X.mask(X > 2.9), key=0, n_draws=4)
    yield "posterior-MDS-nuts", probdr.nuts(probdr.MDS(2), X, **short)
    yield "posterior-PCA-bootstrap", probdr.bootstrap(probdr.PCA(1), X, key=0, n_draws=8)
    yield "fit-own", NormalFactors(1, width=2.0).fit(X, key=0)
    yield "posterior-own-nuts", probdr.nuts(NormalFactors(1), X, **short)
    draws = probdr.gibbs(probdr.PPCA(2), X, **short).draws
    signs = probdr.symmetries.SignedPermutation("loadings")
    yield "posterior-PPCA-samples", probdr.Posterior.from_samples(draws.model, draws._parameters, symmetry=signs)
    yield "embedding", probdr.PPCA(2).fit(X).embed(X.rename(index="row {}".format))
    topics = probdr.LatentDirichletAllocation(2).fit(words := training("Latent")[0], key=0)
    yield "embedding-proportions", topics.embed(words.rename(index="row {}".format))
    yield "containers", {"fits": (probdr.PCA(2).fit(X), probdr.PPCA(2).fit(X))}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens_whole_and_gives_its_results(path):
    obj, expected = (
        probdr.load(path, models=[NormalFactors]),
        json.loads(path.with_name("results.json").read_text())[path.stem],
    )
    np.testing.assert_allclose(use(path.stem, obj), expected, atol=1e-3 * np.abs(expected).max())
    with np.load(path) as archive:
        stored = {name: archive[name] for name in archive if name != "header"}
    leaves = jax.tree.leaves(obj)
    assert [
        name for name, own in stored.items() if not any(np.array_equal(own, leaf, equal_nan=True) for leaf in leaves)
    ] == []


def test_there_is_a_file_of_each_kind():
    current = HERE.glob(f"format_{probdr._io.FORMAT_VERSION}/*.npz")
    kinds = {type(probdr.load(path, models=[NormalFactors])).__name__ for path in current}
    others = {"LatentFit", "PPCA", "Moments", "Neighbors", "Posterior", "Embedding", "DirichletRows", "dict"}
    assert kinds == {f"{cls.__name__}Fit" for cls in MODELS} | others
    assert len(MODELS) == 26


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = HERE / f"format_{probdr._io.FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    results = json.loads((folder / "results.json").read_text()) if (folder / "results.json").exists() else {}
    for name, obj in samples():
        if name not in results:
            probdr.save(folder / f"{name}.npz", obj)
            results[name] = np.round(np.array(use(name, obj), float), 6).tolist()
    lines = ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in results.items())
    (folder / "results.json").write_text(f"{{\n{lines}\n}}\n")
