"""Batch, layer and group normalization, with statistics in float32 or wider."""

import math

import jax
import jax.numpy as jnp

from tensortree import ops
from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
)
from tensortree.nn.layer import Layer, Pointwise
from tensortree.nn.shapes import (
    get_feature_count,
    get_parameter,
    get_time_mask,
    make_constant,
)
from tensortree.ops import masks
from tensortree.ops.elementwise import Activation, promote_dtype, resolve_activation
from tensortree.ops.kernels import reference
from tensortree.ops.kernels.dispatch import select_kernel
from tensortree.tree.leaves import PyTree
from tensortree.validation import Fraction, OpenUnitInterval, PositiveInt, validate_arguments


class BatchNorm(Pointwise):
    """Normalizes each feature over all other axes, excluding masked positions from the statistics.

    As in PyTorch, `momentum` is the newest batch's weight in the running statistics that evaluation uses,
    and the running variance is unbiased. If `scale` and `bias` are frozen, it runs in evaluation mode.
    """

    @validate_arguments
    def __init__(
        self, momentum: Fraction = 0.1, eps: OpenUnitInterval = 1e-5, activation: Activation = None
    ) -> None:
        resolve_activation(activation)
        self.momentum, self.eps, self.activation = momentum, eps, activation

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        size = get_feature_count(self, x)
        return _init_scale_and_bias(size), {
            "mean": make_constant(size, 0),
            "variance": make_constant(size, 1),
        }

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        get_feature_count(self, x, len(get_parameter(self, params, "scale")))
        if context.train and not context.is_frozen(params):
            valid = _get_valid_rows(x, context.mask)
            normalize_batch = select_kernel(reference.normalize_batch)
            y, mean, variance = normalize_batch(x, params["scale"], params["bias"], valid, self.eps)
            count = reference.count_valid_rows(x, valid)
            count = jnp.asarray(count) if jax.export.is_symbolic_dim(count) else count
            statistics = {"mean": mean, "variance": variance * count / jnp.maximum(count - 1, 1)}
            update_rate = self.momentum * (count > 1)
            model_state = jax.tree.map(
                lambda old, new: (old + update_rate * (new - old)).astype(old.dtype), model_state, statistics
            )
        else:
            y = ops.normalize(x, **model_state, **params, eps=self.eps)
        return resolve_activation(self.activation)(y), model_state, {}

    def without_relu(self) -> Layer | None:
        return (
            BatchNorm(self.momentum, self.eps)
            if self.activation == "relu" and type(self) is BatchNorm
            else None
        )


class LayerNorm(Pointwise):
    """Normalizes over the last axis."""

    @validate_arguments
    def __init__(self, eps: OpenUnitInterval = 1e-5) -> None:
        self.eps = eps

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        return _init_scale_and_bias(get_feature_count(self, x)), {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        get_feature_count(self, x, len(get_parameter(self, params, "scale")))
        return (
            select_kernel(reference.normalize_layer)(x, params["scale"], params["bias"], self.eps),
            model_state,
            {},
        )


class GroupNorm(Layer):
    """Normalizes each example over its spatial axes and each of `groups` groups of channels.

    Masked time steps are excluded from the statistics.
    """

    @validate_arguments
    def __init__(
        self, groups: PositiveInt, eps: OpenUnitInterval = 1e-5, activation: Activation = None
    ) -> None:
        resolve_activation(activation)
        self.groups, self.eps, self.activation = groups, eps, activation

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        channel_count = get_feature_count(self, x)
        if channel_count % self.groups:
            raise TensortreeError(
                f"GroupNorm: groups={self.groups} must divide the {channel_count} channels of shape {x.shape}"
            )
        return _init_scale_and_bias(channel_count), {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        group_shape = (
            self.groups,
            get_feature_count(self, x, len(get_parameter(self, params, "scale"))) // self.groups,
        )
        grouped = promote_dtype(x).reshape(x.shape[0], math.prod(x.shape[1:-1]), *group_shape)
        valid = get_time_mask(self, x, context.mask) if x.ndim == 3 else None
        valid = None if valid is None else valid[..., None, None]
        step_count = grouped.shape[1] if valid is None else jnp.maximum(valid.sum(1, keepdims=True), 1)

        def compute_mean(values: jax.Array) -> jax.Array:
            total = reference.zero_invalid_values(values, valid).sum((1, 3), keepdims=True)
            return total / (step_count * group_shape[1])

        mean = compute_mean(grouped)
        variance = compute_mean(jnp.square(grouped - mean))
        scale, bias = (params[name].reshape(group_shape) for name in ("scale", "bias"))
        y = ops.normalize(grouped, mean, variance, scale, bias, eps=self.eps).reshape(x.shape)
        return resolve_activation(self.activation)(y).astype(jnp.result_type(x, float)), model_state, {}


def _init_scale_and_bias(size: int) -> PyTree:
    return {"scale": make_constant(size, 1), "bias": make_constant(size, 0)}


def _get_valid_rows(x: jax.Array, mask: jax.Array | None) -> jax.Array | None:
    """Return booleans that broadcast to `x`, true for the values that enter the statistics."""
    if not jax.export.is_symbolic_dim(x.size) and x.size < 2 * x.shape[-1]:
        raise TensortreeError(
            f"BatchNorm cannot train on one value for each feature, found shape {x.shape}. "
            "Use a larger batch, or LayerNorm."
        )
    return None if mask is None else masks.expand_mask(jnp.asarray(mask) != 0, x.shape[:-1])[..., None]
