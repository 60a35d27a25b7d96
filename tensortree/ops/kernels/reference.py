"""Each operation in plain JAX, with no custom derivative. They run where no tuned kernel does."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.elementwise import add_bias, normalize, promote_dtype
from tensortree.ops.kernels.cells import Cell, Recurrence, State, select_state
from tensortree.ops.windows import Window
from tensortree.tree.leaves import PyTree


def add_barrier[T](values: T) -> T:
    """Return `values` behind a barrier that XLA cannot fuse or reorder across."""
    barrier: Callable[[T], T] = jax.lax.optimization_barrier
    return barrier(values)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a @ b, accumulated in float32 or wider. The caller rounds it to the operands' dtype."""
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, "float32"))


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    spatial_axes = "DHW"[5 - x.ndim :]
    layout = (f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C")
    y = jax.lax.conv_general_dilated(
        x, kernel, window.strides, window.padding, window.input_dilation, window.dilation, layout, groups
    )
    return add_bias(y, bias)


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    return _reduce_window(x, get_lowest_value(x), jax.lax.max, window)


def sum_pool(x: jax.Array, window: Window) -> jax.Array:
    return _reduce_window(x, 0, jax.lax.add, window)


def get_lowest_value(x: jax.Array) -> float:
    return -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype != bool and np.iinfo(x.dtype).min


def _reduce_window(
    x: jax.Array, initial: float, combine: Callable[..., jax.Array], window: Window
) -> jax.Array:
    pairs = ((0, 0), *window.padding, (0, 0))
    y: jax.Array = jax.lax.reduce_window(
        x, np.array(initial, x.dtype), combine, (1, *window.shape, 1), (1, *window.strides, 1), pairs
    )
    return y


def gather_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Return `table[ids]`, with NaN for an out-of-range id."""
    # Promoted, because a frequent id's gradient is a sum of many terms.
    rows = promote_dtype(table).at[ids].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return rows.astype(jnp.result_type(table, float))


def normalize_layer(x: jax.Array, scale: jax.Array, bias: jax.Array, eps: float) -> jax.Array:
    mean = promote_dtype(x).mean(-1, keepdims=True)
    return normalize(x, mean, jnp.square(x - mean).mean(-1, keepdims=True), scale, bias, eps=eps)


def normalize_batch(
    x: jax.Array, scale: jax.Array, bias: jax.Array, valid: jax.Array | None, eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalize `x` over all axes but the last. Also return the mean and variance, without gradients.

    `valid` broadcasts to `x` with a last axis of 1, and is false where a value does not count; or it is None.
    """
    mean, variance = compute_batch_statistics(x, valid)
    return normalize(x, mean, variance, scale, bias, eps=eps), *jax.lax.stop_gradient((mean, variance))


def compute_batch_statistics(x: jax.Array, valid: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    count = jnp.maximum(count_valid_rows(x, valid), 1)
    mean = sum_rows(zero_invalid_values(promote_dtype(x), valid)) / count
    return mean, sum_rows(jnp.square(zero_invalid_values(x - mean, valid))) / count


def count_valid_rows(x: jax.Array, valid: jax.Array | None) -> PyTree:
    row_count = x.size // x.shape[-1]
    return row_count if valid is None else valid.sum() * (row_count // valid.size)


def sum_rows(values: jax.Array) -> jax.Array:
    return values.sum(tuple(range(values.ndim - 1)))


def zero_invalid_values(values: jax.Array, valid: jax.Array | None) -> jax.Array:
    return values if valid is None else jnp.where(valid, values, 0)


def compute_log_normalizer(logits: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1, keepdims=True)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """Attend over `[batch, time, heads, size]`, under a `mask` of `[batch|1, heads|1, queries, keys]`."""
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    return attend_queries(query, key, value, mask, causal, 0, average_values).swapaxes(1, 2)


def attend_queries(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    start: int,
    average: Callable[..., PyTree],
) -> jax.Array:
    """Attend over `[batch, heads, time, size]`, for consecutive queries from position `start`."""
    scores = matmul(query, key.mT) * query.shape[-1] ** -0.5
    visible: PyTree = jnp.tri(query.shape[2], key.shape[2], start, dtype=bool) if causal else True
    visible = visible if mask is None else visible & mask
    y: jax.Array = average(jnp.where(visible, scores, np.finfo(scores.dtype).min), value)
    return y if mask is None else jnp.where(visible.any(-1, keepdims=True), y, 0)


def average_values(scores: jax.Array, values: jax.Array) -> jax.Array:
    return jax.nn.softmax(scores).astype(values.dtype) @ values


def run_recurrences(
    cell: Cell,
    reverses: Sequence[bool],
    is_stack: bool,
    x: jax.Array,
    valid: jax.Array | None,
    layers: Sequence[Recurrence],
) -> tuple[jax.Array, list[State]]:
    """Return the outputs and each layer's final state, for `x` of shape `[time, batch, features]`.

    In a stack each layer reads the outputs of the one before. Otherwise all read `x`, and their outputs are
    concatenated. `valid` is None, or boolean `[time, batch, 1]`. Inputs and outputs are 0 where it is false.
    """
    return scan_each_layer(_scan_layer, matmul, cell, reverses, is_stack, x, valid, layers)


def scan_each_layer(
    scan: Callable[..., PyTree],
    multiply: Callable[..., PyTree],
    cell: Cell,
    reverses: Sequence[bool],
    is_stack: bool,
    x: jax.Array,
    valid: jax.Array | None,
    layers: Sequence[Recurrence],
) -> tuple[jax.Array, list[State]]:
    outputs, final_states = [], []
    for reverse, layer in zip(reverses, layers, strict=True):
        x = x if layer.input_scale is None else x * layer.input_scale
        from_input = multiply(x.reshape(-1, x.shape[-1]), layer.kernel).reshape(*x.shape[:2], -1)
        # Rounding errors add up along the sequence, so the state is kept in float32 or wider.
        operands = from_input, layer.recurrent_kernel, (layer.bias, layer.recurrent_bias), layer.initial
        y, final_state = scan(cell, reverse, valid, *jax.tree.map(promote_dtype, operands))
        outputs.append(zero_invalid_values(y, valid).astype(x.dtype))
        final_states.append(final_state)
        x = outputs[-1] if is_stack else x
    return outputs[-1] if is_stack else jnp.concatenate(outputs, -1), final_states


def _scan_layer(
    cell: Cell,
    reverse: bool,
    valid: jax.Array | None,
    from_input: jax.Array,
    kernel: jax.Array,
    biases: PyTree,
    initial: State,
) -> tuple[jax.Array, State]:
    def run_step(state: State, inputs: PyTree) -> tuple[State, jax.Array]:
        from_input, valid = inputs
        new_state, _ = cell.forward(from_input, add_bias(state[0] @ kernel, biases[1]), state)
        new_state = select_state(valid, new_state, state)
        return new_state, new_state[0]

    final_state, y = jax.lax.scan(
        run_step, initial, (add_bias(from_input, biases[0]), valid), reverse=reverse
    )
    return y, final_state
