"""A recurrence with only the recurrent kernel's product inside the time loop, in the backward pass too."""

import functools

import jax
import numpy as np

from tensortree.ops.elementwise import add_bias
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.cells import Cell, State, select_state
from tensortree.ops.kernels.cpu.matmul import matmul_transposed, tensortree_matmul
from tensortree.ops.kernels.gradients import with_vjp
from tensortree.tree.leaves import PyTree


def _run_forward(
    cell: Cell,
    reverse: bool,
    valid: jax.Array | None,
    from_input: jax.Array,
    kernel: jax.Array,
    biases: PyTree,
    start: State,
) -> PyTree:
    def run_step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        (state, products), (valid, next_time) = carry, inputs
        new_state, saved = cell.forward(products, add_bias(state[0] @ kernel, biases[1]), state)
        new_state = select_state(valid, new_state, state)
        # Fetched a step ahead: fused with the gates, the fetch would keep them from being vectorized.
        return (new_state, load_input(next_time)), (new_state[0], (saved, state))

    def load_input(time: PyTree) -> jax.Array:
        return add_bias(_index_time(from_input, time), biases[0])

    first, next_times = _get_time_order(len(from_input), reverse)
    (final, _), (y, history) = jax.lax.scan(
        run_step, (start, load_input(first)), (valid, next_times), reverse=reverse
    )
    return (y, final), (valid, kernel, biases, history)


def _run_backward(cell: Cell, reverse: bool, residuals: PyTree, grads: PyTree) -> PyTree:
    """Return the gradients. Each step overwrites its residuals, which halves the memory traffic."""
    valid, kernel, biases, (saved, states) = residuals
    transposed = reference.add_barrier(kernel.T)  # once, and not in every product
    first, next_times = _get_time_order(len(grads[0]), not reverse)

    def run_step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, None]:
        (grad, stacks, saved), (time, next_time, valid, grad_y, state) = carry, inputs
        grad = (grad[0] + grad_y, *grad[1:])
        product_grads, direct_grad = cell.backward(saved, state, select_state(valid, grad, (0,) * len(grad)))
        previous_grad = (direct_grad[0] + product_grads[-1] @ transposed, *direct_grad[1:])
        stacks = [
            jax.lax.dynamic_update_index_in_dim(stack, part, time, 0, allow_negative_indices=False)
            for stack, part in zip(stacks, product_grads, strict=True)
        ]
        # Read after the write, for the next step: without this dependency, XLA would copy the whole stack.
        return (select_state(valid, previous_grad, grad), stacks, _index_time(stacks, next_time)), None

    start = grads[1], list(saved), _index_time(saved, first)
    steps = np.arange(len(next_times)), next_times, valid, grads[0], states
    (initial_grad, product_grads, _), _ = jax.lax.scan(run_step, start, steps, reverse=not reverse)
    rows = [part.reshape(-1, kernel.shape[1]) for part in (product_grads[0], product_grads[-1])]
    bias_grads = tuple(None if bias is None else part.sum(0) for bias, part in zip(biases, rows, strict=True))
    kernel_grad = matmul_transposed(states[0].reshape(-1, len(kernel)), rows[1])
    return None, product_grads[0], kernel_grad, bias_grads, initial_grad


def _get_time_order(length: int, reverse: bool) -> tuple[int, np.ndarray]:
    """Return the first time index of a loop, and the successor of each index."""
    return length - 1 if reverse else 0, np.roll(np.arange(length), 1 if reverse else -1)


def _index_time(stacks: PyTree, time: PyTree) -> PyTree:
    index_step = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: index_step(stack, time), stacks)


_scan = with_vjp(lambda *arguments: _run_forward(*arguments)[0], _run_forward, _run_backward, (0, 1))

run_recurrences = functools.partial(reference.scan_each_layer, _scan, tensortree_matmul)
