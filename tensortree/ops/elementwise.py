"""Elementwise operations: activations and normalization."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensortree.errors import TensortreeError, lookup_option
from tensortree.tree.leaves import PyTree

Activation = str | Callable[[jax.Array], jax.Array] | None


def hard_sigmoid(x: ArrayLike, alpha: ArrayLike = 1 / 6, beta: ArrayLike = 0.5) -> jax.Array:
    """Return alpha·x + beta, clipped to [0, 1]. As in PyTorch, the gradient at the bounds is 0."""
    affine = alpha * promote_dtype(x) + beta
    return jnp.where(affine <= 0, 0, jnp.where(affine >= 1, 1, affine)).astype(jnp.result_type(x, float))


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Return max(x, 0). The gradient reads the output, so the input is never stored."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))


@jax.custom_jvp
def _gelu(x: jax.Array) -> jax.Array:
    """Return the exact GELU. `jax.nn.gelu` uses erfc, which XLA runs as several passes."""
    return x * _compute_normal_cdf(x)


@_gelu.defjvp
def _compute_gelu_tangent(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    cdf = _compute_normal_cdf(x)
    return x * cdf, tangent * (cdf + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


def _compute_normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "elu": jax.nn.elu,
    "gelu": _gelu,
    "gelu_tanh": jax.nn.gelu,
    "hard_sigmoid": hard_sigmoid,
    "leaky_relu": jax.nn.leaky_relu,
    "relu": relu,
    "relu6": jax.nn.relu6,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
}


def resolve_activation(activation: Activation) -> Callable[[jax.Array], jax.Array]:
    """Return the function for an activation's name, the function itself, or the identity for None."""
    if activation == "softmax":
        raise TensortreeError("omit softmax: the losses take logits. Apply jax.nn.softmax to predictions.")
    if isinstance(activation, str):
        return lookup_option("activation", activation, ACTIVATIONS)
    if activation is not None and not callable(activation):
        raise TensortreeError(
            f"activation: expected a name or a function, found {activation!r}. A layer infers its input size."
        )
    return activation or (lambda x: x)


def promote_dtype(x: ArrayLike) -> jax.Array:
    """Return `x` in float32 or wider, because half precision is too coarse for sums and statistics."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else y + bias.astype(y.dtype)


def require_broadcast(operation: str, name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> None:
    """Raise an error unless `value` broadcasts to `shape`."""
    actual = np.shape(value)  # type: ignore[arg-type]
    if len(actual) > len(shape) or any(
        a not in (1, b) for a, b in zip(actual[::-1], shape[::-1], strict=False)
    ):
        raise TensortreeError(f"{operation}: {name} has shape {actual}, which does not broadcast to {shape}")


def normalize(
    x: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    scale: ArrayLike = 1.0,
    bias: ArrayLike = 0.0,
    *,
    eps: float = 1e-5,
) -> jax.Array:
    """Return (x − mean) / √(variance + eps) · scale + bias, broadcast against the last axes of `x`."""
    for name, value in {"mean": mean, "variance": variance, "scale": scale, "bias": bias}.items():
        require_broadcast("normalize", name, value, np.shape(x))
    y = (promote_dtype(x) - mean) * jax.lax.rsqrt(promote_dtype(variance) + eps) * scale + bias
    return y.astype(jnp.result_type(x, float))
