"""The state of a fit outside `TrainState`. Each checkpoint stores it as JSON, for an exact resume."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

type Record = dict[str, Any]


@dataclass(frozen=True)
class FitRange:
    """The step at which a fit began, and its length."""

    start: int
    epochs: int | None
    steps: int | None


@dataclass
class LoopState:
    """Fields are replaced and never mutated in place, so a shallow copy is a snapshot."""

    fit_range: FitRange
    identity: dict[str, Any]  # must be equal on resume: the seed, the data and the batch size
    result: Literal["last", "best"] = "last"  # the state that the fit returns, and that a run directory loads
    finished: bool = False
    stopped_early: bool = False  # unlike a finished fit, it continues with a larger `patience`
    initial_checksum: str | None = None  # of the parameters
    best_step: int | None = None
    best_score: float | None = None
    records_since_best: int = 0
    validation_pending: bool = False  # an interrupt came between the last step and its validation
    statistics: dict[str, Any] = field(default_factory=dict)  # raveled, since the last record
    skipped_count: int = 0
    consecutive_skips: int = 0
    first_nonfinite_index: int = 0
    mean_weight: list[float] | None = None  # of a loader's batches so far
    first_step: dict[str, Any] | None = None  # its results, which a resume must reproduce
    optimizer_signature: dict[str, str] | None = None
    validation_digest: list[float] | None = None  # of a validation loader
    callback_states: dict[str, Any] = field(default_factory=dict)
    pipeline_state: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        fit_range = self.fit_range
        return {key: getattr(self, name) for key, name in _FIELDS_BY_KEY.items()} | {
            "span": {"start": fit_range.start, "epochs": fit_range.epochs, "steps": fit_range.steps},
            "sums": {name: np.asarray(values).tolist() for name, values in self.statistics.items()},
        }

    @classmethod
    def from_json(cls, metadata: dict[str, Any]) -> "LoopState":
        """Parse the result of `to_json`. Raise ValueError for anything else."""
        import pydantic  # only a resumed fit waits for this import

        fields = {name: metadata[key] for key, name in _FIELDS_BY_KEY.items() if key in metadata}
        if isinstance(span := fields.get("fit_range"), dict):
            fields["fit_range"] = {
                "start": span.get("start"),
                "epochs": span.get("epochs"),
                "steps": span.get("steps"),
            }
        return pydantic.TypeAdapter(cls).validate_python(fields)


# The keys are part of the checkpoint format.
_FIELDS_BY_KEY = {
    "span": "fit_range",
    "identity": "identity",
    "default": "result",
    "finished": "finished",
    "stopped_early": "stopped_early",
    "first_weights": "initial_checksum",
    "best_step": "best_step",
    "best_loss": "best_score",
    "records_since_best": "records_since_best",
    "record_is_owed": "validation_pending",
    "sums": "statistics",
    "skipped": "skipped_count",
    "skipped_in_a_row": "consecutive_skips",
    "culprit": "first_nonfinite_index",
    "mean_weight": "mean_weight",
    "first_step": "first_step",
    "optimizer": "optimizer_signature",
    "validation_digest": "validation_digest",
    "callbacks": "callback_states",
    "pipeline": "pipeline_state",
}
