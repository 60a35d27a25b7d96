"""JSON encoding of the `state_dict` of a callback or a loader, for a checkpoint's metadata."""

import base64
import importlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.tree.conversion import convert_to_array, is_torch_tensor
from tensortree.tree.leaves import is_prng_key


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def encode_host_state(value: Any) -> Any:
    """Return a JSON value from which `decode_host_state` restores `value`, with its containers."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [encode_host_state(list(item)) for item in value.items()]}
    if type(value) in (list, tuple):
        items = list(map(encode_host_state, value))
        return items if isinstance(value, list) else {"tuple": items}
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic) or is_torch_tensor(value)
    if (
        not is_array
        or is_prng_key(value)
        or (array := np.asarray(convert_to_array(value))).dtype.kind in "OUS"
    ):
        raise TensortreeError(
            f"state_dict() contains an object of type {type(value).__name__}; expected only numbers, "
            "text, bytes, None and numeric arrays, in dicts, lists and tuples"
        )
    kind = "tensor" if is_torch_tensor(value) else "array"
    return {kind: [array.dtype.name, array.shape, encode_host_state(array.tobytes())]}


def decode_host_state(node: Any) -> Any:
    if not isinstance(node, dict):
        return list(map(decode_host_state, node)) if isinstance(node, list) else node
    ((kind, content),) = node.items()
    if kind == "bytes":
        return base64.b64decode(content)
    items = decode_host_state(content)
    if kind in ("dict", "tuple"):
        return dict(items) if kind == "dict" else tuple(items)
    dtype, shape, data = items
    array = np.frombuffer(data, jnp.dtype(dtype)).reshape(shape).copy()
    if kind == "array":
        return array[()]
    torch = importlib.import_module("torch")
    return torch.from_numpy(array if array.dtype.isbuiltin == 1 else array.astype(float)).to(
        getattr(torch, dtype)
    )
