"""`Batch`, the form that all data takes inside the trainer, and conversions to it."""

import sys
from collections.abc import Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from isal.isal_zlib import crc32

from tensortree.distributed import gather_to_host
from tensortree.errors import TensortreeError
from tensortree.tree import flatten
from tensortree.tree.conversion import convert_to_array
from tensortree.tree.leaves import PyTree, describe_leaf, is_prng_key

IGNORED_LABEL = -100  # has loss weight 0 and is not a class
MAX_CHECKSUM_BYTES = 2**31
_RAGGED_HINT = " For sequences of varying length, use data.Buckets or data.pad."
# Stored fingerprints omit these fields while they are None.
_OPTIONAL_FIELDS = ("loss_weights", "segment_ids", "positions")


class Batch(NamedTuple):
    """Arrays, or pytrees of arrays, with one row for each example. It is accepted wherever `(x, y)` is.

    `mask`, `[batch]` or `[batch, time]`, is 0 at padding, which neither the model nor the loss sees.
    `loss_weights` weight the loss and the metrics only, and default to `mask`. In a packed row, tokens attend
    only to those with the same `segment_ids`. `positions` default to each token's index in its segment.
    """

    x: PyTree
    y: PyTree = None
    mask: PyTree = None
    loss_weights: PyTree = None
    segment_ids: PyTree = None
    positions: PyTree = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return int(jax.tree.leaves(self)[0].shape[0])


def is_array_data(data: object) -> bool:
    """Return whether `data` is one `(x, y)` of arrays, as opposed to a loader of batches."""
    if isinstance(data, tuple | dict) or hasattr(data, "__array__"):
        return True
    if isinstance(data, list):
        return not (data and all(isinstance(item, tuple | list) for item in data))
    return not (hasattr(data, "__iter__") or (hasattr(data, "__getitem__") and hasattr(data, "__len__")))


def get_length(loader: object) -> int | None:
    """Return the number of batches in `loader`, or None if it is unknown or infinite."""
    try:
        return len(loader) if isinstance(loader, Sized) and len(loader) < sys.maxsize else None
    except TypeError:  # a PyTorch loader over a stream has a __len__ that raises
        return None


def is_number_list(node: object) -> bool:
    """Return whether `node` is a list of numbers, or of such lists."""
    return isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or is_number_list(node[0]))


def as_arrays(tree: PyTree, allow_shapes: bool = False) -> PyTree:
    """Return `tree` with one array for each list of numbers, PyTorch tensor or data frame."""

    def convert_leaf(leaf: Any) -> Any:
        if allow_shapes and isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if isinstance(leaf, np.ma.MaskedArray) and leaf.mask.any():
            raise TensortreeError(
                "a masked array's mask would be lost; fill it, and pass the mask as (x, y, mask)"
            )
        try:
            array = convert_to_array(leaf)
        except ValueError as error:
            raise TensortreeError(f"{str(error).rstrip('.')}.{_RAGGED_HINT}") from None
        if array.dtype == object and not array.ndim:
            raise TensortreeError(f"expected arrays, found a {type(leaf).__name__}")
        return array

    return jax.tree.map(convert_leaf, tree, is_leaf=is_number_list)


def as_batch(data: object, allow_shapes: bool = False) -> Batch:
    """Convert `(x, y)`, `(x, y, mask)` or a `Batch`, and check that all arrays have the same row count."""
    if not isinstance(data, tuple | list) or not (len(data) in (2, 3) or isinstance(data, Batch)):
        found = f"{len(data)} items" if isinstance(data, tuple | list) else describe_leaf(data)
        hint = " Have the loader return a tuple, such as (batch['image'], batch['label'])."
        raise TensortreeError(
            f"expected data as (x, y), (x, y, mask) or a data.Batch, found {found}. "
            f"Without targets, y is None.{hint if isinstance(data, dict) else ''}"
        )
    batch = Batch(*(None if field is None else as_arrays(field, allow_shapes) for field in data))
    row_counts = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(row_counts) != 1 or row_counts & {(), (0,)}:
        arrays = [(path, leaf) for path, leaf in flatten(batch).items() if leaf is not None]
        shapes = ", ".join(f"{path} is {describe_leaf(leaf)}" for path, leaf in arrays[:10])
        shapes += f", ....{_RAGGED_HINT}" if len(arrays) > 10 else ""
        cause = "the data is empty" if row_counts <= {(0,)} else "every array needs the same number of rows"
        raise TensortreeError(f"{cause}: {shapes or 'it has no arrays'}")
    return batch


def take_rows[T](tree: T, indices: Any) -> T:
    """Index the first axis of every leaf."""
    selected: T = jax.tree.map(lambda leaf: leaf[indices], tree)
    return selected


def split_into_batches(rows: Batch, batch_count: int) -> Batch:
    """Reshape every leaf to `[batch_count, batch_size, ...]`."""
    return Batch(
        *jax.tree.map(lambda leaf: leaf.reshape(batch_count, len(leaf) // batch_count, *leaf.shape[1:]), rows)
    )


def compute_fingerprint(batch: Batch) -> dict[str, str]:
    """Return each array's dtype, shape and checksum by path. Checkpoints store these strings."""
    return {
        path: "None" if leaf is None else f"{describe_leaf(leaf)} with checksum {compute_checksum(leaf)}"
        for path, leaf in flatten(batch).items()
        if leaf is not None or path not in _OPTIONAL_FIELDS
    }


def compute_checksum(tree: PyTree) -> str:
    """Return the CRC-32 of all values in `tree`. A very large array contributes evenly spaced rows."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        array = np.atleast_1d(jax.random.key_data(leaf) if is_prng_key(leaf) else gather_to_host(leaf))
        sample = array[:: 1 + array.nbytes // MAX_CHECKSUM_BYTES]
        for chunk in np.array_split(sample, 1 + sample.nbytes // 2**22):  # bounds the copy of a strided view
            checksum = crc32(np.asarray(chunk, order="C").reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
