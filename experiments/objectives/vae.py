"""Train a variational autoencoder. The objective is the reconstruction term, and a layer adds the KL term."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from example_io import create_checkpoints, load_dataset, run_from_command_line, save_samples

import tensortree as tt
from tensortree import nn, optim

LATENT_SIZE = 16


class GaussianSampling(nn.Layer):
    """Samples from `[mean, log_variance]`. Its auxiliary loss is the KL divergence from N(0, I)."""

    def apply_with_context(self, params, model_state, x, context):
        mean, log_variance = jnp.split(x, 2, axis=-1)
        latents = mean + jnp.exp(log_variance / 2) * jax.random.normal(context.key, mean.shape)
        kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
        return latents, model_state, {"kl": kl}


def compute_reconstruction_loss(apply, batch):
    """The trainer adds "kl" to "loss", which makes it the negative ELBO in nats per image."""
    reconstruction = optax.sigmoid_binary_cross_entropy(apply(batch.x), batch.x).sum((1, 2, 3))
    return {"loss": reconstruction, "reconstruction": reconstruction}


def compute_baseline_loss(train_images, test_images):
    """Return the loss of a decoder that ignores its input and outputs the mean training image."""
    prediction, target = (train_images.mean(0) / 255).clip(1e-6, 1 - 1e-6), test_images.mean(0) / 255
    return float(-(target * np.log(prediction) + (1 - target) * np.log1p(-prediction)).sum())


def run_example(data_directory, output_directory, steps):
    dataset = load_dataset(data_directory)
    train_images, test_images = dataset.train[0], dataset.test[0]
    image_shape = train_images.shape[1:]
    decoder = nn.Sequential(nn.mlp(math.prod(image_shape), [256]), nn.Reshape(image_shape))
    model = nn.Sequential(encoder=nn.mlp(2 * LATENT_SIZE, [256]), latent=GaussianSampling(), decoder=decoder)
    trainer = tt.Trainer(
        model,
        objective=compute_reconstruction_loss,
        optimizer=optim.adam(optim.cosine(2e-3, steps)),
        preprocess=dataset.preprocess,
    )
    state, _ = trainer.fit(
        trainer.init(train_images[:1]),
        (train_images, None),
        batch_size=128,
        steps=steps,
        checkpoint=create_checkpoints(output_directory, steps),
    )

    latents = jax.random.normal(jax.random.key(0), (64, LATENT_SIZE))
    logits = trainer.forward(state, latents, path="decoder")
    save_samples(output_directory, jax.nn.sigmoid(logits))
    scores = trainer.evaluate(state, (test_images, None))
    return scores | {"baseline_loss": compute_baseline_loss(train_images, test_images)}


if __name__ == "__main__":
    run_from_command_line(run_example, __doc__, default_steps=4000)
