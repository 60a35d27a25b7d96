"""Blocks: many batches on the device, for one compiled call to iterate over."""

import math
import time
import zlib
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.lib.array_utils import byte_bounds

from tensortree import distributed
from tensortree.backend import get_default_device
from tensortree.data.batches import Batch, split_into_batches
from tensortree.errors import TensortreeError
from tensortree.train.devices import create_global_block
from tensortree.tree.leaves import count_bytes, get_shapes

MAX_BLOCK_BYTES = 16 * 2**20
MAX_BLOCK_BATCHES = 512
BLOCK_TIMEOUT_SECONDS = 0.25  # how long a slow loader's batches may wait for their block to fill
CPU_RESIDENT_BYTES = 2**28  # a second copy of more would cost more than streaming it


class Block(NamedTuple):
    data: Batch
    # [capacity, batch size]: the rows of `data` in each batch. None if `data` has those two axes itself.
    indices: jax.Array | None
    mesh: Mesh | None
    batch_count: int  # the number of valid batches
    ends_epoch: bool
    ends_fit: bool
    checksum: int = 0  # of a loader's first batch, which must differ between processes


class BlockBuilder:
    """Stacks batches of one shape. It copies each at once: a loader may reuse the memory for the next.

    Its capacity is fixed, however few batches it gets, so that one compilation serves every block.
    """

    def __init__(self, batch_shapes: Batch, capacity: int, mesh: Mesh | None, checksum: int = 0) -> None:
        self.batch_shapes, self.mesh, self.capacity, self.checksum = batch_shapes, mesh, capacity, checksum
        self.data = jax.tree.map(_allocate_aligned, get_shapes(batch_shapes, capacity * batch_shapes.size))
        self.row_count = 0
        # The processes' blocks must end together, so no timeout may end them.
        self.deadline = (
            time.monotonic() + BLOCK_TIMEOUT_SECONDS if distributed.is_single_process() else math.inf
        )

    def accepts_batch(self, batch: Batch) -> bool:
        has_capacity = self.row_count < self.capacity * self.batch_shapes.size
        return has_capacity and time.monotonic() < self.deadline and get_shapes(batch) == self.batch_shapes

    def append_rows(self, rows: Batch) -> None:
        for stacked, leaf in zip(jax.tree.leaves(self.data), jax.tree.leaves(rows), strict=True):
            stacked[self.row_count : self.row_count + rows.size] = leaf
        self.row_count += rows.size

    def gather_rows(self, data: Batch, indices: np.ndarray) -> None:
        for stacked, leaf in zip(jax.tree.leaves(self.data), jax.tree.leaves(data), strict=True):
            if leaf.flags.c_contiguous:  # np.take would first copy all of any other array
                np.take(leaf, indices, axis=0, out=stacked[: len(indices)], mode="clip")
            else:
                stacked[: len(indices)] = leaf[indices]
        self.row_count = len(indices)

    def build_block(self, ends_epoch: bool = False, ends_fit: bool = False) -> Block:
        data = create_global_block(split_into_batches(self.data, self.capacity), self.mesh)
        batch_count = self.row_count // self.batch_shapes.size
        return Block(data, None, self.mesh, batch_count, ends_epoch, ends_fit, self.checksum)


def get_block_capacity(batch_bytes: int) -> int:
    return max(1, min(MAX_BLOCK_BATCHES, MAX_BLOCK_BYTES // max(batch_bytes, 1)))


def fits_on_device(data: Batch, cpu_limit_bytes: int = CPU_RESIDENT_BYTES) -> bool:
    host_arrays = [leaf for leaf in jax.tree.leaves(data) if not isinstance(leaf, jax.Array)]
    device_bytes = (get_default_device().memory_stats() or {}).get("bytes_limit")
    limit_bytes = device_bytes // 4 if device_bytes else cpu_limit_bytes
    # A view of overlapping windows, as over a text, is many times its size once copied.
    must_stream = (
        isinstance(leaf, np.memmap) or leaf.nbytes > np.ptp(byte_bounds(leaf)) for leaf in host_arrays
    )
    return count_bytes(host_arrays) <= limit_bytes and not any(must_stream)


def require_consistent_blocks(block: Block | None) -> None:
    """Raise if the processes' loaders differ, which would deadlock, or give the same rows."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(block and block.data)]
    signature = zlib.crc32(repr(block and (shapes, block.batch_count, block.ends_epoch)).encode())
    signatures, checksums = distributed.allgather_integers(signature, block.checksum if block else 0).T
    if len(set(signatures)) > 1:
        raise TensortreeError("the processes' loaders must give equally many batches, of the same shapes")
    if checksums.all() and len(set(checksums)) < len(checksums):
        raise TensortreeError("two processes' loaders give the same rows; each must read only its own shard")


def _allocate_aligned(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Allocate memory that JAX adopts on a CPU without a copy, so that unused pages are never touched."""
    size = math.prod(like.shape) * like.dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(like.shape, like.dtype, memory, offset=-memory.ctypes.data % 64)
