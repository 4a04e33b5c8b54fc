import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_identical, planted

import probdr
from probdr._core import stages
from probdr._core.blocks import map_blocks, sum_blocks
from probdr._core.control import converge, iterate
from probdr._core.kernel import kernel
from probdr._core.pauses import showing_steps

HALVES = np.array([0.5, 0.25], "f4")


def shrink(start):
    return iterate(lambda x: (x * HALVES, x.max()), start, max_iter=40, tol=1.0)


def restarts(start):
    def attempt(total):
        return total + shrink(start + total)[1], 100 - total

    return converge(attempt, jnp.zeros(()), max_iter=50, tol=0.0)


def in_blocks(start):
    rows = jnp.arange(101.0)
    return map_blocks(lambda block: block * start[0], rows, 10**6), sum_blocks(jnp.vdot, rows, 10**6)


PROGRAMS = {
    "a loop": lambda x: (shrink(x[0] + 1), 3.0, x),
    "vmap": jax.vmap(shrink),
    "a call": lambda x: jax.jit(shrink)(x[1]),
    "a branch": lambda x: lax.cond(x[0, 0] > 0, lambda: shrink(x[1])[0], lambda: x[0]),
    "an outer loop": lambda x: restarts(x[1]),
    "vmap of an outer loop": jax.vmap(restarts),
    "blocks": lambda x: in_blocks(x[0]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that_pauses_at_every_step_gives_the_result_of_jit(name, monkeypatch, bars):
    monkeypatch.setattr(stages, "_SECONDS_BETWEEN_PAUSES", 0)
    x = np.array([[8, 3], [4096, 1], [2.0**50, 5], [np.nan, 1]], "f4")
    with showing_steps(10, name, progress=True):
        staged = kernel()(lambda x: PROGRAMS[name](x))(x)
    assert bars.n_updates >= 4
    assert (bars.n_steps == 0) == (name == "blocks")
    assert_identical(staged, jax.jit(PROGRAMS[name])(x))


@pytest.mark.parametrize("options", [{"thin": 10**9}, {"n_warmup": 10**9}], ids=str)
def test_ctrl_c_stops_an_endless_sampler_and_leaves_nothing_running(rng, options):
    """Were the loop still running, the last call would wait for it, and the test would time out."""
    x, model = planted(rng), probdr.PPCA(2)
    first, timer = probdr.gibbs(model, x, key=0), threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            probdr.gibbs(model, x, key=0, **options)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert_identical(probdr.gibbs(model, x, key=0), first)
