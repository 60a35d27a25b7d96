"""Shape checks and initial values that several layers share."""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike

from tensortree.errors import TensortreeError
from tensortree.nn.context import ApplyContext
from tensortree.nn.layer import Layer
from tensortree.tree.leaves import PyTree, describe_leaf


def make_example_output(
    layer: Layer, params: PyTree, model_state: PyTree, key: jax.Array, x: PyTree
) -> PyTree:
    """Return zeros shaped like the layer's output, without computing that output."""
    apply = functools.partial(layer.apply_with_context, context=ApplyContext(key))
    shapes = jax.eval_shape(apply, params, model_state, x)[0]
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def make_constant(shape: int | tuple[int, ...], value: ArrayLike) -> jax.Array:
    """Return a float array filled with `value`. Unlike `jnp.full`, this compiles nothing."""
    constant: jax.Array = jax.device_put(np.full(shape, value, jax.dtypes.canonicalize_dtype(float)))
    return constant


def get_feature_count(layer: Layer, x: jax.Array, expected: int | None = None) -> int:
    """Return the size of the last axis of the batch `x`, which must equal `expected` if that is given."""
    name = type(layer).__name__
    if len(getattr(x, "shape", ())) < 2:
        actual = f"shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise TensortreeError(
            f"{name} needs an array shaped [batch, ..., features], found {actual}. "
            "One example is x[None], and one feature is x[:, None]."
        )
    if expected not in (None, x.shape[-1]):
        raise TensortreeError(f"{name} was initialised for {expected} features, found shape {x.shape}")
    return x.shape[-1]


def require_sequence(layer: Layer, x: PyTree) -> None:
    if len(getattr(x, "shape", ())) != 3:
        raise TensortreeError(
            f"{type(layer).__name__} needs [batch, time, features], found {describe_leaf(x)}"
        )


def get_time_mask(layer: Layer, x: jax.Array, mask: jax.Array | None) -> jax.Array | None:
    """Return `[batch, time]` booleans for the valid steps of `x`, or None if `mask` has no time axis."""
    if mask is None or mask.ndim == 1:
        return None
    if mask.shape[:2] != x.shape[:2]:
        raise TensortreeError(
            f"{type(layer).__name__}: a mask of shape {mask.shape} does not fit an input of shape {x.shape}. "
            "Under a mask, the layers before it must keep the number of time steps."
        )
    return (mask != 0).reshape(*x.shape[:2], -1).any(-1)


def require_token_shape(layer: Layer, name: str, values: jax.Array | None, x: jax.Array) -> None:
    if values is not None and (values.shape != x.shape[:2] or values.dtype.kind not in "iu"):
        raise TensortreeError(
            f"{type(layer).__name__}: {name} must be integers of shape {x.shape[:2]}, "
            f"found {describe_leaf(values)}"
        )


def get_parameter(layer: Layer, params: PyTree, name: str, features: int | None = None) -> jax.Array:
    """Return `params[name]`, after checking that it exists and that its last axis has size `features`."""
    if name not in params or features not in (None, params[name].shape[-1]):
        raise TensortreeError(
            f"these parameters belong to another model: {type(layer).__name__} needs a {name}"
            f"{f' of {features} features' if features else ''}, found {describe_leaf(params.get(name))}"
        )
    parameter: jax.Array = params[name]
    return parameter
