"""Small data sets that need no download."""

import numpy as np

from tensortree.data.dataset import ArraySplit, Dataset, split_train_validation
from tensortree.data.read_cache import cache_reads
from tensortree.errors import TensortreeError
from tensortree.validation import Fraction, Seed, validate_arguments


@validate_arguments
def digits(validation: Fraction = 0.2, seed: Seed = 0) -> Dataset:
    """Load scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI): 64 pixels in [0, 1] each."""
    return Dataset(*split_train_validation(_read_digits(), validation, seed, stratify=True), classes=10)


@cache_reads
def _read_digits() -> ArraySplit:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise TensortreeError(
            "data.digits requires scikit-learn, from the extra `examples`. Run: pip install scikit-learn"
        ) from None
    x, y = load_digits(return_X_y=True)
    return (x / 16).astype(np.float32), y.astype(np.int32)
