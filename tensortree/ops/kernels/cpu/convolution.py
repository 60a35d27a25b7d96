"""Convolutions whose gradients stay on XLA's fast paths."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.elementwise import add_bias, promote_dtype
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.gradients import with_vjp
from tensortree.ops.windows import Window, flip_kernel
from tensortree.tree.leaves import PyTree

PATCH_BYTES = 2 * 2**20  # patches are multiplied while they are still in the cache
MAX_SMALL_PATCH_SIZE = 16
MIN_INTERLEAVED_CHANNELS = 8


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    if groups > 1 and kernel.shape[-2] == 1:
        x = jnp.repeat(promote_dtype(x), kernel.shape[-1] // groups, axis=-1)
        return add_bias(_convolve_depthwise(x, promote_dtype(kernel), window), bias)
    return _convolve_dense(promote_dtype(x), promote_dtype(kernel), bias, window, groups)


def _sum_shifted_inputs(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Return a weighted sum of shifted inputs. XLA would run one small convolution for each channel."""
    weights = kernel.reshape(-1, kernel.shape[-1])
    return functools.reduce(
        jnp.add,
        [inputs * weight for inputs, weight in zip(window.slice_shifted_inputs(x), weights, strict=True)],
    )


def _compute_depthwise_grads(window: Window, residuals: PyTree, grad: jax.Array) -> PyTree:
    x, kernel = residuals
    products = [inputs * grad for inputs in window.slice_shifted_inputs(x)]
    zeros, axes = [np.zeros((), x.dtype)] * len(products), tuple(range(x.ndim - 1))
    # As one reduction, they take one pass and store no product.
    sums = jax.lax.reduce(products, zeros, lambda a, b: list(map(jnp.add, a, b)), axes)
    input_grad = _convolve_depthwise(grad, flip_kernel(kernel), _build_backward_window(window, x, grad))
    return input_grad, jnp.stack(sums).reshape(kernel.shape)


_convolve_depthwise: Callable[..., jax.Array] = with_vjp(
    _sum_shifted_inputs,
    lambda x, kernel, window: (_convolve_depthwise(x, kernel, window), (x, kernel)),
    _compute_depthwise_grads,
    (2,),
)


def _multiply_patches(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    # For a 1x1 window or a small patch, the patches cost less than XLA's convolution.
    if groups == 1 and (math.prod(window.shape) == 1 or math.prod(kernel.shape[:-1]) <= MAX_SMALL_PATCH_SIZE):
        y = jnp.concatenate(window.slice_shifted_inputs(x), -1) @ kernel.reshape(-1, kernel.shape[-1])
        return add_bias(y, bias)
    return reference.convolve(x, kernel, bias, window, groups)


def _run_dense_forward(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> PyTree:
    return _convolve_dense(x, kernel, bias, window, groups), (x, kernel, bias)


def _compute_dense_grads(window: Window, groups: int, residuals: PyTree, grad: jax.Array) -> PyTree:
    x, kernel, bias = residuals
    kernel_grad, bias_grad = _compute_weight_grads(grad, x, window, groups)
    bias_grad = None if bias is None else bias_grad.astype(bias.dtype)
    return _compute_input_grad(grad, x, kernel, window, groups), kernel_grad.reshape(kernel.shape), bias_grad


_convolve_dense = with_vjp(_multiply_patches, _run_dense_forward, _compute_dense_grads, (3, 4))


def _compute_input_grad(
    grad: jax.Array, x: jax.Array, kernel: jax.Array, window: Window, groups: int
) -> jax.Array:
    """Return the input gradient: a channels-last convolution with the flipped, transposed kernel."""
    *shape, inputs, outputs = kernel.shape
    transposed = kernel.reshape(*shape, inputs, groups, outputs // groups).swapaxes(-1, -3)
    transposed = flip_kernel(transposed.reshape(*shape, outputs // groups, groups * inputs))
    return _convolve_dense(grad, transposed, None, _build_backward_window(window, x, grad), groups)


def _build_backward_window(window: Window, x: jax.Array, grad: jax.Array) -> Window:
    pairs = []
    for axis, (before, _) in enumerate(window.padding):
        actual_size = (grad.shape[axis + 1] - 1) * window.strides[axis] + 1
        expected_size = (x.shape[axis + 1] - 1) * window.input_dilation[axis] + 1
        pairs.append((window.dilated_shape[axis] - 1 - before, expected_size - actual_size + before))
    return dataclasses.replace(
        window, strides=window.input_dilation, input_dilation=window.strides, padding=tuple(pairs)
    )


def _compute_weight_grads(grad: jax.Array, x: jax.Array, window: Window, groups: int) -> PyTree:
    """Return the kernel's gradient, as the patch matrix times `grad`, and the bias's gradient."""
    window_size, channels = math.prod(window.shape), x.shape[-1]

    height, slice_size = window.shape[0], window_size // window.shape[0]
    two_sided_width = slice_size * channels + height * grad.shape[-1]
    is_two_sided = (
        groups == 1 == window.strides[0] == window.input_dilation[0]
        and two_sided_width <= window_size * channels
    )

    def compute_grads(x: jax.Array, grad: jax.Array) -> PyTree:
        rows = grad.reshape(-1, grad.shape[-1])
        if is_two_sided:
            return _compute_two_sided_grad(x, grad, window), grad.sum(tuple(range(grad.ndim - 1)))
        if groups == 1 and channels < MIN_INTERLEAVED_CHANNELS:
            # With each channel as a separate image, the patches are copied in long runs.
            planes = jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1], 1)
            shifted = [inputs.reshape(channels, -1) for inputs in window.slice_shifted_inputs(planes)]
            # A row of ones also yields the bias's gradient, without another pass over `grad`.
            product = jnp.concatenate([*shifted, jnp.ones_like(shifted[0][:1])]) @ rows
            return product[:-1], product[-1]
        patches = jnp.concatenate(window.slice_shifted_inputs(x), -1).reshape(rows.shape[0], -1)
        if groups == 1:
            return patches.T @ rows, rows.sum(0)
        patches = patches.reshape(rows.shape[0], window_size, groups, -1)
        return jnp.einsum("npgi,ngo->pigo", patches, rows.reshape(rows.shape[0], groups, -1)), rows.sum(0)

    if jax.export.is_symbolic_dim(x.shape[0]):
        return compute_grads(x, grad)
    example_bytes = (
        math.prod(grad.shape[1:-1])
        * (two_sided_width if is_two_sided else window_size * channels)
        * x.dtype.itemsize
    )
    chunk_sizes = [n for n in range(1, len(x) + 1) if len(x) % n == 0 and n * example_bytes <= PATCH_BYTES]
    chunk_size = max(chunk_sizes, default=1)
    if chunk_size >= len(x) or window_size * channels <= MAX_SMALL_PATCH_SIZE or window_size == 1:
        return compute_grads(x, grad)

    def add_chunk(total: PyTree, start: jax.Array) -> PyTree:
        chunk = (jax.lax.dynamic_slice_in_dim(array, start, chunk_size) for array in (x, grad))
        return jax.tree.map(jnp.add, total, compute_grads(*chunk)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_grads, x, grad))
    return jax.lax.scan(add_chunk, zeros, jnp.arange(0, len(x), chunk_size))[0]


def _compute_two_sided_grad(x: jax.Array, grad: jax.Array, window: Window) -> jax.Array:
    """Return the kernel's gradient by shifting `grad` along the first axis: 6 copies for 3x3, not 9."""
    trailing_window = dataclasses.replace(
        window, shape=(1, *window.shape[1:]), padding=((0, 0), *window.padding[1:])
    )
    ones, (before, after), extent = (1,) * len(window.shape), window.padding[0], window.dilated_shape[0]
    pairs = ((extent - 1 - before, extent - 1 - after), *[(0, 0)] * (len(ones) - 1))
    leading_window = Window((window.shape[0], *ones[1:]), ones, window.dilation, pairs, ones)
    left, right = (
        jnp.concatenate(shifted, -1)
        for shifted in (
            trailing_window.slice_shifted_inputs(x),
            leading_window.slice_shifted_inputs(grad)[::-1],
        )
    )
    product = left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])
    return product.reshape(len(product), window.shape[0], -1).swapaxes(0, 1)
