"""Evaluation for the runner, which shares the compilation of a fit's validation."""

from typing import Any

import numpy as np

from tensortree.data.batches import as_batch, take_rows
from tensortree.train.batch_validation import BatchValidator
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.devices import translate_oom_errors
from tensortree.train.evaluation import BLOCK_LENGTHS, EvaluationBatches, select_validation_batch_size
from tensortree.train.initialization import prepare_state
from tensortree.train.state import TrainState


class Evaluator:
    """Evaluates with the batch size that validation uses in a fit with `training_batch_size`."""

    def __init__(self, functions: CompiledFunctions, state: TrainState, training_batch_size: int) -> None:
        self.state, self.training_batch_size = prepare_state(functions.config, state), training_batch_size
        self.validator = BatchValidator(
            functions, self.state, functions.config.get_microbatch_size(training_batch_size)
        )

    def validate_data(self, data: Any) -> None:
        """Raise TensortreeError for invalid `data`, without running the model."""
        for _ in EvaluationBatches(data, 4096, self.validator):
            pass

    def evaluate(self, data: Any) -> tuple[dict[str, float], np.ndarray]:
        """Return the scores, and as two rows each example's target and prediction if they are scalars."""
        with translate_oom_errors():
            return EvaluationBatches(data, self._get_batch_size(data), self.validator).evaluate(
                self.state, with_predictions=True
            )

    def warm_up_compilation(self, arrays: Any) -> None:
        """Evaluate just enough rows of `arrays` to compile what all of them need."""
        self.evaluate(take_rows(as_batch(arrays), slice(max(BLOCK_LENGTHS) * self._get_batch_size(arrays))))

    def _get_batch_size(self, data: Any) -> int:
        return select_validation_batch_size(data, self.training_batch_size, self.validator)
