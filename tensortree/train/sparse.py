"""A step wrapper that updates only the embedding rows that a batch looks up, with the dense result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tensortree.nn.embeddings import TableSlice
from tensortree.optim.optimizers import Optimizer, supports_sparse_updates
from tensortree.train.analysis.dataflow import find_exclusive_lookups
from tensortree.train.state import TrainState, map_by_parameter
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import map_with_path

MIN_ROWS_PER_ID = 8  # in a smaller table, finding the rows costs more than it saves


def find_sparse_tables(
    apply: Callable[[PyTree, PyTree], PyTree], optimizer: Optimizer, params: PyTree, x: PyTree
) -> dict[str, str]:
    """Return the path of the ids in `x` for each table that can be updated sparsely."""
    inputs, min_id_count = flatten(x), min(leaf.size for leaf in jax.tree.leaves(x))
    row_counts = {
        path: len(leaf)
        for path, leaf in flatten(params).items()
        if path.endswith("table")
        and leaf is not None
        and jnp.ndim(leaf) > 0
        and supports_sparse_updates(optimizer, path)
    }
    if max(row_counts.values(), default=0) < MIN_ROWS_PER_ID * min_id_count:
        return {}
    id_paths = {
        path: id_path
        for path, id_path in find_exclusive_lookups(apply, params, x).items()
        if row_counts.get(path, 0) >= MIN_ROWS_PER_ID * inputs[id_path].size
    }
    try:
        rows = {path: jnp.zeros(row_counts[path], int) for path in id_paths}
        jax.eval_shape(lambda params, x: apply(wrap_table_slices(params, rows), x), params, x)
    except (AttributeError, TypeError):  # the model reads a table itself, if only its shape
        return {}
    return id_paths


def run_sparse_step[R](
    step: Callable[[TrainState, dict[str, jax.Array]], tuple[TrainState, R]],
    state: TrainState,
    ids: dict[str, jax.Array],
) -> tuple[TrainState, R]:
    """Run `step(state, table_rows)` on a state whose tables, and their moments, have only the rows `ids`."""
    rows = {path: _find_unique_rows(ids[path], len(flatten(state.params)[path])) for path in ids}

    def gather_rows(path: Any, leaf: Any) -> Any:
        return leaf.at[rows[path]].get(mode="fill", fill_value=0) if path in rows else leaf

    sliced_state, result = step(map_by_parameter(gather_rows, state), rows)
    new_leaves = iter(jax.tree.leaves(sliced_state))

    def scatter_rows(path: Any, leaf: Any) -> Any:
        new = next(new_leaves)
        return leaf.at[rows[path]].set(new, mode="drop", unique_indices=True) if path in rows else new

    return map_by_parameter(scatter_rows, state), result


def wrap_table_slices(params: PyTree, rows: dict[str, jax.Array] | None) -> PyTree:
    """Return `params` with a `TableSlice` for each table that holds only `rows`."""
    if not rows:
        return params
    return map_with_path(lambda path, leaf: TableSlice(rows[path], leaf) if path in rows else leaf, params)


def _find_unique_rows(ids: jax.Array, row_count: int) -> jax.Array:
    """Return the sorted ids, padded with distinct indices past the table, which avoids atomics."""
    rows = jnp.unique(ids.astype(int), size=ids.size, fill_value=row_count)
    return jnp.where(rows == row_count, row_count + jnp.arange(ids.size), rows)
