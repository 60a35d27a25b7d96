"""Conversion of other libraries' tensors and data frames to NumPy arrays."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import map_with_path


def is_torch_tensor(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor, without importing PyTorch."""
    return hasattr(value, "detach") and hasattr(value, "numpy")


def convert_tensors(tree: PyTree) -> PyTree:
    """Return `tree` with a NumPy array, which may share its memory, in place of each PyTorch tensor."""

    def convert_leaf(path: str, leaf: Any) -> Any:
        try:
            return convert_to_array(leaf) if is_torch_tensor(leaf) else leaf
        except (TypeError, RuntimeError) as error:  # a sparse, quantized or meta tensor
            raise TensortreeError(f"{path or 'the tensor'}: cannot convert it to an array: {error}") from None

    has_tensors = "torch" in sys.modules and any(map(is_torch_tensor, jax.tree.leaves(tree)))
    return map_with_path(convert_leaf, tree) if has_tensors else tree


def convert_to_array(value: Any) -> Any:
    """Return `value` as a NumPy array, unless it is a JAX array. A data frame's missing values become NaN."""
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if is_torch_tensor(value):
        dtype_name = str(value.dtype).removeprefix("torch.")
        if dtype_name.startswith(("bfloat", "float8")):  # PyTorch cannot export these dtypes to NumPy
            dtype, torch = jnp.dtype(dtype_name), sys.modules["torch"]
            bits = value.detach().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
            return bits.numpy(force=True).view(dtype)
        return value.numpy(force=True)
    array = np.asarray(value)
    column_dtypes = [value.dtype] if hasattr(value, "dtype") else getattr(value, "dtypes", [array.dtype])
    if array.dtype == object and all(getattr(dtype, "kind", "O") in "biuf" for dtype in column_dtypes):
        # Nullable columns, or booleans beside numbers.
        return value.to_numpy(float, na_value=np.nan) if hasattr(value, "to_numpy") else array.astype(float)
    return array
