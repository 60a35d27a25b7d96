"""The factories that a config's `type` key can name, and their validated arguments."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Self

from pydantic.alias_generators import to_snake

from tensortree import data, nn, optim
from tensortree.errors import TensortreeError
from tensortree.experiment.config.annotations import get_parameters
from tensortree.experiment.config.document import Document
from tensortree.experiment.config.origins import KeyPath
from tensortree.nn.layer import get_library_name

type Factory = Callable[..., Any]
type Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Registry:
    """The built-in factories for one category of component.

    `injected` maps each parameter that the run provides, unless the config sets it, to its context key.
    """

    category: str
    factories: Sequence[Factory]
    injected: Mapping[str, str] = field(default_factory=dict)

    def get_factories_by_name(self) -> dict[str, Factory]:
        """Return the built-in factories by their snake-case names."""
        return {to_snake(factory.__name__): factory for factory in self.factories}

    def get_injected_parameters(self, factory: Factory) -> dict[str, str]:
        """Return the context key of each parameter of `factory` that the run provides."""
        injected = dict(self.injected)
        injected |= {"features": "outputs"} if factory is nn.Dense else {}
        injected |= {"key": "key", "rngs": "rngs"} if get_library_name(factory) else {}
        parameters = get_parameters(factory)
        return {name: context_key for name, context_key in injected.items() if name in parameters}


DATA_SOURCES = Registry(
    "data type",
    [data.digits, data.idx, data.npz, data.text, data.table, data.images],
    {name: name for name in ("seed", "batch_size", "vocabulary", "fitted")},
)
_MODEL_CONTEXT = {name: name for name in ("inputs", "outputs", "vocabulary", "per_step", "seed")}
MODELS = Registry(
    "model",
    [nn.mlp, nn.cnn, nn.resnet, nn.rnn, nn.lstm, nn.gru, nn.transformer, nn.Sequential],
    _MODEL_CONTEXT,
)
LAYERS = Registry(
    "layer",
    [
        getattr(nn, name)
        for name in nn.__all__
        if name[0].isupper() and name not in ("ApplyContext", "Layer", "Pointwise")
    ],
    _MODEL_CONTEXT,
)
OPTIMIZERS = Registry(
    "optimizer",
    [
        optim.const_step,
        optim.momentum,
        optim.adagrad,
        optim.rmsprop,
        optim.adam,
        optim.frozen,
        optim.per_path,
    ],
)
SCHEDULES = Registry("schedule", [optim.cosine, optim.linear], {"steps": "steps", "decay_steps": "steps"})


@dataclass(frozen=True)
class Component:
    """A factory and its validated arguments, which can contain nested components."""

    document: Document
    keys: KeyPath
    registry: Registry
    type: str
    factory: Factory
    arguments: Arguments

    def __post_init__(self) -> None:
        object.__setattr__(self, "arguments", MappingProxyType(dict(self.arguments)))

    @property
    def is_builtin(self) -> bool:
        """Whether `type` is a registered name and not a `module:callable` reference."""
        return ":" not in self.type

    def replace_arguments(self, **changes: object) -> Self:
        """Return a copy with new values for the arguments that exist; other names are ignored."""
        return replace(
            self, arguments={name: changes.get(name, value) for name, value in self.arguments.items()}
        )

    def inject_arguments(self, **context: object) -> Self:
        """Return a copy in which `context` provides the unset injected arguments, at any depth."""
        parameters = self.registry.get_injected_parameters(self.factory)
        injected = {name: context[key] for name, key in parameters.items() if key in context}
        explicit = map_components(self.arguments, lambda child: child.inject_arguments(**context))
        return replace(self, arguments=injected | explicit)

    def call_factory(self, **context: object) -> Any:
        """Build the nested components, and return the result of calling `factory`."""
        arguments = map_components(self.inject_arguments(**context).arguments, Component.call_factory)
        variadic = [name for name, p in get_parameters(self.factory).items() if p.kind is p.VAR_POSITIONAL]
        positional = arguments.pop(variadic[0], []) if variadic else []
        with self.document.locate_errors(self.keys):
            try:
                return self.factory(*positional, **arguments)
            except (ValueError, TypeError) as error:
                # An argument error from optax is a config error. User code keeps its traceback.
                if isinstance(error, TensortreeError) or not self.type.startswith("optax"):
                    raise
                raise TensortreeError(f"invalid arguments for {self.type}: {error}") from None


def map_components(value: object, function: Callable[[Component], object]) -> Any:
    """Return a copy of nested mappings and lists with `function` applied to each outermost component."""
    if isinstance(value, Mapping):
        return {name: map_components(item, function) for name, item in value.items()}
    if isinstance(value, list):
        return [map_components(item, function) for item in value]
    return function(value) if isinstance(value, Component) else value


def serialize_components(value: object) -> Any:
    """Convert validated arguments and components to JSON-compatible config values."""
    values = map_components(
        value, lambda child: {"type": child.type, **serialize_components(child.arguments)}
    )
    return json.loads(json.dumps(values, default=str))
