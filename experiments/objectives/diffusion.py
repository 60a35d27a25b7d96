"""Train a small diffusion U-Net, and sample from it with DDIM. Image sides must be multiples of 4.

At time t in [0, 1], the noisy image is `cos(πt/2) * image + sin(πt/2) * noise`. The model predicts the
velocity `cos(πt/2) * noise - sin(πt/2) * image`, which determines both the image and the noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from example_io import create_checkpoints, load_dataset, run_from_command_line, save_samples

import tensortree as tt
from tensortree import nn, optim

SAMPLING_STEPS = 25


class TimeConditioning(nn.Layer):
    """Maps `(images, times)` to features of the images, plus an embedding of the time at every pixel."""

    def __init__(self, channels):
        self.conv = nn.Conv(channels, 3)
        self.embedding = nn.Sequential(nn.SinusoidalEmbedding(32), nn.mlp(channels, [64], "silu"))

    def init(self, key, x):
        (images, times), keys = x, jax.random.split(key)
        return {
            "conv": self.conv.init(keys[0], images)[0],
            "time": self.embedding.init(keys[1], times)[0],
        }, {}

    def apply(self, params, model_state, x, *, key, train, mask=None):
        images, times = x
        features, _ = self.conv.apply(params["conv"], {}, images, key=key, train=train)
        embedding, _ = self.embedding.apply(params["time"], {}, 100 * times, key=key, train=train)
        return features + embedding[:, None, None], model_state


def build_block(channels, strides=1):
    return nn.Sequential(nn.Conv(channels, 3, strides=strides), nn.GroupNorm(4, activation="silu"))


def build_level(channels, *inner_layers):
    """Return a U-Net level: it halves the resolution, restores it, and concatenates its input."""
    return nn.ConcatSkip(build_block(channels, 2), *inner_layers, nn.Dense(channels // 2), nn.Upsample(2))


def build_unet(channels=16):
    inner_level = build_level(4 * channels, nn.Residual(build_block(4 * channels)))
    return nn.Sequential(
        stem=TimeConditioning(channels),
        activation=nn.Activation("silu"),
        levels=build_level(2 * channels, inner_level, build_block(2 * channels)),
        mixing=nn.Dense(channels, "silu"),
        head=nn.Conv(1, 3),
    )


def compute_scales(times):
    """Return the scales of the image and of the noise, shaped to broadcast against images."""
    angles = times[:, None, None, None] * (np.pi / 2)
    return jnp.cos(angles), jnp.sin(angles)


def compute_denoising_loss(apply, batch, key):
    time_key, noise_key = jax.random.split(key)
    images = batch.x / 127.5 - 1  # not in `preprocess`, which `forward` would apply to the sampler's inputs
    times, noise = jax.random.uniform(time_key, (batch.size,)), jax.random.normal(noise_key, images.shape)
    image_scale, noise_scale = compute_scales(times)
    velocity = apply((image_scale * images + noise_scale * noise, times))
    error = velocity - (image_scale * noise - noise_scale * images)
    return {"loss": error**2, "noise_loss": (image_scale * error) ** 2}


def sample_images(trainer, state, shape):
    """Denoise Gaussian noise from t = 1 to t = 0, and return images with values in [0, 1]."""
    x = jax.random.normal(jax.random.key(0), shape)
    for index in range(SAMPLING_STEPS, 0, -1):
        times = jnp.full(len(x), index / SAMPLING_STEPS)
        image_scale, noise_scale = compute_scales(times)
        images = (image_scale * x - noise_scale * trainer.forward(state, (x, times))).clip(-1, 1)
        noise = (x - image_scale * images) / noise_scale
        image_scale, noise_scale = compute_scales(times - 1 / SAMPLING_STEPS)
        x = image_scale * images + noise_scale * noise
    return (images + 1) / 2


def run_example(data_directory, output_directory, steps):
    dataset = load_dataset(data_directory)
    train_images, test_images = dataset.train[0], dataset.test[0]
    image_shape = train_images.shape[1:]
    optimizer = optim.adam(optim.cosine(5e-3, steps, warmup_steps=steps // 20))
    trainer = tt.Trainer(build_unet(), objective=compute_denoising_loss, optimizer=optimizer)
    state, _ = trainer.fit(
        trainer.init((np.zeros((1, *image_shape)), np.zeros(1))),
        (train_images, None),
        batch_size=32,
        steps=steps,
        checkpoint=create_checkpoints(output_directory, steps),
    )
    save_samples(output_directory, sample_images(trainer, state, (64, *image_shape)))
    return trainer.evaluate(state, (test_images, None))


if __name__ == "__main__":
    run_from_command_line(run_example, __doc__, default_steps=1200)
