"""Layers over `[batch, *space, channels]`. The input determines the number of spatial axes, 1 to 3."""

import copy
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tensortree import ops
from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
)
from tensortree.nn.layer import Layer, LayerTraits, Stateless
from tensortree.nn.shapes import (
    get_parameter,
    get_time_mask,
    make_constant,
)
from tensortree.ops.elementwise import Activation, promote_dtype, resolve_activation
from tensortree.ops.random import sample_weights
from tensortree.ops.windows import Padding, expand_per_axis, get_spatial_shape
from tensortree.tree.leaves import PyTree
from tensortree.validation import PositiveFloat, PositiveInt, validate_arguments

PositiveSizes = PositiveInt | Sequence[PositiveInt]


class Conv(Layer):
    """Applies `ops.conv` with a kernel of `[*window, in / groups, features]`. Masked steps are zeroed."""

    _operation = staticmethod(ops.conv)

    @validate_arguments
    def __init__(
        self,
        features: PositiveInt,
        kernel_size: PositiveSizes,
        *,
        strides: PositiveSizes = 1,
        padding: Padding = "same",
        dilation: PositiveSizes = 1,
        groups: PositiveInt = 1,
        activation: Activation = None,
        bias: bool = True,
    ) -> None:
        resolve_activation(activation)
        self.features, self.kernel_size, self.bias = features, kernel_size, bias
        is_shift_equivariant = strides == 1 and padding == "same"
        self.traits = LayerTraits(
            takes_images=True, takes_sequences=True, needs_right_padding=not is_shift_equivariant
        )
        self.options: dict[str, PyTree] = {
            "strides": strides,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "activation": activation,
        }

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        name, groups = type(self).__name__, self.options["groups"]
        get_spatial_shape(name, x)
        if x.shape[-1] % groups or self.features % groups:
            raise TensortreeError(
                f"{name}: groups={groups} must divide the channels of {x.shape} and features={self.features}"
            )
        shape = (
            *expand_per_axis(name, "kernel_size", self.kernel_size, x),
            x.shape[-1] // groups,
            self.features,
        )
        kernel = sample_weights(key, shape, math.prod(shape[:-1]) ** -0.5)
        return {"kernel": kernel} | ({"bias": make_constant(self.features, 0)} if self.bias else {}), {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if context.mask is not None and x.ndim == 3 and context.mask.shape == x.shape[:2]:
            x = jnp.where(context.mask[..., None] != 0, x, 0)
        kernel = get_parameter(self, params, "kernel", self.features)
        return self._operation(x, kernel, params.get("bias"), **self.options), model_state, {}

    def without_relu(self) -> Layer | None:
        linear_layer = copy.copy(self)
        linear_layer.options = self.options | {"activation": None}
        return linear_layer if self.options["activation"] == "relu" and type(self) is Conv else None


class ConvTranspose(Conv):
    """Applies `ops.conv_transpose`, with the arguments of `Conv`."""

    _operation = staticmethod(ops.conv_transpose)


class MaxPool(Stateless):
    """Applies `ops.max_pool`."""

    traits = LayerTraits(needs_right_padding=True)

    @validate_arguments
    def __init__(
        self, window: PositiveSizes, *, strides: PositiveSizes | None = None, padding: Padding = "valid"
    ) -> None:
        self.window, self.strides, self.padding = window, strides, padding

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.max_pool(x, self.window, strides=self.strides, padding=self.padding)


class AvgPool(Stateless):
    """Applies `ops.avg_pool`."""

    traits = LayerTraits(needs_right_padding=True)

    @validate_arguments
    def __init__(
        self,
        window: PositiveSizes,
        *,
        strides: PositiveSizes | None = None,
        padding: Padding = "valid",
        include_pad: bool = True,
    ) -> None:
        self.window, self.strides, self.padding, self.include_pad = window, strides, padding, include_pad

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.avg_pool(
            x, self.window, strides=self.strides, padding=self.padding, include_pad=self.include_pad
        )


class Upsample(Stateless):
    """Applies `ops.upsample`."""

    traits = LayerTraits(needs_right_padding=True)

    @validate_arguments
    def __init__(self, scale: PositiveFloat | Sequence[PositiveFloat]) -> None:
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.upsample(x, self.scale)


class GlobalAvgPool(Layer):
    """Averages over all spatial axes, or over the unmasked steps of a sequence: `[batch, channels]`."""

    traits = LayerTraits(drops_time=True)

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        position_count = math.prod(get_spatial_shape("GlobalAvgPool", x))
        rows, valid = (
            promote_dtype(x).reshape(x.shape[0], position_count, x.shape[-1]),
            get_time_mask(self, x, context.mask) if x.ndim == 3 else None,
        )
        count = position_count if valid is None else jnp.maximum(valid.sum(1, keepdims=True), 1)
        rows = rows if valid is None else jnp.where(valid[..., None], rows, 0)
        # On a CPU, a sum would fuse with the preceding layers into a kernel several times slower.
        mean = (
            jnp.matmul(jnp.ones((x.shape[0], 1, position_count), rows.dtype), rows, precision="highest")[:, 0]
            / count
        )
        return mean.astype(jnp.result_type(x, float)), model_state, {}
