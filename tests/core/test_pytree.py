import jax
import jax.numpy as jnp
import pytest

from probdr._core.pytree import Struct, static


class Doubler(Struct):
    value: float
    label: str = static(default="")

    def __post_init__(self):
        if self.value < 0:
            raise ValueError("negative")

    def apply(self):
        return 2 * self.value


def test_classes_with_the_same_fields_run_their_own_code():
    def make(factor):
        return type("Same", (Struct,), {"__annotations__": {"value": float}, "apply": lambda s: factor * s.value})

    apply = jax.jit(lambda obj: obj.apply())
    assert [apply(make(factor)(1.0)) for factor in range(20)] == list(range(20))


def test_validation_runs_on_replace_but_not_on_tracers():
    assert jax.jit(Doubler.apply)(Doubler(2.0)) == 4
    assert jax.tree.map(jnp.negative, Doubler(2.0, "kept")).label == "kept"
    with pytest.raises(ValueError, match="negative"):
        Doubler(2.0).replace(value=-1.0)
    with pytest.raises(TypeError, match="no field 'valu'"):
        Doubler(2.0).replace(valu=1.0)
