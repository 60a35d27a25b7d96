"""The base class of the Flax and Equinox adapters, which selects the arguments of a module's `__call__`."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tensortree.nn.context import ApplyContext, LayerOutput, select_packing_arguments
from tensortree.nn.layer import Layer
from tensortree.tree.leaves import PyTree
from tensortree.validation import get_signature

# The conventional names of a module's mode flag, each with its value in training.
MODE_FLAGS = dict.fromkeys(["train", "training", "is_training", "is_train", "enable_dropout"], True)
MODE_FLAGS |= dict.fromkeys(["deterministic", "use_running_average", "inference"], False)


class ModuleAdapter(Layer):
    supports_packing = True  # checked against the module's signature

    def __init__(self, description: str, call: Callable[..., object]) -> None:
        self.description = description
        # A stub with the signature of `call`, which holds no reference to the module's arrays.
        self.parameters = get_signature(call).parameters
        self._prototype: Callable[..., None] = lambda *_, **__: None
        vars(self._prototype)["__signature__"] = get_signature(call)
        self._evaluation_flags: dict[str, bool] | None = None

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        arguments = self._select_arguments(x, context)
        if not context.train:
            arguments |= self._find_evaluation_flags(params, model_state, x)
        return self._call_module(params, model_state, x, context, arguments)

    def _call_module(
        self,
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        context: ApplyContext,
        arguments: dict[str, PyTree],
    ) -> LayerOutput:
        raise NotImplementedError

    def _select_arguments(self, x: PyTree, context: ApplyContext) -> dict[str, PyTree]:
        """Return the mode flags and the per-token arrays that the module's `__call__` names."""
        arguments: dict[str, PyTree] = select_packing_arguments(repr(self), self._prototype, 1, x, context)
        if mask := self.parameters.get("mask"):
            arguments["mask"] = select_mask(x, context.mask, is_required=mask.default is mask.empty)
        flags = {
            name: value == context.train for name, value in MODE_FLAGS.items() if name in self.parameters
        }
        return arguments | flags

    def _get_unknown_flags(self) -> dict[str, bool]:
        """Return the default of each boolean option whose name is not in `MODE_FLAGS`."""
        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        return {
            name: value
            for name, value in defaults.items()
            if isinstance(value, bool) and name not in MODE_FLAGS
        }

    def _trace_effects(
        self, params: PyTree, model_state: PyTree, x: PyTree, train: bool, **flags: bool
    ) -> set[str] | None:
        """Return the module's side effects under `flags`, or None if it cannot be called with them."""

        def compute_model_state(model_state: PyTree) -> PyTree:
            context = ApplyContext(jax.random.key(0), train)
            return self._call_module(
                params, model_state, x, context, self._select_arguments(x, context) | flags
            )[1]

        try:
            jaxpr = jax.make_jaxpr(compute_model_state)(model_state).jaxpr
        except Exception:  # the other value may need other inputs or parameters
            return None
        text, updates_state = str(jaxpr), bool(set(map(id, jaxpr.outvars)) - set(map(id, jaxpr.invars)))
        effects = {
            "randomness": "random_bits" in text,
            "dropout": "bernoulli" in text,
            "statistics updates": updates_state,
        }
        return {name for name, is_present in effects.items() if is_present}

    def _find_evaluation_flags(self, params: PyTree, model_state: PyTree, x: PyTree) -> dict[str, bool]:
        """Return the values of unknown flags that disable dropout and statistics updates in evaluation."""
        if self._evaluation_flags is None:
            flags, unknown = dict[str, bool](), self._get_unknown_flags()
            effects = unknown and self._trace_effects(params, model_state, x, False)
            active = effects - {"randomness"} if effects else set()  # sampling may be the model's purpose
            for name, default in unknown.items() if active else ():
                remaining = self._trace_effects(params, model_state, x, False, **{name: not default})
                flags |= {name: not default} if remaining is not None and active - remaining else {}
            self._evaluation_flags = flags
        return self._evaluation_flags

    def _check_mode_flags(self, params: PyTree, model_state: PyTree, x: PyTree) -> None:
        """Warn about a flag whose default disables dropout or statistics updates in training."""
        if MODE_FLAGS.keys() & self.parameters.keys():
            return
        for name, default in ModuleAdapter._get_unknown_flags(self).items():
            inverted = self._trace_effects(params, model_state, x, True, **{name: not default}) or set()
            if effects := inverted - (self._trace_effects(params, model_state, x, True) or set()):
                warnings.warn(
                    f"{self!r}: the argument {name} controls {' and '.join(sorted(effects))}, but it stays "
                    f"{default} in training. To enable it there, rename it to train or deterministic.",
                    stacklevel=3,
                )

    def __repr__(self) -> str:
        return self.description


def select_mask(x: PyTree, mask: jax.Array | None, is_required: bool) -> jax.Array | None:
    """Return the booleans of a mask with a time axis. Without one, return all true if `is_required`."""
    if mask is not None and mask.ndim > 1:
        return mask != 0
    return jnp.ones(jax.tree.leaves(x)[0].shape[:2], bool) if is_required else None
