"""Train parameter trees on JAX and optax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensortree import data, experiment, nn, objectives, ops, optim, tree
    from tensortree.checkpoint import export_weights, load, load_weights, save
    from tensortree.errors import TensortreeError
    from tensortree.experiment import run, sweep
    from tensortree.settings import configure
    from tensortree.train import Callback, Checkpoints, Trainer, TrainState, UpdatePhase

__all__ = [
    "Callback",
    "Checkpoints",
    "TensortreeError",
    "TrainState",
    "Trainer",
    "UpdatePhase",
    "configure",
    "data",
    "experiment",
    "export_weights",
    "load",
    "load_weights",
    "nn",
    "objectives",
    "ops",
    "optim",
    "run",
    "save",
    "sweep",
    "tree",
]

_MODULES_BY_NAME = {
    "Callback": "train",
    "Checkpoints": "train",
    "TensortreeError": "errors",
    "TrainState": "train",
    "Trainer": "train",
    "UpdatePhase": "train",
    "configure": "settings",
    "export_weights": "checkpoint",
    "load": "checkpoint",
    "load_weights": "checkpoint",
    "run": "experiment",
    "save": "checkpoint",
    "sweep": "experiment",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `tensortree --help` does not wait for JAX.
    if name in _MODULES_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
