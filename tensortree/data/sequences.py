"""Padding and bucketing of variable-length sequences, which limit the number of compiled shapes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tensortree.errors import TensortreeError
from tensortree.validation import PositiveInt, validate_arguments

type PaddedBatch = tuple[np.ndarray, np.ndarray | None, np.ndarray]  # x, y, mask


def pad(sequences: Sequence[ArrayLike], lengths: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Return `(x, mask)`, zero-padded to the smallest sufficient of `lengths`, or to the longest sequence.

    >>> pad([[7, 8, 9], [5]], lengths=[2, 4, 8])[0]
    array([[7, 8, 9, 0],
           [5, 0, 0, 0]])
    """
    arrays = _convert_sequences(sequences)
    sequence_lengths = np.array(list(map(len, arrays)))
    max_length = sequence_lengths.max()
    candidates = [length for length in (lengths if len(lengths) else [max_length]) if length >= max_length]
    if not candidates:
        raise TensortreeError(
            f"sequence {sequence_lengths.argmax()} has {max_length} steps, more than "
            f"max(lengths)={max(lengths)}; truncate it, or add a larger length"
        )
    mask, steps = np.arange(min(candidates)) < sequence_lengths[:, None], np.concatenate(arrays)
    x = np.zeros((*mask.shape, *steps.shape[1:]), steps.dtype)
    x[mask] = steps
    return x, mask


class Buckets:
    """A loader of `(x, y, mask)` batches of similar-length sequences, in at most `buckets` shapes.

    `y` has one target per sequence or, with `per_step`, one per time step; it is None without targets.
    `fit` shuffles the batches and their rows as a function of the seed and the step. A bucket's last batch is
    padded with repeated sequences. Evaluation masks those rows, so that each sequence counts once.
    """

    @validate_arguments
    def __init__(
        self,
        x: Sequence[ArrayLike],
        y: Sequence[ArrayLike] | np.ndarray | None,
        batch_size: PositiveInt = 32,
        *,
        buckets: PositiveInt = 4,
        per_step: bool = False,
    ) -> None:
        if y is not None and len(x) != len(y):
            raise TensortreeError(f"x has {len(x)} sequences, but y has {len(y)} targets")
        self.x, self.batch_size = _convert_sequences(x), min(batch_size, len(x))
        sequence_lengths = np.array(list(map(len, self.x)))
        self.y = None if y is None else _convert_targets(y, sequence_lengths, per_step)
        self.bucket_lengths = _choose_bucket_lengths(sequence_lengths, buckets)
        bucket_ids = np.searchsorted(self.bucket_lengths, sequence_lengths)
        # Longest bucket first, so that the first batch is a valid example input for `init`.
        self.indices_by_bucket = [
            np.flatnonzero(bucket_ids == bucket_id) for bucket_id in reversed(range(len(self.bucket_lengths)))
        ]

    def __len__(self) -> int:
        return sum(map(self._count_batches, self.indices_by_bucket))

    def __iter__(self) -> Iterator[PaddedBatch]:
        return map(self._build_batch, self._split_buckets(self.indices_by_bucket))

    def iterate_shuffled(self, seed: list[int]) -> Iterator[PaddedBatch]:
        """Iterate over one training epoch in an order determined by `seed`, with repeated rows unmasked."""
        rng = np.random.default_rng(seed)
        batches = self._split_buckets([rng.permutation(indices) for indices in self.indices_by_bucket])
        return (
            self._build_batch(np.resize(batches[index], self.batch_size))
            for index in rng.permutation(len(batches))
        )

    def _count_batches(self, indices: np.ndarray) -> int:
        return -(-len(indices) // self.batch_size)

    def _split_buckets(self, indices_by_bucket: list[np.ndarray]) -> list[np.ndarray]:
        """Return the sequence indices of each batch."""
        return [
            batch_indices
            for indices in indices_by_bucket
            for batch_indices in np.array_split(indices, self._count_batches(indices))
        ]

    def _build_batch(self, indices: np.ndarray) -> PaddedBatch:
        """Pad the sequences at `indices`, and add masked repeats up to `batch_size` rows."""
        padded_indices = np.resize(indices, self.batch_size)
        x, mask = pad([self.x[index] for index in padded_indices], self.bucket_lengths)
        mask[len(indices) :] = False
        if isinstance(self.y, list):
            return x, pad([self.y[index] for index in padded_indices], self.bucket_lengths)[0], mask
        return x, None if self.y is None else self.y[padded_indices], mask


def _convert_sequences(sequences: Sequence[ArrayLike] | np.ndarray) -> list[np.ndarray]:
    arrays = [np.asarray(sequence) for sequence in sequences]
    if not arrays:
        raise TensortreeError("expected at least one sequence, found none")
    for index, array in enumerate(arrays):
        if not array.ndim or not len(array) or array.shape[1:] != arrays[0].shape[1:]:
            raise TensortreeError(
                f"sequence {index} has shape {array.shape}; expected at least one time step, "
                f"and the step shape {arrays[0].shape[1:]} of sequence 0"
            )
    return arrays


def _convert_targets(
    y: Sequence[ArrayLike] | np.ndarray, sequence_lengths: np.ndarray, per_step: bool
) -> list[np.ndarray] | np.ndarray:
    """Validate `y`. Return a list of target sequences with `per_step`, otherwise one array."""
    if not per_step:
        if len({np.shape(target) for target in y}) > 1:
            raise TensortreeError("the targets in y differ in shape. For one per step, set per_step=True.")
        return np.asarray(y)
    targets = _convert_sequences(y)
    for index, (length, target) in enumerate(zip(sequence_lengths, targets, strict=True)):
        if length != len(target):
            raise TensortreeError(f"sequence {index} has {length} steps, but {len(target)} targets")
    return targets


def _choose_bucket_lengths(sequence_lengths: np.ndarray, bucket_count: int) -> list[int]:
    """Start with the maximum length, then greedily add the length that saves the most padding."""
    candidates, counts = np.unique(sequence_lengths, return_counts=True)
    cumulative_counts, selected = np.cumsum(counts), [len(candidates) - 1]
    while len(selected) < min(bucket_count, len(candidates)):
        current_buckets = np.searchsorted(selected, np.arange(len(candidates)))
        reassigned_counts = cumulative_counts - np.append(0, cumulative_counts[selected])[current_buckets]
        saved_padding = reassigned_counts * (candidates[selected][current_buckets] - candidates)
        selected = sorted([*selected, int(np.argmax(saved_padding))])
    return [int(length) for length in candidates[selected]]
