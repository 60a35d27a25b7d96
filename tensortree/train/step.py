"""The training step, which `fit` and hand-written loops share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from tensortree import optim
from tensortree.data.batches import Batch
from tensortree.objectives.weights import get_loss_weights
from tensortree.train import precision
from tensortree.train.finite_check import (
    StepResult,
    collect_checked_values,
    compute_squared_norms,
    select_tree,
)
from tensortree.train.gradients import combine_phase_statistics, compute_gradients, create_value_function
from tensortree.train.phases import ResolvedPhase
from tensortree.train.state import TrainState, merge_trees
from tensortree.train.step_config import StepConfig
from tensortree.tree.leaves import PyTree


def train_step(
    config: StepConfig,
    state: TrainState,
    batch: Batch,
    mean_weight: jax.Array | None = None,
    is_active: Any = None,
    table_rows: dict[str, jax.Array] | None = None,
    mesh: Mesh | None = None,
) -> tuple[TrainState, StepResult]:
    """Run each phase on `batch`. If `is_active` is false, return `state` unchanged.

    `mean_weight` is `[mean, count]` of the nonzero loss weights so far. `table_rows` has the row indices of
    each embedding table that `state` holds a slice of.
    """
    config.require_matching_optimizer_state(state)
    weight_scale, mean_weight = _compute_weight_scale(config, batch, mean_weight)
    initial_state, statistics, squared_norms = state, [], []
    for phase in config.phases:
        state, phase_statistics, phase_norms = _run_phase(
            config, phase, state, batch, weight_scale, is_active, table_rows, mesh
        )
        statistics.append(phase_statistics)
        squared_norms.append(phase_norms)
    norms, combined = jnp.concatenate(squared_norms), combine_phase_statistics(config, statistics)
    is_finite, is_overflow = jnp.isfinite(norms).all(), jnp.array(False)
    if len(config.phases) > 1:
        state = select_tree(is_finite, state, initial_state)
    if config.scales_loss:
        scaling = state.extras["loss_scaling"]
        is_overflow = ~is_finite & jnp.isfinite(combined["loss"].total) & (scaling["scale"] > 1)
        scaling = select_tree(
            is_active, precision.update_loss_scaling(scaling, is_finite, is_overflow), scaling
        )
        state = state.replace(extras=state.extras | {"loss_scaling": scaling})
    state = state.replace(step=select_tree(is_active, state.step + 1, state.step))
    return config.devices.constrain_state(state, mesh), StepResult(combined, norms, is_overflow, mean_weight)


def _run_phase(
    config: StepConfig,
    phase: ResolvedPhase,
    state: TrainState,
    batch: Batch,
    weight_scale: jax.Array | None,
    is_active: Any,
    table_rows: dict[str, jax.Array] | None,
    mesh: Mesh | None,
) -> tuple[TrainState, PyTree, jax.Array]:
    """Return the state after `phase`, its statistics, and the squared norms of its checked values."""

    def compute_loss_and_grads(trainable_params: PyTree) -> tuple[tuple[jax.Array, PyTree], Any]:
        current = dataclasses.replace(state, params=merge_trees(trainable_params, state.params))
        grads, result = compute_gradients(config, phase, current, batch, mesh, table_rows)
        values = result.statistics["loss"].compute_mean(), grads
        if weight_scale is not None:
            values = jax.tree.map(lambda value: value * weight_scale.astype(value.dtype), values)
        return values, result

    trainable_params = config.select_trainable(state, phase)
    (loss, grads), result = compute_loss_and_grads(trainable_params)
    norms = compute_squared_norms(collect_checked_values(loss, grads, result.model_state), config.backend)

    def apply_update() -> TrainState:
        old = phase.select_params(state.params), phase.get_optimizer_state(state.opt_state)
        value_fn = create_value_function(lambda params: compute_loss_and_grads(params)[0], trainable_params)
        new = optim.update(phase.optimizer, old[0], grads, old[1], value=loss, value_fn=value_fn)
        params, opt_state = select_tree(state.step % phase.every == 0 if phase.every > 1 else None, new, old)
        updated = dataclasses.replace(
            state,
            params=merge_trees(params, state.params),
            model_state=result.model_state,
            opt_state=phase.set_optimizer_state(state.opt_state, opt_state),
        )
        if config.average and phase is config.phases[-1]:
            updated = _update_average(config, config.average, updated)
        cast: TrainState = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state, updated)
        return cast

    should_update = jnp.isfinite(norms).all() & (result.statistics["loss"].weight != 0)
    should_update &= True if is_active is None else is_active
    if config.backend.needs_static_control_flow:
        return select_tree(should_update, apply_update(), state), result.statistics, norms
    return jax.lax.cond(should_update, apply_update, lambda: state), result.statistics, norms


def _update_average(config: StepConfig, decay: float, state: TrainState) -> TrainState:
    """Update the bias-corrected moving average, in which the initial parameters have no weight."""
    step_count = state.extras["averaged_steps"] + 1
    fraction = (1 - decay) / -jnp.expm1(step_count * math.log(decay))
    average = optax.incremental_update(config.select_averaged(state), state.extras["average"], fraction)
    return state.replace(extras=state.extras | {"average": average, "averaged_steps": step_count})


def _compute_weight_scale(
    config: StepConfig, batch: Batch, mean_weight: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    """Return the batch's mean nonzero weight relative to the data's, and the updated `mean_weight`.

    A weighted mean within a small batch cancels the weights, in the extreme of one row completely. This
    factor restores them, so that the optimum does not depend on the batch size.
    """
    weights = jax.tree.leaves(get_loss_weights(batch, config.model.traits.drops_time))
    if mean_weight is None or all(leaf.dtype == bool for leaf in weights):
        return None, mean_weight
    total = sum(leaf.sum(dtype=float) for leaf in weights)
    count = sum((leaf != 0).sum(dtype=float) for leaf in weights)
    mean, total_count = mean_weight[0], mean_weight[1] + count
    mean += (total - count * mean) / jnp.maximum(total_count, 1)
    return jnp.where(count > 0, total / (count * mean), 0), jnp.stack([mean, total_count])
