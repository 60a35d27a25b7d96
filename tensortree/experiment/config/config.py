"""The immutable, validated config. Validation completes before any data is loaded."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from tensortree.errors import TensortreeError, lookup_option
from tensortree.experiment.config import components, optimizers
from tensortree.experiment.config.annotations import get_parameters
from tensortree.experiment.config.callbacks import CallbackFactory, parse_callback
from tensortree.experiment.config.components import Arguments, Component, serialize_components
from tensortree.experiment.config.devices import use_device
from tensortree.experiment.config.document import ConfigSource, Document, JsonObject, Overrides
from tensortree.experiment.config.schema import SchemaParser
from tensortree.experiment.config.trust import ImportPolicy
from tensortree.experiment.config.user_modules import UserCode
from tensortree.experiment.config.weights import restore_weights
from tensortree.objectives.losses import LossFunction
from tensortree.objectives.metric_set import MetricLike, Metrics, MetricSet
from tensortree.objectives.objective import FunctionObjective
from tensortree.objectives.supervised import SupervisedObjective
from tensortree.train import Checkpoints, Trainer, tensorboard
from tensortree.train.trainer import DEFAULT_BATCH_SIZE
from tensortree.tree import flatten

# These names are stored as keys of config.yaml and sweep.json.
TOP_LEVEL_TRAINER_KEYS = ("devices", "shard", "precision", "kernels", "deterministic")
TRAIN_TRAINER_KEYS = ("accumulate", "average")
_FIT_KEYS = ("epochs", "steps", "batch_size", "log_every", "patience", "monitor", "mode", "callbacks")
_TOP_LEVEL_PARAMETERS = {
    **get_parameters(Trainer.init, "seed"),
    **get_parameters(use_device, "device"),
    **get_parameters(Trainer.__init__, *TOP_LEVEL_TRAINER_KEYS),
}
SECTIONS = [*_TOP_LEVEL_PARAMETERS, "code", "data", "model", "init", "optimizer", "train", "checkpoint"]
_TRAIN_PARAMETERS = {
    **get_parameters(Trainer.fit, *_FIT_KEYS),
    **get_parameters(Trainer.__init__, *TRAIN_TRAINER_KEYS),
    "tensorboard": inspect.Parameter(
        "tensorboard", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool
    ),
    "objective": inspect.Parameter(
        "objective", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=str | None
    ),
    # `resolve_config` infers these two from the dataset if they are None.
    **{
        name: p.replace(default=None)
        for name, p in get_parameters(Trainer.__init__, "loss", "metrics").items()
    },
}
_INIT_PARAMETERS = get_parameters(restore_weights, "path", "which", "partial", "drop", "transpose", "rename")
_CHECKPOINT_PARAMETERS = {
    **get_parameters(Checkpoints.__init__, "every_steps", "every_seconds", "keep"),
    "allow_changes": inspect.Parameter(
        "allow_changes",
        inspect.Parameter.KEYWORD_ONLY,
        default=(),
        annotation=list[Literal["data", "initial_state", "model"]],
    ),
}


@dataclass(frozen=True)
class Config:
    """The validated sections of a config. Use `dataclasses.replace` to derive a modified one.

    `loss`, `objective`, `metrics` and `callback_factories` are the imported forms of those keys of `train`.
    `references` are the `module:callable` values that name user code, and `code` has its local modules.
    """

    document: Document
    top_level: Arguments
    code_directories: tuple[Path, ...]
    code: UserCode
    references: tuple[str, ...]
    data: Component
    model: Component
    init: Arguments | None
    optimizer: Component
    train: Arguments
    checkpoint: Arguments
    loss: str | LossFunction | None
    objective: Callable[..., Any] | None
    metrics: Metrics | None
    callback_factories: tuple[CallbackFactory, ...]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, Mapping):
                object.__setattr__(self, name, MappingProxyType(dict(value)))

    @property
    def seed(self) -> int:
        """The seed of the initial weights, the data split and the batch order."""
        return int(self.top_level["seed"])

    @property
    def batch_size(self) -> int:
        """The number of examples in a training batch."""
        return int(self.train["batch_size"])

    @property
    def default_checkpoint(self) -> str:
        """The checkpoint to evaluate: "best" with early stopping, or else "last"."""
        return "best" if self.train["patience"] else "last"

    @property
    def accepted_changes(self) -> set[str]:
        """The entries of `checkpoint.allow_changes` that apply to a run's fingerprint.

        A resume renews the fingerprint, so a stored "model" does not hide a later change.
        """
        is_overridden = any(
            keys[0] == "checkpoint" and keys[1:2] in ((), ("allow_changes",))
            for keys in self.document.overridden_keys
        )
        return {kind for kind in self.checkpoint["allow_changes"] if is_overridden or kind == "data"}

    @property
    def has_user_layers(self) -> bool:
        """Whether the model or one of its layers is a `module:callable`."""
        return any(":" in str(value) for value in flatten(serialize_components(self.model)).values())

    def to_json(self) -> JsonObject:
        """Return the stored form of the config, with defaults and absolute paths."""
        sections = {
            "code": self.code_directories,
            "data": self.data,
            "model": self.model,
            "init": self.init,
            "optimizer": self.optimizer,
            "train": self.train,
            "checkpoint": self.checkpoint,
        }
        return dict(serialize_components({**self.top_level, **sections}))

    def build_fit_options(self) -> dict[str, Any]:
        """Return keyword arguments for `Trainer.fit`, with new callback instances."""
        callbacks = [create_callback() for create_callback in self.callback_factories]
        return {name: self.train[name] for name in _FIT_KEYS} | {"callbacks": callbacks}

    def list_score_names(self) -> list[str] | None:
        """Return the names that scores can have, or None if user code can add loss terms."""
        if self.objective or callable(self.loss) or self.has_user_layers:
            return None
        metrics = ["accuracy", "rmse", "perplexity"] if self.metrics is None else self.metrics
        return ["loss", *MetricSet(metrics, None).metrics]

    @contextlib.contextmanager
    def use_environment(self) -> Iterator[None]:
        """Apply `device` and `precision` to JAX, and make the user modules importable, within the context."""
        with use_device(self.top_level["device"], self.top_level["precision"]), self.code.activate_modules():
            yield


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Read and validate a YAML file or a dict that the user wrote."""
    return parse_config(Document(source, overrides), UserCode(), ImportPolicy())


def parse_config(document: Document, code: UserCode, policy: ImportPolicy) -> Config:
    """Validate `document`, and import its references into `code`. An error names the file, line and key."""
    _validate_section_names(document)
    parser, values = SchemaParser(document, code, policy), document.values
    top_level_values = {name: values[name] for name in _TOP_LEVEL_PARAMETERS if name in values}
    top_level = parser.parse_section((), top_level_values, _TOP_LEVEL_PARAMETERS)
    data = parser.parse_component(("data",), values["data"], components.DATA_SOURCES)
    model = parser.parse_component(("model",), values["model"], components.MODELS)
    optimizer_values = values.get("optimizer") or {}
    if isinstance(optimizer_values, dict):
        optimizer_values = {"type": "adam"} | optimizer_values
    optimizer = parser.parse_component(
        ("optimizer",), optimizer_values, components.OPTIMIZERS, optimizers.CLIPPING_PARAMETERS
    )
    init_values = {"path": values["init"]} if isinstance(values.get("init"), str) else values.get("init")
    init = None if init_values is None else parser.parse_section(("init",), init_values, _INIT_PARAMETERS)
    train = _parse_train_section(parser)
    checkpoint = parser.parse_section(("checkpoint",), values.get("checkpoint"), _CHECKPOINT_PARAMETERS)
    loss, metrics = _import_loss_and_metrics(parser, train)
    objective = _import_objective(parser, train)
    callback_factories = tuple(
        parse_callback(parser, ("train", "callbacks", index), value)
        for index, value in enumerate(train["callbacks"])
    )
    config = Config(
        document=document,
        top_level=top_level,
        code_directories=tuple(parser.code_directories),
        code=code,
        references=tuple(parser.references),
        data=data,
        model=model,
        init=init,
        optimizer=optimizer,
        train=train,
        checkpoint=checkpoint,
        loss=loss,
        objective=objective,
        metrics=metrics,
        callback_factories=callback_factories,
    )
    with code.activate_modules():
        _validate_components(config)
    return config


def _validate_section_names(document: Document) -> None:
    values = document.values
    for name in values:
        with document.locate_errors((name,)):
            if name in _TRAIN_PARAMETERS:
                raise TensortreeError(f"{name} belongs in the section train")
            lookup_option("section", name, dict.fromkeys([*SECTIONS, "sweep"]))
    for name in ("data", "model", "train"):
        if name not in values:
            raise TensortreeError(f"{document.get_origin(()).label}: the section {name!r} is missing")
    for name in _TOP_LEVEL_PARAMETERS.keys() & values["train"] if isinstance(values["train"], dict) else ():
        with document.locate_errors(("train", name)):
            raise TensortreeError(f"{name} belongs at the top level, not in the section train")


def _parse_train_section(parser: SchemaParser) -> JsonObject:
    document = parser.document
    train = parser.parse_section(("train",), document.values["train"], _TRAIN_PARAMETERS)
    train["batch_size"] = train["batch_size"] or DEFAULT_BATCH_SIZE
    # An override of either epochs or steps replaces the other.
    overridden = document.overridden_keys
    for name, other_name in [("epochs", "steps"), ("steps", "epochs")]:
        if ("train", name) in overridden and ("train", other_name) not in overridden and train[name]:
            train[other_name] = None
    if (train["epochs"] is None) == (train["steps"] is None):
        with document.locate_errors(("train",)):
            raise TensortreeError(
                f"set either epochs or steps, found epochs={train['epochs']} and steps={train['steps']}"
            )
    return train


def _import_objective(parser: SchemaParser, train: Arguments) -> Callable[..., Any] | None:
    if (name := train["objective"]) is None:
        return None
    with parser.document.locate_errors(("train", "objective")):
        if ":" not in name:
            raise TensortreeError(
                f"expected module:callable, found {name!r}. A built-in loss goes under train.loss"
            )
        if train["loss"]:
            raise TensortreeError("set either train.loss or train.objective, found both")
        function = parser.import_reference(("train", "objective"), name)
        get_parameters(function)  # This raises if the callable has no signature.
        return FunctionObjective(function).function


def _import_loss_and_metrics(
    parser: SchemaParser, train: Arguments
) -> tuple[str | LossFunction | None, Metrics | None]:
    def import_function(key: str, name: object) -> str | LossFunction:
        if not isinstance(name, str):
            raise TensortreeError(f"expected a name or module:callable, found {name!r}")
        return parser.import_reference(("train", key), name) if ":" in name else name

    def import_metric(name: object) -> MetricLike:
        metric = import_function("metrics", name)
        return metric() if isinstance(metric, type) else metric

    with parser.document.locate_errors(("train", "loss")):
        loss = import_function("loss", train["loss"]) if train["loss"] else None
        task = SupervisedObjective(loss).task if loss else None
    if (names := train["metrics"]) is None:
        return loss, None
    with parser.document.locate_errors(("train", "metrics")):
        metrics: Metrics
        if isinstance(names, dict):
            metrics = {label: import_metric(name) for label, name in names.items()}
        else:
            metrics = tuple(map(import_metric, names))
        MetricSet(metrics, task)
    return loss, metrics


def _validate_components(config: Config) -> None:
    """Build the components that need no data, with placeholder sizes, so that their errors occur early."""
    if config.train["tensorboard"]:
        tensorboard.import_summary_writer()
    if config.model.is_builtin:  # A user-defined model can be slow to build or require the real sizes.
        config.model.call_factory(inputs=2, outputs=2, vocabulary=2, per_step=True, seed=0)
    optimizers.build_optimizer(config.optimizer, config.train["steps"] or optimizers.PLACEHOLDER_STEP_COUNT)
    for optimizer in optimizers.list_base_optimizers(config.optimizer):
        if not optimizer.is_builtin:
            optimizers.validate_external_optimizer(optimizer)
