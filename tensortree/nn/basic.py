"""Dense layers, activations, dropout and reshaping."""

import math
from collections.abc import Sequence

import jax

from tensortree import ops
from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
)
from tensortree.nn.layer import Layer, LayerTraits, Pointwise, Stateless
from tensortree.nn.shapes import (
    get_feature_count,
    get_parameter,
    make_constant,
)
from tensortree.ops import elementwise
from tensortree.ops.elementwise import resolve_activation
from tensortree.ops.random import sample_weights
from tensortree.tree.leaves import PyTree
from tensortree.validation import Fraction, PositiveInt, validate_arguments


class Dense(Pointwise):
    """Computes activation(x @ kernel + bias). The kernel is `[in, out]`, with initial variance 1 / in."""

    @validate_arguments
    def __init__(
        self, features: PositiveInt, activation: elementwise.Activation = None, *, bias: bool = True
    ) -> None:
        resolve_activation(activation)
        self.features, self.activation, self.bias = features, activation, bias

    def init(self, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        inputs = get_feature_count(self, x)
        kernel = sample_weights(key, (inputs, self.features), inputs**-0.5)
        return {"kernel": kernel} | ({"bias": make_constant(self.features, 0)} if self.bias else {}), {}

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        get_feature_count(self, x, len(get_parameter(self, params, "kernel", self.features)))
        return ops.gemm(x, params["kernel"], params.get("bias"), activation=self.activation), model_state, {}


class Activation(Stateless, Pointwise):
    """Applies an activation, given by name or as a function."""

    def __init__(self, function: elementwise.Activation) -> None:
        self.function = resolve_activation(function)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(x)

    def without_relu(self) -> Layer | None:
        is_relu = self.function in (elementwise.relu, jax.nn.relu)
        return Activation(None) if is_relu and type(self) is Activation else None


class Dropout(Pointwise):
    """In training, zeroes each element with probability `rate` and divides the others by 1 − rate."""

    @validate_arguments
    def __init__(self, rate: Fraction) -> None:
        self.rate = rate

    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if not context.train or not self.rate:
            return x, model_state, {}
        if context.key is None:
            raise TensortreeError("Dropout needs a key in training, found key=None")
        return ops.dropout(context.key, x, self.rate), model_state, {}


class Flatten(Stateless):
    """Flattens all axes except the batch axis."""

    traits = LayerTraits(needs_right_padding=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Reshape(Stateless):
    """Reshapes each example to `shape`, which excludes the batch axis."""

    @validate_arguments
    def __init__(self, shape: Sequence[PositiveInt]) -> None:
        if not isinstance(shape, Sequence):
            raise TensortreeError(f"Reshape: shape must be a sequence, such as (7, 7, 32), found {shape!r}")
        self.shape = tuple(shape)

    def __call__(self, x: jax.Array) -> jax.Array:
        if math.prod(x.shape[1:]) != math.prod(self.shape):
            raise TensortreeError(
                f"Reshape: shape={self.shape} needs {math.prod(self.shape)} values in each example, "
                f"found an input of shape {x.shape}"
            )
        return x.reshape(x.shape[0], *self.shape)
