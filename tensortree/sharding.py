"""Per-device execution of kernels on batch shards, where XLA's partitioner would all-gather the batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax.sharding import Mesh, PartitionSpec

BATCH_SPEC = PartitionSpec("batch")
_batch_mesh: ContextVar[Mesh | None] = ContextVar("mesh", default=None)
_is_in_shard_map: ContextVar[bool] = ContextVar("is_in_shard_map", default=False)


@contextmanager
def use_batch_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Set the mesh that `map_over_shards` uses in the context."""
    token = _batch_mesh.set(mesh)
    try:
        yield
    finally:
        _batch_mesh.reset(token)


def map_over_shards[Batched, Replicated, Output](
    kernel: Callable[[Batched, Replicated], Output], batched: Batched, replicated: Replicated
) -> Output:
    """Return `kernel(batched, replicated)`, computed per shard. `kernel` must treat rows independently."""
    mesh = _batch_mesh.get()
    if mesh is None or any(not leaf.ndim or len(leaf) % mesh.size for leaf in jax.tree.leaves(batched)):
        return kernel(batched, replicated)
    token = _is_in_shard_map.set(True)
    try:
        with use_batch_mesh(None):
            in_specs = (BATCH_SPEC, PartitionSpec())
            return jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=BATCH_SPEC, check_vma=False)(
                batched, replicated
            )
    finally:
        _is_in_shard_map.reset(token)


def get_shard_index() -> jax.Array | None:
    """Return the index of the current batch shard inside `map_over_shards`, and None outside it."""
    return jax.lax.axis_index(BATCH_SPEC[0]) if _is_in_shard_map.get() else None
