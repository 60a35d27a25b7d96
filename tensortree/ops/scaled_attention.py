"""Scaled dot-product attention."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tensortree.errors import TensortreeError
from tensortree.ops.elementwise import require_broadcast
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel


def attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, *, mask: ArrayLike | None = None, causal: bool = False
) -> jax.Array:
    """Return softmax(query·keyᵀ / √size)·value, for operands of shape `[batch, time, heads, size]`.

    `mask` is 0 for excluded keys: `[batch, keys]`, or `[batch, heads, queries, keys]` with any axis of
    size 1. With `causal`, query i attends to keys 0 to i. A fully masked query gives zeros.
    """
    q, k, v = map(jnp.asarray, (query, key, value))
    if (
        q.ndim != 4
        or k.ndim != 4
        or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:])
        or k.shape[:3] != v.shape[:-1]
    ):
        raise TensortreeError(
            f"attention: a query of shape {q.shape} does not fit a key of shape {k.shape} and a value of "
            f"shape {v.shape}: expected [batch, time, heads, size] for each"
        )
    y: jax.Array = _attend(q, k, v, mask, causal)
    return y


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool) -> jax.Array:
    dtype, shape = jnp.result_type(q, k, v, float), (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask is not None:
        if mask.ndim not in (2, 4):
            raise TensortreeError(
                f"attention: mask must have 2 or 4 axes, found shape {mask.shape} for scores of {shape}"
            )
        mask = mask[:, None, None] if mask.ndim == 2 else mask
        require_broadcast("attention", "mask", mask, shape)
        mask = jnp.broadcast_to(mask != 0, (*mask.shape[:2], *shape[2:]))
    return select_kernel(reference.attend)(q.astype(dtype), k.astype(dtype), v.astype(dtype), mask, causal)
