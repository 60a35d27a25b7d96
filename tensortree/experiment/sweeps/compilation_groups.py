"""Sharing of compiled functions between trials that differ only in the seed and float hyperparameters."""

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable, Sequence

from jax.tree_util import Partial

from tensortree.data import Dataset
from tensortree.experiment.config.components import Component, map_components, serialize_components
from tensortree.experiment.config.config import Config
from tensortree.experiment.config.optimizers import build_optimizer
from tensortree.experiment.config.resolution import ResolvedConfig
from tensortree.experiment.runs.assembly import build_trainer
from tensortree.nn.layer import get_library_name
from tensortree.optim.optimizers import Optimizer
from tensortree.train import Trainer

type Hyperparameters = dict[str, float]  # The optimizer's float arguments by key path.
type VariantBuilder = Callable[[Hyperparameters, Partial | None], tuple[Optimizer, Partial | None]]


class CompilationGroups:
    """A cache of trainers for the trials in `configs`. Only hyperparameters that vary are traced."""

    def __init__(self, configs: Sequence[Config]) -> None:
        values_by_name: dict[str, set[float]] = {}
        for config in configs:
            for name, value in _collect_hyperparameters(config.optimizer).items():
                values_by_name.setdefault(name, set()).add(value)
        self._traced_names = {name for name, values in values_by_name.items() if len(values) > 1}
        self._groups: dict[Hashable, tuple[Trainer, VariantBuilder]] = {}

    def get_trainer(self, config: ResolvedConfig, dataset: Dataset) -> Trainer:
        """Return a trainer for one trial, which shares the compiled functions of its group."""
        hyperparameters = _collect_hyperparameters(config.optimizer)
        traced_values = {name: value for name, value in hyperparameters.items() if name in self._traced_names}
        traced_postprocess = dataset.postprocess if isinstance(dataset.postprocess, Partial) else None
        static_values = [
            _map_hyperparameters(config.optimizer, dict.fromkeys(traced_values, 0.0).get),
            config.model,
            config.code_directories,
            config.total_steps,
            # An Equinox or Flax class initializes its weights in its constructor, from the seed.
            get_library_name(config.model.factory) and config.seed,
        ]
        group_key = (
            json.dumps(serialize_components(static_values)),
            repr(config.get_trainer_options() | {"metrics": config.train["metrics"]}),
            dataset.preprocess,
            traced_postprocess is not None or dataset.postprocess,
        )
        if group_key not in self._groups:
            self._groups[group_key] = (
                build_trainer(config, dataset),
                functools.partial(_build_variant, config),
            )
        trainer, build_variant = self._groups[group_key]
        variant = Partial(build_variant, traced_values, traced_postprocess)
        return Trainer.from_functions(dataclasses.replace(trainer.functions, hyperparameters=variant))


def _build_variant(
    config: ResolvedConfig, hyperparameters: Hyperparameters, postprocess: Partial | None
) -> tuple[Optimizer, Partial | None]:
    component = _map_hyperparameters(config.optimizer, hyperparameters.get)
    return build_optimizer(component, config.total_steps), postprocess


def _collect_hyperparameters(optimizer: Component) -> Hyperparameters:
    hyperparameters: Hyperparameters = {}
    _map_hyperparameters(optimizer, hyperparameters.setdefault)
    return hyperparameters


def _map_hyperparameters(component: Component, function: Callable[[str, float], object]) -> Component:
    """Replace each traceable float argument with `function(key_path, value)`.

    In an optax optimizer only `learning_rate` is traceable, because its code can branch on other arguments.
    """
    arguments = map_components(component.arguments, lambda child: _map_hyperparameters(child, function))
    for name, value in arguments.items():
        is_optax_rate = component.type.startswith("optax") and name == "learning_rate"
        if type(value) is float and (component.is_builtin or name.startswith("clip_") or is_optax_rate):
            arguments[name] = function("/".join(map(str, (*component.keys, name))), value)
    return dataclasses.replace(component, arguments=arguments)
