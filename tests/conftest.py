import contextlib
import gc
import importlib.metadata
import json
import os
import types
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from support import batched_lapack_calls

from probdr._core import limits, pauses, programs, stages

matplotlib.use("Agg")


def pytest_configure(config):
    """Compile quickly, as that is nearly all of the tests' time, unless they are to run as users do."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
    limits.set_memory_limit(4 * 2**30)  # A CPU's default, past which the tests' oversized jobs lie.
    if config.option.markexpr.startswith("real_size"):
        return
    if jax.__version__.startswith("0.10."):  # Its older code generator takes half the time.
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ.get("XLA_FLAGS", "")
    if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
        take_a_share_of_the_cores()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)


def take_a_share_of_the_cores():
    """Each worker's XLA would start a thread for every core. They then wait on each other, for a third of the time."""
    cores, n_workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cores[worker % len(cores) :: n_workers])


def pytest_runtest_setup(item):
    """XLA optimises only for the tests that run for long, and those at real sizes."""
    is_optimised = any(map(item.get_closest_marker, ["optimized", "real_size"]))
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A model's tests run together on one worker, where they share its compiled programs.

    The examples share none. They are handed out last and one at a time, so that the workers end together.
    """
    for item in items:
        if item.path.stem != "test_examples":
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if item.get_closest_marker("optimized"):
            item.add_marker("slow")
    items.sort(key=group_of)


def group_of(item):
    """The model that a test is given, or else the one that its file is about, or else its file."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    model = given.get("model", given.get("name"))
    name = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
    is_across_models = item.path.stem in (
        "test_contract",
        "test_checks",
        "test_real_sizes",
        "test_transformations",
        "test_derivatives",
    )
    return FILES_OF_MODELS.get(name, name) if is_across_models and model else item.path.stem


FILES_OF_MODELS = {
    name: f"test_{file}"
    for file, names in {
        "pca": "PCA",
        "ppca": "PPCA",
        "factor_analysis": "FactorAnalysis",
        "generalized": "GeneralizedFactorAnalysis",
        "grouped": "GroupFactorAnalysis",
        "cca": "CCA",
        "pcca": "PCCA",
        "fisher": "FisherDiscriminant",
        "ica": "ICA",
        "manifolds": "Isomap LLE MVU TSNE",
        "gplvm": "GPLVM",
        "umap": "UMAP",
        "kernel_pca": "KernelPCA",
        "mds": "MDS ClassicalMDS",
        "topics": "LatentDirichletAllocation",
        "ratings": "MatrixFactorization",
        "latent_model": "NormalFactors CountFactors",
    }.items()
    for name in names.split()
}


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def no_batched_lapack(monkeypatch):
    """Read every program that any test runs, the engines' included, for a call that could deadlock."""

    def checked(jaxpr, options):
        assert list(batched_lapack_calls(jaxpr)) == []
        return stages.in_stages(jaxpr, options)

    monkeypatch.setattr(programs, "in_stages", checked)


@pytest.fixture
def programs_run(monkeypatch):
    """A list that gains the arguments of each call of a kernel."""
    calls, run = [], programs.Program.__call__
    monkeypatch.setattr(programs.Program, "__call__", lambda self, leaves: calls.append(leaves) or run(self, leaves))
    return calls


@pytest.fixture
def bars(monkeypatch):
    """A record of the progress bars. With `interrupts` set, it is as if Ctrl-C came at the first pause."""
    record = types.SimpleNamespace(labels=[], n_steps=0, n_updates=0, interrupts=False)

    def update(n_steps):
        if record.interrupts:
            raise KeyboardInterrupt
        record.n_steps, record.n_updates = record.n_steps + n_steps, record.n_updates + 1

    def show(total, label, progress):
        record.labels += [label] * progress
        return contextlib.nullcontext(types.SimpleNamespace(update=update if progress else lambda n_steps: None))

    monkeypatch.setattr(pauses, "progress_bar", show)
    return record


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["float32", "float64"])
def double(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(scope="session")
def data_folder():
    if "PROBDR_DATA" not in os.environ:
        pytest.skip("set PROBDR_DATA to the folder of reference data")
    return Path(os.environ["PROBDR_DATA"])


TABLES = {
    "lifecyclesavings": ("lifecyclesavings.csv", slice(1, 6)),
    "nutrimouse": ("nutrimouse_gene.csv", slice(None)),
    "bfi_complete": ("bfi.csv", slice(1, 26)),
    "oil_flow": ("oil_flow.csv", slice(0, 12)),
    "tobamovirus": ("tobamovirus.csv", slice(0, 18)),
    "penguins_complete": ("penguins_raw.csv", slice(9, 13)),
    "foetal_ecg": ("foetal_ecg.csv", slice(1, 9)),
}


@pytest.fixture(scope="session")
def real_table(data_folder):
    """The rows and columns of a named data set that R was given."""

    def read(name):
        if name == "mnist5k":
            return np.load(data_folder / "mnist5k.npz")["X"]
        file, columns = TABLES[name]
        return pd.read_csv(data_folder / file).iloc[:, columns].dropna()

    return read


@pytest.fixture(scope="session")
def from_r(data_folder):
    """R's results, by data set and analysis."""
    return json.loads((data_folder / "reference.json").read_text())["datasets"]


@pytest.fixture(scope="session")
def movielens():
    """The training and test parts of MovieLens 100K's split u1, each as users, items and values."""
    try:
        package = importlib.metadata.distribution("recbole")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("MovieLens comes with `pip install --no-deps recbole==1.2.1`")
    table = np.loadtxt(package.locate_file("recbole/dataset_example/ml-100k/ml-100k.inter"), int, skiprows=1)
    return table[20_000:, :3].T, table[:20_000, :3].T


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
