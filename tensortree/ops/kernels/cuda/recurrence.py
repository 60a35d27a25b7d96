"""Several recurrent layers in one time loop, with one batched product a step.

A step's time is that of launching its kernels, so layers share them. In a stack, layer n runs n steps behind
the first (a wavefront), which makes its input the previous step's output of the layer below.

Each step takes two launches in each direction: the product, and one elementwise kernel. XLA fuses only
results of one shape, so that kernel computes a layer's cell once for each matrix that the product multiplies.
Outside the loop each layer has its own `[steps, batch, features]` arrays, as the large products need.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.ops.elementwise import add_bias, promote_dtype
from tensortree.ops.kernels.cells import Cell, Recurrence, State, select_state
from tensortree.ops.kernels.gradients import with_vjp
from tensortree.ops.kernels.reference import add_barrier, matmul, zero_invalid_values
from tensortree.tree.leaves import PyTree

UNROLL_RANGE = range(16, 7, -1)


class _Operands(NamedTuple):
    from_input: list[jax.Array]  # of the first layers, which read the sequence; the upper ones read a layer
    kernels: list[jax.Array]  # each layer's recurrent kernel, and then each upper layer's input kernel
    biases: list[PyTree]  # for each entry of those two lists, an array or None
    initial: State  # [layers, batch, features] each


def run_recurrences(
    cell: Cell,
    reverses: Sequence[bool],
    is_stack: bool,
    x: jax.Array,
    valid: jax.Array | None,
    layers: Sequence[Recurrence],
) -> tuple[jax.Array, list[State]]:
    def orient_steps(steps: jax.Array, index: int) -> jax.Array:
        return steps[::-1] if reverses[index] else steps

    def delay_steps(steps: jax.Array, index: int) -> jax.Array:
        before = index * is_stack
        return jnp.pad(orient_steps(steps, index), [(before, step_count - len(x) - before), (0, 0), (0, 0)])

    max_delay, indices = (len(layers) - 1) * is_stack, range(len(layers))
    step_count = len(x) + max_delay
    step_count += -step_count % _choose_unroll(step_count)
    first_layers, upper_layers = layers[: len(layers) - max_delay], layers[len(layers) - max_delay :]
    operands = _Operands(
        [delay_steps(x, index) @ layer.kernel for index, layer in enumerate(first_layers)],
        [layer.recurrent_kernel for layer in layers] + [layer.kernel for layer in upper_layers],
        [layer.bias for layer in first_layers]
        + [layer.recurrent_bias for layer in layers]
        + [layer.bias for layer in upper_layers],
        tuple(map(jnp.stack, zip(*(layer.initial for layer in layers), strict=True))),
    )
    active = None
    if valid is not None or step_count > len(x):
        steps = jnp.ones((len(x), 1, 1), bool) if valid is None else valid
        active = jnp.stack([delay_steps(steps, index) for index in indices], 1)
    # Dropout's factors for the input of each kernel.
    scales = [None] * len(layers) + [
        None if layer.input_scale is None else delay_steps(layer.input_scale, index)
        for index, layer in enumerate(upper_layers, 1)
    ]
    outputs, final_state = _scan(cell, active, scales, operands)
    y = [orient_steps(steps[max_delay:][: len(x)], index) for index, steps in enumerate(outputs, max_delay)]
    final_states = [tuple(part[index] for part in final_state) for index in indices]
    return zero_invalid_values(jnp.concatenate(y, -1), valid), final_states


def _choose_unroll(step_count: int) -> int:
    """Return the factor with the fewest idle steps. A remainder would make XLA copy all residuals."""
    return min(step_count, min(UNROLL_RANGE, key=lambda factor: -step_count % factor))


def _gather_layers(tree: PyTree, indices: np.ndarray) -> PyTree:
    return jax.tree.map(lambda part: part.at[indices].get(mode="promise_in_bounds"), tree)


def _stack_scales(scales: list[PyTree]) -> PyTree:
    template = next((scale for scale in scales if scale is not None), None)
    return 1 if template is None else jnp.stack([jnp.ones_like(template) if s is None else s for s in scales])


def _add_biases(
    from_input: list[jax.Array], products: jax.Array, biases: list[PyTree]
) -> tuple[jax.Array, jax.Array]:
    """Return each layer's input term and state term, given each kernel's product."""
    first_count = len(from_input)
    layer_count = (first_count + len(products)) // 2
    sums = [
        add_bias(promote_dtype(part), bias)
        for part, bias in zip([*from_input, *products], biases, strict=True)
    ]
    from_state, from_lower_layer = sums[first_count:][:layer_count], sums[first_count + layer_count :]
    return jnp.stack(sums[:first_count] + from_lower_layer), jnp.stack(from_state)


def _run_forward(cell: Cell, active: jax.Array | None, scales: list[PyTree], operands: _Operands) -> PyTree:
    kernels, layer_count = jnp.stack(operands.kernels), len(operands.initial[0])
    source_layers = np.arange(len(kernels)) % layer_count  # whose output each kernel multiplies

    def run_step(carry: PyTree, step_inputs: PyTree) -> PyTree:
        (state, inputs), (from_input, active, next_scales) = carry, step_inputs
        terms = _add_biases(from_input, matmul(inputs, kernels), operands.biases)
        (from_input, from_state), active = _gather_layers((terms, active), source_layers)
        new_state = select_state(active, cell.forward(from_input, from_state, state)[0], state)
        next_inputs = (new_state[0] * _stack_scales(next_scales)).astype(kernels.dtype)
        saved = tuple(list(part[:layer_count].astype(kernels.dtype)) for part in state)
        # Without the barrier, each step would compute the states of all unrolled steps before it again.
        return add_barrier((new_state, next_inputs)), saved

    # The upper layers are idle in the first step, so its inputs need no scale.
    initial = _gather_layers(operands.initial, source_layers)
    steps = operands.from_input, active, jax.tree.map(lambda scale: jnp.roll(scale, -1, 0), scales)
    unroll = _choose_unroll(len(operands.from_input[0]))
    (final_state, _), states = jax.lax.scan(
        run_step, (initial, initial[0].astype(kernels.dtype)), steps, unroll=unroll
    )
    outputs = [
        jnp.concatenate([states[0][index][1:], final_state[0][index, None].astype(kernels.dtype)])
        for index in range(len(kernels) - layer_count, layer_count)
    ]
    return (outputs, tuple(part[:layer_count] for part in final_state)), (active, scales, operands, states)


def _run_backward(cell: Cell, residuals: PyTree, grads: PyTree) -> PyTree:
    active, scales, operands, states = residuals
    kernels, layer_count, gate_count = jnp.stack(operands.kernels), len(operands.initial[0]), cell.gate_count
    first_count, upper_count = len(operands.from_input), len(kernels) - layer_count
    # Only the states were saved: a large product for each kernel gives the gates again.
    inputs = [
        part if scale is None else part * scale
        for part, scale in zip(states[0] + states[0][:upper_count], scales, strict=True)
    ]
    products = [part @ kernel for part, kernel in zip(inputs, operands.kernels, strict=True)]
    # With a matrix for each gate of each kernel, the product has short sums, and fills more of the device.
    matrices = kernels.mT.reshape(len(kernels) * gate_count, -1, kernels.shape[1])
    kernel_indices, gate_indices = np.divmod(np.arange(len(matrices)), gate_count)
    is_recurrent = kernel_indices < layer_count
    target_layers = np.where(is_recurrent, kernel_indices, kernel_indices - upper_count)

    def select_matrix_gate(gates: jax.Array) -> jax.Array:
        conditions = [(gate_indices == gate)[:, None, None] for gate in range(gate_count)]
        return jnp.select(conditions, jnp.split(gates, gate_count, -1)).astype(kernels.dtype)

    def join_gates(by_gate: jax.Array) -> list[jax.Array]:
        return [jnp.concatenate(list(gates), -1) for gates in jnp.split(by_gate, len(by_gate) // gate_count)]

    def run_step(grad: State, step_inputs: PyTree) -> PyTree:
        output_grads, from_input, products, state, active, scales = step_inputs
        grad = (grad[0] + jnp.pad(jnp.stack(output_grads), [(upper_count, 0), (0, 0), (0, 0)]), *grad[1:])
        state = tuple(promote_dtype(jnp.stack(parts)) for parts in state)
        terms = _add_biases(from_input, jnp.stack(products), operands.biases)
        grad, state, active, (from_input, from_state) = _gather_layers(
            (grad, state, active, terms), target_layers
        )
        _, gates = cell.forward(from_input, from_state, state)
        gate_grads, direct_grad = cell.backward(gates, state, select_state(active, grad, (0,) * len(grad)))
        direct_grad = select_state(
            active, tuple(part + jnp.zeros_like(grad[0]) for part in direct_grad), grad
        )
        input_grad, state_grad = select_matrix_gate(gate_grads[0]), select_matrix_gate(gate_grads[-1])
        by_gate = jnp.where(is_recurrent[:, None, None], state_grad, input_grad)
        by_gate, separate_input_grad, direct_grad = add_barrier(
            (by_gate, input_grad if len(gate_grads) > 1 else None, direct_grad)
        )
        direct_grad = tuple(part[: layer_count * gate_count : gate_count] for part in direct_grad)
        parts = matmul(by_gate, matrices)
        product_grad = sum(parts[gate::gate_count] for gate in range(gate_count)) * _stack_scales(scales)
        upper_layer_grad = jnp.pad(product_grad[layer_count:], [(0, first_count), (0, 0), (0, 0)])
        previous_grad = (direct_grad[0] + product_grad[:layer_count] + upper_layer_grad, *direct_grad[1:])
        return previous_grad, (
            None if separate_input_grad is None else join_gates(separate_input_grad)[:first_count],
            join_gates(by_gate),
        )

    steps = grads[0], operands.from_input, products, states, active, scales
    initial_grad, (first_grads, product_grads) = jax.lax.scan(
        run_step, grads[1], steps, reverse=True, unroll=_choose_unroll(len(inputs[0]))
    )
    first_grads = first_grads or product_grads[:first_count]  # in most cells both terms have one gradient
    kernel_grads = [
        jnp.tensordot(part, grad, [(0, 1), (0, 1)]) for part, grad in zip(inputs, product_grads, strict=True)
    ]
    bias_grads = [
        None if bias is None else promote_dtype(grad).sum((0, 1)).astype(bias.dtype)
        for bias, grad in zip(operands.biases, first_grads + product_grads, strict=True)
    ]
    return None, None, _Operands(first_grads, kernel_grads, bias_grads, initial_grad)


_scan = with_vjp(lambda *arguments: _run_forward(*arguments)[0], _run_forward, _run_backward, (0,))
