"""Running a model up to its output projection, so that the loss can compute the logits in chunks.

The projection is found in the model's jaxpr. That covers a `Dense`, a tied embedding and another library's
module alike, with no cooperation from the model.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensortree.objectives.objective import LinearHead
from tensortree.tree.leaves import PyTree

MIN_FUSED_LOGITS = 2**22  # fewer take little memory, and are faster to compute at once
MIN_FUSED_CLASSES = 256


class _ProjectionMatch(NamedTuple):
    """A product, or a call that contains it, and the biases that are added to its result."""

    equation: Any
    biases: list[Any]
    class_axis: int  # in the product's result
    inner: "_ProjectionMatch | None" = None


def may_have_large_head(params: PyTree, labels: jax.Array) -> bool:
    """Return whether any parameter is wide enough to give `labels` logits worth computing in chunks."""
    max_class_count = max((size for leaf in jax.tree.leaves(params) for size in np.shape(leaf)), default=0)
    return labels.size * max_class_count >= MIN_FUSED_LOGITS


def apply_until_head(apply: Callable[[], tuple[PyTree, PyTree]], labels: jax.Array) -> tuple[PyTree, PyTree]:
    """Return `apply()`, with a `LinearHead` in place of the outputs if they are many logits for `labels`."""
    traced: Any = jax.make_jaxpr(apply, return_shape=True)()
    jaxpr, shapes = traced
    shape: tuple[int, ...] = getattr(shapes[0], "shape", ())
    has_labels = len(shape) > 1 and labels.shape in (shape[:-1], (*shape[:-1], 1))
    is_large = has_labels and shape[-1] >= MIN_FUSED_CLASSES and math.prod(shape) >= MIN_FUSED_LOGITS
    match = _match_projection(jaxpr.jaxpr, jaxpr.jaxpr.outvars[0], len(shape) - 1) if is_large else None
    if not match:
        outputs, aux_outputs = jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(jaxpr)())
        return outputs, aux_outputs
    # The projection itself is traced too, but nothing uses its result, so it is never computed.
    head, other_leaves = _evaluate_operands(jaxpr, [], match, jaxpr.jaxpr.outvars[1:])
    head = head._replace(inputs=head.inputs.reshape(*shape[:-1], len(head.kernel)))
    return head, jax.tree.unflatten(jax.tree.structure(shapes[1]), other_leaves)


def _match_projection(jaxpr: Any, variable: Any, class_axis: int) -> _ProjectionMatch | None:
    """Follow `variable` back to a matrix product, through operations that keep the order of its rows."""
    producers = {id(output): equation for equation in jaxpr.eqns for output in equation.outvars}
    biases: list[Any] = []
    while equation := producers.get(id(variable)):
        name, params, shape = equation.primitive.name, equation.params, variable.aval.shape
        source: Any = equation.invars[0] if equation.invars else None
        is_last = class_axis == len(shape) - 1
        if not jnp.issubdtype(variable.aval.dtype, jnp.floating):
            return None
        if name == "dot_general":
            return (
                _ProjectionMatch(equation, biases, class_axis)
                if _is_projection(equation, class_axis)
                else None
            )
        if inner := _get_called_jaxpr(equation):
            output = inner.jaxpr.outvars[equation.outvars.index(variable)]
            inner_match = _match_projection(inner.jaxpr, output, class_axis)
            return inner_match and _ProjectionMatch(equation, biases, class_axis, inner_match)
        if name == "add" and is_last:
            bias, source = sorted(equation.invars, key=lambda operand: operand.aval.size)
            if (
                source.aval.shape != shape
                or bias.aval.shape[-1:] != shape[-1:]
                or bias.aval.size != shape[-1]
            ):
                return None
            biases.append(bias)
        elif (
            name == "reshape"
            and is_last
            and not params["dimensions"]
            and source.aval.shape[-1:] == shape[-1:]
        ):
            class_axis = source.aval.ndim - 1
        elif name == "transpose" and is_last and params["permutation"] == (*range(1, len(shape)), 0):
            class_axis = 0
        elif name != "convert_element_type":
            return None
        variable = source
    return None


def _get_called_jaxpr(equation: Any) -> Any:
    if equation.primitive is core.primitives.jit_p:
        return equation.params["jaxpr"]
    is_custom_jvp = equation.primitive is core.primitives.custom_jvp_call_p
    jaxpr = equation.params["call_jaxpr"] if is_custom_jvp else None
    return jaxpr if jaxpr and jaxpr.jaxpr.debug_info.func_name == "tensortree_matmul" else None


def _is_projection(equation: Any, class_axis: int) -> bool:
    """Return whether the product is of a matrix, whose free axis is `class_axis`, and feature vectors."""
    contracted, batch_axes = equation.params["dimension_numbers"]
    kernel = equation.invars[1 if class_axis else 0]
    is_matrix_product = len(contracted[0]) == 1 and not batch_axes[0]
    has_floats = all(jnp.issubdtype(operand.aval.dtype, jnp.floating) for operand in equation.invars)
    default_product = jax.make_jaxpr(jax.lax.dot)(*[jax.ShapeDtypeStruct((1,), "float32")] * 2).eqns[0]
    has_default_precision = equation.params["precision"] == default_product.params["precision"]
    return is_matrix_product and kernel.aval.ndim == 2 and has_floats and has_default_precision


def _evaluate_operands(
    jaxpr: Any, arguments: list[Any], match: _ProjectionMatch, other_outputs: list[Any]
) -> tuple[LinearHead, list[Any]]:
    variables, structure = jax.tree.flatten((list(match.equation.invars), match.biases, list(other_outputs)))
    values = jax.core.eval_jaxpr(jaxpr.jaxpr.replace(outvars=variables), jaxpr.consts, *arguments)
    operands, biases, aux_outputs = jax.tree.unflatten(structure, values)
    if match.inner:
        head, _ = _evaluate_operands(_get_called_jaxpr(match.equation), operands, match.inner, [])
    else:
        contracted, _ = match.equation.params["dimension_numbers"]
        operands = [
            jnp.moveaxis(operand, axis, -1) for operand, (axis,) in zip(operands, contracted, strict=True)
        ]
        inputs, kernel = operands if match.class_axis else operands[::-1]
        head = LinearHead(inputs, kernel.T, None)
    for bias in biases:
        head = head._replace(bias=bias.ravel() if head.bias is None else head.bias + bias.ravel())
    return head, aux_outputs
