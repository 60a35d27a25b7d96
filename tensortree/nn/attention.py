"""Self-attention, cross-attention and the transformer."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tensortree import ops
from tensortree.backend import get_backend
from tensortree.errors import TensortreeError
from tensortree.nn.basic import Dense, Dropout
from tensortree.nn.containers import Repeat, Residual, Sequential
from tensortree.nn.context import (
    ApplyContext,
    AuxLosses,
    LayerOutput,
    compare_segments,
    derive_child_key,
)
from tensortree.nn.layer import Layer, LayerTraits, Pointwise
from tensortree.nn.normalization import LayerNorm
from tensortree.nn.shapes import (
    get_time_mask,
    require_sequence,
    require_token_shape,
)
from tensortree.ops.elementwise import Activation, resolve_activation
from tensortree.sharding import map_over_shards
from tensortree.tree.leaves import PyTree, describe_leaf
from tensortree.validation import Fraction, PositiveInt, validate_arguments


class Attention(Layer):
    """Self-attention with `heads` heads over `[batch, time, width]`. Masked steps are excluded as keys.

    `qkv` projects to queries, keys and values, in that order, and `out` projects back. Its carry is a
    cache of keys and values. In a packed row, a token attends only to its segment.
    """

    traits = LayerTraits(takes_sequences=True)
    supports_packing = True

    @validate_arguments
    def __init__(self, heads: PositiveInt, *, causal: bool = False) -> None:
        self.heads, self.causal = heads, causal

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        width = _get_width(self, x, self.heads)
        return {
            name: Dense(n * width).init(derive_child_key(key, name), x)[0]
            for name, n in [("qkv", 3), ("out", 1)]
        }, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        query, key, value = self._project_qkv(params, x)
        mask = get_time_mask(self, x, context.mask)
        if context.segment_ids is not None:
            require_token_shape(self, "segment_ids", context.segment_ids, x)
            same_segment = compare_segments(context.segment_ids)
            mask = (same_segment if mask is None else same_segment & mask[:, None])[:, None]
        y = ops.attention(query, key, value, mask=mask, causal=self.causal)
        return _apply_dense(params["out"], y.reshape(x.shape)), model_state, {}

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        if not self.causal:
            raise TensortreeError("Attention needs causal=True to step through time")
        kernel = params["out"]["kernel"]
        size = len(kernel) // self.heads
        return {  # each in the layout of its matrix product
            "keys": jnp.zeros((batch_size, self.heads, size, length), kernel.dtype),
            "values": jnp.zeros((batch_size, self.heads, length, size), kernel.dtype),
            "length": jnp.zeros((), jnp.int32),
        }

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        def append_to_cache(cache: jax.Array, new: jax.Array, axis: int) -> jax.Array:
            new = jnp.moveaxis(new, 1, axis).astype(cache.dtype)
            return jax.lax.dynamic_update_slice_in_dim(cache, new, carry["length"], axis)

        query, key, value = self._project_qkv(params, x)
        keys, values = append_to_cache(carry["keys"], key, 3), append_to_cache(carry["values"], value, 2)
        new_length, capacity = carry["length"] + x.shape[1], values.shape[2]
        visible = jnp.arange(capacity) <= carry["length"] + jnp.arange(x.shape[1])[:, None]
        y = ops.attention(
            query, jnp.moveaxis(keys, 3, 1), jnp.moveaxis(values, 2, 1), mask=visible[None, None]
        )
        y = jnp.where(new_length <= capacity, y, jnp.nan)  # a full cache would overwrite its last entries
        return _apply_dense(params["out"], y.reshape(x.shape)), {
            "keys": keys,
            "values": values,
            "length": new_length,
        }

    def _project_qkv(self, params: PyTree, x: PyTree) -> list[jax.Array]:
        require_sequence(self, x)
        return [
            part.reshape(*x.shape[:2], self.heads, -1)
            for part in jnp.split(_apply_dense(params["qkv"], x), 3, -1)
        ]


class CrossAttention(Layer):
    """Attention with `heads` heads from a sequence `x` to a sequence `memory` of any length and width.

    The input is `(x, memory)`, `(x, memory, memory_mask)` or a dict with these keys. `memory_mask` is
    `[batch, memory_time]`, and 0 at padding. The output has the shape of `x`.
    """

    traits = LayerTraits(takes_sequences=True)

    @validate_arguments
    def __init__(self, heads: PositiveInt) -> None:
        self.heads = heads

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        x, memory, _ = self._unpack_inputs(x)
        width = _get_width(self, x, self.heads)
        projections = {"query": (width, x), "key_value": (2 * width, memory), "out": (width, x)}
        return {
            name: Dense(features).init(derive_child_key(key, name), inputs)[0]
            for name, (features, inputs) in projections.items()
        }, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        x, memory, memory_mask = self._unpack_inputs(x)
        projected = (
            _apply_dense(params["query"], x),
            *jnp.split(_apply_dense(params["key_value"], memory), 2, -1),
        )
        query, key, value = (part.reshape(*part.shape[:2], self.heads, -1) for part in projected)
        y = ops.attention(query, key, value, mask=memory_mask)
        return _apply_dense(params["out"], y.reshape(x.shape)), model_state, {}

    def _unpack_inputs(self, inputs: PyTree) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        names = ("x", "memory", "memory_mask")
        if isinstance(inputs, tuple | list) and len(inputs) <= len(names):
            inputs = dict(zip(names, inputs, strict=False))
        if not isinstance(inputs, dict) or not {"x", "memory"} <= inputs.keys() <= set(names):
            actual = f"the entries {list(inputs)}" if isinstance(inputs, dict) else describe_leaf(inputs)
            raise TensortreeError(
                f"CrossAttention needs (x, memory), (x, memory, memory_mask) or such a dict, found {actual}"
            )
        x, memory, memory_mask = inputs["x"], inputs["memory"], inputs.get("memory_mask")
        require_sequence(self, x)
        require_sequence(self, memory)
        if memory_mask is not None and memory_mask.shape != memory.shape[:2]:
            raise TensortreeError(
                f"CrossAttention: memory_mask must have shape {memory.shape[:2]}, found {memory_mask.shape}"
            )
        return x, memory, memory_mask


class _FeedForward(Pointwise):
    def __init__(self, activation: Activation) -> None:
        resolve_activation(activation)
        self.activation = activation

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        return Sequential(up=Dense(4 * x.shape[-1]), down=Dense(x.shape[-1])).init(key, x)

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        return _apply_dense(params["down"], _apply_dense(params["up"], x, self.activation)), model_state, {}


class Transformer(Repeat):
    """A stack of pre-norm blocks on `[batch, time, width]`, each attention and then a 4x feed-forward.

    It adds no positions and no final norm. `dropout` applies to each branch before it is added.
    """

    @validate_arguments
    def __init__(
        self,
        layers: PositiveInt,
        heads: PositiveInt,
        *,
        causal: bool = False,
        dropout: Fraction = 0.0,
        activation: Activation = "gelu",
        remat: bool = False,
    ) -> None:
        block = Sequential(
            attention=Residual(
                norm=LayerNorm(), heads=Attention(heads, causal=causal), dropout=Dropout(dropout)
            ),
            feed_forward=Residual(norm=LayerNorm(), mlp=_FeedForward(activation), dropout=Dropout(dropout)),
        )
        super().__init__(block, layers, remat=remat)

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        def apply_blocks(rows: PyTree, shared: PyTree) -> tuple[jax.Array, AuxLosses]:
            (x, per_token), (params, key) = rows, shared
            shard_context = dataclasses.replace(context, key=key, **per_token)
            y, _, aux_losses = Repeat.apply_with_context(self, params, model_state, x, shard_context)
            return y, {name: jnp.broadcast_to(loss, y.shape[:1]) for name, loss in aux_losses.items()}

        per_token = {"mask": context.mask, "segment_ids": context.segment_ids, "positions": context.positions}
        arguments = (x, per_token), (params, context.key)
        # CPU cores then all-reduce the gradients once for all blocks. Other devices gather sharded
        # parameters one block at a time.
        is_cpu = get_backend().is_cpu
        y, aux_losses = map_over_shards(apply_blocks, *arguments) if is_cpu else apply_blocks(*arguments)
        return y, model_state, aux_losses

    def _rematerialize_block(self, block: Callable[..., PyTree]) -> Callable[..., PyTree]:
        if self.remat or not get_backend().recomputes_transformer_blocks:
            return super()._rematerialize_block(block)
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(block, prevent_cse=False, policy=policy)


def _get_width(layer: Layer, x: jax.Array, heads: int) -> int:
    require_sequence(layer, x)
    if x.shape[-1] % heads:
        raise TensortreeError(
            f"{type(layer).__name__}: {heads} heads must divide the width of an input of shape {x.shape}"
        )
    return x.shape[-1]


def _apply_dense(params: PyTree, x: jax.Array, activation: Activation = None) -> jax.Array:
    y: jax.Array = ops.gemm(x, params["kernel"], params["bias"], activation=activation)
    return y
