"""An output projection and its cross-entropy as one operation, which holds a chunk of the logits at a time.

The gradients are computed with the loss, while a chunk's logits exist, so nothing is computed twice.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tensortree.backend import get_backend
from tensortree.ops.elementwise import add_bias, promote_dtype
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.sharding import map_over_shards
from tensortree.tree.leaves import PyTree

MIN_CHUNK_ROWS = 128  # fewer rows do not amortize a pass over the kernel and its gradient


class _ChunkConfig(NamedTuple):
    class_count: int  # without padding
    measure: Callable[..., PyTree]
    matmul: Callable[..., PyTree]
    compute_log_normalizer: Callable[..., PyTree]


def compute_linear_cross_entropy(
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    weights: jax.Array,
    measure: Callable[[jax.Array, jax.Array], PyTree],
    splits_examples: bool,
) -> tuple[jax.Array, jax.Array, PyTree]:
    """Return the weighted loss sum of `inputs @ kernel + bias`, the losses, and the values of `measure`.

    Only the sum has a gradient. `measure(logits, labels)` gets a chunk of whole examples, or of tokens if
    `splits_examples`, and returns arrays with a row for each. A label outside the classes gives NaN.
    """
    backend, class_count = get_backend(), kernel.shape[1]
    config = _ChunkConfig(
        class_count, measure, select_kernel(reference.matmul), select_kernel(reference.compute_log_normalizer)
    )
    dtype, padding = jnp.result_type(inputs, kernel), -class_count % backend.class_alignment
    kernel = jnp.pad(kernel.astype(dtype), [(0, 0), (0, padding)])
    bias = None if bias is None else jnp.pad(bias, (0, padding))
    unit_axes = weights.ndim if splits_examples else 1  # the leading axes, which are split into chunks
    unit_size = math.prod(weights.shape[unit_axes:])
    chunk_rows = max(backend.logit_chunk_bytes // (kernel.shape[1] * dtype.itemsize), MIN_CHUNK_ROWS)
    max_units = max(1, chunk_rows // unit_size)

    def compute_shard(rows: PyTree, shared: PyTree) -> PyTree:
        unit_shape = rows[2].shape[:unit_axes]
        unit_count = math.prod(unit_shape)
        # A power of two, which keeps the chunks' sizes aligned.
        chunk_count = 1 << (-(-unit_count // max_units) - 1).bit_length()
        chunk_size = -(-unit_count // chunk_count)
        chunk_count = -(-unit_count // chunk_size)

        def split_chunks(array: jax.Array) -> jax.Array:
            units = array.reshape(unit_count, *array.shape[unit_axes:])
            widths = [(0, chunk_count * chunk_size - unit_count)] + [(0, 0)] * (units.ndim - 1)
            return jnp.pad(units, widths).reshape(chunk_count, chunk_size, *units.shape[1:])

        def join_chunks(chunks: jax.Array) -> jax.Array:
            return jax.lax.collapse(chunks, 0, 2)[:unit_count].reshape(*unit_shape, *chunks.shape[2:])

        total, values = _sum_losses(config, *shared, *map(split_chunks, rows))
        return total[None], jax.tree.map(join_chunks, jax.lax.stop_gradient(values))

    totals, (losses, values) = map_over_shards(
        compute_shard, (inputs.astype(dtype), labels, weights), (kernel, bias)
    )
    return totals.sum(), losses, values


def _score_chunk(
    config: _ChunkConfig,
    kernel: jax.Array,
    bias: jax.Array | None,
    inputs: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> tuple[PyTree, jax.Array]:
    """Return the losses with the values of `measure`, and the gradient of the logits."""
    logits = add_bias(config.matmul(inputs.reshape(-1, len(kernel)), kernel), bias)
    values = config.measure(
        promote_dtype(logits[:, : config.class_count]).reshape(*weights.shape, -1), labels
    )
    classes, ids = jnp.arange(kernel.shape[1]), labels.reshape(-1, 1).astype(int)
    label_logits = jnp.take_along_axis(logits, ids, 1, mode="clip")
    logits = jnp.where(classes < config.class_count, promote_dtype(logits), -jnp.inf)
    validity = jnp.where((ids >= 0) & (ids < config.class_count), 1, jnp.nan)
    log_normalizer = config.compute_log_normalizer(logits)
    losses = (log_normalizer - label_logits) * validity
    grad = (jnp.exp(logits - log_normalizer) - (classes == ids)) * (weights.reshape(-1, 1) * validity)
    return (losses.reshape(weights.shape), values), grad.astype(kernel.dtype)


def _sum_weighted_losses(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(weights != 0, losses * weights, 0).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_losses(
    config: _ChunkConfig,
    kernel: jax.Array,
    bias: jax.Array | None,
    inputs: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> PyTree:
    values = jax.lax.map(
        lambda chunk: _score_chunk(config, kernel, bias, *chunk)[0], (inputs, labels, weights)
    )
    return _sum_weighted_losses(values[0], weights), values


def _run_forward(
    config: _ChunkConfig,
    kernel: jax.Array,
    bias: jax.Array | None,
    inputs: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> PyTree:
    def add_chunk(sums: PyTree, chunk: PyTree) -> PyTree:
        values, grad = _score_chunk(config, kernel, bias, *chunk)
        kernel_grad = sums[0] + reference.matmul(chunk[0].reshape(-1, len(kernel)).T, grad)
        bias_grad = None if bias is None else sums[1] + promote_dtype(grad).sum(0)
        input_grad = config.matmul(grad, kernel.T).astype(inputs.dtype).reshape(chunk[0].shape)
        return (kernel_grad, bias_grad), (values, input_grad)

    zeros = jax.tree.map(lambda part: jnp.zeros_like(promote_dtype(part)), (kernel, bias))
    sums, (values, input_grad) = jax.lax.scan(add_chunk, zeros, (inputs, labels, weights))
    grads = *jax.tree.map(lambda grad, part: grad.astype(part.dtype), sums, (kernel, bias)), input_grad
    return (_sum_weighted_losses(values[0], weights), values), grads


def _run_backward(config: _ChunkConfig, grads: PyTree, cotangents: PyTree) -> PyTree:
    return *jax.tree.map(lambda grad: grad * cotangents[0].astype(grad.dtype), grads), None, None


_sum_losses.defvjp(_run_forward, _run_backward)
