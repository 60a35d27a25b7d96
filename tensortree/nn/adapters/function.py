"""The adapter for a function of a pytree of parameters."""

from collections.abc import Callable

import jax
import numpy as np

from tensortree.nn.adapters.module import select_mask
from tensortree.nn.context import ApplyContext, LayerOutput, get_optional_inputs, select_packing_arguments
from tensortree.nn.layer import Layer, LayerTraits
from tensortree.tree import flatten, to_device
from tensortree.tree.leaves import PyTree, has_data
from tensortree.tree.paths import map_with_path


class FunctionAdapter(Layer):
    traits = LayerTraits(has_initial_weights=True)
    supports_packing = True  # checked against the function's signature

    def __init__(self, function: Callable[..., PyTree], params: PyTree) -> None:
        self.function = function
        self.initial_params = jax.tree.map(_as_parameter, params)
        arrays = flatten(self.initial_params)
        self.static_leaves = {path: leaf for path, leaf in flatten(params).items() if arrays[path] is None}

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        return to_device(self.initial_params), {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        arguments: dict[str, PyTree] = select_packing_arguments(repr(self), self.function, 2, x, context)
        if "mask" in (inputs := get_optional_inputs(self.function, 2)):
            arguments["mask"] = select_mask(x, context.mask, is_required=inputs["mask"])
        return self.function(map_with_path(self.static_leaves.get, params), x, **arguments), model_state, {}

    def __repr__(self) -> str:
        return f"from_function({self.function!r})"


def _as_parameter(leaf: object) -> object:
    if has_data(leaf):
        return None if isinstance(leaf, bool) else leaf
    return np.asarray(leaf) if hasattr(leaf, "__array__") else None
