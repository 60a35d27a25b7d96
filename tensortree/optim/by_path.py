"""Per-leaf optimizers selected by path, and frozen leaves."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
import optax

from tensortree.errors import TensortreeError, format_suggestion
from tensortree.optim.optimizers import (
    Optimizer,
    SparseCompatibleOptimizer,
    require_optimizer,
    supports_sparse_updates,
)
from tensortree.tree.leaves import PyTree, is_inexact
from tensortree.tree.paths import (
    flatten,
    format_path,
    map_with_path,
    match_paths,
    paths,
    raise_on_differences,
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class FrozenPaths:
    """The state of `frozen`. It holds no arrays, and is found at any depth of an optax state."""

    paths: frozenset[str]


def frozen() -> Optimizer:
    """Return an optimizer that keeps its parameters bit-identical, has no moments and needs no gradient."""
    return Optimizer(
        lambda params: FrozenPaths(frozenset(flatten(params))),
        lambda grads, state, params=None: (jax.tree.map(jnp.zeros_like, grads), state),
    )


def get_frozen_paths(opt_state: PyTree, explicit_only: bool = False) -> frozenset[str]:
    """Return the paths of all parameters that a `frozen` optimizer in `opt_state` covers.

    `explicit_only` omits the integer leaves that no pattern of a `per_path` matches.
    """
    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=lambda node: isinstance(node, FrozenPaths))
    return frozenset(
        path
        for keys, node in nodes
        if isinstance(node, FrozenPaths) and not (explicit_only and "unmatched" in format_path(keys))
        for path in node.paths
    )


def per_path(rules: Mapping[str, Optimizer]) -> Optimizer:
    """Apply to each leaf the optimizer of the first glob in `rules` that matches its path.

    `*` also matches `/`.

    >>> from tensortree.optim import adam
    >>> optimizer = per_path({"body/*": frozen(), "*/bias": adam(1e-3), "*": adam(1e-3, weight_decay=0.1)})
    """
    for glob, optimizer in rules.items():
        require_optimizer(f"per_path: {glob!r}", optimizer)
    # Labels are indices: the slashes of a glob would make the optimizer state's paths ambiguous.
    globs_by_label = {str(index): glob for index, glob in enumerate(rules)}

    def get_label(path: str, leaf: object) -> str | None:
        # Only non-trainable leaves match no glob, but optax requires a label for them too.
        matches = (label for label, glob in globs_by_label.items() if fnmatchcase(path, glob))
        return None if leaf is None else next(matches, "unmatched")

    partition = optax.partition(
        {"unmatched": frozen()} | {label: rules[glob] for label, glob in globs_by_label.items()},
        lambda params: map_with_path(get_label, params),
        mask_compatible_extra_args=True,
    )

    def init_state(params: PyTree) -> PyTree:
        assign_patterns(rules, params)
        return partition.init(params)

    def is_sparse_compatible(path: str) -> bool:
        return next(
            (supports_sparse_updates(rules[glob], path) for glob in rules if fnmatchcase(path, glob)), False
        )

    return SparseCompatibleOptimizer.wrap_optimizer(
        Optimizer(init_state, partition.update), is_sparse_compatible
    )


def assign_patterns(globs: Iterable[str], params: PyTree) -> dict[str, str]:
    """Return `{path: first matching glob}`.

    Raise `TensortreeError` if a glob is assigned no leaf, or if no glob matches a floating-point leaf.
    """
    globs, leaves = list(globs), flatten(params)
    leaf_paths = [path for path in paths(params) if leaves[path] is not None]
    assignments: dict[str, str] = {}
    for glob in globs if leaf_paths else []:
        matched_paths = match_paths(glob, leaf_paths)
        if glob != "*" and all(path in assignments for path in matched_paths):
            raise TensortreeError(
                f"the pattern {glob!r} never applies: {assignments[matched_paths[0]]!r} precedes it "
                f"and matches {matched_paths[0]!r}. Put the more specific pattern first."
            )
        assignments = dict.fromkeys(matched_paths, glob) | assignments
    unmatched_paths = [path for path in leaf_paths if path not in assignments and is_inexact(leaves[path])]
    if unmatched_paths:
        hint = format_suggestion(unmatched_paths[0], globs)
        raise_on_differences(
            f"no pattern covers these leaves. {hint} A final pattern '*' matches all remaining leaves",
            unmatched_paths,
        )
    return assignments
