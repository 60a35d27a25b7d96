"""Random augmentations of `[batch, height, width, channels]`, on the device and in training only."""

import jax
import jax.numpy as jnp

from tensortree.errors import TensortreeError
from tensortree.nn.context import (
    ApplyContext,
    LayerOutput,
)
from tensortree.nn.layer import Layer
from tensortree.ops.random import sample_integers
from tensortree.tree.leaves import PyTree
from tensortree.validation import NonNegativeInt, validate_arguments


class _Augmentation(Layer):
    def apply_with_context(
        self, params: PyTree, model_state: PyTree, x: PyTree, context: ApplyContext
    ) -> LayerOutput:
        if x.ndim != 4:
            raise TensortreeError(
                f"{type(self).__name__}: expected [batch, height, width, channels], found shape {x.shape}"
            )
        if not context.train:
            return x, model_state, {}
        if context.key is None:
            raise TensortreeError(f"{type(self).__name__} needs a key in training, found key=None")
        return self.transform_images(context.key, x), model_state, {}

    def transform_images(self, key: jax.Array, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class RandomFlip(_Augmentation):
    """Flips each image horizontally with probability 0.5."""

    def transform_images(self, key: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(sample_integers(key, (x.shape[0], 1, 1, 1), 2), x[:, :, ::-1], x)


class RandomCrop(_Augmentation):
    """Pads each image with `padding` zeros and crops the original size at a random offset."""

    @validate_arguments
    def __init__(self, padding: NonNegativeInt) -> None:
        self.padding = padding

    def transform_images(self, key: jax.Array, x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        corners = sample_integers(key, (x.shape[0], 2), 2 * self.padding + 1)
        return jax.vmap(
            lambda image, corner: jax.lax.dynamic_slice(image, (*corner, jnp.int32(0)), x.shape[1:])
        )(padded, corners)
