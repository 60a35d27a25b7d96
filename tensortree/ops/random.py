"""Random keys and arrays, computed from a keyed hash of each element's index.

Unlike threefry on a CPU, the hash fuses with adjacent operations and compiles quickly, and NumPy gives
the same bits without compiling at all.
"""

import functools
import math
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.sharding import get_shard_index
from tensortree.tree.leaves import PyTree
from tensortree.validation import Fraction, validate_arguments

_VALUE_COUNT = 2**23
_MAX_HOST_SIZE = 2**20  # above this, compiling takes less time than NumPy


@validate_arguments
def dropout(key: jax.Array, x: ArrayLike, rate: Fraction) -> jax.Array:
    """Zero each element with probability `rate`, and divide the others by 1 − rate."""
    x, shard = jnp.asarray(x), get_shard_index()
    # Each shard continues the element indices of the global batch.
    offset = 0 if shard is None else shard.astype(jnp.uint32) * np.uint32(x.size)
    return jnp.where(
        _hash_indices(jnp, jax.random.key_data(key), x.shape, offset) >= rate * _VALUE_COUNT,
        x / (1 - rate),
        0,
    )


def sample_integers(key: jax.Array, shape: tuple[int, ...], count: int) -> jax.Array:
    """Sample uniform integers in [0, count), for a small `count`."""
    return jnp.remainder(_hash_indices(jnp, jax.random.key_data(key), shape), count)


def sample_gumbel(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Sample Gumbel noise. The arg-max of logits plus this noise is a sample from their softmax."""
    return -jnp.log(-jnp.log((_hash_indices(jnp, jax.random.key_data(key), shape) + 0.5) / _VALUE_COUNT))


def sample_weights(key: jax.Array, shape: tuple[int, ...], stddev: float) -> jax.Array:
    """Sample uniform values with mean 0 and standard deviation `stddev`."""
    key_data = jax.random.key_data(key)
    if isinstance(key_data, jax.core.Tracer) or math.prod(shape) > _MAX_HOST_SIZE:
        weights = _compute_weights_on_device(key_data, shape, stddev)
    else:
        weights = jax.device_put(_compute_weights(np, np.asarray(key_data), shape, stddev))
    return cast(jax.Array, weights)


def derive_key(key: jax.Array, number: ArrayLike) -> jax.Array:
    """Derive a key from a 32-bit `number`. `jax.random.fold_in` would add a loop to every step."""
    key_data = jax.random.key_data(key)
    xp: ModuleType = (
        jnp if isinstance(key_data, jax.core.Tracer) or isinstance(number, jax.core.Tracer) else np
    )
    first, second = xp.asarray(key_data)[-2:-1], xp.asarray(key_data)[-1:]
    first = _mix_bits(first ^ _mix_bits(second + xp.asarray(number).astype(xp.uint32)))
    return jax.random.wrap_key_data(
        jax.device_put(xp.concatenate([first, _mix_bits(second ^ first)])), impl="threefry2x32"
    )


def _compute_weights(
    xp: ModuleType, key_data: jax.Array | np.ndarray, shape: tuple[int, ...], stddev: float
) -> PyTree:
    centered = 2 * _hash_indices(xp, key_data, shape) + (1 - _VALUE_COUNT)
    return centered.astype(jax.dtypes.canonicalize_dtype(float)) * (math.sqrt(3) * stddev / _VALUE_COUNT)


_compute_weights_on_device = jax.jit(functools.partial(_compute_weights, jnp), static_argnums=(1, 2))


def _hash_indices(
    xp: ModuleType, key_data: jax.Array | np.ndarray, shape: tuple[int, ...], offset: ArrayLike = 0
) -> PyTree:
    """Return pseudorandom integers in [0, _VALUE_COUNT)."""
    indices = xp.arange(math.prod(shape), dtype=xp.uint32) + offset
    return (_mix_bits(_mix_bits(indices ^ key_data[-2]) ^ key_data[-1]) >> 9).astype(xp.int32).reshape(shape)


def _mix_bits(bits: PyTree) -> PyTree:
    # The constants are those of Chris Wellons's lowbias32 hash.
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)
