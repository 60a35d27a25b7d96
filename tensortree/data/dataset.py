"""The result type of data sources, and the train/validation split."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from tensortree.data.batches import IGNORED_LABEL
from tensortree.data.serialization import JsonObject
from tensortree.errors import TensortreeError
from tensortree.tree.leaves import PyTree

type Split = Any  # `(x, y)`, `(x, y, mask)` or a `Batch` of pytrees, or a loader of such batches
type ArraySplit = tuple[np.ndarray, np.ndarray]
Task = Literal["classification", "regression"]
SPLIT_NAMES = {"train": ["train", "training"], "validation": ["validation", "valid", "val"], "test": ["test"]}
USE_FORMAT_1_SPLITS = ContextVar("use_format_1_splits", default=False)


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set, and the metadata needed to build a model for it.

    Each split is `(x, y)`, `(x, y, mask)`, a `Batch`, or a loader of such batches.

    Attributes:
        classes: The number of classes, or None for regression.
        preprocess: For `Trainer`. Converts a batch of `x` to the model's input on the device, so that
            images can be stored as uint8.
        vocabulary: For text, the characters in token id order.
        postprocess: For `Trainer`. Inverts the standardization of the targets.
        labels: The class names.
        columns: For a table, a description of each column's encoding.
        fitted: The preprocessing fitted on the training split, as JSON values. A run stores it and passes
            it back to a source that has a `fitted` parameter.
    """

    train: Split
    validation: Split | None = None
    test: Split | None = None
    classes: int | None = None
    preprocess: Callable[[PyTree], PyTree] | None = None
    vocabulary: str | None = None
    postprocess: Callable[[PyTree], PyTree] | None = None
    labels: list[str] | None = None
    columns: dict[str, str] | None = None
    fitted: JsonObject | None = None

    def get_held_out_splits(self) -> dict[str, Split]:
        """Return the validation and test splits that exist, by name."""
        splits = {"validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}


def scale_pixels(x: jax.Array) -> jax.Array:
    """Scale uint8 pixels from [0, 255] to floats in [0, 1]."""
    return x * (1 / 255)


@contextmanager
def use_format_1_splits() -> Iterator[None]:
    """Reproduce the splits of stored format 1 runs, in which a class may have no training row."""
    token = USE_FORMAT_1_SPLITS.set(True)
    try:
        yield
    finally:
        USE_FORMAT_1_SPLITS.reset(token)


def split_train_validation[T: tuple[PyTree, ...]](
    data: T, validation_fraction: float, seed: int, stratify: bool
) -> tuple[T, T | None]:
    """Split the rows of a tuple or `Batch` at random into training and validation splits of the same type.

    With `stratify`, the validation split takes the same fraction of every label in `data[1]`, and every
    class keeps a training row. For a label per time step, only the latter holds. The validation split is
    None if `validation_fraction` is 0.
    """
    if not validation_fraction:
        return data, None
    row_count = len(jax.tree.leaves(data)[0])
    validation_count = round(validation_fraction * row_count)
    if not 0 < validation_count < row_count:
        raise TensortreeError(
            f"validation={validation_fraction} of {row_count} rows leaves one of the splits empty; "
            "change it, or set validation=0"
        )
    indices = permutation = np.random.default_rng(seed).permutation(row_count)
    if stratify and data[1].ndim == 1:
        indices = indices[np.argsort(data[1][indices], kind="stable")]
    is_validation = np.zeros(row_count, bool)
    is_validation[indices[(2 * np.arange(validation_count) + 1) * row_count // (2 * validation_count)]] = True
    if stratify and not USE_FORMAT_1_SPLITS.get():
        is_validation = _keep_training_row_per_class(is_validation, data[1], permutation)
        if not is_validation.any():
            raise TensortreeError(
                f"validation={validation_fraction} cannot hold out any of the {row_count} rows, because each "
                "is the only training row of a class. Add examples, or set validation=0."
            )
    return (
        jax.tree.map(lambda leaf: leaf[~is_validation], data),
        jax.tree.map(lambda leaf: leaf[is_validation], data),
    )


def _keep_training_row_per_class(
    is_validation: np.ndarray, labels: np.ndarray, permutation: np.ndarray
) -> np.ndarray:
    """Swap a validation row of each class that has no training row with a training row of another class."""
    indices = permutation[np.argsort(is_validation[permutation], kind="stable")]  # training rows first
    classes, first_positions = np.unique(labels[indices], return_index=True)
    is_required = np.zeros_like(is_validation)
    is_required[indices[first_positions[classes != IGNORED_LABEL] // np.size(labels[0])]] = True
    swappable_indices = indices[~(is_validation | is_required)[indices]]
    result: np.ndarray = is_validation & ~is_required
    result[swappable_indices[: np.count_nonzero(is_validation & is_required)]] = True
    return result
