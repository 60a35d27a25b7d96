"""Construction and validation of a config's optimizer."""

import dataclasses

import jax
import jax.numpy as jnp

from tensortree import optim
from tensortree.errors import TensortreeError
from tensortree.experiment.config.annotations import get_parameters
from tensortree.experiment.config.components import Component
from tensortree.optim.optimizers import Optimizer, require_optimizer

PLACEHOLDER_STEP_COUNT = 2**30  # The schedule length when the real one is unknown or irrelevant.
CLIPPING_PARAMETERS = {f"clip_{name}": p for name, p in get_parameters(optim.clip, "norm", "value").items()}


def build_optimizer(component: Component, total_steps: int) -> Optimizer:
    """Build the optimizer with gradient clipping. `total_steps` is the default length of its schedules."""
    limits = {name.removeprefix("clip_"): component.arguments[name] for name in CLIPPING_PARAMETERS}
    optimizer = _build_unclipped_optimizer(component, total_steps)
    with component.document.locate_errors(component.keys):
        return optim.clip(optimizer, **limits)


def list_base_optimizers(component: Component) -> list[Component]:
    """Return the optimizers in `component`, with `per_path` expanded recursively."""
    if component.factory is not optim.per_path:
        return [component]
    children = component.arguments["rules"].values()
    return [optimizer for child in children for optimizer in list_base_optimizers(child)]


def validate_external_optimizer(component: Component) -> None:
    """Raise if a `module:callable` optimizer cannot compute an update, or performs gradient ascent."""
    optimizer = _build_unclipped_optimizer(component, PLACEHOLDER_STEP_COUNT)

    def compute_loss(params: dict[str, jax.Array]) -> jax.Array:
        return jnp.square(params["kernel"]).sum() / 2

    def compute_mean_update(params: dict[str, jax.Array]) -> jax.Array:
        value, grads = jax.value_and_grad(compute_loss)(params)
        new_params, _ = optim.update(
            optimizer, params, grads, optimizer.init(params), value=value, value_fn=compute_loss
        )
        return jnp.mean(new_params["kernel"] - params["kernel"])

    with component.document.locate_errors(component.keys):
        try:
            is_descent = jax.jit(compute_mean_update)({"kernel": jnp.ones((32, 32))}) <= 0
        except TensortreeError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            if not component.type.startswith("optax"):
                return  # A user-defined optimizer can require a specific tree structure.
            raise TensortreeError(
                f"{component.type} cannot compute an update from the loss, gradients and parameters: {error}"
            ) from None
        if not is_descent:
            raise TensortreeError(
                f"{component.type} does not step against the gradient. Use a complete optimizer with "
                "learning_rate > 0."
            )


def _build_unclipped_optimizer(component: Component, total_steps: int) -> Optimizer:
    arguments = {
        name: value for name, value in component.arguments.items() if name not in CLIPPING_PARAMETERS
    }
    optimizer = dataclasses.replace(component, arguments=arguments).call_factory(steps=total_steps)
    with component.document.locate_errors(component.keys):
        return require_optimizer(component.type, optimizer)
