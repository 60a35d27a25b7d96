"""Predicates and descriptions of pytree leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any


def is_none(leaf: object) -> bool:
    return leaf is None


def has_data(leaf: object) -> bool:
    """Return whether `leaf` is an array or a number, as opposed to `None`, a function or a string."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)


def get_dtype(leaf: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return dtype


def is_prng_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_number(leaf: object) -> bool:
    return has_data(leaf) and jnp.issubdtype(get_dtype(leaf), jnp.number)


def is_inexact(leaf: object) -> bool:
    """Return whether `leaf` has a floating-point or complex dtype, and so can have a gradient."""
    return has_data(leaf) and jnp.issubdtype(get_dtype(leaf), jnp.inexact)


def count_bytes(tree: PyTree) -> int:
    """Return the total size in bytes of a tree of arrays or `ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def describe_leaf(leaf: Any) -> str:
    """Format `leaf` for an error message, such as `float32[3, 4]`."""
    if has_data(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
        return f"{get_dtype(leaf)}{list(np.shape(leaf))}"
    return "None" if leaf is None else type(leaf).__name__


def get_shapes(tree: PyTree, row_count: int | None = None) -> PyTree:
    """Return each leaf's shape and canonical JAX dtype. If given, `row_count` replaces the size of axis 0."""

    def get_shape(leaf: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape if row_count is None else (row_count, *leaf.shape[1:]), dtype)

    return jax.tree.map(get_shape, tree)
