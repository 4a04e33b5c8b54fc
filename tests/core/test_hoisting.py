import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from support import assert_close

from probdr._core.hoisting import hoisted
from probdr._core.stages import equations


def test_work_on_the_closure_leaves_the_loop_and_the_results_stay(rng):
    def ascend(counts, prepare):
        function = prepare(lambda logs: jnp.sum(counts * logs - jnp.exp(logs) - gammaln(counts + 1)), counts)
        return jax.lax.scan(
            lambda logs, _: (logs + 0.1 * jax.grad(function)(logs), function(logs)), 0 * counts, length=5
        )

    def in_the_loop(prepare):
        loop = jax.make_jaxpr(lambda counts: ascend(counts, prepare))(counts).eqns[-1]
        return {equation.primitive.name for equation in equations(loop.params["jaxpr"])}

    counts, plain = rng.poisson(3, 4).astype(np.float32), lambda function, _: function
    assert "lgamma" in in_the_loop(plain)
    assert "lgamma" not in in_the_loop(hoisted)
    assert_close(jax.jit(ascend, static_argnums=1)(counts, hoisted), ascend(jnp.asarray(counts), plain), 1e-6)
