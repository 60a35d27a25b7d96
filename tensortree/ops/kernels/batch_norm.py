"""Batch normalization in training, with a gradient that takes two passes where autodiff's takes six."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tensortree.ops.elementwise import normalize, promote_dtype
from tensortree.ops.kernels.gradients import with_vjp
from tensortree.ops.kernels.reference import (
    compute_batch_statistics,
    count_valid_rows,
    sum_rows,
    zero_invalid_values,
)
from tensortree.tree.leaves import PyTree


def normalize_batch(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    valid: jax.Array | None,
    eps: float,
    compute_statistics: Callable[..., PyTree] = compute_batch_statistics,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = x.astype(jnp.result_type(x, float))
    scale, bias = (part.astype(promote_dtype(x).dtype) for part in (scale, bias))
    y, *statistics = _normalize(compute_statistics, eps, x, scale, bias, valid)
    return y, *jax.lax.stop_gradient(statistics)


def _run_forward(
    compute_statistics: Callable[..., PyTree],
    eps: float,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    valid: jax.Array | None,
) -> PyTree:
    mean, variance = compute_statistics(x, valid)
    return (normalize(x, mean, variance, scale, bias, eps=eps), mean, variance), (
        x,
        scale,
        valid,
        mean,
        variance,
    )


def _run_backward(_: Callable[..., PyTree], eps: float, residuals: PyTree, grads: PyTree) -> PyTree:
    x, scale, valid, mean, variance = residuals
    count = jnp.maximum(count_valid_rows(x, valid), 1)
    grad, inverse_stddev = promote_dtype(grads[0]), jax.lax.rsqrt(variance + eps)
    bias_grad, scale_grad = sum_rows(grad), sum_rows(grad * (x - mean)) * inverse_stddev
    statistics_term = zero_invalid_values(
        bias_grad / count + (x - mean) * (scale_grad * inverse_stddev / count), valid
    )
    return ((grad - statistics_term) * (scale * inverse_stddev)).astype(x.dtype), scale_grad, bias_grad, None


_normalize = with_vjp(lambda *arguments: _run_forward(*arguments)[0], _run_forward, _run_backward, (0, 1))
