"""Optimizers as optax transformations, per-path optimizers, and schedules."""

from typing import NoReturn

from tensortree.errors import format_suggestion
from tensortree.optim.by_path import frozen, per_path
from tensortree.optim.optimizers import adagrad, adam, clip, const_step, momentum, rmsprop
from tensortree.optim.schedules import cosine, linear
from tensortree.optim.updating import update

__all__ = [
    "adagrad",
    "adam",
    "clip",
    "const_step",
    "cosine",
    "frozen",
    "linear",
    "momentum",
    "per_path",
    "rmsprop",
    "update",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{__name__} has no {name!r}. {format_suggestion(name, __all__)}")
