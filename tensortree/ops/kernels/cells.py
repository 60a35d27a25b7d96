"""One time step of each recurrence, forward and backward, between the matrix products.

`forward(from_input, from_state, state)` gives the new state, and saves one or two arrays shaped like the
products. `backward(saved, state, grad)` gives the products' gradients in the same form, one if they are
equal, and the state's gradient without the term through `from_state`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.tree.leaves import PyTree

type State = tuple[jax.Array, ...]  # [..., features] each, the output first
type Products = list[jax.Array]  # [..., gates * features] each


class Cell(NamedTuple):
    name: str
    gate_count: int
    forward: Callable[[jax.Array, jax.Array, State], tuple[State, Products]]
    backward: Callable[[Products, State, State], tuple[Products, tuple[PyTree, ...]]]
    state_count: int = 1


class Recurrence(NamedTuple):
    """The arrays of one recurrent layer."""

    kernel: PyTree
    recurrent_kernel: PyTree
    bias: PyTree = None
    recurrent_bias: PyTree = None
    initial: PyTree = None  # a `State`; in the arguments of `ops`, None means zeros
    input_scale: jax.Array | None = (
        None  # dropout's factors for the input of a layer after the first of a stack
    )


def select_state(valid: jax.Array | None, if_valid: PyTree, if_invalid: PyTree) -> PyTree:
    return (
        if_valid if valid is None else jax.tree.map(lambda a, b: jnp.where(valid, a, b), if_valid, if_invalid)
    )


def _build_rnn_cell(activation: Callable[..., PyTree], derivative: Callable[..., PyTree]) -> Cell:
    def forward(from_input: jax.Array, from_state: jax.Array, _: State) -> PyTree:
        h = activation(from_input + from_state)
        return (h,), [h]

    return Cell("rnn", 1, forward, lambda saved, _, grad: ([grad[0] * derivative(saved[0])], (0,)))


def _apply_gate_activation(x: jax.Array, scale: ArrayLike) -> jax.Array:
    """Return tanh where `scale` is 1 and the sigmoid where it is 0.5, in one pass for all gates."""
    return jnp.tanh(x * scale) * scale + (1 - scale)


def _run_lstm_forward(from_input: jax.Array, from_state: jax.Array, state: State) -> PyTree:
    scale = np.repeat([0.5, 0.5, 1, 0.5], state[0].shape[-1]).astype(from_input.dtype)
    gates = _apply_gate_activation(from_input + from_state, scale)
    i, f, g, o = jnp.split(gates, 4, -1)
    cell_state = f * state[1] + i * g
    return (o * jnp.tanh(cell_state), cell_state), [gates]


def _run_lstm_backward(saved: PyTree, state: State, grad: State) -> PyTree:
    i, f, g, o = jnp.split(saved[0], 4, -1)
    activated_cell = jnp.tanh(f * state[1] + i * g)
    cell_state = grad[1] + grad[0] * o * (1 - activated_cell * activated_cell)
    gates = [
        cell_state * g * i * (1 - i),
        cell_state * state[1] * f * (1 - f),
        cell_state * i * (1 - g * g),
        grad[0] * activated_cell * o * (1 - o),
    ]
    return [jnp.concatenate(gates, -1)], (0, cell_state * f)


def _run_gru_forward(from_input: jax.Array, from_state: jax.Array, state: State) -> PyTree:
    gate_width = 2 * state[0].shape[-1]
    gates = _apply_gate_activation(from_input[..., :gate_width] + from_state[..., :gate_width], 0.5)
    (r, z), recurrent_term = jnp.split(gates, 2, -1), from_state[..., gate_width:]
    candidate = jnp.tanh(from_input[..., gate_width:] + r * recurrent_term)
    return (candidate + z * (state[0] - candidate),), [jnp.concatenate([gates, candidate], -1), from_state]


def _run_gru_backward(saved: PyTree, state: State, grad: State) -> PyTree:
    (r, z, candidate), recurrent_term = jnp.split(saved[0], 3, -1), jnp.split(saved[1], 3, -1)[2]
    candidate_grad = grad[0] * (1 - z) * (1 - candidate * candidate)
    gates = [candidate_grad * recurrent_term * r * (1 - r), grad[0] * (state[0] - candidate) * z * (1 - z)]
    return [jnp.concatenate([*gates, last], -1) for last in (candidate_grad, candidate_grad * r)], (
        grad[0] * z,
    )


RNN_CELLS = {
    "tanh": _build_rnn_cell(jnp.tanh, lambda h: 1 - h * h),
    "relu": _build_rnn_cell(jax.nn.relu, lambda h: h > 0),
}
LSTM_CELL = Cell("lstm", 4, _run_lstm_forward, _run_lstm_backward, 2)
GRU_CELL = Cell("gru", 3, _run_gru_forward, _run_gru_backward)
