import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probdr._core import kernel, programs


@kernel.kernel()
def double(x):
    return 2 * x


def n_alive():
    return len(jax.devices()[0].client.live_executables())


@pytest.fixture
def small_cache(monkeypatch):
    """One of its own, with room for three of the smallest programs."""
    monkeypatch.setattr(programs.CACHE, "programs", type(programs.CACHE.programs)())
    monkeypatch.setattr(programs, "MAX_EQUATIONS", 70)
    monkeypatch.setattr(programs, "WORKING_SET", 1)


def test_only_the_most_recently_used_programs_are_kept_and_the_users_are_left_alone(small_cache, compilations):
    theirs = jax.jit(jnp.cos)
    theirs(np.ones(3))
    before = n_alive()
    for n in range(2, 12):
        assert np.asarray(double(np.ones(n))).tolist() == [2] * n
        double(np.ones(1))
    assert n_alive() <= before + 3
    compilations.clear()
    theirs(np.ones(3)), double(np.ones(1)), double(np.ones(11))
    assert compilations == []
    double(np.ones(2))
    assert len(compilations) == 1


def test_a_few_large_programs_that_take_turns_are_all_kept(small_cache, monkeypatch, compilations):
    monkeypatch.setattr(programs, "WORKING_SET", 5)
    for n in [*range(1, 6)] * 2:
        double(np.ones(n))
    assert len(compilations) == 5


def test_each_size_of_a_users_vmap_counts(small_cache):
    before = n_alive()
    for n in range(1, 12):
        jax.vmap(double)(np.ones((n, 2)))
        double(np.ones(1))
    assert n_alive() <= before + 3


def test_a_kernel_that_is_only_traced_is_dropped_too(small_cache, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 4)
    for n in range(1, 12):
        jax.eval_shape(double, np.ones(n))
    assert len(programs.CACHE.programs) == 4


def test_each_default_device_has_a_program_of_its_own(small_cache):
    """A program keeps the block sizes and compiler options of the device that it was traced for."""
    double(np.ones(3))
    with jax.default_device("cpu"):
        assert [own.platform for own in double(np.ones(3)).devices()] == ["cpu"]
    assert len(programs.CACHE.programs) == 2
