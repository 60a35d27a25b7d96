"""Detection of an input column that repeats the target."""

import numpy as np

_MIN_ROWS = 20
_SAMPLE_ROWS = 500
_MIN_AGREEMENT = 0.99
_MIN_CORRELATION = 1 - 1e-6


class TargetCopyWarning(UserWarning):
    """Warns that an input column repeats the target."""


def is_target_copy(values: np.ndarray, y: np.ndarray, is_classification: bool) -> bool:
    """Return whether `values` rename the classes `y`, count rows sorted by them, or are linear in `y`."""
    if is_classification and _is_class_ordered_counter(values, y):
        return True
    compare = _is_renaming if is_classification else _is_linear
    for stride in (max(len(y) // _SAMPLE_ROWS, 1), 1):  # The sample rejects most columns quickly.
        is_observed = ~np.isnan(values[::stride])
        if is_observed.sum() < max(_MIN_ROWS, len(is_observed) / 2):
            return False
        sample = values[::stride][is_observed], y[::stride][is_observed]
        if not compare(*sample) and (stride == 1 or np.ptp(sample[0]) or np.ptp(sample[1])):
            return False
    return True


def _is_class_ordered_counter(values: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `values` number the rows of a file that is sorted by the classes `y`.

    Both hold the training rows only, so the numbers have gaps.
    """
    if len(y) < _MIN_ROWS or not 0 <= values.min() <= values.max() <= 2 * len(y) or (values % 1).any():
        return False
    if np.bincount(values.astype(int)).max() > 1:
        return False
    class_changes = np.count_nonzero(np.diff(y[np.argsort(values)]))
    return bool(0 < class_changes < len(np.unique(y)))


def _is_renaming(values: np.ndarray, y: np.ndarray) -> bool:
    unique_values, value_indices = np.unique(values, return_inverse=True)
    classes, class_indices = np.unique(y, return_inverse=True)
    if not 1 < len(classes) == len(unique_values):
        return False
    pairs, counts = np.unique(value_indices * len(classes) + class_indices, return_counts=True)
    totals = np.maximum(
        np.bincount(value_indices)[pairs // len(classes)], np.bincount(class_indices)[pairs % len(classes)]
    )
    return bool((counts >= _MIN_AGREEMENT * totals).sum() == len(classes))


def _is_linear(values: np.ndarray, y: np.ndarray) -> bool:
    return bool(np.ptp(values) and np.ptp(y) and abs(np.corrcoef(values, y)[0, 1]) >= _MIN_CORRELATION)
