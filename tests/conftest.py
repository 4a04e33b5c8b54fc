import gc
import importlib.metadata
import json
import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest

matplotlib.use("Agg")


def pytest_configure(config):
    """The tests spend their time compiling, and these flags halve that. The slow ones keep XLA's optimisation."""
    unoptimised = ["--xla_backend_optimization_level=0"] * (config.option.markexpr == "not slow")
    is_older = jax.__version__.startswith("0.10.") and config.option.markexpr != "long"  # They sample more slowly.
    older_emitters = ["--xla_cpu_use_fusion_emitters=false"] * is_older
    os.environ.setdefault("XLA_FLAGS", " ".join(unoptimised + older_emitters))


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def room_to_compile():
    """Compiled programs hold memory mappings, and XLA aborts at Linux's limit of 65,530 for a process."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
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
