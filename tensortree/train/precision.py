"""Computing in a lower precision than the parameters are stored in, and the loss scale that float16 needs."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.errors import TensortreeError, lookup_option
from tensortree.tree.leaves import PyTree

Precision = Literal["float32", "bfloat16", "float16", "float64"]
INITIAL_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**15, 2.0**24
SCALE_GROWTH_INTERVAL = 2000


def get_compute_dtype(precision: str | None) -> np.dtype | None:
    if precision == "float64" and jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise TensortreeError(
            "precision float64 needs JAX's 64-bit mode: first call jax.config.update('jax_enable_x64', True)"
        )
    dtypes = {name: jnp.dtype(name) for name in get_args(Precision)}
    return None if precision is None else lookup_option("precision", precision, dtypes)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def cast_floats(tree: PyTree, dtype: Any) -> PyTree:
    """Return `tree` with its real floats in `dtype`, unless that is None."""
    if dtype is None:
        return tree
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def create_loss_scaling() -> dict[str, Any]:
    return {"scale": np.float32(INITIAL_LOSS_SCALE), "good_steps": np.int32(0)}


def update_loss_scaling(
    scaling: dict[str, jax.Array], is_finite: jax.Array, is_overflow: jax.Array
) -> PyTree:
    """Halve the scale at an overflow, and double it after `SCALE_GROWTH_INTERVAL` finite steps."""
    finite_count = jnp.where(is_finite, scaling["good_steps"] + 1, 0)
    factor = jnp.where(is_overflow, 0.5, jnp.where(finite_count >= SCALE_GROWTH_INTERVAL, 2.0, 1.0))
    scale = jnp.minimum(scaling["scale"] * factor, MAX_LOSS_SCALE).astype(jnp.float32)
    return {"scale": scale, "good_steps": finite_count % SCALE_GROWTH_INTERVAL}
