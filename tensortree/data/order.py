"""The row indices of each training batch, as a pure function of the seed and the step."""

import functools

import numpy as np


class BatchOrder:
    """Batch s is the slice [sB, (s + 1)B) of the concatenated per-epoch permutations, for batch size B."""

    def __init__(self, row_count: int, batch_size: int, seed: list[int]) -> None:
        self.row_count, self.batch_size = row_count, min(batch_size, row_count)
        self._get_permutation = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([*seed, epoch]).permutation(row_count)
        )

    def get_indices(self, step: int, batch_count: int) -> np.ndarray:
        """Return the `[batch_count, batch_size]` row indices of the batches that start at `step`."""
        start, stop = step * self.batch_size, (step + batch_count) * self.batch_size
        row_count = self.row_count
        slices = [
            self._get_permutation(epoch)[max(start - epoch * row_count, 0) : stop - epoch * row_count]
            for epoch in range(start // row_count, -(-stop // row_count))
        ]
        return np.concatenate(slices).reshape(batch_count, self.batch_size)

    def get_epoch_count(self, step: int) -> float:
        """Return the fractional number of epochs completed after `step` steps."""
        return step * self.batch_size / self.row_count

    def get_step_after_epochs(self, step: int, epochs: int) -> int:
        """Return the first step at which `epochs` further epochs are complete."""
        position = step * self.batch_size
        # An epoch's last batch extends into the next epoch. Count those rows, so that 1 + 1 epochs equal 2.
        if position % self.row_count < self.batch_size:
            position -= position % self.row_count
        return -(-(position + epochs * self.row_count) // self.batch_size)

    def get_next_epoch_end(self, step: int) -> int:
        """Return the first step after `step` that completes an epoch."""
        return -(-(step * self.batch_size // self.row_count + 1) * self.row_count // self.batch_size)
