"""Per-parameter norms across occasional single steps, for the report. They are computed on the host."""

import math
import time
from typing import Any

import numpy as np

from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree

MAX_TIME_FRACTION = 0.01
NEGLIGIBLE_SECONDS = 0.02
MAX_SAMPLE_COUNT = 100  # in a fit whose length is known


class ParameterSampler:
    """Decides when to sample, and computes the sample. Timing decides, so no result may depend on it."""

    def __init__(self, start: int, last_step: int | None) -> None:
        self.step_count = (last_step or start) - start
        self.last_sample_step: int | None = None
        self.start_time = self.end_time = self.cost_seconds = 0.0
        self.previous_values: dict[str, np.ndarray] = {}

    def is_due(self, step: int) -> bool:
        if self.last_sample_step is None:
            return True
        interval = step - self.last_sample_step
        is_within_time_budget = time.monotonic() - self.end_time > self.cost_seconds / MAX_TIME_FRACTION
        # A small model is sampled several times even in a short fit.
        is_overdue = (
            self.step_count
            and interval >= max(self.step_count / 3, 30)
            and self.cost_seconds < NEGLIGIBLE_SECONDS
        )
        return bool(
            is_overdue or (is_within_time_budget and interval >= (self.step_count or step) / MAX_SAMPLE_COUNT)
        )

    def begin_sample(self, trainable_params: PyTree) -> None:
        self.start_time = time.monotonic()
        self.previous_values = {
            path: np.array(shard) for path, (shard, _) in _get_shards(trainable_params).items()
        }

    def finish_sample(
        self, trainable_params: PyTree, step: int, squared_grad_norms: dict[str, float]
    ) -> dict[str, Any]:
        """Return each leaf's norm, gradient norm and update-to-weight ratio, and the recent throughput."""
        leaves, step_end_time = {}, time.monotonic()
        with np.errstate(all="ignore"):
            for path, (shard, shard_count) in _get_shards(trainable_params).items():
                previous, norm = self.previous_values.pop(path, None), np.linalg.norm(shard)
                change = (
                    math.nan
                    if previous is None
                    else np.linalg.norm(np.subtract(shard, previous, out=previous))
                )
                values = (
                    norm * math.sqrt(shard_count),
                    math.sqrt(squared_grad_norms[path]),
                    change / norm if norm else 0,
                )
                leaves[path] = [float(f"{value:.3g}") for value in values]
        now, sample = time.monotonic(), {"step": step, "leaves": leaves}
        if self.last_sample_step is not None and step > self.last_sample_step:
            sample["steps_per_second"] = float(
                f"{(step - self.last_sample_step) / (now - self.end_time):.4g}"
            )
        # Exclude the first step's compilation time from the sampling cost.
        self.cost_seconds = (
            3 * (now - step_end_time) if self.last_sample_step is None else now - self.start_time
        )
        self.last_sample_step, self.end_time = step, now
        return sample


def _get_shards(params: PyTree) -> dict[str, tuple[np.ndarray, float]]:
    """Return each leaf's first local shard, raveled, and the number of shards of that size."""
    leaves = {path: leaf for path, leaf in flatten(params).items() if leaf is not None}
    shards = {path: np.asarray(leaf.addressable_data(0)).reshape(-1) for path, leaf in leaves.items()}
    return {path: (shard, leaves[path].size / max(shard.size, 1)) for path, shard in shards.items()}
