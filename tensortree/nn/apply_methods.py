"""Deriving each of a layer's `apply` and `apply_with_context` from the other.

`apply` has no argument for frozen paths and no result for auxiliary losses. Each `apply_with_context` call
therefore opens a scope, through which both cross a user's `apply` to the layers that it calls.
"""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import jax
from jax.extend.core import get_opaque_trace_state

from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    AuxLosses,
    LayerOutput,
    select_packing_arguments,
    sum_aux_losses,
    validate_aux_losses,
)
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree, describe_leaf

if TYPE_CHECKING:
    from tensortree.nn.layer import Layer

type ContextMethod = Callable[[Layer, PyTree, PyTree, PyTree, ApplyContext], LayerOutput]

_get_trace_state: Callable[[], object] = get_opaque_trace_state


@dataclass
class _Scope:
    layer_name: str
    frozen_leaf_ids: set[int]
    trace_state: object = field(default_factory=_get_trace_state)
    aux_losses: list[AuxLosses] = field(default_factory=list)


_active_scope: ContextVar[_Scope | None] = ContextVar("active_scope", default=None)


def with_scope[F: Callable[..., LayerOutput]](method: F) -> F:
    """Wrap `method` to collect the losses of nested `apply` calls, and to keep a frozen layer's state."""

    @functools.wraps(method)
    def apply_with_context(
        self: "Layer", params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        leaves = flatten(params) if context.frozen_paths else {}
        frozen_leaf_ids = {id(leaf) for path, leaf in leaves.items() if path in context.frozen_paths}
        scope = _Scope(type(self).__name__, frozen_leaf_ids)
        token = _active_scope.set(scope)
        try:
            result = method(self, params, model_state, x, context)
        finally:
            _active_scope.reset(token)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TensortreeError(
                f"{scope.layer_name}.apply_with_context must return (output, model_state, aux_losses), "
                f"found {describe_leaf(result)}"
            )
        y, new_state, aux_losses = result
        for losses in (aux_losses, *scope.aux_losses):
            validate_aux_losses(scope.layer_name, losses, x)
        new_state = model_state if context.is_frozen(params) else new_state
        return y, new_state, sum_aux_losses([aux_losses, *scope.aux_losses])

    return cast(F, apply_with_context)


def derive_apply(method: ContextMethod) -> Callable[..., tuple[PyTree, PyTree]]:
    """Return an `apply` that calls `method` and not an override, so that `super().apply` cannot recurse."""

    def apply(
        self: "Layer",
        params: PyTree,
        model_state: PyTree,
        x: PyTree,
        *,
        key: jax.Array | None,
        train: bool,
        mask: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Return `(y, model_state)` for the batch `x`. `ApplyContext` describes the keyword arguments."""
        scope, frozen_paths = _active_scope.get(), frozenset[str]()
        if scope and scope.frozen_leaf_ids:
            leaves = flatten(params).items()
            frozen_paths = frozenset(path for path, leaf in leaves if id(leaf) in scope.frozen_leaf_ids)
        context = ApplyContext(key, train, mask, segment_ids, positions, frozen_paths)
        y, model_state, aux_losses = method(self, params, model_state, x, context)
        if scope and aux_losses and scope.trace_state == _get_trace_state():
            scope.aux_losses.append(aux_losses)
        elif aux_losses and train:
            message = f"{type(self).__name__}.apply cannot return the auxiliary losses {sorted(aux_losses)}"
            if scope:
                raise TensortreeError(
                    f"{message} from inside a JAX transformation. Define {scope.layer_name}."
                    "apply_with_context, and return the losses of its children's apply_with_context."
                )
            warnings.warn(f"{message}; call apply_with_context to train with them", stacklevel=2)
        return y, model_state

    apply.__qualname__ = "Layer.apply"  # for Python's errors about its arguments
    return apply


def call_apply(
    layer: "Layer",
    apply: Callable[..., object],
    params: PyTree,
    model_state: PyTree,
    x: PyTree,
    context: ApplyContext,
    is_pointwise: bool,
) -> LayerOutput:
    """Call a user's `apply` with the fields of `context` that it accepts."""
    arguments = select_packing_arguments(type(layer).__name__, apply, 3, x, context, is_pointwise)
    result = apply(
        params, model_state, x, key=context.key, train=context.train, mask=context.mask, **arguments
    )
    return *require_pair(result), {}


def require_pair(result: object) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TensortreeError(
            f"a layer's apply must return (output, model_state), found {describe_leaf(result)}"
        )
    return result[0], result[1]
