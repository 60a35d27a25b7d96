"""The model's forward pass, as objectives and prediction call it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, NamedSharding

from tensortree.backend import use_backend
from tensortree.data.batches import Batch
from tensortree.errors import TensortreeError, lookup_option
from tensortree.nn.context import ApplyContext, AuxLosses, derive_child_key
from tensortree.nn.layer import Layer
from tensortree.ops.random import derive_key
from tensortree.sharding import BATCH_SPEC, use_batch_mesh
from tensortree.train.analysis.dataflow import find_precision_sensitive_inputs
from tensortree.train.analysis.head import apply_until_head, may_have_large_head
from tensortree.train.precision import cast_floats, is_float
from tensortree.train.state import TrainState, derive_stream_key
from tensortree.train.step_config import StepConfig
from tensortree.tree.leaves import PyTree

_SEQUENCE_FIELDS = ("mask", "segment_ids", "positions")


class ModelCall:
    """The `apply` that an objective receives. It accumulates the model state and the auxiliary losses."""

    def __init__(self, config: StepConfig, state: TrainState, batch: Batch, context: ApplyContext) -> None:
        self.config, self.params, self.model_state = config, state.params, state.model_state
        self.batch, self.context = batch, context
        self.aux_losses: AuxLosses = {}
        self.calls: list[tuple[PyTree, PyTree]] = []
        self._call_count, self._trace_state = 0, get_opaque_trace_state()
        self._has_recorded = self._has_dropped_results = False

    def __call__(
        self, x: PyTree, *, path: str = "", params: PyTree = None, train: bool | None = None, **overrides: Any
    ) -> PyTree:
        """Apply the model, or its sublayer at `path`, to `x`.

        `params` replaces the whole parameter tree, and `train` the mode. `overrides` may give `key`, `mask`,
        `segment_ids` and `positions`. A call with `params` or another mode only returns its outputs.
        """
        context = self._create_context(x, train, overrides)
        result = self._apply_model(
            self.params if params is None else params, x, context, path.split("/") if path else []
        )
        if params is None and context.train == self.context.train:
            self._accumulate_aux_outputs(*result[1])
            if not path and get_opaque_trace_state() == self._trace_state:
                self.calls.append((x, result[0]))
        return result[0]

    def apply_until_head(self, x: PyTree, labels: jax.Array) -> PyTree:
        if not may_have_large_head(self.params, labels):
            return self(x)
        context = self._create_context(x, None, {})
        outputs, aux_outputs = apply_until_head(
            lambda: self._apply_model(self.params, x, context, []), labels
        )
        self._accumulate_aux_outputs(*aux_outputs)
        return outputs

    def require_model_state_captured(self) -> None:
        """Raise if the model ran only inside transformations, from which its other results cannot escape."""
        if self._has_dropped_results and not self._has_recorded:
            raise TensortreeError(
                "the model has batch statistics or auxiliary losses, but the objective calls apply only "
                "inside jax.grad, jax.vmap or another transformation. Call it once outside too."
            )

    def _create_context(self, x: PyTree, train: bool | None, overrides: dict[str, Any]) -> ApplyContext:
        for name in overrides:
            lookup_option(
                "argument of apply",
                name,
                dict.fromkeys(["path", "params", "train", "key", *_SEQUENCE_FIELDS]),
            )
        has_batch_rows = any(np.shape(leaf)[:1] == (self.batch.size,) for leaf in jax.tree.leaves(x))
        changes: dict[str, Any] = {}
        for name in _SEQUENCE_FIELDS:
            value = getattr(self.batch, name)
            if name in overrides or not isinstance(value, jax.Array):
                continue
            if has_batch_rows:
                changes[name] = value
            elif value.ndim > 1:
                raise TensortreeError(
                    f"the batch's {name} has {self.batch.size} rows, but this input of apply does not. "
                    f"Pass apply(x, {name}=...), or {name}=None."
                )
        if self._call_count and self.context.key is not None:
            changes["key"] = derive_child_key(self.context.key, f"call {self._call_count}")
        self._call_count += 1
        return replace(
            self.context, train=self.context.train if train is None else train, **changes | overrides
        )

    def _apply_model(
        self, params: PyTree, x: PyTree, context: ApplyContext, names: list[str]
    ) -> tuple[PyTree, tuple[PyTree, AuxLosses]]:
        dtype = self.config.dtype

        def apply_model(params: PyTree, x: PyTree) -> tuple[PyTree, PyTree, AuxLosses]:
            return _apply_sublayer(self.config.model, params, self.model_state, x, context, names)

        compute_params, compute_x = cast_floats((params, x), dtype)
        leaves, structure = jax.tree.flatten(x)
        if self.config.backend.mixed_precision and any(
            is_float(leaf) and leaf.dtype != dtype for leaf in leaves
        ):
            is_sensitive = find_precision_sensitive_inputs(
                lambda x: apply_model(compute_params, x), compute_x
            )
            choices = zip(is_sensitive, leaves, jax.tree.leaves(compute_x), strict=True)
            compute_x = jax.tree.unflatten(
                structure, [original if keep else cast for keep, original, cast in choices]
            )
        try:
            outputs, model_state, aux_losses = apply_model(compute_params, compute_x)
        except TypeError as error:
            if not (self.config.backend.mixed_precision and "float32" in str(error)):
                raise
            # jax.lax does not promote a half-precision kernel to its float32 input, as jax.numpy would.
            outputs, model_state, aux_losses = apply_model(params, x)
        if dtype is not None:
            model_state = jax.tree.map(
                lambda old, new: jnp.asarray(new, old.dtype), self.model_state, model_state
            )
            outputs, aux_losses = cast_floats((outputs, aux_losses), jnp.promote_types(dtype, jnp.float32))
        return outputs, (model_state, aux_losses)

    def _accumulate_aux_outputs(self, model_state: PyTree, aux_losses: AuxLosses) -> None:
        if get_opaque_trace_state() != self._trace_state:
            leaves = zip(jax.tree.leaves(model_state), jax.tree.leaves(self.model_state), strict=True)
            self._has_dropped_results |= bool(aux_losses) or (
                self.context.train and any(a is not b for a, b in leaves)
            )
            return
        self.model_state, self._has_recorded = model_state, True
        for name, values in aux_losses.items():
            # Only per-example values for the batch's own rows can take the loss weights.
            values = values if np.shape(values) == (self.batch.size,) else jnp.mean(values)
            self.aux_losses[name] = self.aux_losses.get(name, 0) + values


def _apply_sublayer(
    layer: Layer, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext, names: list[str]
) -> tuple[PyTree, PyTree, AuxLosses]:
    """Apply the descendant of `layer` at the path `names`, and return the whole model state."""
    if not names:
        return layer.apply_with_context(params, model_state, x, context)
    name, *remaining_names = names
    child = lookup_option("sublayer", name, getattr(layer, "layers", {}))
    outputs, child_state, aux_losses = _apply_sublayer(
        child, params.get(name, {}), model_state.get(name, {}), x, context.for_child(name), remaining_names
    )
    return outputs, model_state | {name: child_state} if name in model_state else model_state, aux_losses


@contextmanager
def prepare_batch(config: StepConfig, batch: Batch, mesh: Mesh | None) -> Iterator[Batch]:
    """Yield `batch` sharded over `mesh` and preprocessed, with the mesh and the backend active."""
    mesh = mesh if mesh and batch.size % mesh.size == 0 else None
    if mesh:
        x, mask = jax.lax.with_sharding_constraint((batch.x, batch.mask), NamedSharding(mesh, BATCH_SPEC))
        batch = batch._replace(x=x, mask=mask)
    with use_batch_mesh(mesh), use_backend(config.backend):
        yield batch._replace(x=config.preprocess(batch.x))


def derive_evaluation_key(state: TrainState, batch_index: Any) -> jax.Array:
    """Derive a key that does not depend on the step, so that all validations draw the same noise."""
    return derive_key(derive_stream_key(state.key, "evaluation"), batch_index)


def compute_outputs(
    config: StepConfig,
    state: TrainState,
    batch: Batch,
    batch_index: Any = 0,
    mesh: Mesh | None = None,
    path: str = "",
) -> PyTree:
    """Return the outputs in evaluation mode, before `postprocess`. A sublayer skips `preprocess`."""
    context = ApplyContext(key=derive_evaluation_key(state, batch_index))
    with prepare_batch(replace(config, preprocess=lambda x: x) if path else config, batch, mesh) as prepared:
        return ModelCall(config, state.averaged(), prepared, context)(prepared.x, path=path)
