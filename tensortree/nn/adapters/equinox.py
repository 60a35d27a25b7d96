"""The adapter for Equinox modules."""

import functools
from typing import Any

import equinox as eqx
import jax

from tensortree.errors import TensortreeError
from tensortree.nn.adapters.module import MODE_FLAGS, ModuleAdapter
from tensortree.nn.context import ApplyContext, LayerOutput
from tensortree.nn.layer import LayerTraits
from tensortree.tree import to_device, to_host
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import format_path


class EquinoxAdapter(ModuleAdapter):
    traits = LayerTraits(has_initial_weights=True)

    def __init__(self, module: PyTree, state: PyTree, batched: bool) -> None:
        super().__init__(f"from_equinox({type(module).__name__})", module.__call__)
        if state is None and _find_nodes(module, eqx.nn.StateIndex):
            try:
                module, state = eqx.nn.delete_init_state(module), eqx.nn.State(module)
            except ValueError:
                raise TensortreeError("from_equinox: also pass the state from make_with_state") from None
        self.indices, self.state, self.batched = _find_nodes(module, eqx.nn.StateIndex), state, batched
        self.initial_params, self.static = eqx.partition(module, eqx.is_array)
        norms = _find_nodes(module, eqx.nn.BatchNorm).values()
        self.axis_name = next((norm.axis_name for norm in norms), "batch")

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        params, model_state = to_device((self.initial_params, to_host(self._index_by_path(self.state))))
        self._check_mode_flags(params, model_state, x)
        return params, model_state

    def restore(self, params: PyTree, model_state: PyTree) -> tuple[PyTree, PyTree]:
        """Return the module and its state with these variables."""
        # `State.set` would reject a counter that is no longer weakly typed, so leaves are matched by index.
        structure: Any = jax.tree.structure(self.state)
        indices = self._index_by_path(jax.tree.unflatten(structure, range(structure.num_leaves)))
        leaves = dict(zip(jax.tree.leaves(indices), jax.tree.leaves(model_state), strict=True))
        state = jax.tree.unflatten(structure, [leaves[index] for index in sorted(leaves)])
        return eqx.combine(params, self.static), state

    def _call_module(
        self,
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        context: ApplyContext,
        arguments: dict[str, PyTree],
    ) -> LayerOutput:
        def adapt_norm(keys: PyTree, node: PyTree) -> PyTree:
            if not isinstance(node, eqx.nn.BatchNorm):
                return node
            is_frozen = context.is_frozen(params, format_path(keys))
            adapted: object = object.__new__(_make_norm_class(type(node), is_frozen))
            vars(adapted).update(vars(node))
            return adapted

        module, state = self.restore(params, model_state)
        # Training keeps the module's flags, so a submodule in inference mode stays in it.
        module = module if context.train else eqx.nn.inference_mode(module)
        module = jax.tree.map_with_path(adapt_norm, module, is_leaf=lambda n: isinstance(n, eqx.nn.BatchNorm))
        flags = {
            name: value for name, value in arguments.items() if name in MODE_FLAGS or type(value) is bool
        }
        inputs = {name: value for name, value in arguments.items() if name not in flags}

        def call_once(x: PyTree, inputs: dict[str, PyTree]) -> tuple[PyTree, PyTree]:
            if state is None:
                return module(x, **inputs, **flags), {}
            y, new_state = module(x, state, **inputs, **flags)
            return y, self._index_by_path(new_state)

        if "key" in self.parameters:
            inputs["key"] = context.key
            if context.key is not None and not self.batched:
                inputs["key"] = jax.random.split(context.key, jax.tree.leaves(x)[0].shape[0])
        batched_call = (
            call_once if self.batched else jax.vmap(call_once, out_axes=(0, None), axis_name=self.axis_name)
        )
        return *batched_call(x, inputs), {}

    def _index_by_path(self, state: PyTree) -> dict[str, PyTree]:
        return {path: state.get(index) for path, index in self.indices.items()}


def _find_nodes(module: PyTree, node_class: type) -> dict[str, PyTree]:
    nodes = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, node_class))
    return {format_path(keys): node for keys, node in nodes if isinstance(node, node_class)}


@functools.cache
def _make_norm_class(base: Any, is_frozen: bool) -> type:
    """Return a subclass of a batch norm that accepts half precision and, if `is_frozen`, never trains."""

    def call_norm(self: PyTree, x: jax.Array, state: PyTree, **kwargs: object) -> PyTree:
        kwargs |= {"inference": True} if is_frozen else {}
        if self.mode != "ema":
            return base.__call__(self, x, state, **kwargs)
        # This mode needs the batch statistics in the dtype of the running ones.
        y, state = base.__call__(self, x.astype(state.get(self.ema_state_index)[0].dtype), state, **kwargs)
        return y.astype(x.dtype), state

    return type(base.__name__, (base,), {"__call__": call_norm})
