"""Attention in blocks of queries, whose scores stay in the cache."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.kernels import reference
from tensortree.tree.leaves import PyTree

BLOCK_LENGTH = 128
MAX_BLOCKS = 8


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))

    def attend_block(start: int, stop: int) -> jax.Array:
        keys = slice(stop if causal else None)  # causal queries need no key after their position
        operands = query[:, :, start:stop], key[:, :, keys], value[:, :, keys]
        block_mask = None if mask is None else mask[:, :, start:stop, keys]
        return reference.attend_queries(*operands, block_mask, causal, start, _average_values)

    block_count = min(max(query.shape[2] // BLOCK_LENGTH, 1), MAX_BLOCKS)
    bounds = np.linspace(0, query.shape[2], block_count + 1).astype(int).tolist()
    return jnp.concatenate([attend_block(*pair) for pair in itertools.pairwise(bounds)], 2).swapaxes(1, 2)


_average_values = jax.custom_jvp(reference.average_values)


@_average_values.defjvp
def _compute_tangent(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Return the tangent in a form whose transpose sums over the outputs, not the longer rows of weights."""
    (scores, values), dtype = primals, primals[1].dtype
    weights = jax.nn.softmax(scores)
    y, weighted = weights.astype(dtype) @ values, weights * tangents[0]
    score_term = weighted.astype(dtype) @ values - (weighted.sum(-1, keepdims=True) * y).astype(dtype)
    return y, score_term + weights.astype(dtype) @ tangents[1]
