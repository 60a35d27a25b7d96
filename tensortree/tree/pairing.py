"""Alignment of two trees by leaf path instead of leaf order."""

import jax
import numpy as np

from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, describe_leaf, has_data
from tensortree.tree.paths import flatten, get_parent_paths, map_with_path, raise_on_differences


def pair(
    reference: PyTree, other: PyTree, names: tuple[str, str] = ("the first tree", "the second")
) -> PyTree:
    """Return the leaves of `other` in the containers of `reference`.

    A `None` in `other` represents a leaf or a subtree without data. Any other difference in paths or shapes
    raises an error that lists every difference and refers to the two trees by `names`.

    >>> pair([1.0, 2.0], {"1": 20.0, "0": None})
    [None, 20.0]
    """
    reference, other = convert_tensors(reference), convert_tensors(other)
    (reference_leaves, structure), (other_leaves, other_structure) = (
        jax.tree.flatten(reference),
        jax.tree.flatten(other),
    )
    if structure == other_structure and all(  # type: ignore[operator]
        np.shape(reference_leaf) == np.shape(other_leaf)
        for reference_leaf, other_leaf in zip(reference_leaves, other_leaves, strict=True)
    ):
        return jax.tree.unflatten(structure, other_leaves)  # fast path: formats no paths
    expected, actual = flatten(reference), flatten(other)
    none_paths = {path for path, leaf in actual.items() if leaf is None}
    differences = [
        f"{path}: {describe_leaf(leaf)} is only in {names[1]}"
        for path, leaf in actual.items()
        if path not in expected and leaf is not None
    ]
    for path, leaf in expected.items():
        if leaf is not None and path not in actual and none_paths.isdisjoint(["", *get_parent_paths(path)]):
            differences.append(f"{path}: {describe_leaf(leaf)} is only in {names[0]}")
        elif has_data(actual.get(path)) and (leaf is None or np.shape(leaf) != np.shape(actual[path])):
            differences.append(
                f"{path}: {describe_leaf(leaf)} in {names[0]}, {describe_leaf(actual[path])} in {names[1]}"
            )
    raise_on_differences(f"{names[0]} and {names[1]} do not match", differences)
    return map_with_path(lambda path, _: actual.get(path), reference)
