"""Convolutions in 1 to 3 dimensions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.backend import get_backend
from tensortree.errors import TensortreeError
from tensortree.ops.elementwise import Activation, promote_dtype, require_broadcast, resolve_activation
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.ops.windows import (
    Padding,
    Sizes,
    Window,
    build_window,
    flip_kernel,
    get_spatial_shape,
    require_outputs,
    resolve_padding,
)
from tensortree.sharding import map_over_shards


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
) -> jax.Array:
    """Return activation(x ⋆ kernel + bias). As in PyTorch, the kernel is not flipped.

    `x` is `[batch, *space, in]` and `kernel` `[*window, in / groups, out]`. `groups=in` is depthwise.

    >>> conv(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((2, 1, 1)), padding="valid").ravel()
    Array([1., 3., 5.], dtype=float32)
    """
    x, kernel = _validate_operands("conv", x, kernel, groups)
    window = build_window("conv", x, kernel.shape[:-2], strides, padding, dilation)
    return _convolve_shards("conv", x, kernel, bias, window, groups, activation)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
) -> jax.Array:
    """Return the transpose of `conv`: input i adds x[i]·kernel[w] to output i·stride + w·dilation.

    The kernel is `[*window, in / groups, out]` here too. `padding` is cropped from the output:
    "valid" keeps all of it, "same" keeps size·stride, and a negative amount extends it.
    """
    x, kernel = _validate_operands("conv_transpose", x, kernel, groups)
    unpadded = build_window("conv_transpose", x, kernel.shape[:-2], strides, "valid", dilation)
    cropping = resolve_padding(
        "conv_transpose", padding, np.subtract(unpadded.dilated_shape, unpadded.strides).tolist(), x
    )
    pairs = tuple(
        (size - 1 - before, size - 1 - after)
        for size, (before, after) in zip(unpadded.dilated_shape, cropping, strict=True)
    )
    window = dataclasses.replace(
        unpadded, strides=unpadded.input_dilation, input_dilation=unpadded.strides, padding=pairs
    )
    return _convolve_shards("conv_transpose", x, flip_kernel(kernel), bias, window, groups, activation)


def _validate_operands(
    operation: str, x: ArrayLike, kernel: ArrayLike, groups: int
) -> tuple[jax.Array, jax.Array]:
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    is_compatible = kernel.ndim == x.ndim > 1 and x.shape[-1] == kernel.shape[-2] * groups
    if not is_compatible or kernel.shape[-1] % groups:
        raise TensortreeError(
            f"{operation}: an input of shape {x.shape} does not fit a kernel of shape {kernel.shape} with "
            f"groups={groups}: expected [batch, *space, in] and [*window, in / groups, out], "
            "with groups dividing out"
        )
    get_spatial_shape(operation, x)
    return x, kernel


def _convolve_shards(
    operation: str,
    x: jax.Array,
    kernel: jax.Array,
    bias: ArrayLike | None,
    window: Window,
    groups: int,
    activation: Activation,
) -> jax.Array:
    require_outputs(operation, x, window)
    require_broadcast(operation, "bias", bias, kernel.shape[-1:])
    y: jax.Array = map_over_shards(
        lambda x, weights: _convolve(x, *weights, window, groups, activation), x, (kernel, bias)
    )
    return y


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    activation: Activation,
) -> jax.Array:
    dtype = get_backend().get_product_dtype(x, kernel)
    bias = None if bias is None else jnp.broadcast_to(promote_dtype(bias), kernel.shape[-1:])
    y = select_kernel(reference.convolve)(x.astype(dtype), kernel.astype(dtype), bias, window, groups)
    return resolve_activation(activation)(y).astype(dtype)
