"""cuDNN's fused attention, which never stores the scores."""

import functools

import jax
import jax.numpy as jnp

from tensortree.backend import get_backend
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.gradients import attach_tangent, with_vjp
from tensortree.tree.leaves import PyTree

ALIGNMENT = 8  # of the head size, and of the lengths under a mask. Without one, they must be even


def supports_inputs(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, causal: bool
) -> bool:
    backend = get_backend()
    has_cudnn = backend.compute_capability >= 8 or backend.platform != "cuda"
    max_head_size = 256 if backend.compute_capability == 9 else 128
    return (
        has_cudnn
        and query.dtype.itemsize == 2
        and max(query.shape[3], value.shape[3]) <= max_head_size
        and min(query.shape[1], key.shape[1]) > 1  # cuDNN has no gradient for a length of 1
        and (not causal or query.shape[1] == key.shape[1])
    )


def _run_fused_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    def round_up(size: int, multiple: int) -> int:
        return size + -size % multiple

    def pad_operand(part: jax.Array, length: int) -> jax.Array:
        return jnp.pad(part, [(0, 0), (0, length - part.shape[1]), (0, 0), (0, head_size - part.shape[3])])

    if mask is None and not causal and key.shape[1] % 2:  # to mask the keys that padding adds
        mask = jnp.ones((1, 1, query.shape[1], key.shape[1]), bool)
    head_size = round_up(max(query.shape[3], value.shape[3]), ALIGNMENT)
    query_count, key_count = (
        round_up(part.shape[1], 2 if mask is None else ALIGNMENT) for part in (query, key)
    )
    if mask is not None:
        visible = mask & jnp.tri(query.shape[1], key.shape[1], dtype=bool) if causal else mask
        has_keys = visible.any(-1, keepdims=True)
        # A query without keys attends to all keys, because cuDNN's gradient for it would not be finite.
        mask = jnp.pad(mask | ~has_keys, [(0, 0)] * 3 + [(0, key_count - key.shape[1])])
        mask = jnp.pad(
            mask, [(0, 0), (0, 0), (0, query_count - query.shape[1]), (0, 0)], constant_values=True
        )
    y = jax.nn.dot_product_attention(
        pad_operand(query, query_count),
        pad_operand(key, key_count),
        pad_operand(value, key_count),
        mask=mask,
        scale=query.shape[3] ** -0.5,
        is_causal=causal,
        implementation="cudnn" if get_backend().platform == "cuda" else "xla",
    )[:, : query.shape[1], :, : value.shape[3]]
    return y if mask is None else jnp.where(has_keys.swapaxes(1, 2), y, 0)


def _run_forward(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, causal: bool
) -> tuple[jax.Array, PyTree]:
    """Run the fused kernel. It has only a first gradient, so all other derivatives use the reference."""
    operands = query, key, value
    fused = functools.partial(_run_fused_attention, mask=mask, causal=causal)
    y, pullback = jax.vjp(fused, *jax.lax.stop_gradient(operands))
    y = attach_tangent(functools.partial(reference.attend, causal=causal), y, *operands, mask)
    return y, (pullback, operands, mask)


def _run_backward(causal: bool, residuals: PyTree, grad: jax.Array) -> PyTree:
    def compute_reference_grads(operands: PyTree, mask: jax.Array | None, grad: jax.Array) -> PyTree:
        return jax.vjp(functools.partial(reference.attend, mask=mask, causal=causal), *operands)[1](grad)

    pullback, operands, mask = residuals
    grads = pullback(jax.lax.stop_gradient(grad))
    return *attach_tangent(compute_reference_grads, grads, operands, mask, grad), None


attend = with_vjp(_run_fused_attention, _run_forward, _run_backward, (4,), reference.attend)
