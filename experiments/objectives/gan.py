"""Train a GAN with the non-saturating loss. Each step updates the discriminator, then the generator."""

import math

import jax
import numpy as np
from example_io import create_checkpoints, load_dataset, run_from_command_line, save_samples

import tensortree as tt
from tensortree import nn, optim

LATENT_SIZE = 32


def compute_fake_logits(apply, batch, key):
    fake_images = apply(jax.random.normal(key, (batch.size, LATENT_SIZE)), path="generator")
    return apply(fake_images, path="discriminator")


def compute_discriminator_loss(apply, batch, key):
    real_logits, fake_logits = apply(batch.x, path="discriminator"), compute_fake_logits(apply, batch, key)
    return {"loss": jax.nn.softplus(-real_logits) + jax.nn.softplus(fake_logits)}


def compute_generator_loss(apply, batch, key):
    return {"loss": jax.nn.softplus(-compute_fake_logits(apply, batch, key))}


def compare_pixel_statistics(samples, images):
    """Compare the pixels' means and standard deviations. Mode collapse gives a low `std_ratio`."""
    return {
        "mean_image_error": float(np.abs(samples.mean(0) - images.mean(0)).mean()),
        "std_ratio": float(samples.std(0).mean() / images.std(0).mean()),
    }


def run_example(data_directory, output_directory, steps):
    dataset = load_dataset(data_directory)
    train_images, test_images = dataset.train[0], dataset.test[0]
    image_shape = train_images.shape[1:]
    generator = nn.Sequential(
        nn.mlp(math.prod(image_shape), [128, 256], norm="batch"),
        nn.Activation("sigmoid"),
        nn.Reshape(image_shape),
    )
    discriminator = nn.Sequential(
        nn.Activation(lambda images: 2 * images - 1),
        nn.mlp(1, [128, 128], activation=lambda x: jax.nn.leaky_relu(x, 0.2)),
    )
    optimizer = optim.adam(5e-4, b1=0.5)
    trainer = tt.Trainer(
        nn.Sequential(generator=generator, discriminator=discriminator),
        phases={
            "discriminator": tt.UpdatePhase(compute_discriminator_loss, optimizer, "discriminator/*"),
            "generator": tt.UpdatePhase(compute_generator_loss, optimizer, "generator/*"),
        },
        preprocess=dataset.preprocess,
        average=0.99,
    )
    latents = jax.random.normal(jax.random.key(0), (1000, LATENT_SIZE))
    state, _ = trainer.fit(
        trainer.init(latents[:1]),  # the model's input is a latent vector, although the batches hold images
        (train_images, None),
        batch_size=64,
        steps=steps,
        checkpoint=create_checkpoints(output_directory, steps),
    )

    samples = trainer.forward(state, latents, path="generator")
    save_samples(output_directory, samples)
    scores = trainer.evaluate(state, (test_images, None))
    return scores | compare_pixel_statistics(np.asarray(samples), test_images / 255)


if __name__ == "__main__":
    run_from_command_line(run_example, __doc__, default_steps=8000)
