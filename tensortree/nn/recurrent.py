"""Recurrent layers over `[batch, time, features]`."""

import copy
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError, lookup_option, prefix_errors
from tensortree.nn.basic import Dropout
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
    derive_child_key,
    sum_aux_losses,
)
from tensortree.nn.layer import Layer, LayerTraits
from tensortree.nn.shapes import (
    get_parameter,
    get_time_mask,
    make_constant,
    require_sequence,
)
from tensortree.ops.kernels.cells import GRU_CELL, LSTM_CELL, RNN_CELLS, Cell, Recurrence
from tensortree.ops.random import sample_weights
from tensortree.ops.recurrence import run_recurrences
from tensortree.tree.leaves import PyTree
from tensortree.validation import PositiveInt, validate_arguments

MAX_STACK_SIZE = 2**23  # of the kernels that one step reads, which should stay in a GPU's cache


class _Recurrent(Layer):
    """Returns every time step, 0 where masked, or with `last` only the state after the last unmasked one."""

    _cell: Cell

    @validate_arguments
    def __init__(self, features: PositiveInt, *, last: bool = False, reverse: bool = False) -> None:
        self.features, self.last, self.reverse = features, last, reverse
        self.traits = LayerTraits(drops_time=last, takes_sequences=True)

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        require_sequence(self, x)
        width = self._cell.gate_count * self.features
        return {
            "kernel": sample_weights(
                derive_child_key(key, "kernel"), (x.shape[-1], width), x.shape[-1] ** -0.5
            ),
            # PyTorch's range, which keeps even a relu state from growing at first.
            "recurrent_kernel": sample_weights(
                derive_child_key(key, "recurrent"), (self.features, width), (3 * self.features) ** -0.5
            ),
            **self._init_biases(width),
        }, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        return self._run_cell(params, x, None, context.mask)[0], model_state, {}

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        if self.reverse:
            raise TensortreeError(
                f"a reversed {type(self).__name__} depends on later steps, so it cannot step through time"
            )
        return jnp.zeros((batch_size, self.features), params["kernel"].dtype)

    def step(
        self, params: PyTree, model_state: PyTree, x: PyTree, carry: PyTree, mask: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        """Return the outputs and the final hidden state, starting from the hidden state `carry`."""
        return self._run_cell(params, x, carry, mask)

    def _run_cell(
        self, params: PyTree, x: PyTree, carry: PyTree, mask: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        initial = carry if self._cell.state_count > 1 else (carry,)
        layer = self._get_arrays(params)._replace(initial=initial)
        y, [state] = run_recurrences(self._cell, x, [layer], [self.reverse], get_time_mask(self, x, mask))
        return state[0] if self.last else y, state if len(state) > 1 else state[0]

    def _get_arrays(self, params: PyTree) -> Recurrence:
        get_parameter(self, params, "kernel", self._cell.gate_count * self.features)
        return Recurrence(**params)

    def _init_biases(self, width: int) -> dict[str, jax.Array]:
        return {"bias": make_constant(width, 0)}


class RNN(_Recurrent):
    """Applies `ops.rnn`. Returns every step, or with `last` the last unmasked one. Its carry is h."""

    @validate_arguments
    def __init__(
        self,
        features: PositiveInt,
        activation: Literal["tanh", "relu"] = "tanh",
        *,
        last: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__(features, last=last, reverse=reverse)
        self.activation = activation
        lookup_option("RNN activation", activation, RNN_CELLS)

    @property
    def _cell(self) -> Cell:  # type: ignore[override]
        return RNN_CELLS[self.activation]


class LSTM(_Recurrent):
    """Applies `ops.lstm`. Returns every step, or with `last` the last unmasked one. Its carry is `(h, c)`."""

    _cell = LSTM_CELL

    def init_carry(self, params: PyTree, batch_size: int, length: int) -> PyTree:
        return (super().init_carry(params, batch_size, length),) * 2

    def _init_biases(self, width: int) -> dict[str, jax.Array]:
        # A forget bias of 1 lets gradients span many time steps from the start of training.
        return {"bias": make_constant(width, np.repeat([0, 1, 0, 0], self.features))}


class GRU(_Recurrent):
    """Applies `ops.gru`. Returns every step, or with `last` the last unmasked one. Its carry is h."""

    _cell = GRU_CELL

    def _init_biases(self, width: int) -> dict[str, jax.Array]:
        return {"bias": make_constant(width, 0), "recurrent_bias": make_constant(width, 0)}


class Bidirectional(Layer):
    """Concatenates the outputs of a recurrent `layer` and of a reversed copy with separate weights."""

    def __init__(self, layer: Layer) -> None:
        if not isinstance(layer, _Recurrent):
            raise TensortreeError(f"Bidirectional: expected an RNN, LSTM or GRU, found {layer!r}")
        self.directions = {"forward": copy.copy(layer), "backward": copy.copy(layer)}
        self.directions["forward"].reverse, self.directions["backward"].reverse = False, True
        self.traits = layer.traits

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        return {
            name: layer.init(derive_child_key(key, name), x)[0] for name, layer in self.directions.items()
        }, {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        first = self.directions["forward"]
        if type(first) not in (RNN, LSTM, GRU):  # a subclass may override the forward pass
            outputs, _, aux_losses = zip(
                *(
                    layer.apply_with_context(
                        params[name], {}, x, dataclasses.replace(context.for_child(name), key=context.key)
                    )
                    for name, layer in self.directions.items()
                ),
                strict=True,
            )
            return jnp.concatenate(outputs, -1), model_state, sum_aux_losses(aux_losses)
        arrays = [layer._get_arrays(params[name]) for name, layer in self.directions.items()]
        y, states = run_recurrences(
            first._cell, x, arrays, [False, True], get_time_mask(first, x, context.mask)
        )
        return jnp.concatenate([state[0] for state in states], -1) if first.last else y, model_state, {}


class RecurrentStack(Layer):
    """Consecutive children of a container, applied as one operation to that container's parameters and key.

    They are recurrent layers of one class, width and direction, with any dropout between them.
    """

    def __init__(self, layers: dict[str, PyTree]) -> None:
        self.layers = layers

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        first, *_, last = self.layers.values()
        require_sequence(first, x)
        arrays, scale = [], None
        for name, layer in self.layers.items():
            with prefix_errors(name):
                if isinstance(layer, _Recurrent):
                    arrays.append(layer._get_arrays(params.get(name, {}))._replace(input_scale=scale))
                    scale = None
                elif context.train and layer.rate:
                    ones = jnp.ones((*x.shape[:2], first.features), jnp.result_type(x, float))
                    inputs = ones if scale is None else scale
                    scale = layer.apply_with_context({}, {}, inputs, context.for_child(name))[0]
        reverses, mask = [first.reverse] * len(arrays), get_time_mask(first, x, context.mask)
        y, states = run_recurrences(first._cell, x, arrays, reverses, mask, is_stack=True)
        return states[-1][0] if last.last else y, model_state, {}


def group_recurrent_layers(layers: dict[str, Layer]) -> dict[str, Layer]:
    """Return `layers` with each sequence of compatible recurrent layers replaced by a `RecurrentStack`."""
    grouped: dict[str, Layer] = {}
    remaining = list(layers.items())
    while remaining:
        length = _get_stack_length(remaining)
        members, remaining = remaining[:length], remaining[length:]
        name = " + ".join(name for name, _ in members)
        grouped[name] = RecurrentStack(dict(members)) if length > 1 else members[0][1]
    return grouped


def _get_stack_length(layers: list[tuple[str, PyTree]]) -> int:
    """Return how many leading `layers` form a stack, or 1. A subclass may differ, so it is never stacked."""
    (_, first), length, kernel_count = layers[0], 1, 1
    if type(first) not in (RNN, LSTM, GRU):
        return 1
    for index, (name, layer) in enumerate(layers[1:], 1):
        if name == "shortcut" or layers[length - 1][1].last:  # a Residual's shortcut reads the block's input
            break
        if type(layer) is Dropout:
            continue
        kernel_count += 2
        matches = type(layer) is type(first) and all(
            getattr(layer, name) == getattr(first, name) for name in ("_cell", "features", "reverse")
        )
        if not matches or kernel_count * first._cell.gate_count * first.features**2 > MAX_STACK_SIZE:
            break
        length = index + 1
    return length
