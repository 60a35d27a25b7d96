"""The general matrix product."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tensortree.backend import MAX_COORDINATE_COUNT, get_backend
from tensortree.errors import TensortreeError
from tensortree.ops.elementwise import Activation, promote_dtype, require_broadcast, resolve_activation
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel


@functools.partial(jax.jit, static_argnames=["transpose_a", "transpose_b", "activation"], inline=True)
def gemm(
    a: jax.Array,
    b: jax.Array,
    c: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    activation: Activation = None,
) -> jax.Array:
    """Return activation(alpha·op(a)·op(b) + beta·c), accumulated in float32 or wider.

    op transposes the last two axes if `transpose_a` or `transpose_b` is set. The leading axes broadcast.
    `c` broadcasts to the product, so a vector is a bias. `alpha` and `beta` default to 1.

    >>> gemm(jnp.ones((1, 3)), jnp.ones((2, 3)), jnp.array([-9.0, 1]), transpose_b=True, activation="relu")
    Array([[0., 4.]], dtype=float32)
    """
    mismatch = TensortreeError(
        f"gemm: cannot multiply shape {a.shape}{' transposed' * transpose_a} "
        f"by shape {b.shape}{' transposed' * transpose_b}"
    )
    if min(a.ndim, b.ndim) < 2:
        raise mismatch
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    batch_axes = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if a.shape[-1] != b.shape[-2] or any(1 not in (m, n) and m != n for m, n in batch_axes):
        raise mismatch
    dtype = get_backend().get_product_dtype(a, b)
    dtype = jnp.result_type(a, dtype) if a.shape[-1] <= MAX_COORDINATE_COUNT else dtype
    # As one matrix, the rows of a batch take the fast path in the gradients too.
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) if b.ndim == 2 else a
    # A tuned kernel may round its result to float16, which could overflow before `alpha` scales it.
    is_scaled_half = alpha is not None and dtype.itemsize == 2
    matmul = reference.matmul if is_scaled_half else select_kernel(reference.matmul)
    y = matmul(rows.astype(dtype), b.astype(dtype))
    y = y.reshape(*a.shape[:-1], b.shape[-1]) if b.ndim == 2 else y
    y = y if alpha is None else y * alpha
    if c is not None:
        require_broadcast("gemm", "c", c, y.shape)
        y += c if beta is None else jnp.where(beta == 0, 0, beta * c)  # as in BLAS, beta=0 ignores a NaN in c
    return resolve_activation(activation)(promote_dtype(y)).astype(dtype)
