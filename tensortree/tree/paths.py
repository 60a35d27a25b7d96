"""Leaf paths: a leaf's keys joined by slashes, such as `blocks/attention/kernel`."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax

from tensortree.errors import TensortreeError, format_suggestion
from tensortree.tree.leaves import PyTree, is_none


def format_path(keys: Iterable[object]) -> str:
    """Return the path for a sequence of JAX key entries."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def flatten(tree: PyTree) -> dict[str, Any]:
    """Return `{path: leaf}` for every leaf, including `None` leaves.

    >>> flatten({"head": {"bias": 1.0}, "blocks": [2.0, None]})
    {'blocks/0': 2.0, 'blocks/1': None, 'head/bias': 1.0}
    """
    flat = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_none):
        path = format_path(keys)
        if path in flat:
            raise TensortreeError(f"two leaves have the path {path!r}; rename a key of one of them")
        flat[path] = leaf
    return flat


def unflatten(flat: Mapping[str, Any], like: PyTree = None) -> PyTree:
    """Invert `flatten`: return nested dicts, or the containers of `like`.

    >>> unflatten({"head/bias": 1.0, "head/kernel": 2.0})
    {'head': {'bias': 1.0, 'kernel': 2.0}}
    """
    if like is not None:
        expected = flatten(like)
        differences = [f"{path}: missing" for path in expected if path not in flat]
        differences += [f"{path}: not expected" for path in flat if path not in expected]
        raise_on_differences("the paths do not match the template", differences)
        return map_with_path(lambda path, _: flat[path], like)
    if list(flat) == [""]:
        return flat[""]
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        for parent in get_parent_paths(path):
            if parent in flat:
                raise TensortreeError(f"{parent!r} is a leaf, so it cannot also hold {path!r}")
        *parent_keys, name = path.split("/")
        node = tree
        for parent_key in parent_keys:
            node = node.setdefault(parent_key, {})
        node[name] = leaf
    return tree


def paths(tree: PyTree) -> list[str]:
    """Return every leaf's path in natural sort order, in which layer 2 precedes layer 10."""
    return sorted(flatten(tree), key=get_natural_sort_key)


def select(tree: PyTree, *globs: str) -> PyTree:
    """Return `tree` with `None` for each leaf that no glob matches. `*` also matches `/`.

    >>> select({"head": {"bias": 1.0, "kernel": 2.0}}, "*/kernel")
    {'head': {'bias': None, 'kernel': 2.0}}
    """
    leaf_paths = paths(tree)
    selected_paths = {path for glob in globs for path in match_paths(glob, leaf_paths)}
    return map_with_path(lambda path, leaf: leaf if path in selected_paths else None, tree)


def match_paths(glob: str, leaf_paths: list[str]) -> list[str]:
    """Return the `leaf_paths` that `glob` matches, or raise `TensortreeError` if there are none."""
    matched_paths = [path for path in leaf_paths if fnmatchcase(path, glob)]
    if not matched_paths:
        is_parent = any(fnmatchcase(path, f"{glob}/*") for path in leaf_paths)
        hint = (
            f"To match the subtree, write '{glob}/*'." if is_parent else format_suggestion(glob, leaf_paths)
        )
        raise TensortreeError(f"the pattern {glob!r} matches no leaf. {hint}")
    return matched_paths


def map_with_path(function: Callable[[str, Any], object], tree: PyTree) -> PyTree:
    """Map `function(path, leaf)` over `tree`, including `None` leaves."""
    return jax.tree.map_with_path(lambda keys, leaf: function(format_path(keys), leaf), tree, is_leaf=is_none)


def get_parent_paths(path: str) -> list[str]:
    """Return the proper prefixes of `path`: `a` and `a/b` for `a/b/c`."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def get_natural_sort_key(path: str) -> list[tuple[list[int | str], str]]:
    # The name breaks ties, so that the leaves under "1" and "01" do not interleave.
    return [
        (
            [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))],
            name,
        )
        for name in path.split("/")
    ]


def raise_on_differences(header: str, differences: list[str]) -> None:
    if differences:
        raise TensortreeError("\n  ".join([f"{header}:", *sorted(differences, key=get_natural_sort_key)]))
