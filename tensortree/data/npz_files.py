"""Data sets saved with `numpy.savez`."""

import warnings
from pathlib import Path

import numpy as np

from tensortree.data.batches import IGNORED_LABEL, as_batch
from tensortree.data.dataset import (
    SPLIT_NAMES,
    ArraySplit,
    Dataset,
    Task,
    scale_pixels,
    split_train_validation,
)
from tensortree.data.file_errors import convert_os_errors
from tensortree.data.read_cache import cache_reads
from tensortree.errors import TensortreeError, lookup_option, prefix_errors
from tensortree.tree.archives import read_npz
from tensortree.tree.leaves import describe_leaf
from tensortree.validation import Fraction, Seed, validate_arguments

MAX_CLASSES = 1_000_000
_SPLIT_ALIASES = SPLIT_NAMES | {"train": ["train", ""]}


@validate_arguments
def npz(
    path: Path,
    x: str = "x",
    y: str = "y",
    task: Task | None = None,
    validation: Fraction = 0.2,
    seed: Seed = 0,
) -> Dataset:
    """Load a file with the arrays `x` and `y`, or `x_train`, `y_train` and optionally `x_val`, `x_test` etc.

    Names are case-insensitive, and `train_x` is equivalent to `x_train`. The fraction `validation` is held
    out only if the file has no validation split. `task` is required only if the targets are ambiguous.
    The label -100 has loss weight 0 and is not counted as a class.
    """
    with prefix_errors(path):
        arrays = _read_arrays(Path(path))
        splits = {name: split for name in _SPLIT_ALIASES if (split := _find_split(arrays, name, x, y))}
        if len(splits) == 1 and not validation:  # for example, evaluation on a file with only a test split
            splits = {"train": next(iter(splits.values()))}
        if "train" not in splits:
            raise TensortreeError(
                f"expected arrays named {x} and {y}, or {x}_train and {y}_train, found: {', '.join(arrays)}. "
                "Set the options x and y to use other names."
            )
        if len({(inputs.dtype == np.uint8, inputs.shape[2:]) for inputs, _ in splits.values()}) > 1:
            actual = ", ".join(f"{name} is {describe_leaf(inputs)}" for name, (inputs, _) in splits.items())
            raise TensortreeError(
                f"the inputs of all splits must have the same trailing shape and scale, but {actual}"
            )
        task = task or _infer_task(splits["train"][1])
        is_classification = lookup_option("task", task, {"classification": True, "regression": False})
        class_count = None
        if is_classification:
            one_hot_width = splits["train"][1].shape[1] if _is_one_hot(splits["train"][1]) else 0
            splits = {
                name: (inputs, _convert_to_labels(targets, inputs.shape))
                for name, (inputs, targets) in splits.items()
            }
            if (splits["train"][1] == IGNORED_LABEL).all():
                raise TensortreeError(f"every training label is {IGNORED_LABEL}, which has weight 0")
            class_count = max(one_hot_width, 2, *(int(labels.max()) + 1 for _, labels in splits.values()))
        has_images = splits["train"][0].dtype == np.uint8 and splits["train"][0].ndim > 2
        if has_images:
            splits = {
                name: (inputs[..., None] if inputs.ndim == 3 else inputs, targets)
                for name, (inputs, targets) in splits.items()
            }
        train_split, validation_split = splits["train"], splits.get("validation")
        if validation_split is None:
            train_split, validation_split = split_train_validation(
                train_split, validation, seed, stratify=is_classification
            )
    preprocess = scale_pixels if has_images else None
    return Dataset(train_split, validation_split, splits.get("test"), class_count, preprocess)


def load_prediction_inputs(path: Path, x: str = "x") -> np.ndarray:
    """Return the file's array `x`, `x_test` or `test_x`, or its only array."""
    with prefix_errors(path):
        arrays, x = _read_arrays(path), x.lower()
        names = [name for name in (x, f"{x}_test", f"test_{x}") if name in arrays] or list(arrays)
        if names[:1] != [x] and len(names) != 1:
            raise TensortreeError(f"expected an array named {x} or {x}_test, found: {', '.join(arrays)}")
        _validate_array(names[0], arrays[names[0]])
    return arrays[names[0]]


@cache_reads
def _read_arrays(file: Path) -> dict[str, np.ndarray]:
    """Return the arrays of `file` by lowercase name."""
    with convert_os_errors():
        stored_arrays = read_npz(file)
    arrays = {
        name.lower(): array.astype(array.dtype.newbyteorder("="), copy=False)
        for name, array in stored_arrays.items()
    }
    if len(arrays) < len(stored_arrays):
        raise TensortreeError(f"some of the array names {list(stored_arrays)} differ only in letter case")
    return arrays


def _find_split(arrays: dict[str, np.ndarray], split_name: str, *base_names: str) -> ArraySplit | None:
    """Return the input and target arrays of a split, or None if the file does not contain it."""
    names = []
    for base_name in map(str.lower, base_names):
        candidates = {
            name.strip("_")
            for alias in _SPLIT_ALIASES[split_name]
            for name in (f"{base_name}_{alias}", f"{alias}_{base_name}")
        }
        matches = sorted(candidates & set(arrays))
        if len(matches) > 1:
            raise TensortreeError(
                f"both {matches[0]} and {matches[1]} match the {split_name} split; remove one"
            )
        names += matches
    if len(names) == 1 and split_name == "test" and not matches:
        warnings.warn(f"ignoring the array {names[0]}, which has no {base_names[1]}_test", stacklevel=1)
    elif len(names) == 1 and split_name != "train":
        raise TensortreeError(
            f"the {split_name} split needs both {' and '.join(base_names)}, found only {names[0]}"
        )
    if len(names) < 2:
        return None
    for name in names:
        _validate_array(name, arrays[name])
    with prefix_errors(" and ".join(names)):
        batch = as_batch([arrays[name] for name in names])
    return batch.x, batch.y


def _validate_array(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TensortreeError(
            f"{name} has dtype {array.dtype}; expected real numbers of up to 64 bits, with classes "
            "numbered from 0"
        )
    if not array.ndim or not array.size:
        raise TensortreeError(
            f"{name} is empty or a scalar, with shape {array.shape}; expected a row for each example"
        )


def _infer_task(y: np.ndarray) -> Task:
    if _is_one_hot(y):
        return "classification"
    values = np.unique(y)
    is_integral = np.isfinite(values).all() and np.array_equal(values, np.floor(values.astype(float)))
    if not is_integral or (y.dtype.kind == "f" and len(values) > 100):
        return "regression"
    classes = values[values != IGNORED_LABEL]
    is_contiguous = len(classes) > 0 and int(classes[-1]) - int(classes[0]) + 1 == len(classes)
    if y[0].size == 1 and y.dtype.kind != "f" and is_contiguous and classes[0] in (0, 1):
        return "classification"
    raise TensortreeError(
        f"the targets are {len(values)} distinct integers from {values[0]} to {values[-1]} ({y.dtype}), "
        "which could be classes or regression targets. Set the option task to classification or regression. "
        "For multi-label targets, use regression with the loss binary_cross_entropy."
    )


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _convert_to_labels(y: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
    """Validate classification targets and return them as int32 labels."""
    if _is_one_hot(y):
        return np.asarray(y.argmax(1), np.int32)
    if y[0].size > 1 and y.shape != input_shape[:2]:
        raise TensortreeError(
            f"classification needs a label or a one-hot row for each example, or a label for each time step, "
            f"found shape {y.shape}"
        )
    y = (y.reshape(-1) if y[0].size == 1 else y).astype(float)
    is_class = (y >= 0) & (y < MAX_CLASSES) & (y == np.floor(y))
    invalid_indices = np.argwhere(~is_class & (y != IGNORED_LABEL))
    if len(invalid_indices):
        raise TensortreeError(
            f"the label in row {invalid_indices[0, 0]} is {y[*invalid_indices[0]]:g}; "
            f"expected a class from 0 to {MAX_CLASSES - 1:,}, or {IGNORED_LABEL} for weight 0"
        )
    return y.astype(np.int32)
