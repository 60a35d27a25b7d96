"""Optimizers that train at other parameters than those to evaluate: schedule-free ones, and SAM.

Their states are recognized by path, so a checkpoint that is loaded without a template works too.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree, is_inexact
from tensortree.tree.paths import map_with_path


def get_evaluation_params(params: PyTree, opt_state: PyTree) -> PyTree:
    """Return the parameters to evaluate and export. For most optimizers they are `params` itself."""
    for prefix, field, convert in _find_states(jax.tree.structure(opt_state)):
        fields = {
            path.removeprefix(prefix): leaf
            for path, leaf in flatten(opt_state).items()
            if path.startswith(prefix)
        }
        params = map_with_path(functools.partial(_convert_leaf, fields, field, convert), params)
    return params


def has_evaluation_params(state_paths: Iterable[str]) -> bool:
    """Return whether an optimizer state with these leaf paths may change the parameters to evaluate."""
    return any(path.endswith(("weight_sum", "steps_since_sync")) for path in state_paths)


def align_optimizer_state(params: PyTree, opt_state: PyTree) -> PyTree:
    """Return `opt_state` changed so that the evaluation parameters for `params` are `params` itself."""
    replacements = {
        f"{prefix}{field}/{path}".rstrip("/"): leaf
        for prefix, field, _ in _find_states(jax.tree.structure(opt_state))
        for path, leaf in flatten(params).items()
    }
    if not replacements:
        return opt_state
    return map_with_path(lambda path, leaf: None if leaf is None else replacements.get(path, leaf), opt_state)


def _convert_leaf(
    fields: dict[str, Any], field: str, convert: Callable[..., Any], path: str, leaf: Any
) -> Any:
    stored = fields.get(f"{field}/{path}".rstrip("/"))
    return (
        convert(fields, leaf, stored).astype(leaf.dtype) if stored is not None and is_inexact(leaf) else leaf
    )


def _convert_schedule_free(fields: dict[str, Any], y: Any, z: Any) -> jax.Array:
    """Solve y = b1·x + (1 − b1)·z for x. The result is exactly y where z equals it."""
    return jnp.asarray(y + (1 - fields["b1"]) / fields["b1"] * (y - z))


def _convert_sam(fields: dict[str, Any], params: Any, cache: Any) -> jax.Array:
    """Between synchronizations, the parameters are adversarially perturbed."""
    return jnp.where(fields["steps_since_sync"] == 0, params, cache)


@functools.lru_cache(64)
def _find_states(structure: Any) -> list[tuple[str, str, Callable[..., Any]]]:
    """Return the path prefix, the field that is shaped like the parameters, and the conversion of each."""
    paths = flatten(structure.unflatten([0] * structure.num_leaves))
    found: list[tuple[str, str, Callable[..., Any]]] = []
    for path in paths:
        prefix = path[: path.rfind("/") + 1]
        if path == f"{prefix}weight_sum" and f"{prefix}max_lr" in paths:
            found.append((prefix, "z", _convert_schedule_free))
        elif path == f"{prefix}steps_since_sync":
            found.append((prefix, "cache", _convert_sam))
    return found
