"""The adapter for Flax linen modules."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from flax import core, errors, linen

from tensortree.nn.adapters.module import MODE_FLAGS, ModuleAdapter
from tensortree.nn.context import ApplyContext, LayerOutput, derive_child_key, sum_aux_losses
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import format_path

LOSS_COLLECTION = "losses"
# `linen.jit` caches traces regardless of interceptors, so the frozen paths must be in its cache key.
_frozen_paths_context = cast(Callable[..., PyTree], jax.make_user_context)(frozenset())


class LinenAdapter(ModuleAdapter):
    def __init__(self, module: linen.Module) -> None:
        super().__init__(f"from_flax({type(module).__name__})", module.__call__)
        self.module = module

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        def init_variables(key: jax.Array, x: PyTree) -> PyTree:
            # Training mode also creates the variables that evaluation does not use.
            arguments = self._select_arguments(x, ApplyContext(train=True))
            init: Callable[..., PyTree] = functools.partial(self._clone_in_mode(True).init, **arguments)
            return self._call_with_streams(lambda rngs: init(rngs, x), {"params": key, "dropout": key}, key)

        def is_sown(node: object) -> bool:
            return isinstance(node, tuple)  # `sow` appends to a tuple in each call, which is not state

        variables = core.unfreeze(linen.meta.unbox(jax.jit(init_variables)(key, x)))
        model_state = {
            name: collection
            for name, collection in variables.items()
            if not any(map(is_sown, jax.tree.leaves(collection, is_sown)))
        }
        params = model_state.pop("params", {})
        self._check_mode_flags(params, model_state, x)
        return params, model_state

    def restore(self, params: PyTree, model_state: PyTree) -> PyTree:
        """Return the variables for the module's `apply`."""
        return {"params": params, **model_state}

    def _call_module(
        self,
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        context: ApplyContext,
        arguments: dict[str, PyTree],
    ) -> LayerOutput:
        fields = {name: value for name, value in arguments.items() if name not in self.parameters}
        arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        collections = {name: value for name, value in model_state.items() if name != LOSS_COLLECTION}
        mutable = [LOSS_COLLECTION, *(collections if context.train else ())]

        def apply(rngs: dict[str, jax.Array]) -> PyTree:
            if "dropout" in rngs and not context.train and self._evaluation_flags is not None:
                warnings.warn(
                    f"{self!r} applies dropout in evaluation. To disable it there, control it with an "
                    "argument or a field named train or deterministic.",
                    stacklevel=2,
                )
            module = self._clone_in_mode(context.train).clone(**fields)
            return module.apply(self.restore(params, collections), x, rngs=rngs, mutable=mutable, **arguments)

        rngs = {"dropout": context.key} if context.train and context.key is not None else {}
        interceptor = linen.intercept_methods(functools.partial(_freeze_batch_norm, params, context))
        with (
            _frozen_paths_context(context.frozen_paths),
            interceptor if context.frozen_paths else contextlib.nullcontext(),
        ):
            y, updated = self._call_with_streams(apply, rngs, context.key)
        updated = dict(updated)
        sown = jax.tree.leaves_with_path(
            updated.pop(LOSS_COLLECTION, {}), lambda node: isinstance(node, tuple)
        )
        aux_losses = sum_aux_losses(
            {format_path(keys[-1:]): jnp.asarray(loss, jnp.result_type(loss, float))}
            for keys, values in sown
            for loss in jax.tree.leaves(values)
        )
        return y, model_state | updated, aux_losses

    @staticmethod
    def _call_with_streams(
        function: Callable[[dict[str, jax.Array]], PyTree], rngs: dict[str, jax.Array], key: jax.Array | None
    ) -> PyTree:
        """Call `function(rngs)`, adding each random stream that the module requests.

        Flax would fall back to the "params" stream, which a weight-sharing `vmap` or `scan` does not split.
        """
        while True:
            try:
                return function(rngs)
            except errors.InvalidRngError as error:
                match = re.search(r'needs PRNG for "(.*?)"', str(error))
                # A lifted transformation may pass on only "params", and rely on the fallback.
                name = match[1] if match and match[1] not in rngs else "params"
                if key is None or name in rngs:
                    raise
                rngs = rngs | {name: key if name == "dropout" else derive_child_key(key, name)}

    def _get_unknown_flags(self) -> dict[str, bool]:
        fields = {
            field.name: getattr(self.module, field.name, None) for field in dataclasses.fields(self.module)
        }
        flags = {
            name: value
            for name, value in fields.items()
            if isinstance(value, bool) and name not in MODE_FLAGS
        }
        return flags | super()._get_unknown_flags()

    def _clone_in_mode(self, train: bool) -> linen.Module:
        names = {field.name for field in dataclasses.fields(self.module)}
        flags: dict[str, PyTree] = {
            name: value == train for name, value in MODE_FLAGS.items() if name in names
        }
        return self.module.clone(**flags)


def _freeze_batch_norm(
    params: PyTree,
    context: ApplyContext,
    method: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    call: linen.module.InterceptorContext,
) -> PyTree:
    """Intercept a method call, and make a frozen batch norm use its running statistics."""
    module = call.module
    if not isinstance(module, linen.BatchNorm) or call.method_name != "__call__":
        return method(*args, **kwargs)
    if not context.is_frozen(params, "/".join(module.path)):
        return method(*args, **kwargs)
    original = module.use_running_average
    object.__setattr__(module, "use_running_average", None)  # Flax rejects a field together with an argument
    try:
        return method(*args[:1], **kwargs | {"use_running_average": True})
    finally:
        object.__setattr__(module, "use_running_average", original)
