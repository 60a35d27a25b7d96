"""Normalizations with the fewest passes over their input.

Variances come from the same pass as the means. The values are first shifted by one of them, which keeps the
difference of the two moments from cancelling.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.elementwise import promote_dtype
from tensortree.ops.kernels import batch_norm, reference
from tensortree.ops.kernels.gradients import with_gradient
from tensortree.tree.leaves import PyTree


def normalize_layer(x: jax.Array, scale: jax.Array, bias: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.result_type(x, float))
    normalize = with_gradient(
        functools.partial(reference.normalize_layer, eps=eps),
        functools.partial(_compute_layer_grads, eps=eps),
    )
    # Only the input is saved. XLA makes one kernel of the forward pass if its statistics are not.
    rows = x.reshape(-1, x.shape[-1])  # with more axes, XLA may choose a layout that needs transpositions
    y: jax.Array = jax.checkpoint(normalize)(
        rows, *(part.astype(promote_dtype(x).dtype) for part in (scale, bias))
    )
    return y.reshape(x.shape)


def _compute_layer_grads(
    grad: jax.Array, x: jax.Array, scale: jax.Array, _: jax.Array, eps: float
) -> tuple[jax.Array, ...]:
    def compute_means(*terms: jax.Array) -> list[jax.Array]:
        # The barrier leaves one pass for all sums over rows, and one for the rest.
        sums = reference.add_barrier([term.sum(-1) for term in terms])
        return [total[:, None] / x.shape[1] for total in sums]

    shifted, grad = promote_dtype(x) - promote_dtype(x[..., :1]), promote_dtype(grad)
    mean, square = compute_means(shifted, shifted * shifted)
    grad_mean, product = compute_means(grad * scale, grad * scale * shifted)
    inverse_stddev = jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + eps)
    normalized = (shifted - mean) * inverse_stddev
    x_grad = (
        grad * scale - grad_mean - normalized * ((product - grad_mean * mean) * inverse_stddev)
    ) * inverse_stddev
    return x_grad.astype(x.dtype), reference.sum_rows(grad * normalized), reference.sum_rows(grad)


def _compute_batch_statistics(x: jax.Array, valid: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    if valid is not None:  # the first row may be padding, far from the other values
        return reference.compute_batch_statistics(x, valid)
    first_row, count = promote_dtype(x[(0,) * (x.ndim - 1)]), reference.count_valid_rows(x, None)
    mean, square = (reference.sum_rows(term) / count for term in (x - first_row, jnp.square(x - first_row)))
    return first_row + mean, jnp.maximum(square - mean * mean, 0)


normalize_batch = functools.partial(batch_norm.normalize_batch, compute_statistics=_compute_batch_statistics)


def compute_log_normalizer(logits: jax.Array) -> jax.Array:
    """Return log-sum-exp in one pass, which carries the running maximum and the sum relative to it."""

    def merge_partial_sums(left: PyTree, right: PyTree) -> PyTree:
        is_left = left[0] >= right[0]
        ratio = jnp.exp(-abs(left[0] - right[0]))
        return jnp.maximum(left[0], right[0]), jnp.where(
            is_left, left[1] + right[1] * ratio, right[1] + left[1] * ratio
        )

    lowest = np.finfo(logits.dtype).min
    operands = jnp.maximum(logits, lowest), jnp.ones_like(logits)
    maximum, total = jax.lax.reduce(
        operands, (lowest, logits.dtype.type(0)), merge_partial_sums, (logits.ndim - 1,)
    )
    return jnp.expand_dims(maximum + jnp.log(total), -1)
