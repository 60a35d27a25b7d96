"""Broadcasting a mask over the leading axes of an array."""

import jax
import numpy as np


def expand_mask[T: (jax.Array, np.ndarray)](mask: T, shape: tuple[int, ...]) -> T:
    """Reshape `mask` to broadcast to `shape`. If the leading axes differ, reduce it to one value a row."""
    if mask.shape != shape[: mask.ndim]:
        mask = mask.reshape(mask.shape[0], -1).max(1)
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
