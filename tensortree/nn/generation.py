"""Autoregressive sampling from a sequence model, in one compiled loop."""

import functools
from collections.abc import Callable
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from tensortree.backend import Backend, get_backend, jit_with_options
from tensortree.errors import TensortreeError
from tensortree.nn.containers import Repeat, Sequential
from tensortree.nn.layer import Layer
from tensortree.ops.random import derive_key, sample_gumbel
from tensortree.tree.leaves import PyTree, count_bytes, describe_leaf
from tensortree.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, Seed, validate_arguments

UNROLL_BYTES = 2**29  # copying this much takes about as long as compiling one more block


@validate_arguments
def generate(
    model: Layer,
    params: PyTree,
    model_state: PyTree,
    prompt: ArrayLike,
    length: NonNegativeInt,
    *,
    context: PositiveInt | None = None,
    temperature: NonNegativeFloat = 1.0,
    top_k: PositiveInt | None = None,
    seed: Seed = 0,
) -> np.ndarray:
    """Return `length` ids that continue each row of `prompt`, `[batch, time]`. `temperature=0` is greedy.

    The model steps through its carry, so no token is computed twice. `context` is the maximum length that
    the model attends to: each time that window is full, generation restarts from its newer half.
    """
    prompt = np.asarray(prompt)
    if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu":
        raise TensortreeError(
            f"generate: expected a prompt of ids shaped [batch, time], found {describe_leaf(prompt)}"
        )
    if not length:
        return np.zeros((len(prompt), 0), np.int32)
    prompt = prompt[:, -context:] if context else prompt
    key = jax.random.key(seed)
    compiled = _jit_generate(get_backend())
    ids, is_finite = compiled(model, length, context, top_k, params, model_state, prompt, temperature, key)
    if not is_finite:
        raise TensortreeError(
            "generate: the model's outputs are not finite. Is every id of the prompt in its vocabulary?"
        )
    return np.array(ids)


def get_carry_shapes(model: Layer, params: PyTree, length: int) -> list[tuple[int, ...]] | None:
    """Return the shapes in the carry for `length` time steps, or None if the model cannot step that far."""
    try:
        carry = jax.eval_shape(lambda params: model.init_carry(params, 1, length), params)
    except TensortreeError:
        return None
    return [leaf.shape for leaf in jax.tree.leaves(carry)]


@functools.cache
def _jit_generate(backend: Backend) -> Callable[..., PyTree]:
    return jit_with_options(_generate, backend.get_compiler_options(), static_argnums=(0, 1, 2, 3))


def _generate(
    model: Layer,
    length: int,
    context: int | None,
    top_k: int | None,
    params: PyTree,
    model_state: PyTree,
    prompt: jax.Array,
    temperature: float,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    batch, start = prompt.shape
    end, capacity = start + length, context or start + length
    model, params, model_state = _unroll_repeats(model, params, model_state, length)

    def sample_next(position: jax.Array, loop: PyTree, count: int = 1) -> PyTree:
        """Process the `count` ids before `position`, and sample the id at `position`."""
        ids, is_finite, carry = loop
        inputs = jax.lax.dynamic_slice_in_dim(ids, position - count, count, 1)
        logits, carry = model.step(params, model_state, inputs, carry)
        sampled = _sample_ids(derive_key(key, position), logits[:, -1], temperature, top_k)
        return (
            ids.at[:, position].set(sampled, mode="drop"),
            is_finite & ~jnp.isnan(logits[:, -1]).any(),
            carry,
        )

    def start_window(position: jax.Array, ids: jax.Array, is_finite: jax.Array | bool, count: int) -> PyTree:
        """Restart from an empty carry. Return the next position, the window's end and the loop state."""
        loop = sample_next(position, (ids, is_finite, model.init_carry(params, batch, capacity)), count)
        return position + 1, jnp.minimum(position + 1 + capacity - count, end), loop

    def fill_window(position: jax.Array, window_end: jax.Array, loop: PyTree) -> PyTree:
        ids, is_finite, _ = loop = jax.lax.fori_loop(position, window_end, sample_next, loop)
        return (
            (window_end, window_end, loop)
            if capacity >= end
            else start_window(window_end, ids, is_finite, -(-capacity // 2))
        )

    first = start_window(
        jnp.int32(start), jnp.pad(prompt.astype(jnp.int32), [(0, 0), (0, length)]), True, start
    )
    *_, (ids, is_finite, _) = jax.lax.while_loop(
        lambda loop_state: loop_state[0] < end, lambda loop_state: fill_window(*loop_state), first
    )
    return ids[:, start:], is_finite


def _unroll_repeats(
    model: Layer, params: PyTree, model_state: PyTree, length: int
) -> tuple[Layer, PyTree, PyTree]:
    """Replace each large `Repeat`, whose scan copies its weights for every token, with a `Sequential`."""
    if (
        isinstance(model, Repeat)
        and type(model).step is Repeat.step
        and length * count_bytes(params) >= model.times * UNROLL_BYTES
    ):
        params, model_state = (
            {str(index): jax.tree.map(itemgetter(index), tree) for index in range(model.times)}
            for tree in (params, model_state)
        )
        model = Sequential(*[model.block] * model.times)
    if type(model) is not Sequential:
        return model, params, model_state
    parts = {
        name: _unroll_repeats(layer, params.get(name, {}), model_state.get(name, {}), length)
        for name, layer in model.layers.items()
    }
    layers, params, model_state = ({name: part[index] for name, part in parts.items()} for index in range(3))
    return Sequential(**layers), params, model_state


def _sample_ids(key: jax.Array, logits: jax.Array, temperature: float, top_k: int | None) -> jax.Array:
    logits, ids = jax.lax.top_k(logits, min(top_k, logits.shape[-1])) if top_k else (logits, None)
    indices = jnp.argmax(logits + temperature * sample_gumbel(key, logits.shape), -1).astype(jnp.int32)
    return indices if ids is None else jnp.take_along_axis(ids, indices[:, None], 1)[:, 0]
