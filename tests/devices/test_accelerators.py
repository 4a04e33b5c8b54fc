"""What can be read of an accelerator's programs without one: nothing here runs on a GPU."""

import re
import types

import jax
import numpy as np
import pytest
from scipy import stats
from support import assert_close, in_classes, parameters, planted, punch

import probdr
from probdr._core import limits, platform, programs
from probdr._core.stages import equations
from probdr._linalg.distances import nearest_neighbors
from probdr._models.framework.proportions import DirichletRows


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """Sizes follow a card of 80 GiB, though the programs still run on the CPU."""
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 80 * 2**30})
    for module in (platform, limits):
        monkeypatch.setattr(module, "default_device", lambda: card)
    monkeypatch.setattr(limits, "_chosen", None)
    monkeypatch.setattr(programs.CACHE, "programs", type(programs.CACHE.programs)())


def for_cuda(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, "f4") for shape in shapes)
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_a_stack_of_wide_tables_has_no_loop_over_its_rows_or_tables_and_no_long_svd():
    text = for_cuda(jax.vmap(probdr.PCA(3).fit), (1000, 20, 2500))
    assert "stablehlo.while" not in text
    svds = re.findall(r"custom_call @cu\w*gesvd.*? : \(tensor<([\dx]+)xf32>", text)
    assert set(svds) == {"1000x3x3", "1000x20x20"}


def test_a_neighbour_search_takes_few_large_blocks(as_if_on_a_gpu):
    rows = jax.ShapeDtypeStruct((100_000, 50), "f4")
    jaxpr = jax.make_jaxpr(lambda x: nearest_neighbors(x, x, 10))(rows).jaxpr
    assert max(own.params["length"] for own in equations(jaxpr) if own.primitive.name == "scan") < 200


def test_the_memory_limit_follows_the_device(as_if_on_a_gpu):
    assert probdr.set_memory_limit(2**30) == 20 * 2**30


def test_class_sums_need_no_scatter_and_are_the_same(rng, request):
    x, y = in_classes(rng)
    model, labels = probdr.FisherDiscriminant(2), probdr.Labels(y)
    expected = model.fit(x, labels)
    request.getfixturevalue("as_if_on_a_gpu")
    assert "scatter" not in for_cuda(lambda x: probdr.Moments.from_data(x, labels), x.shape)
    assert_close(parameters(model.fit(x, labels)), parameters(expected), 1e-4)


def test_traced_intervals_of_proportions_call_no_host_and_are_scipys():
    concentration = np.array([[0.3, 2.0, 40.0], [5.0, 5.0, 1.0]], "f4")

    def interval(concentration):
        return DirichletRows.of(concentration).interval(0.8)

    assert "callback" not in for_cuda(interval, concentration.shape)
    expected = stats.beta.interval(0.8, concentration, concentration.sum(axis=1, keepdims=True) - concentration)
    np.testing.assert_allclose(jax.jit(interval)(concentration), expected, rtol=1e-3)


@pytest.mark.parametrize("shape", [(600_001, 8), (2000, 6)], ids=["streamed", "with gaps"])
def test_rows_on_a_device_never_come_back_from_the_host(rng, programs_run, shape):
    x = planted(rng, *shape).astype("f4")
    x = punch(rng, x) if len(x) < 10**4 else x
    table = jax.device_put(x)
    fit = probdr.PPCA(2).fit(table)
    fit.transform(table)
    from_host = [leaf for leaves in programs_run for leaf in leaves if isinstance(leaf, np.ndarray)]
    assert not [leaf.shape for leaf in from_host if leaf.ndim == 2 and len(leaf) > 100]
    assert_close(parameters(fit), parameters(probdr.PPCA(2).fit(x)), 1e-4)
