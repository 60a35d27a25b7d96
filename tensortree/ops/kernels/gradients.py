"""Custom gradients that, unlike those of `jax.custom_vjp`, keep forward-mode differentiation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tensortree.tree.leaves import PyTree, is_none

# JAX has no usable annotations for these.
_flatten_tree: Callable[..., tuple[list[PyTree], Any]] = jax.tree.flatten
_instantiate_zeros: Callable[[PyTree], jax.Array] = ad.instantiate_zeros
_is_linear_operand: Callable[[PyTree], bool] = ad.is_undefined_primal


def with_gradient(
    function: Callable[..., jax.Array], compute_grads: Callable[..., tuple[jax.Array, ...]]
) -> Callable[..., jax.Array]:
    """Return `function` with `compute_grads(output_grad, *arguments)` as the gradient of its first arguments.

    The tangent is the transpose of `compute_grads`, so JAX must be able to transpose that function.
    """

    def compute_tangent(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        y = function(*primals)
        grad_count = len(jax.eval_shape(compute_grads, y, *primals))
        transposed = jax.linear_transpose(lambda grad: compute_grads(grad, *primals), y)
        return y, transposed(tangents[:grad_count])[0]

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(compute_tangent)
    return differentiable


def with_vjp[T](
    function: Callable[..., T],
    forward: Callable[..., tuple[T, PyTree]],
    backward: Callable[..., PyTree],
    nondiff_argnums: tuple[int, ...],
    reference: Callable[..., T] | None = None,
) -> Callable[..., T]:
    """Return `function` with the rules `forward` and `backward`, which are those of `jax.custom_vjp`.

    Reverse mode runs the two rules unchanged, so they may contain loops and nonlinear operations.
    Forward mode differentiates `reference`, which defaults to `function`.
    """

    def compute_jvp(*arguments: PyTree) -> tuple[T, T]:
        *static, primals, tangents = arguments

        def insert_static(dynamic: PyTree) -> list[PyTree]:
            merged = list(dynamic)
            for index, value in zip(nondiff_argnums, static, strict=True):
                merged.insert(index, value)
            return merged

        y, residuals = forward(*insert_static(primals))
        leaves, operand_structure = _flatten_tree((tuple(primals), residuals))
        primal_structure, output_structure = _flatten_tree(tuple(primals))[1], _flatten_tree(y)[1]
        tangent_leaves, operand_count = jax.tree.leaves(tangents), len(leaves)
        float_indices = [
            index for index, leaf in enumerate(tangent_leaves) if leaf.dtype != jax.dtypes.float0
        ]

        # These two outlive the trace, so they must not close over any array.
        def compute_tangents(*operands: jax.Array) -> list[jax.Array]:
            return _compute_partial_jvp(
                lambda *inputs: (reference or function)(*insert_static(primal_structure.unflatten(inputs))),
                operands[: primal_structure.num_leaves],
                dict(zip(float_indices, operands[operand_count:], strict=True)),
            )[1]

        def compute_grads(cotangents: Sequence[jax.Array], *operands: jax.Array) -> list[PyTree]:
            _, residuals = operand_structure.unflatten(operands[:operand_count])
            grads = backward(*static, residuals, output_structure.unflatten(cotangents))
            grad_leaves, grad_structure = _flatten_tree(tuple(grads), is_none)
            indices = grad_structure.flatten_up_to(
                primal_structure.unflatten(range(primal_structure.num_leaves))
            )
            by_index = {i: grad for i, grad in zip(indices, grad_leaves, strict=True) if grad is not None}
            return [None] * operand_count + [by_index.get(index) for index in float_indices]

        output_types = [jax.typeof(leaf).to_tangent_aval() for leaf in jax.tree.leaves(y)]
        output_tangents = _tangent_primitive.bind(
            *leaves,
            *(tangent_leaves[index] for index in float_indices),
            rules=_TangentRules(compute_tangents, compute_grads, output_types),
        )
        return y, output_structure.unflatten(output_tangents)

    differentiable = jax.custom_jvp(function, nondiff_argnums)
    differentiable.defjvp(compute_jvp)
    return differentiable


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_tangent(function: Callable[..., PyTree], value: PyTree, *operands: PyTree) -> PyTree:
    """Return `value`, which equals `function(*operands)`. `function` runs only to compute the tangent."""
    return value


@attach_tangent.defjvp
def _compute_attached_tangent(function: Callable[..., PyTree], primals: PyTree, tangents: PyTree) -> PyTree:
    return attach_tangent(function, *primals), jax.jvp(function, primals[1:], tangents[1:])[1]


@dataclass(frozen=True, eq=False)
class _TangentRules:
    """A linear map from input tangents to output tangents, and its transpose."""

    compute_tangents: Callable[..., list[jax.Array]]
    compute_grads: Callable[..., list[jax.Array | None]]
    output_types: list[jax.core.AbstractValue]


def _compute_partial_jvp(
    function: Callable[..., PyTree], operands: Sequence[jax.Array], tangents: dict[int, jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Return the output leaves and their tangents, given the `tangents` of some operands by index."""

    def compute_outputs(varied: dict[int, jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(function(*(varied.get(index, value) for index, value in enumerate(operands))))

    return jax.jvp(
        compute_outputs, ({index: jnp.asarray(operands[index]) for index in tangents},), (tangents,)
    )


def _evaluate_primitive(*operands: jax.Array, rules: _TangentRules) -> list[jax.Array]:
    return rules.compute_tangents(*operands)


def _transpose_primitive(cotangents: PyTree, *operands: jax.Array, rules: _TangentRules) -> PyTree:
    grads = rules.compute_grads([_instantiate_zeros(cotangent) for cotangent in cotangents], *operands)
    pairs = zip(grads, operands, strict=True)
    return [grad if _is_linear_operand(operand) else None for grad, operand in pairs]


def _differentiate_primitive(operands: PyTree, tangents: PyTree, rules: _TangentRules) -> PyTree:
    nonzero = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    return _compute_partial_jvp(rules.compute_tangents, operands, nonzero)


def _batch_primitive(_: object, operands: PyTree, axes: PyTree, rules: _TangentRules) -> PyTree:
    if all(axis is None for axis in axes):
        return _tangent_primitive.bind(*operands, rules=rules), [None] * len(rules.output_types)

    def compute_grads(cotangents: Sequence[jax.Array], *operands: jax.Array) -> list[PyTree]:
        constants = [None if _is_linear_operand(operand) else operand for operand in operands]
        grads = jax.vmap(rules.compute_grads, (0, *axes))(cotangents, *constants)
        return [
            None if grad is None else grad.sum(0) if axis is None else jnp.moveaxis(grad, 0, axis)
            for grad, axis in zip(grads, axes, strict=True)
        ]

    compute_tangents = jax.vmap(rules.compute_tangents, tuple(axes))
    shapes = jax.eval_shape(compute_tangents, *operands)
    batched = _TangentRules(compute_tangents, compute_grads, [jax.typeof(shape) for shape in shapes])
    return _tangent_primitive.bind(*operands, rules=batched), [0] * len(shapes)


# Transposing this primitive runs the custom backward rule. Evaluating it computes the tangent.
_tangent_primitive: Any = Primitive("tensortree_tangent")
_tangent_primitive.multiple_results = True
_tangent_primitive.def_impl(_evaluate_primitive)
_tangent_primitive.def_abstract_eval(lambda *_, rules: rules.output_types)
mlir.register_lowering(_tangent_primitive, mlir.lower_fun(_evaluate_primitive, multiple_results=True))
ad.primitive_transposes[_tangent_primitive] = _transpose_primitive
ad.primitive_jvps[_tangent_primitive] = _differentiate_primitive
batching.fancy_primitive_batchers[_tangent_primitive] = _batch_primitive
