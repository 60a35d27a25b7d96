"""RNN, LSTM and GRU over `[batch, time, features]`, with PyTorch's equations and order of gates.

Each returns `(outputs, final state)`. Where `mask` is 0, the state is unchanged and the output is 0.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.backend import get_backend
from tensortree.errors import TensortreeError, lookup_option
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.cells import GRU_CELL, LSTM_CELL, RNN_CELLS, Cell, Recurrence, State
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.sharding import map_over_shards
from tensortree.tree.leaves import PyTree


def rnn(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    initial: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Run h ← activation(x @ kernel + h @ recurrent_kernel + bias), with "tanh" or "relu"."""
    cell = lookup_option("RNN activation", activation, RNN_CELLS)
    layer = Recurrence(kernel, recurrent_kernel, bias, None, (initial,))
    y, [(final,)] = run_recurrences(cell, x, [layer], [reverse], mask)
    return y, final


def lstm(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    initial: tuple[ArrayLike, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, State]:
    """Run an LSTM, whose state is `(h, c)`.

    i, f, g, o = x @ kernel + h @ recurrent_kernel + bias; c ← σ(f)·c + σ(i)·tanh(g); h ← σ(o)·tanh(c).
    """
    layer = Recurrence(kernel, recurrent_kernel, bias, None, initial)
    y, [final] = run_recurrences(LSTM_CELL, x, [layer], [reverse], mask)
    return y, final


def gru(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Run a GRU, whose state is h.

    With a = x @ kernel + bias and b = h @ recurrent_kernel + recurrent_bias, each split into r, z and n:
    h ← σ(a_z + b_z)·h + (1 − σ(a_z + b_z))·tanh(a_n + σ(a_r + b_r)·b_n).
    """
    layer = Recurrence(kernel, recurrent_kernel, bias, recurrent_bias, (initial,))
    y, [(final,)] = run_recurrences(GRU_CELL, x, [layer], [reverse], mask)
    return y, final


def run_recurrences(
    cell: Cell,
    x: ArrayLike,
    layers: Sequence[Recurrence],
    reverses: Sequence[bool],
    mask: ArrayLike | None,
    is_stack: bool = False,
) -> tuple[jax.Array, list[State]]:
    """Return the outputs and final states of `layers` of equal width, which all read `x` unless `is_stack`.

    A stack's layers have one direction, and only the last one's outputs are returned.
    """
    x = jnp.asarray(x)
    for index, layer in enumerate(layers):
        shape = (*x.shape[:2], len(layers[0].recurrent_kernel)) if is_stack and index else x.shape
        _validate_shapes(cell, shape, layer, mask)

    def run_shard(rows: PyTree, weights: PyTree) -> PyTree:
        x, mask, per_row = rows
        joined = [
            Recurrence(*shared, *row_arrays) for shared, row_arrays in zip(weights, per_row, strict=True)
        ]
        return _dispatch_recurrences(cell, tuple(reverses), is_stack, x, mask, joined)

    weights = [[None if part is None else jnp.asarray(part) for part in layer[:4]] for layer in layers]
    y, final_states = map_over_shards(run_shard, (x, mask, [layer[4:] for layer in layers]), weights)
    return y, final_states


def _validate_shapes(
    cell: Cell, input_shape: tuple[int, ...], layer: Recurrence, mask: ArrayLike | None
) -> None:
    if len(input_shape) != 3 or np.ndim(layer.recurrent_kernel) != 2:
        raise TensortreeError(
            f"{cell.name}: expected an input of [batch, time, features] and a recurrent matrix, "
            f"found shapes {input_shape} and {np.shape(layer.recurrent_kernel)}"
        )
    initial = layer.initial
    if initial is not None and (not isinstance(initial, tuple | list) or len(initial) != cell.state_count):
        raise TensortreeError(f"{cell.name}: initial must be a pair (h, c), found a {type(initial).__name__}")
    (batch, time, inputs), features = input_shape, len(layer.recurrent_kernel)
    for name, array, shape in [
        ("recurrent kernel", layer.recurrent_kernel, (features, cell.gate_count * features)),
        ("kernel", layer.kernel, (inputs, cell.gate_count * features)),
        *(("bias", part, (cell.gate_count * features,)) for part in (layer.bias, layer.recurrent_bias)),
        *(("state", part, (batch, features)) for part in layer.initial or ()),
        ("mask", mask, (batch, time)),
    ]:
        if array is not None and np.shape(array) != shape:
            raise TensortreeError(
                f"{cell.name}: an input of shape {input_shape} needs a {name} of shape {shape}, "
                f"found {np.shape(array)}"
            )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _dispatch_recurrences(
    cell: Cell,
    reverses: tuple[bool, ...],
    is_stack: bool,
    x: jax.Array,
    mask: jax.Array | None,
    layers: list[Recurrence],
) -> tuple[jax.Array, list[State]]:
    dtype = get_backend().get_product_dtype(x, *(kernel for layer in layers for kernel in layer[:2]))
    zeros = jnp.zeros((x.shape[0], len(layers[0].recurrent_kernel)))

    def cast_layer(layer: Recurrence) -> Recurrence:
        initial = layer.initial or (None,) * cell.state_count
        wide_dtype = jnp.promote_types(dtype, "float32")
        return layer._replace(
            kernel=layer.kernel.astype(dtype),
            recurrent_kernel=layer.recurrent_kernel.astype(dtype),
            initial=tuple((zeros if part is None else part).astype(wide_dtype) for part in initial),
            input_scale=None if layer.input_scale is None else layer.input_scale.swapaxes(0, 1).astype(dtype),
        )

    layers = list(map(cast_layer, layers))
    if x.shape[1]:
        valid = None if mask is None else mask.T[..., None] != 0
        steps = reference.zero_invalid_values(x.swapaxes(0, 1), valid).astype(dtype)
        y, final_states = select_kernel(reference.run_recurrences)(
            cell, reverses, is_stack, steps, valid, layers
        )
    else:
        y = jnp.zeros((0, x.shape[0], zeros.shape[1] * (1 if is_stack else len(layers))), dtype)
        final_states = [layer.initial for layer in layers]
    return y.swapaxes(0, 1), jax.tree.map(lambda part: part.astype(dtype), final_states)
