"""A matrix product whose gradient for the right operand stays on XLA's fastest path."""

import functools

import jax

from tensortree.ops.kernels import reference
from tensortree.tree.leaves import PyTree

MIN_ASPECT_RATIO = 4  # rows for each column, from which transposing an operand costs less than it saves


def supports_inputs(a: jax.Array, b: jax.Array) -> bool:
    return a.ndim == b.ndim == 2


def matmul_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return aᵀ·b, the form of a kernel's gradient. XLA's fastest product has no transposed left operand."""
    if jax.export.is_symbolic_dim(a.shape[0]) or len(a) < MIN_ASPECT_RATIO * min(a.shape[1], b.shape[1]):
        return reference.matmul(a.T, b)
    barrier = reference.add_barrier  # otherwise XLA folds the transposition into the product
    if a.shape[1] <= b.shape[1]:
        return reference.matmul(barrier(a.T), b)
    return barrier(reference.matmul(barrier(b.T), a)).T


@jax.custom_jvp
def tensortree_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a @ b. The function's name distinguishes it in a jaxpr from a user's custom derivative."""
    return reference.matmul(a, b)


@tensortree_matmul.defjvp
def _compute_tangent(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Return the tangent, with a·tangent written so that the gradient of b is `matmul_transposed`."""
    (a, b), y = primals, reference.matmul(*primals)
    transposed_product = jax.linear_transpose(functools.partial(matmul_transposed, a), y)
    return y, reference.matmul(tangents[0], b) + transposed_product(tangents[1].astype(y.dtype))[0]
