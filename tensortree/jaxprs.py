"""Traversal of nested jaxprs."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

type Jaxpr = Any  # open or closed; JAX exports no one type for both


def iterate_equations(jaxpr: Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation of `jaxpr`, including those of nested jaxprs."""
    yield from jaxpr.eqns
    for equation in jaxpr.eqns:
        for inner in core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def iterate_result_shapes(jaxpr: Jaxpr) -> Iterator[tuple[int, ...]]:
    """Yield the shape of every result of every equation in `jaxpr`."""
    for equation in iterate_equations(jaxpr):
        for variable in equation.outvars:
            yield getattr(variable.aval, "shape", ())
