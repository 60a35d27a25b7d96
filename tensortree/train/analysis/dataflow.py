"""How a model first uses each of its inputs and parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensortree.backend import MAX_COORDINATE_COUNT
from tensortree.nn.embeddings import record_lookups
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree

# These move or select the values of their operands, and do not compute with them.
_LAYOUT_PRIMITIVES = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "split", "pad", "rev"}
_LAYOUT_PRIMITIVES |= {"concatenate", "select_n", "copy", "stop_gradient", "sharding_constraint"}
_INDEXING_PRIMITIVES = ("gather", "dynamic_slice")  # the same for their first operand
_CALL_PRIMITIVES = ("jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "shard_map")


def find_precision_sensitive_inputs(apply: Callable[[PyTree], PyTree], x: PyTree) -> list[bool]:
    """Return, for each leaf of `x`, whether `apply` uses it other than as an operand of a large matmul.

    A matmul in half precision rounds its operands anyway, so only those inputs lose nothing by a cast.
    """

    def is_large_matmul(equation: core.JaxprEqn | None) -> bool:
        if not equation or equation.primitive.name != "dot_general":
            return bool(equation and equation.primitive.name == "conv_general_dilated")
        (contracted_axes, _), _ = equation.params["dimension_numbers"]
        operands: list[Any] = [operand.aval for operand in equation.invars]
        size = math.prod(operands[0].shape[axis] for axis in contracted_axes)
        return size > MAX_COORDINATE_COUNT and operands[0].dtype == operands[1].dtype

    jaxpr = jax.make_jaxpr(apply)(x).jaxpr
    return [not all(map(is_large_matmul, _find_consumers(jaxpr, variable))) for variable in jaxpr.invars]


def find_integers_used_as_floats(apply: Callable[[PyTree], PyTree], params: PyTree) -> list[str]:
    """Return the paths of the parameters whose every use begins with a conversion to floating point."""

    def converts_to_float(equation: core.JaxprEqn | None) -> bool:
        dtype = equation.params.get("new_dtype") if equation else None
        return bool(dtype is not None and jnp.issubdtype(dtype, jnp.inexact))

    jaxpr = jax.make_jaxpr(apply)(params).jaxpr
    paths = _list_array_paths(params)
    consumers = [list(_find_consumers(jaxpr, variable)) for variable in jaxpr.invars]
    return [
        path
        for path, equations in zip(paths, consumers, strict=True)
        if equations and all(map(converts_to_float, equations))
    ]


def find_exclusive_lookups(
    apply: Callable[[PyTree, PyTree], PyTree], params: PyTree, x: PyTree
) -> dict[str, str]:
    """Return the path of the ids in `x` for each embedding table whose only use is to look them up."""
    id_paths = {}

    def apply_and_record(params: PyTree, x: PyTree) -> PyTree:
        tables, inputs = ({id(leaf): path for path, leaf in flatten(tree).items()} for tree in (params, x))
        with record_lookups() as lookups:
            outputs = apply(params, x)
        for ids, table in lookups:
            if id(ids) in inputs and id(table) in tables:
                id_paths[tables[id(table)]] = inputs[id(ids)]
        return outputs

    jaxpr = jax.make_jaxpr(apply_and_record)(params, x).jaxpr
    operands = [operand for equation in jaxpr.eqns for operand in equation.invars]
    use_counts = Counter(map(id, [*jaxpr.outvars, *operands]))
    paths = _list_array_paths(params)
    variables = dict(zip(paths, jaxpr.invars, strict=False))
    return {path: id_path for path, id_path in id_paths.items() if use_counts[id(variables[path])] == 1}


def is_broadcast_against_rows(jaxpr: core.Jaxpr, targets: Any) -> bool:
    """Return whether `(N,)` or `(N, 1)` targets broadcast against another array to all N x N pairs."""
    row_count = targets.aval.shape[0]
    if row_count == 1 or targets.aval.shape not in ((row_count,), (row_count, 1)):
        return False
    aliases = {id(targets)}
    for equation in _follow_aliases(jaxpr, aliases, follows_unary=True):
        operands: list[Any] = list(equation.invars)
        shapes = {id(operand) in aliases: operand.aval.shape for operand in operands}
        # A column of targets times a row is also how one embeds them.
        primitives = ("sub", "mul") if shapes[True] == (1, row_count) else ("sub",)
        if equation.primitive.name in primitives and set(shapes.values()) == {(1, row_count), (row_count, 1)}:
            return True
    return False


def find_zero_updates(compute_updates: Callable[..., PyTree], *arguments: PyTree) -> frozenset[str]:
    """Return the paths of the results that are zero for all arguments, as under `optax.set_to_zero`."""
    jaxpr, shapes = jax.make_jaxpr(compute_updates, return_shape=True)(*arguments)
    zero_ids: set[int] = set()

    def is_zero(variable: Any) -> bool:
        return not np.any(variable.val) if isinstance(variable, core.Literal) else id(variable) in zero_ids

    for equation in jaxpr.eqns:
        is_linear = equation.primitive.name in ("broadcast_in_dim", "convert_element_type", "neg", "mul")
        if is_linear and any(map(is_zero, equation.invars)):
            zero_ids.add(id(equation.outvars[0]))
    paths = _list_array_paths(shapes)
    return frozenset(path for path, result in zip(paths, jaxpr.jaxpr.outvars, strict=True) if is_zero(result))


def _list_array_paths(tree: PyTree) -> list[str]:
    """Return the paths of the leaves in the order of their jaxpr variables."""
    return [path for path, leaf in flatten(tree).items() if leaf is not None]


def _find_consumers(jaxpr: core.Jaxpr, variable: object) -> Iterator[core.JaxprEqn | None]:
    """Yield the equations that first compute with the values of `variable`, and None if they are returned."""
    aliases = {id(variable)}
    yield from _follow_aliases(jaxpr, aliases)
    yield from (None for result in jaxpr.outvars if id(result) in aliases)


def _follow_aliases(
    jaxpr: core.Jaxpr, aliases: set[int], follows_unary: bool = False
) -> Iterator[core.JaxprEqn]:
    """Add to `aliases` the results of layout operations, or of any with only scalars as other operands."""
    for equation in jaxpr.eqns:
        is_alias = [id(operand) in aliases for operand in equation.invars]
        if not any(is_alias):
            continue
        name, inner = equation.primitive.name, next(core.jaxprs_in_params(equation.params), None)
        is_indexed = name in _INDEXING_PRIMITIVES and not any(is_alias[1:])
        operands: list[Any] = list(equation.invars)
        is_unary = all(
            flag or not operand.aval.shape for flag, operand in zip(is_alias, operands, strict=True)
        )
        if name in _LAYOUT_PRIMITIVES or is_indexed or (follows_unary and is_unary and not inner):
            aliases.update(map(id, equation.outvars))
        elif name in _CALL_PRIMITIVES and inner:
            inner_aliases = {
                id(operand) for operand, flag in zip(inner.invars, is_alias, strict=True) if flag
            }
            # Calls can share one inner jaxpr, so its variables are aliases only during this call.
            outer_aliases = set(aliases)
            aliases |= inner_aliases
            yield from _follow_aliases(inner, aliases, follows_unary)
            results = zip(equation.outvars, inner.outvars, strict=True)
            outer_aliases.update(id(outer) for outer, result in results if id(result) in aliases)
            aliases.clear()
            aliases |= outer_aliases
        else:
            yield equation
