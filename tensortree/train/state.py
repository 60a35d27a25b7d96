"""The arrays that training changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.nn.context import derive_child_key
from tensortree.optim.evaluation_params import align_optimizer_state, get_evaluation_params
from tensortree.tree.leaves import PyTree, is_none
from tensortree.tree.paths import flatten, format_path, get_parent_paths


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of arrays. It holds no hyperparameter, so a checkpoint never overrides a changed one.

    `key` never changes: batch order and dropout are functions of it and `step`. `model_state` holds batch
    statistics. `extras` holds the weight average, if the trainer keeps one, and any entries of the user's.
    """

    step: jax.Array
    params: PyTree
    model_state: PyTree
    opt_state: PyTree
    key: jax.Array
    extras: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "TrainState":
        """Return a copy with some fields changed. New `params` restart the weight average."""
        if "params" in changes and "opt_state" not in changes:
            changes["opt_state"] = align_optimizer_state(changes["params"], self.opt_state)
        if "params" in changes and "averaged_steps" in self.extras:
            changes.setdefault("extras", self.extras | {"averaged_steps": 0 * self.extras["averaged_steps"]})
        return dataclasses.replace(self, **changes)

    def averaged(self) -> "TrainState":
        """Return the state that evaluation uses: with the weight average, or a schedule-free optimizer's."""

        def select_average(average: Any, current: Any) -> Any:
            if average is None:
                return current
            return jnp.where(self.extras["averaged_steps"] > 0, average, current)

        fields = {
            "params": get_evaluation_params(self.params, self.opt_state),
            "model_state": self.model_state,
        }
        for name, average in self.extras.get("average", {}).items():
            fields[name] = jax.tree.map(select_average, average, fields[name], is_leaf=is_none)
        return self.replace(**fields)


def derive_stream_key(key_data: jax.Array, stream_name: str) -> jax.Array:
    """Derive the key of a named random stream from a state's `key`. The name determines the bits."""
    key: jax.Array = derive_child_key(jax.random.wrap_key_data(key_data, impl="threefry2x32"), stream_name)
    return key


def get_injected_hyperparameters(state: TrainState) -> dict[str, Any]:
    """Return the values that `optax.inject_hyperparams` keeps in the optimizer state, by path."""
    return {path: leaf for path, leaf in flatten(state.opt_state).items() if "hyperparams" in path.split("/")}


def merge_trees(partial: PyTree, full: PyTree) -> PyTree:
    """Return `partial` with each `None` filled from `full`."""
    return jax.tree.map(lambda leaf, other: other if leaf is None else leaf, partial, full, is_leaf=is_none)


def map_by_parameter(function: Callable[[str | None, Any], Any], state: TrainState) -> TrainState:
    """Map `function(path, leaf)`, with the path of the parameter that the leaf is, or is a moment of.

    Such a leaf has that parameter's shape, and its path as a suffix. For other leaves the path is None.
    """
    shapes = {path: np.shape(leaf) for path, leaf in flatten(state.params).items() if leaf is not None}

    def map_leaf(keys: Any, leaf: Any) -> Any:
        path, suffixes = format_path(keys), []
        if path.startswith(("params", "opt_state", "extras/average/params")):
            suffixes = [path[len(parent) + 1 :] for parent in get_parent_paths(path)] + [""]
        return function(
            next((suffix for suffix in suffixes if shapes.get(suffix) == np.shape(leaf)), None), leaf
        )

    mapped: TrainState = jax.tree.map_with_path(map_leaf, state)
    return mapped
