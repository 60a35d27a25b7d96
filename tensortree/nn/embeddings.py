"""Embeddings of ids, positions and scalars."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
    compute_positions,
)
from tensortree.nn.layer import Layer, Pointwise, Stateless
from tensortree.nn.shapes import (
    get_parameter,
    get_time_mask,
    require_sequence,
    require_token_shape,
)
from tensortree.ops.elementwise import promote_dtype
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.ops.random import sample_weights
from tensortree.tree.leaves import PyTree, describe_leaf
from tensortree.validation import PositiveFloat, PositiveInt, validate_arguments

_lookups: ContextVar[list[tuple[PyTree, PyTree]] | None] = ContextVar("lookups", default=None)


@contextmanager
def record_lookups() -> Iterator[list[tuple[PyTree, PyTree]]]:
    """Collect `(ids, table)` from each `Embedding` that is applied inside the block."""
    lookups: list[tuple[PyTree, PyTree]] = []
    token = _lookups.set(lookups)
    try:
        yield lookups
    finally:
        _lookups.reset(token)


class TableSlice(NamedTuple):
    """The rows that a batch looks up, with their sorted ids. It replaces the table in a training step."""

    ids: jax.Array
    vectors: jax.Array


class Embedding(Pointwise):
    """Looks up ids in a `[vocabulary, features]` table, whose initial standard deviation is `scale`.

    The trainer rejects an id outside the vocabulary. Outside a trainer, its vector is NaN.
    """

    @validate_arguments
    def __init__(self, vocabulary: PositiveInt, features: PositiveInt, *, scale: PositiveFloat = 1.0) -> None:
        self.vocabulary, self.features, self.scale = vocabulary, features, scale

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        return {"table": sample_weights(key, (self.vocabulary, self.features), self.scale)}, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if not hasattr(x, "dtype"):
            raise TensortreeError(
                f"Embedding needs one array of ids, found {describe_leaf(x)}. Pass the mask separately."
            )
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TensortreeError(f"Embedding needs ids that are integers, found {describe_leaf(x)}")
        table, ids = params.get("table"), jnp.asarray(x, int)
        if isinstance(table, TableSlice):
            ids = jnp.searchsorted(table.ids, ids, method="scan_unrolled")
            table = table.vectors
        else:
            get_parameter(self, params, "table", self.features)
        if (lookups := _lookups.get()) is not None:
            lookups.append((x, table))
        return select_kernel(reference.gather_rows)(table, ids), model_state, {}


class PositionEmbedding(Layer):
    """Adds a learned vector to each time step, up to `length`: by default, that of the input at `init`."""

    supports_packing = True

    @validate_arguments
    def __init__(self, length: PositiveInt | None = None, *, scale: PositiveFloat = 1.0) -> None:
        self.length, self.scale = length, scale

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        require_sequence(self, x)
        return {"table": sample_weights(key, (self.length or x.shape[1], x.shape[2]), self.scale)}, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        require_sequence(self, x)
        table, length = params["table"], x.shape[1]
        require_token_shape(self, "segment_ids", context.segment_ids, x)
        require_token_shape(self, "positions", context.positions, x)
        is_one_sequence = context.segment_ids is None and context.positions is None
        if (is_one_sequence and length > len(table)) or x.shape[2] != table.shape[1]:
            raise TensortreeError(
                f"PositionEmbedding: an input of shape {x.shape} does not fit its table of shape "
                f"{table.shape}. For longer sequences, give it a length."
            )
        valid, positions = get_time_mask(self, x, context.mask), context.positions
        positions = compute_positions(valid, context.segment_ids) if positions is None else positions
        if positions is None:
            return x + table[:length], model_state, {}
        if valid is not None:  # padding must not index outside the table, which gives NaN
            positions = jnp.where(valid, positions, jnp.minimum(jnp.arange(length), len(table) - 1))
        return x + select_kernel(reference.gather_rows)(table, jnp.asarray(positions, int)), model_state, {}

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        if length > len(params["table"]):
            raise TensortreeError(
                f"PositionEmbedding has {len(params['table'])} positions, not the {length} requested. "
                f"To generate more, give context={len(params['table'])}."
            )
        return jnp.zeros((), jnp.int32)

    def step(self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        vectors = jnp.take(params["table"], carry + jnp.arange(x.shape[1]), axis=0, mode="fill")
        return x + vectors, carry + x.shape[1]


class SinusoidalEmbedding(Stateless, Pointwise):
    """Embeds each scalar t, such as a diffusion time step, as `[sin(t·ω), cos(t·ω)]` along a new last axis.

    The frequencies are ω_i = max_period^(−2i / features). The result is float32 or wider.
    """

    @validate_arguments
    def __init__(self, features: PositiveInt, *, max_period: PositiveFloat = 10000.0) -> None:
        if features % 2:
            raise TensortreeError(f"SinusoidalEmbedding: features must be even, found {features}")
        self.features, self.max_period = features, max_period

    def __call__(self, x: jax.Array) -> jax.Array:
        x = promote_dtype(x)
        frequencies = self.max_period ** -(np.arange(0, self.features, 2) / self.features)
        angles = x[..., None] * frequencies.astype(x.dtype)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
