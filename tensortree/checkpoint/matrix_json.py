"""The JSON matrix format of recurrent.js and its ports: `{"rows", "cols", "w"}` or `{"n", "d", "w"}`."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tensortree.checkpoint.structure import MAX_DEPTH, get_children
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.tree.leaves import PyTree

_SIZE_KEYS = [("rows", "cols"), ("n", "d")]


def read_tree(file: Path) -> PyTree:
    try:
        return _decode_node(
            json.loads(file.read_text(encoding="utf-8-sig"), object_pairs_hook=_reject_duplicate_keys), ()
        )
    except TensortreeError:
        raise
    except (ValueError, RecursionError) as error:
        raise TensortreeError(f"it cannot be read as JSON: {error}") from None


def write_tree(file: Path, tree: PyTree) -> None:
    file.write_text(json.dumps(_encode_node(tree, ()), separators=(",", ":")))


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict, and raise `TensortreeError` for a duplicate key."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise TensortreeError(f"the key {key!r} is given twice in one object")
        members[key] = value
    return members


def _format_location(keys: tuple[object, ...]) -> str:
    """Format `keys` as a path for error messages, and enforce `MAX_DEPTH`."""
    if len(keys) > MAX_DEPTH:
        raise TensortreeError(f"a tree may be at most {MAX_DEPTH} levels deep")
    return "/".join(map(str, keys)) or "the matrix"


def _decode_node(node: Any, keys: tuple[object, ...]) -> PyTree:
    location = _format_location(keys)
    if isinstance(node, list):
        return [_decode_node(item, (*keys, index)) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    sizes = [
        (node[row_key], node[column_key])
        for row_key, column_key in _SIZE_KEYS
        if row_key in node and column_key in node
    ]
    if sizes and isinstance(node.get("w"), list | dict) and "w" not in node["w"]:
        with prefix_errors(location):
            return _decode_matrix(node, sizes)
    return {key: _decode_node(item, (*keys, key)) for key, item in node.items()}


def _decode_matrix(node: dict[str, Any], sizes: list[tuple[Any, Any]]) -> np.ndarray:
    (row_count, column_count), values = sizes[0], node["w"]
    if sizes[0] != sizes[-1] or any(type(size) is not int or not 0 <= size < 2**31 for size in sizes[0]):
        raise TensortreeError(f"expected one number of rows and one of columns, found {sizes}")
    if len(values) != row_count * column_count:
        raise TensortreeError(
            f"{row_count} x {column_count} needs {row_count * column_count:,} values, found {len(values):,}"
        )
    if isinstance(values, dict):
        values = [values.get(str(index)) for index in range(len(values))]
    if not set(map(type, values)) <= {int, float}:
        index = next(index for index, value in enumerate(values) if type(value) not in (int, float))
        raise TensortreeError(f"value {index} is {json.dumps(values[index])[:40]}; expected a number")
    try:
        array = np.array(values, node.get("dtype", "float64"))
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or array.tolist() != values:
            raise ValueError(f"not all are finite numbers representable in {array.dtype}")
        return array.reshape(node.get("shape", (row_count, column_count)))
    except (ValueError, TypeError, OverflowError) as error:
        raise TensortreeError(f"its values cannot be converted to an array: {error}") from None


def _encode_node(tree: PyTree, keys: tuple[object, ...]) -> Any:
    location = _format_location(keys)
    if isinstance(tree, jax.Array | np.ndarray | np.generic | float):
        array = np.asarray(tree)
        is_integer = array.dtype.kind in "biu"
        if array.dtype.kind in "cOUSMm" or not np.isfinite(array).all():
            raise TensortreeError(f"{location}: JSON holds only real, finite numbers")
        values = array.astype("u1" if array.dtype == bool else array.dtype if is_integer else "f8")
        if not array.ndim:
            return array.item() if is_integer else values.item()
        # A vector is stored as a column, like the biases of recurrent.js.
        sizes = (len(array), 1) if array.ndim == 1 else (math.prod(array.shape[:-1]), array.shape[-1])
        matrix: dict[str, Any] = {
            key: size for size_keys in _SIZE_KEYS for key, size in zip(size_keys, sizes, strict=True)
        }
        matrix |= {"shape": array.shape} if array.ndim != 2 else {}
        return matrix | ({"dtype": array.dtype.name} if is_integer else {}) | {"w": values.ravel().tolist()}
    if isinstance(tree, int | str | None):
        return tree
    children = tree.items() if type(tree) is dict else get_children(tree, location)
    encoded = {str(name): _encode_node(child, (*keys, name)) for name, child in children}
    return list(encoded.values()) if type(tree) in (list, tuple) else encoded
