"""Pooling and upsampling over the spatial axes of `[batch, *space, channels]`."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.errors import TensortreeError
from tensortree.ops.elementwise import promote_dtype
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.ops.windows import Padding, Sizes, Window, build_window, get_spatial_shape, require_outputs


def max_pool(
    x: ArrayLike, window: Sizes, *, strides: Sizes | None = None, padding: Padding = "valid"
) -> jax.Array:
    """Return the maximum of each window. `strides` defaults to `window`; a tie's gradient goes to the first.

    >>> max_pool(jnp.array([1.0, 3, 2, 0]).reshape(1, 4, 1), 2).ravel()
    Array([3., 2.], dtype=float32)
    """
    x = jnp.asarray(x)
    geometry = _build_pool_window("max_pool", x, window, strides, padding)
    maxima: jax.Array = _compute_maxima(x, geometry)
    return maxima


def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    include_pad: bool = True,
) -> jax.Array:
    """Return the mean of each window. `include_pad` counts the zero padding, as in PyTorch."""
    x = jnp.asarray(x)
    geometry = _build_pool_window("avg_pool", x, window, strides, padding)
    means: jax.Array = _compute_means(x, geometry, include_pad)
    return means


def upsample(x: ArrayLike, scale: float | Sequence[float]) -> jax.Array:
    """Upsample by nearest neighbor: an axis has ⌊size·scale⌋ outputs, and output i is input ⌊i / scale⌋.

    >>> upsample(jnp.array([1.0, 2]).reshape(1, 2, 1), 1.5).ravel()
    Array([1., 1., 2.], dtype=float32)
    """
    x = jnp.asarray(x)
    spatial_shape = get_spatial_shape("upsample", x)
    scales = np.full(len(spatial_shape), scale) if np.ndim(scale) == 0 else np.array(scale)
    if (
        scales.shape != (len(spatial_shape),)
        or not (np.isfinite(scales) & (scales * spatial_shape >= 1)).all()
    ):
        raise TensortreeError(
            f"upsample: scale={scale} is invalid for an input of shape {x.shape}: "
            f"expected 1 or {len(spatial_shape)} factors that leave each axis at least one element"
        )
    for axis, (size, factor) in enumerate(zip(spatial_shape, scales.tolist(), strict=True), 1):
        if factor == int(factor):
            x = jnp.repeat(x, int(factor), axis)
        else:
            # The epsilon keeps a quotient such as 33 / 1.1 from rounding to just below an integer.
            x = jnp.take(x, (np.arange(int(size * factor)) / factor + 1e-9).astype(int), axis, mode="clip")
    return x


def _build_pool_window(
    operation: str, x: jax.Array, shape: Sizes, strides: Sizes | None, padding: Padding
) -> Window:
    window = build_window(operation, x, shape, shape if strides is None else strides, padding)
    require_outputs(operation, x, window)
    if any(
        not 0 <= amount < size
        for size, pair in zip(window.shape, window.padding, strict=True)
        for amount in pair
    ):
        raise TensortreeError(
            f"{operation}: padding={window.padding} must be at least 0 and less than window={window.shape}"
        )
    return window


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _compute_maxima(x: jax.Array, window: Window) -> jax.Array:
    return select_kernel(reference.max_pool)(x, window)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _compute_means(x: jax.Array, window: Window, include_pad: bool) -> jax.Array:
    sum_pool = select_kernel(reference.sum_pool)
    ones = jnp.ones((1, *x.shape[1:-1], 1), "float32")
    count = math.prod(window.shape) if include_pad else sum_pool(ones, window)
    return (sum_pool(promote_dtype(x), window) / count).astype(jnp.result_type(x, float))
