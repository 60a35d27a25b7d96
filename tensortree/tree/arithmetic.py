"""Arithmetic on trees. Host leaves use NumPy and device leaves use JAX, so no leaf is transferred."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.distributed import get_global_sharding
from tensortree.errors import TensortreeError
from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, get_dtype, has_data, is_inexact, is_none, is_number
from tensortree.tree.pairing import pair
from tensortree.tree.paths import format_path, map_with_path
from tensortree.tree.placement import canonicalize_array

# Reduces an array to a scalar with the given array namespace, `numpy` or `jax.numpy`.
type _Reduction = Callable[[ModuleType, Any], Any]


def zeros_like(tree: PyTree) -> PyTree:
    """Return zeros with each leaf's shape, dtype and placement."""

    def make_zeros(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return jnp.zeros_like(leaf)
        return np.zeros_like(leaf, subok=False) if has_data(leaf) else leaf

    return jax.tree.map(make_zeros, convert_tensors(tree))


def copy(tree: PyTree) -> PyTree:
    """Return a copy of `tree` that shares no memory with it and preserves each leaf's placement."""

    def copy_leaf(_: str, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return jax.device_put(leaf, get_global_sharding(leaf), may_alias=False)
        return np.array(leaf, copy=True) if isinstance(leaf, np.ndarray) else leaf

    return map_with_path(copy_leaf, convert_tensors(tree))


def axpy(y: PyTree, alpha: ArrayLike, x: PyTree) -> PyTree:
    """Return y + alpha·x, with the containers, dtypes and placement of `y`. `None` in `x` counts as zero.

    >>> axpy({"a": np.ones(2), "b": 5.0}, -0.5, {"a": np.full(2, 4.0), "b": None})
    {'a': array([-1., -1.]), 'b': 5.0}
    """
    if np.ndim(alpha):
        raise TensortreeError(f"axpy: alpha must be a scalar, found shape {np.shape(alpha)}")

    def add_leaf(keys: tuple[object, ...], base: Any, term: Any) -> Any:
        if not is_number(base) or not is_number(term):
            return base
        if not is_inexact(base) and (is_inexact(alpha) or is_inexact(term)):
            raise TensortreeError(
                f"axpy: {format_path(keys)} is {get_dtype(base)} and cannot store a floating-point result. "
                "Cast it to a float, or put None at that path in x."
            )
        if isinstance(base, jax.Array) or any(
            isinstance(operand, jax.core.Tracer) for operand in (alpha, term)
        ):
            operands = [
                operand
                if isinstance(operand, jax.Array)
                else canonicalize_array(format_path(keys), operand, copy=True)
                for operand in (base, term)
            ]
            return _compute_device_axpy(operands[0], alpha, operands[1])
        return _compute_leaf_axpy(np, np.asarray(base), np.asarray(alpha).item(), np.asarray(term))

    y = convert_tensors(y)
    return jax.tree.map_with_path(add_leaf, y, pair(y, x, ("y", "x")), is_leaf=is_none)


def norm(tree: PyTree) -> Any:
    """Return the global Euclidean norm of all leaves, in float32 or wider, without overflow in the squares.

    >>> float(norm({"a": np.float16(30000), "b": np.float16(40000), "c": None}))
    50000.0
    """
    return _reduce_tree(_compute_norm, tree, is_number, combine=_compute_norm)


def has_nan(tree: PyTree) -> Any:
    """Return whether any leaf contains a NaN."""
    return _reduce_tree(_contains_nan, tree, is_inexact, combine=lambda xp, flags: xp.any(flags))


def all_finite(tree: PyTree) -> Any:
    """Return whether no leaf contains a NaN or an infinity."""
    return _reduce_tree(_is_all_finite, tree, is_inexact, combine=lambda xp, flags: xp.all(flags))


def _promote_to_float32(dtype: np.dtype) -> np.dtype:
    # JAX has no promotion rules for float8 and int4.
    return np.dtype("float32") if dtype.itemsize == 1 else jnp.promote_types(dtype, jnp.float32)


def _compute_leaf_axpy(xp: ModuleType, base: Any, alpha: Any, term: Any) -> Any:
    # In half precision alpha·x could overflow or vanish on its own.
    compute_dtype = _promote_to_float32(term.dtype) if is_inexact(base) else base.dtype
    wide_base = base.astype(compute_dtype) if base.dtype.itemsize == 1 else base
    return xp.asarray(wide_base + alpha * term.astype(compute_dtype), dtype=base.dtype)


@jax.jit
def _compute_device_axpy(base: Any, alpha: Any, term: Any) -> Any:
    return _compute_leaf_axpy(jnp, base, alpha, term)


def _compute_norm(xp: ModuleType, leaf: Any) -> Any:
    leaf = xp.asarray(leaf)
    leaf = abs(leaf.astype(_promote_to_float32(leaf.dtype)))
    # Clip the scale so that its reciprocal is also a normal floating-point number.
    limit = 2.0 ** (np.finfo(leaf.dtype).maxexp - 8)
    scale = xp.clip(leaf.max(initial=0), 1 / limit, limit)
    if xp is np:
        return scale * np.sqrt(np.square(leaf / scale).sum())
    scale = jax.lax.stop_gradient(scale)
    sum_of_squares = jnp.square(leaf / scale).sum()
    # The derivative of sqrt is infinite at zero, so an all-zero leaf would make the gradient NaN.
    return jnp.where(
        sum_of_squares == 0, 0, scale * jnp.sqrt(jnp.where(sum_of_squares == 0, 1, sum_of_squares))
    )


def _contains_nan(xp: ModuleType, leaf: Any) -> Any:
    return xp.isnan(leaf).any()


def _is_all_finite(xp: ModuleType, leaf: Any) -> Any:
    return xp.isfinite(leaf).all()


def _reduce_tree(
    reduce_leaf: _Reduction, tree: PyTree, predicate: Callable[[object], bool], combine: _Reduction
) -> Any:
    """Apply `reduce_leaf` to each leaf that satisfies `predicate`, and `combine` the results.

    The result is a NumPy scalar if all those leaves are on the host, and otherwise a JAX scalar.
    """
    leaves = [leaf for leaf in jax.tree.leaves(convert_tensors(tree)) if predicate(leaf)]
    device_results = [_reduce_on_device(reduce_leaf, leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
    host_result = combine(
        np, np.array([reduce_leaf(np, leaf) for leaf in leaves if not isinstance(leaf, jax.Array)])
    )
    return (
        combine(jnp, jnp.stack([*device_results, jnp.asarray(host_result, device_results[0].dtype)]))
        if device_results
        else host_result
    )


# One small program per shape compiles much faster than one program for a thousand leaves.
_reduce_on_device = jax.jit(lambda reduce_leaf, leaf: reduce_leaf(jnp, leaf), static_argnums=0)
