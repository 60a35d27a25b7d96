"""An embedding lookup with a deterministic gradient made of matrix products.

The usual gradient adds rows with atomics, in an order that varies. XLA's deterministic substitute sorts
every element of the gradient, where sorting the ids is enough.
"""

import jax
import jax.numpy as jnp

from tensortree.backend import get_backend
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.gradients import with_gradient

MAX_ONE_HOT_SIZE = 2**24
BLOCK_ROWS = 128


def supports_inputs(table: jax.Array, ids: jax.Array) -> bool:
    is_float_matrix = table.ndim == 2 and jnp.issubdtype(table.dtype, jnp.floating)
    has_static_size = not jax.export.is_symbolic_dim(ids.size)
    return get_backend().deterministic and is_float_matrix and has_static_size and ids.size > 0


def _compute_table_grad(grad: jax.Array, table: jax.Array, ids: jax.Array) -> tuple[jax.Array]:
    ids, grad = ids.ravel(), grad.reshape(ids.size, -1)
    if len(table) * ids.size <= MAX_ONE_HOT_SIZE:
        return (_sum_matching_rows(jnp.arange(len(table)), ids, grad).astype(grad.dtype),)
    return (_sum_sorted_rows(len(table), ids, grad),)


gather_rows = with_gradient(reference.gather_rows, _compute_table_grad)


def _sum_matching_rows(queries: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Return, for each of `queries`, the sum of the `rows` with that id."""
    return reference.matmul((queries[..., None] == ids[..., None, :]).astype(rows.dtype), rows)


def _sum_sorted_rows(row_count: int, ids: jax.Array, grad: jax.Array) -> jax.Array:
    """Sum the runs of equal ids within blocks of sorted rows, and then the runs that span blocks."""
    ids = jnp.pad(jnp.where(ids < 0, row_count, ids), (0, -len(ids) % BLOCK_ROWS), constant_values=row_count)
    ids, order = jax.lax.sort_key_val(ids, jnp.arange(len(ids)))
    blocks = ids.reshape(-1, BLOCK_ROWS)
    rows = grad.at[order.reshape(blocks.shape)].get(mode="clip")
    block_totals = _sum_matching_rows(blocks, blocks, rows)
    # A run that reaches a block's first row may start earlier, and may continue through later blocks.
    leading_ids = blocks[:, 0]
    with jax.default_matmul_precision("highest"):
        leading_totals = _sum_matching_rows(leading_ids, leading_ids, block_totals[:, 0])
    continues = blocks == jnp.append(leading_ids[1:], -1)[:, None]
    totals = jnp.where(
        (blocks == leading_ids[:, None])[..., None],
        leading_totals[:, None],
        block_totals + jnp.where(continues[..., None], jnp.roll(leading_totals, -1, 0)[:, None], 0),
    )
    # Each run's first row holds its total. The others get distinct indices outside the table.
    is_first = (ids != jnp.append(-1, ids[:-1])) & (ids < row_count)
    indices = jnp.where(is_first, ids, row_count + jnp.arange(len(ids)))
    table_grad = jnp.zeros((row_count, grad.shape[1]), grad.dtype)
    updates = totals.reshape(len(ids), -1).astype(grad.dtype)
    return table_grad.at[indices].add(updates, mode="drop", unique_indices=True)
