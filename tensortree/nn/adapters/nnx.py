"""The adapter for Flax NNX modules."""

import functools
import warnings
from typing import Any

import jax
from flax import nnx

from tensortree.nn.adapters.module import ModuleAdapter
from tensortree.nn.context import ApplyContext, LayerOutput, derive_child_key
from tensortree.nn.layer import LayerTraits
from tensortree.tree import to_device
from tensortree.tree.leaves import PyTree, is_prng_key
from tensortree.tree.paths import map_with_path


class NnxAdapter(ModuleAdapter):
    traits = LayerTraits(has_initial_weights=True)

    def __init__(self, module: Any) -> None:
        super().__init__(f"from_flax({type(module).__name__})", module.__call__)
        module = nnx.clone(module)
        flags = [
            (submodule, name, vars(submodule)[name])
            for _, submodule in nnx.iter_graph(module)
            for name in ("deterministic", "use_running_average")
            if isinstance(submodule, nnx.Module) and name in vars(submodule)
        ]
        if flags and all(is_evaluation for _, _, is_evaluation in flags):
            warnings.warn(
                f"{self!r} is in evaluation mode and stays in it during training; call its train() first",
                stacklevel=3,
            )
        module.train()
        for submodule, name, is_evaluation in flags:  # a submodule in evaluation mode stays in it
            setattr(submodule, name, bool(is_evaluation))
        self.graphs: dict[bool, PyTree] = {}
        self.graphs[True], *self.states = nnx.split(module, nnx.Param, nnx.RngState, ...)
        module.eval()
        self.graphs[False] = nnx.split(module, nnx.Param, nnx.RngState, ...)[0]

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        # Pure dicts give paths without a trailing `value`.
        params, model_state = to_device((_to_dict(self.states[0]), _to_dict(self.states[2])))
        self._check_mode_flags(params, model_state, x)
        return params, model_state

    def restore(
        self, params: PyTree, model_state: PyTree, key: jax.Array | None = None, train: bool = False
    ) -> Any:
        """Return the module with these variables. With `key`, its random streams are reseeded."""

        def reseed_stream(path: str, leaf: jax.Array) -> jax.Array:
            if key is None or not is_prng_key(leaf):
                return leaf
            return jax.random.split(derive_child_key(key, path), leaf.shape)

        streams = map_with_path(reseed_stream, _to_dict(self.states[1]))
        return nnx.merge(
            self.graphs[train], *map(_replace_leaves, self.states, (params, streams, model_state))
        )

    def _call_module(
        self,
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        context: ApplyContext,
        arguments: dict[str, PyTree],
    ) -> LayerOutput:
        module = self.restore(params, model_state, context.key, context.train)
        for path, submodule in nnx.iter_graph(module) if context.frozen_paths else ():
            if isinstance(submodule, nnx.BatchNorm) and context.is_frozen(params, "/".join(map(str, path))):
                object.__setattr__(submodule, "__class__", _make_frozen_class(type(submodule)))
        if "rngs" in self.parameters:
            arguments = arguments | {"rngs": None if context.key is None else nnx.Rngs(context.key)}
        y = module(x, **arguments)
        new_state = _to_dict(nnx.state(module, nnx.Param, nnx.RngState, ...)[2])
        return y, {name: new_state[name] for name in model_state}, {}


@functools.cache
def _make_frozen_class(base: Any) -> type:
    """Return a subclass of a batch norm that uses its running statistics, whatever its caller requests."""

    def call_frozen(self: nnx.BatchNorm, x: jax.Array, *_: object, **kwargs: object) -> PyTree:
        return base.__call__(self, x, **kwargs | {"use_running_average": True})

    return type(base.__name__, (base,), {"__call__": call_frozen})


def _to_dict(state: PyTree) -> PyTree:
    return nnx.to_pure_dict(state)


def _replace_leaves(state: PyTree, arrays: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(arrays))
