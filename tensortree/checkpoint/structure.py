"""JSON encoding of a tree's containers and Python scalars. Arrays are referenced by path."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tensortree.errors import TensortreeError, format_suggestion
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import format_path

MAX_DEPTH = 100
type Node = dict[str, Any]
_SCALAR_TYPES = bool | int | float | str | None


def encode_tree(tree: PyTree, keys: tuple[object, ...] = ()) -> Node:
    """Return the JSON node for `tree`, the subtree at `keys`."""
    if len(keys) > MAX_DEPTH:
        raise TensortreeError(
            f"{format_path(keys[:5])}/...: a saved tree may be at most {MAX_DEPTH} levels deep"
        )
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        return {"array": format_path(keys)}
    if isinstance(tree, _SCALAR_TYPES):
        return {"value": tree}
    nodes = [
        [name, encode_tree(child, (*keys, jax.tree_util.DictKey(name)))]
        for name, child in get_children(tree, format_path(keys))
    ]
    return (
        {type(tree).__name__: [node for _, node in nodes]} if type(tree) in (list, tuple) else {"dict": nodes}
    )


def get_children(tree: PyTree, path: str) -> list[tuple[object, PyTree]]:
    """Return the `(key, subtree)` pairs of any registered pytree container."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if children and not children[0][0]:
        raise TensortreeError(
            f"{path}: cannot save a {type(tree).__name__}. "
            "A leaf must be an array, a number, a string or None."
        )
    return [(_encode_key(key), child) for (key,), child in children]


def decode_tree(node: Node, get_array: Callable[[str], object]) -> PyTree:
    """Return the tree that `node` describes, with `get_array(path)` for each array."""
    ((kind, content),) = node.items()
    if kind == "array":
        return get_array(content)
    if kind == "value":
        return content
    children = {name: decode_tree(child, get_array) for name, child in _get_child_nodes(node).items()}
    return children if kind == "dict" else {"list": list, "tuple": tuple}[kind](children.values())


def select_node(node: Node, path: str) -> Node:
    """Return the node at `path`. A key may itself contain slashes."""
    children = {str(name): child for name, child in _get_child_nodes(node).items()}
    if path in children:
        return children[path]
    for name in sorted(children, key=len, reverse=True):
        if path.startswith(f"{name}/"):
            return select_node(children[name], path.removeprefix(f"{name}/"))
    name = path.partition("/")[0]
    raise TensortreeError(f"there is no {name!r} to select. {format_suggestion(name, children)}")


def _get_child_nodes(node: Node) -> Mapping[Any, Node]:
    return dict(node["dict"] if "dict" in node else enumerate(node.get("list") or node.get("tuple", [])))


def _encode_key(key: object) -> object:
    if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, _SCALAR_TYPES):
        return key.key
    return format_path([key])
