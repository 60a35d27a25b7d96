"""Tracking the best validation score."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tensortree.errors import TensortreeError, lookup_option
from tensortree.objectives.metric_set import MetricSet
from tensortree.train.loop_state import LoopState, Record

Mode = Literal["min", "max"]


@dataclass(frozen=True)
class EarlyStopping:
    monitor: str
    mode: str
    patience: int | None

    @classmethod
    def from_options(
        cls, monitor: str, mode: Mode | None, patience: int | None, metrics: MetricSet
    ) -> "EarlyStopping":
        """Resolve `mode`, which is known for losses and built-in metrics."""
        resolved_mode = mode or metrics.get_mode(monitor) or ""
        if resolved_mode:
            lookup_option("mode", resolved_mode, dict.fromkeys(["min", "max"]))
        return cls(monitor, resolved_mode, patience)

    def validate_monitor(self, score_names: Collection[str]) -> None:
        lookup_option("monitor", self.monitor, dict.fromkeys(score_names))
        if not self.mode:
            raise TensortreeError(
                f'monitor={self.monitor!r} needs mode="min" or mode="max", whichever is better for that score'
            )

    def get_identity(self) -> dict[str, str]:
        """Return the settings that must be equal on resume. The default is omitted."""
        return (
            {} if (self.monitor, self.mode) == ("loss", "min") else {"monitor": f"{self.mode} {self.monitor}"}
        )

    def update_best(self, loop_state: LoopState, record: Record) -> bool:
        """Return whether `record` has the best score so far, and count it in `loop_state`."""
        if "validation" not in record:
            return False
        score, best = record["validation"][self.monitor], loop_state.best_score
        sign = 1 if self.mode == "min" else -1
        is_best = bool(sign * score < (math.inf if best is None else sign * best))
        if is_best:
            loop_state.best_step, loop_state.best_score = record["step"], score
        loop_state.records_since_best = 0 if is_best else loop_state.records_since_best + 1
        return is_best

    def should_stop(self, loop_state: LoopState) -> bool:
        return bool(self.patience and loop_state.records_since_best >= self.patience)
