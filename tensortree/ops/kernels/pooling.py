"""Pooling as operations on shifted slices.

XLA's gradient of a max-pool is a scatter: slow on a CPU, and on a GPU either slow or not deterministic.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.kernels.reference import add_barrier, get_lowest_value
from tensortree.ops.windows import Window
from tensortree.tree.leaves import PyTree

MAX_WINDOW_SIZE = 64  # a larger window compiles too slowly as slices


def supports_inputs(x: jax.Array, window: Window) -> bool:
    return math.prod(window.shape) <= MAX_WINDOW_SIZE


def sum_pool(x: jax.Array, window: Window) -> jax.Array:
    if window.strides == window.shape:
        return _split_tiles(x, window).sum(_get_tile_axes(window))
    return functools.reduce(jnp.add, window.slice_shifted_inputs(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def max_pool(x: jax.Array, window: Window) -> jax.Array:
    return functools.reduce(jnp.maximum, window.slice_shifted_inputs(x, get_lowest_value(x)))


@max_pool.defjvp
def _compute_max_tangent(window: Window, primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Return the maxima and their tangent. The only residual is the one-byte arg-max of each window."""
    (x,), (tangent,) = primals, tangents
    maxima, shifted = max_pool(x, window), window.slice_shifted_inputs(x, get_lowest_value(x))
    argmax = jnp.full(maxima.shape, len(shifted) - 1, jnp.uint8)
    for offset in reversed(range(len(shifted) - 1)):
        argmax = jnp.where(shifted[offset] == maxima, np.uint8(offset), argmax)
    # Without the barrier XLA would recompute the arg-max from x for each element of the gradient.
    argmax = add_barrier(argmax)
    if window.strides != window.shape:
        selected = [
            jnp.where(argmax == offset, inputs, 0)
            for offset, inputs in enumerate(window.slice_shifted_inputs(tangent))
        ]
        return maxima, functools.reduce(jnp.add, selected)
    offsets = np.arange(len(shifted), dtype=np.uint8).reshape(
        1, *(n for size in window.shape for n in (1, size)), 1
    )
    is_maximum = jnp.expand_dims(argmax, _get_tile_axes(window)) == offsets
    return maxima, jnp.where(is_maximum, _split_tiles(tangent, window), 0).sum(_get_tile_axes(window))


def _split_tiles(x: jax.Array, window: Window) -> jax.Array:
    """Split each spatial axis of `x` into (output, offset), for a window whose strides equal its shape."""
    outputs = window.get_output_shape(x.shape[1:-1])
    x = window.pad(x)[
        (slice(None), *(slice(n * size) for n, size in zip(outputs, window.shape, strict=True)))
    ]
    return x.reshape(
        x.shape[0], *(n for pair in zip(outputs, window.shape, strict=True) for n in pair), x.shape[-1]
    )


def _get_tile_axes(window: Window) -> tuple[int, ...]:
    return tuple(range(2, 2 * len(window.shape) + 1, 2))
