"""Moving the work that does not depend on a function's argument out of the loops that call it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from probdr._core.stages import part_of, variables


def hoisted(function: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """The same function of arrays like `example`, with whatever depends only on its closure computed now, once.

    XLA leaves such work inside a CPU's loops. The log-factorials of a table of counts, say, cost several times as much
    as the rest of a Poisson likelihood.
    """
    closed: Any = jax.make_jaxpr(function)(example)
    jaxpr = closed.jaxpr
    varying, fixed_part, varying_part = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        if equation.effects or varying.intersection(variables(equation.invars)):
            varying.update(equation.outvars)
            varying_part.append(equation)
        else:
            fixed_part.append(equation)
    read = [atom for equation in varying_part for atom in equation.invars] + list(jaxpr.outvars)
    shared = [variable for variable in variables(read) if variable not in varying]
    known = part_of(jaxpr, list(jaxpr.constvars), shared, fixed_part)(*closed.consts)
    rest = part_of(jaxpr, [*shared, *jaxpr.invars], list(jaxpr.outvars), varying_part)
    return lambda argument: rest(*known, argument)[0]
