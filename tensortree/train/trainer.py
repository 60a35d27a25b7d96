"""The trainer: the public interface to training, evaluation and prediction."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tensortree.backend import Kernels
from tensortree.data.batches import Batch, as_arrays, as_batch, is_array_data, is_number_list
from tensortree.errors import TensortreeError, lookup_option
from tensortree.nn import Layer
from tensortree.nn.layer import as_layer
from tensortree.objectives.losses import LossFunction
from tensortree.objectives.metric_set import Metrics, MetricSet
from tensortree.optim.optimizers import Optimizer
from tensortree.train import initialization
from tensortree.train.batch_validation import BatchValidator, canonicalize_dtypes
from tensortree.train.callbacks import CallbackFunction, CallbackRunner
from tensortree.train.checkpoint_manager import Checkpoints
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.devices import DevicePlacement, ShardOption, translate_oom_errors
from tensortree.train.early_stopping import EarlyStopping, Mode
from tensortree.train.evaluation import EvaluationBatches
from tensortree.train.fitting import FitOptions, run_fit
from tensortree.train.input_pipeline import create_mean_weight
from tensortree.train.loop_state import FitRange, Record
from tensortree.train.lowering import lower_step
from tensortree.train.phases import UpdatePhase, init_optimizers, resolve_phases
from tensortree.train.precision import Precision, get_compute_dtype
from tensortree.train.prediction_inputs import create_input_batch, create_prediction_data
from tensortree.train.state import TrainState
from tensortree.train.step_config import StepConfig
from tensortree.tree.leaves import PyTree, get_shapes
from tensortree.validation import Fraction, PositiveFloat, PositiveInt, Seed, validate_arguments

DEFAULT_BATCH_SIZE = 32


class Trainer:
    """Trains and runs one model. It holds compiled functions, and a `TrainState` holds the arrays.

    It minimizes one of three things. `loss` is a name or a function `(outputs, targets) -> values`, with one
    or more values for each example. `objective` is a function `(apply, batch, key) -> {"loss": values, ...}`
    that calls the model itself. `phases` is `{name: UpdatePhase}`, for several optimizers.

    `optimizer` is any optax transformation, by default Adam. `preprocess(x)` runs on the device before the
    model. `postprocess` turns outputs into predictions, and a regression's outputs and targets into the units
    of its metrics. `accumulate` splits each batch into that many microbatches, to save memory. With
    `average`, a decay such as 0.999, evaluation uses a moving average of the parameters.

    `precision` is the dtype to compute in; parameters and moments stay in float32 or wider. `devices`, a
    count or a list, share each batch: by default all accelerators. `shard` splits the state over them too:
    True, or `{glob: True, False or an axis}`. `kernels` overrides the kernels for those devices, for example
    with the "reference" ones. On a GPU, `deterministic=False` allows kernels whose rounding varies.

    >>> import numpy as np
    >>> from tensortree import nn, optim
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> trainer = Trainer(nn.Dense(1), loss="mse", optimizer=optim.const_step(0.3))
    >>> state, history = trainer.fit(trainer.init(x[:1]), (x, 3 * x), epochs=30, progress=False)
    >>> round(state.params["kernel"].item(), 3)
    3.0
    """

    # Without a __dict__, assigning to a setting raises instead of having no effect.
    __slots__ = ("_column_names", "_takes_tuple", "functions", "latest_state")

    @validate_arguments
    def __init__(
        self,
        model: Layer,
        loss: str | LossFunction | None = None,
        optimizer: Optimizer | None = None,
        metrics: Metrics = (),
        *,
        objective: Callable[..., Any] | None = None,
        phases: Mapping[str, UpdatePhase] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
        accumulate: PositiveInt = 1,
        average: Fraction | None = None,
        precision: Precision | None = None,
        devices: PositiveInt | Sequence[jax.Device] | None = None,
        shard: ShardOption = False,
        kernels: Kernels = "auto",
        deterministic: bool = True,
    ) -> None:
        resolved_phases = resolve_phases(loss, objective, phases, optimizer)
        config = StepConfig(
            model=as_layer("model", model),
            phases=resolved_phases,
            metrics=MetricSet(metrics, resolved_phases[0].objective.task),
            init_optimizers=jax.jit(functools.partial(init_optimizers, resolved_phases)),
            preprocess=preprocess or (lambda x: x),
            postprocess=postprocess or (lambda outputs: outputs),
            accumulate=accumulate,
            average=average,
            devices=DevicePlacement(devices, shard),
            dtype=get_compute_dtype(precision),
            kernels=kernels,
            deterministic=deterministic,
        )
        _ = config.backend  # validates `kernels`
        self._set_functions(CompiledFunctions(config))

    def _set_functions(self, functions: CompiledFunctions) -> None:
        self.functions = functions
        self._column_names: list[Any] | None = None
        self._takes_tuple: bool | None = None
        #: The state that the last `fit` had reached, if an interrupt or an error ended it.
        self.latest_state: TrainState | None = None

    @classmethod
    def from_functions(cls, functions: CompiledFunctions) -> "Trainer":
        """Return a trainer that shares the compilations of `functions`, as the trials of a sweep do."""
        trainer = cls.__new__(cls)
        trainer._set_functions(functions)
        return trainer

    @property
    def model(self) -> Layer:
        return self.functions.config.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or with phases a dict of them."""
        phases = self.functions.config.bind_hyperparameters(self.functions.hyperparameters).phases
        return {phase.name: phase.optimizer for phase in phases} if phases[0].name else phases[0].optimizer

    @property
    def devices(self) -> list[jax.Device]:
        """The devices that hold the state."""
        return list(self.functions.config.devices.devices)

    @validate_arguments
    def init(self, x: PyTree, seed: Seed = 0) -> TrainState:
        """Return the state before training, for inputs shaped like the batch `x`. One row is enough."""
        x, self._column_names = x.x if isinstance(x, Batch) else x, None
        self._takes_tuple = isinstance(x, tuple | list) and not is_number_list(x)
        self._require_same_columns((x,))
        with translate_oom_errors():
            return initialization.init_state(self.functions.config, canonicalize_dtypes(as_arrays(x)), seed)

    def reset_optimizer(self, state: TrainState) -> TrainState:
        """Return `state` with a new optimizer state and weight average, as for fine-tuning."""
        return initialization.reset_optimizer(self.functions.config, state)

    @validate_arguments
    def fit(
        self,
        state: TrainState,
        data: Any,
        *,
        batch_size: PositiveInt | None = None,
        epochs: PositiveInt | None = None,
        steps: PositiveInt | None = None,
        validation: Any = None,
        callbacks: Sequence[CallbackFunction] = (),
        checkpoint: str | os.PathLike[str] | Checkpoints | None = None,
        log_every: PositiveInt | None = None,
        patience: PositiveInt | None = None,
        monitor: str = "loss",
        mode: Mode | None = None,
        progress: bool = True,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> tuple[TrainState, list[Record]]:
        """Train for `epochs` or `steps` more. Return the new state and the history; `state` stays valid.

        `data` is `(x, y)`, `(x, y, mask)` or a `Batch`, shuffled into batches of `batch_size` (default 32),
        or a loader of such batches. The history has a record, with scores on `validation`, every `log_every`
        steps: by default each epoch, or with `steps` a tenth of them, but from 10 to 1,000.

        The validation score `monitor` selects the best state; `mode`, "min" or "max", is needed for a score
        of your own. With `patience`, training stops after that many records without a better one, and returns
        the best state. With `checkpoint`, a directory, a rerun of the same call finishes the same run.
        `tensorboard` is a directory for event files.
        """
        if (epochs is None) == (steps is None):
            raise TensortreeError("fit needs either epochs or steps")
        if batch_size and not is_array_data(data):
            raise TensortreeError("batch_size is for arrays; a loader's batches are used without rebatching")
        if validation is None and (patience or monitor != "loss"):
            raise TensortreeError(f"{'patience' if patience else 'monitor'} needs validation data")
        self.latest_state = None
        self._require_same_columns(data, validation)
        state = initialization.promote_trainable_params(self.functions.config, self._prepare_state(state))
        if checkpoint == "":
            raise TensortreeError("checkpoint: expected a directory or None, found an empty string")
        if not isinstance(checkpoint, Checkpoints):
            checkpoint = Checkpoints(checkpoint) if checkpoint else None
        options = FitOptions(
            fit_range=FitRange(int(state.step), epochs, steps),
            batch_size=batch_size or DEFAULT_BATCH_SIZE,
            log_every=log_every or (steps and min(max(-(-steps // 10), 10), 1000)),
            early_stopping=EarlyStopping.from_options(monitor, mode, patience, self.functions.config.metrics),
            callbacks=CallbackRunner(callbacks),
            checkpoints=checkpoint,
            shows_progress=progress,
            tensorboard=tensorboard,
        )
        with translate_oom_errors():
            return run_fit(
                self.functions,
                state,
                data,
                validation,
                options,
                functools.partial(setattr, self, "latest_state"),
            )

    @validate_arguments
    def evaluate(self, state: TrainState, data: Any, *, batch_size: PositiveInt = 256) -> dict[str, float]:
        """Return the loss terms and the metrics over `data`. Each example counts once, at any batch size."""
        self._require_same_columns(data)
        state = self._prepare_state(state)
        with translate_oom_errors():
            return EvaluationBatches(
                data, batch_size, BatchValidator(self.functions, state, batch_size)
            ).evaluate(state)[0]

    @validate_arguments
    def predict(
        self, state: TrainState, x: PyTree, mask: PyTree = None, *, batch_size: PositiveInt = 256
    ) -> PyTree:
        """Return the model's outputs on the host, for the inputs `x` or for any data that `fit` takes."""
        data, state = create_prediction_data(x, mask, self._takes_tuple), self._prepare_state(state)
        self._require_same_columns(data)
        with translate_oom_errors():
            return EvaluationBatches(data, batch_size, BatchValidator(self.functions, state, None)).predict(
                state
            )

    def forward(self, state: TrainState, x: PyTree, mask: PyTree = None, *, path: str = "") -> PyTree:
        """Return the outputs for one batch in evaluation mode, on the device. Jitted.

        With `path`, only that sublayer runs, without `preprocess` and `postprocess`.
        """
        self._require_same_columns((x,))
        batch = as_arrays(create_input_batch(x, mask, takes_tuple=None))
        state = initialization.prepare_state(self.functions.config, state)
        return self.functions.forward(state, canonicalize_dtypes(batch, copy=True), path)

    def grad(
        self, state: TrainState, batch: Any, phase: str | None = None
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """Return `(loss, grads, model_state)` for one training batch. Frozen leaves get None. Jitted."""
        config = self.functions.config
        self._require_same_columns(batch)
        indices = {str(resolved.name): index for index, resolved in enumerate(config.phases)}
        index = lookup_option("phase", str(phase), indices)
        state = initialization.prepare_state(config, state)
        return self.functions.grad(state, canonicalize_dtypes(as_batch(batch), copy=True), index)

    def step(
        self, state: TrainState, batch: Any, mean_weight: PositiveFloat | None = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """Run one step of `fit` on `batch`. Return the next state, and the scores on the device. Jitted.

        `mean_weight` is the mean of the nonzero loss weights over all the data; by default, over `batch`.
        """
        self._require_same_columns(batch)
        state = initialization.promote_trainable_params(self.functions.config, self._prepare_state(state))
        batch = canonicalize_dtypes(as_batch(batch), copy=True)
        self.functions.config.require_divisible(batch.size)
        return self.functions.step(state, batch, mean_weight and create_mean_weight(mean_weight))

    def lower(self, state: TrainState, batch: Any) -> jax.stages.Lowered:
        """Lower the step of `fit` for one batch. Nothing runs, and no array is allocated.

        Any array may be a `jax.ShapeDtypeStruct`. The step is for the devices of the state's shardings, or
        else for the trainer's. `.compile().memory_analysis()` gives the memory that it needs.
        """
        return lower_step(
            self.functions, self._require_state(state), get_shapes(as_batch(batch, allow_shapes=True))
        )

    def _require_same_columns(self, *splits: Any) -> None:
        """A data frame's columns are used by position, so their order must stay as it first was."""
        for x in (split[0] for split in splits if isinstance(split, tuple | list) and split):
            names = list(getattr(x, "columns", self._column_names or []))
            if self._column_names and names != self._column_names:
                raise TensortreeError(
                    f"expected the columns {self._column_names!r:.300}, found {names!r:.300}"
                )
            self._column_names = names

    def _prepare_state(self, state: object) -> TrainState:
        return initialization.prepare_state(self.functions.config, self._require_state(state))

    def _require_state(self, state: object) -> TrainState:
        if not isinstance(state, TrainState):
            raise TensortreeError(
                f"expected a TrainState, found a {type(state).__name__}. "
                "Trainer.init creates one, and load(path, like=state) reads one."
            )
        if ("average" in state.extras) != bool(self.functions.config.average):
            raise TensortreeError(
                "a state with a weight average needs a trainer with average=, and vice versa. "
                "trainer.reset_optimizer(state) adapts a state to the trainer."
            )
        return state
