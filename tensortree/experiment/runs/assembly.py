"""Construction of the dataset, the model and the trainer from a config."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np

from tensortree import nn
from tensortree.data import Dataset
from tensortree.data.batches import Batch, as_batch, compute_fingerprint, is_array_data
from tensortree.data.dataset import use_format_1_splits
from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import Config
from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.config.optimizers import build_optimizer
from tensortree.experiment.config.resolution import ResolvedConfig, get_first_example, resolve_config
from tensortree.nn.generation import get_carry_shapes
from tensortree.nn.layer import as_layer, get_library_name
from tensortree.train import Trainer, TrainState
from tensortree.train.evaluator import Evaluator
from tensortree.tree.leaves import describe_leaf

type TrainerFactory = Callable[[ResolvedConfig, Dataset], Trainer]


@dataclass(frozen=True)
class TrainingSetup:
    """A resolved config and the objects that are built from it."""

    config: ResolvedConfig
    dataset: Dataset
    trainer: Trainer
    state: TrainState
    example: Batch

    def create_evaluator(self) -> Evaluator:
        return Evaluator(self.trainer.functions, self.state, self.config.batch_size)


def load_dataset(config: Config, **preprocessing: object) -> Dataset:
    """Call the data source. `preprocessing` is the result of `RunDirectory.read_preprocessing`."""
    dataset = config.data.call_factory(seed=config.seed, batch_size=config.batch_size, **preprocessing)
    with config.document.locate_errors(("data",)):
        if not isinstance(dataset, Dataset):
            raise TensortreeError(
                f"{config.data.type} must return a tensortree.data.Dataset, found {describe_leaf(dataset)}"
            )
        if any(
            isinstance(split, Iterator) for split in (dataset.train, *dataset.get_held_out_splits().values())
        ):
            raise TensortreeError(
                "a split is an iterator, which can be read only once. Return arrays, or a loader whose "
                "__iter__ returns a new iterator."
            )
    return dataset


def load_run_dataset(config: Config, preprocessing: JsonObject, identity: JsonObject) -> Dataset:
    """Load the dataset with the split that a run trained on, whose checkpoint has `identity`."""

    def has_stored_split(dataset: Dataset) -> bool:
        return compute_fingerprint(as_batch(dataset.train)).items() <= identity.items()

    dataset = load_dataset(config, **preprocessing)
    if identity and is_array_data(dataset.train) and not has_stored_split(dataset):
        with (
            use_format_1_splits(),
            contextlib.suppress(TensortreeError),
            warnings.catch_warnings(action="ignore"),
        ):
            candidate = load_dataset(config, **preprocessing)
            return candidate if has_stored_split(candidate) else dataset
    return dataset


def build_model(config: Config) -> nn.Layer:
    """Build the model, and wrap an Equinox or Flax module as a `Layer`."""
    random_arguments: dict[str, object] = {}
    injected_parameters = config.model.registry.get_injected_parameters(config.model.factory)
    if "key" in injected_parameters:
        random_arguments["key"] = jax.random.key(config.seed)
    if "rngs" in injected_parameters:
        random_arguments["rngs"] = importlib.import_module("flax.nnx").Rngs(config.seed)
    model = config.model.call_factory(**random_arguments)
    with config.document.locate_errors(("model",)):
        # Equinox's make_with_state returns (module, state).
        adapter_arguments = model if isinstance(model, tuple) and model else (model,)
        if library_name := get_library_name(adapter_arguments[0]):
            model = getattr(nn, f"from_{library_name}")(*adapter_arguments)
        return as_layer(config.model.type, model)


def build_trainer(config: ResolvedConfig, dataset: Dataset) -> Trainer:
    """Build the model, the optimizer and their trainer."""
    return Trainer(
        build_model(config),
        optimizer=build_optimizer(config.optimizer, config.total_steps),
        preprocess=dataset.preprocess,
        postprocess=dataset.postprocess,
        **config.get_trainer_options(),
    )


def build_setup(
    config: Config, dataset: Dataset, trainer_factory: TrainerFactory = build_trainer
) -> TrainingSetup:
    """Resolve `config` against `dataset`, and build the trainer and its initial state."""
    example = get_first_example(dataset.train)
    resolved_config = resolve_config(config, dataset, example)
    trainer = trainer_factory(resolved_config, dataset)
    with config.document.locate_errors(()):
        state = trainer.init(example.x, config.seed)
        if dataset.vocabulary and not config.objective:
            _require_causal_model(trainer, state, example.x[0])
    return TrainingSetup(resolved_config, dataset, trainer, state, example)


def _require_causal_model(trainer: Trainer, state: TrainState, token_ids: np.ndarray) -> None:
    """Raise if an output depends on later tokens, which would leak the targets of a language model."""
    if get_carry_shapes(trainer.model, state.params, 1) is not None:
        return  # A model that supports incremental decoding is causal by construction.
    midpoint = len(token_ids) // 2
    perturbed_ids = np.append(token_ids[:midpoint], token_ids[midpoint:] == 0)
    outputs = trainer.predict(state, np.stack([token_ids, perturbed_ids]))
    if outputs.ndim == 3 and not np.allclose(outputs[0, :midpoint], outputs[1, :midpoint], atol=1e-5):
        raise TensortreeError(
            "the model is not causal: its outputs depend on later tokens. For text, use causal attention, "
            "unidirectional recurrent layers, and convolutions that pad only on the left."
        )
