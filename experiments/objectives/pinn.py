"""Solve a damped oscillator with a physics-informed network: `steps` of Adam, then `steps` of L-BFGS.

The equation is u'' + 2 DAMPING u' + FREQUENCY² u = 0 for t in [0, 1], with u(0) = 1 and u'(0) = 0.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from example_io import create_checkpoints, run_from_command_line

import tensortree as tt
from tensortree import nn, optim

DAMPING, FREQUENCY = 2.0, 10.0


def compute_analytic_solution(times):
    frequency = np.sqrt(FREQUENCY**2 - DAMPING**2)
    oscillation = np.cos(frequency * times) + DAMPING / frequency * np.sin(frequency * times)
    return np.exp(-DAMPING * times) * oscillation


def compute_derivatives(apply, times):
    """Return u, u' and u''. Rows are independent, so a tangent of ones differentiates all of them at once."""
    tangents = (jnp.ones_like(times),)
    (position, velocity), (_, acceleration) = jax.jvp(
        lambda times: jax.jvp(apply, (times,), tangents), (times,), tangents
    )
    return position, velocity, acceleration


def compute_physics_loss(apply, batch):
    times = jnp.concatenate([jnp.zeros((1, 1)), batch.x])  # row 0 is for the initial condition
    position, velocity, acceleration = compute_derivatives(apply, times)
    initial = (position[0] - 1) ** 2 + (velocity[0] / FREQUENCY) ** 2
    residual = ((acceleration + 2 * DAMPING * velocity) / FREQUENCY**2 + position)[1:] ** 2
    return {"loss": residual + initial, "residual": residual, "initial_condition": initial}


def run_example(output_directory, steps):
    model = nn.Sequential(nn.Activation(lambda times: 4 * times - 2), nn.mlp(1, [32, 32], "tanh"))
    train_times, test_times = np.linspace(0, 1, 128)[:, None], np.linspace(0, 1, 1000)[:, None]
    state, scores = None, {}
    for name, optimizer in {"adam": optim.adam(3e-3), "lbfgs": optax.lbfgs()}.items():
        trainer = tt.Trainer(model, objective=compute_physics_loss, optimizer=optimizer)
        state, _ = trainer.fit(
            trainer.init(train_times[:1]) if state is None else trainer.reset_optimizer(state),
            (train_times, None),
            batch_size=len(train_times),  # L-BFGS estimates the curvature of one fixed function
            steps=steps,
            checkpoint=create_checkpoints(output_directory / name, steps),
        )
        error = trainer.predict(state, test_times) - compute_analytic_solution(test_times)
        scores[name] = trainer.evaluate(state, (test_times, None)) | {"max_error": float(np.abs(error).max())}
    return scores


if __name__ == "__main__":
    run_from_command_line(run_example, __doc__, default_steps=1000, reads_data=False)
