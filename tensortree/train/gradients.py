"""One phase's loss, statistics and gradients for a batch, as functions to trace."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from tensortree.data.batches import Batch, split_into_batches, take_rows
from tensortree.errors import TensortreeError
from tensortree.nn.context import ApplyContext, derive_child_key
from tensortree.objectives.metric_set import NON_METRIC_KEYS, MetricSet, Statistics
from tensortree.objectives.objective import ObjectiveContext
from tensortree.objectives.weights import WeightedSum, get_loss_weights, multiply_weights
from tensortree.ops.random import derive_key
from tensortree.train.analysis.dataflow import find_zero_updates
from tensortree.train.analysis.model import is_slow_in_loop
from tensortree.train.forward import ModelCall, derive_evaluation_key, prepare_batch
from tensortree.train.phases import ResolvedPhase
from tensortree.train.precision import cast_floats
from tensortree.train.sparse import wrap_table_slices
from tensortree.train.state import TrainState, derive_stream_key, merge_trees
from tensortree.train.step_config import StepConfig
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree, is_none


class PhaseResult(NamedTuple):
    model_state: PyTree
    statistics: Statistics
    rows: dict[str, PyTree]  # what metrics collect in evaluation


def compute_phase_loss(
    config: StepConfig,
    phase: ResolvedPhase,
    state: TrainState,
    batch: Batch,
    context: ApplyContext,
    mesh: Mesh | None,
    is_valid_row: jax.Array | None = None,
) -> tuple[jax.Array, PhaseResult]:
    """Return the mean loss times the loss scale, with the auxiliary losses added, and the other results."""
    assert context.key is not None
    key = context.key if phase.name is None else derive_child_key(context.key, phase.name)
    loss_scale = state.extras["loss_scaling"]["scale"] if config.scales_loss else 1
    metrics = config.metrics if phase is config.phases[0] else MetricSet((), None)
    weights = multiply_weights(is_valid_row, get_loss_weights(batch, config.model.traits.drops_time))
    objective_context = ObjectiveContext(
        derive_child_key(key, "objective"),
        state.params,
        state.step,
        context.train,
        loss_scale,
        metrics,
        config.postprocess,
    )
    with prepare_batch(config, batch._replace(loss_weights=weights), mesh) as batch:
        apply = ModelCall(
            config, state, batch, ApplyContext(key, context.train, frozen_paths=context.frozen_paths)
        )
        output = phase.objective.compute_loss(apply, batch, objective_context)
        apply.require_model_state_captured()
        statistics, rows = metrics.compute_statistics(
            output.outputs, output.row_values, output.batch, batch, config.postprocess, context.train
        )
    names = [*output.terms, *apply.aux_losses, *metrics.metrics, *NON_METRIC_KEYS]
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise TensortreeError(
            f"the name {duplicates.pop()!r} is used twice among the loss terms, the auxiliary losses, the "
            f"metrics and the keys {', '.join(NON_METRIC_KEYS)} of a record; rename one"
        )
    scaled_loss, terms, weight = output.scaled_loss, dict(output.terms), output.terms["loss"].weight
    for name, values in apply.aux_losses.items():
        terms[name] = WeightedSum(
            jnp.where(output.row_weights != 0, values * output.row_weights, 0).sum(), weight
        )
        terms["loss"] = WeightedSum(terms["loss"].total + terms[name].total, weight)
        scaled_loss += terms[name].compute_mean() * loss_scale
    return scaled_loss, PhaseResult(apply.model_state, cast_floats(terms, float) | statistics, rows)


def combine_phase_statistics(config: StepConfig, by_phase: list[Statistics]) -> Statistics:
    """Prefix each phase's terms with its name. "loss" becomes the sum of the phases' losses."""
    if config.phases[0].name is None:
        return by_phase[0]
    weight = by_phase[0]["loss"].weight
    combined = {"loss": WeightedSum(sum(part["loss"].compute_mean() for part in by_phase) * weight, weight)}
    for phase, statistics in zip(config.phases, by_phase, strict=True):
        for name, value in statistics.items():
            is_metric = phase is config.phases[0] and name in config.metrics.metrics
            combined[name if is_metric else f"{phase.name}_{name}"] = value
    return combined


def evaluate_batch(
    config: StepConfig,
    state: TrainState,
    batch: Batch,
    is_valid_row: jax.Array | None,
    batch_index: Any,
    mesh: Mesh | None,
) -> tuple[Statistics, dict[str, PyTree]]:
    """Return the statistics and the collected rows of one batch in evaluation mode."""
    state, context = state.averaged(), ApplyContext(derive_evaluation_key(state, batch_index))
    results = [
        compute_phase_loss(config, phase, state, batch, context, mesh, is_valid_row)[1]
        for phase in config.phases
    ]
    return combine_phase_statistics(config, [result.statistics for result in results]), results[0].rows


def compute_gradients(
    config: StepConfig,
    phase: ResolvedPhase,
    state: TrainState,
    batch: Batch,
    mesh: Mesh | None,
    table_rows: dict[str, jax.Array] | None = None,
) -> tuple[PyTree, PhaseResult]:
    """Return the gradients of the mean loss, with None for leaves that `phase` does not train."""
    trainable_params, size = config.select_trainable(state, phase), config.get_microbatch_size(batch.size)
    frozen_paths = _find_frozen_paths(config, state)

    def compute_microbatch_loss(
        trainable_params: PyTree, model_state: PyTree, microbatch: Batch, microbatch_index: Any
    ) -> tuple[jax.Array, PhaseResult]:
        params = wrap_table_slices(merge_trees(trainable_params, state.params), table_rows)
        key = derive_key(derive_key(derive_stream_key(state.key, "step"), state.step), microbatch_index)
        context = ApplyContext(key, train=True, frozen_paths=frozen_paths)
        current = dataclasses.replace(state, params=params, model_state=model_state)
        return compute_phase_loss(config, phase, current, microbatch, context, mesh)

    differentiate = jax.grad(compute_microbatch_loss, has_aux=True)
    if size == batch.size:
        grads, result = differentiate(trainable_params, state.model_state, batch, 0)
    else:
        grads, result = _accumulate_gradients(
            config,
            lambda *arguments: differentiate(trainable_params, *arguments),
            state.model_state,
            batch,
            size,
        )
    if config.scales_loss:
        grads = jax.tree.map(lambda grad: grad / state.extras["loss_scaling"]["scale"], grads)
    # JAX returns the conjugate of the direction that a complex parameter should step against.
    return jax.tree.map(jnp.conj, grads), result


def _find_frozen_paths(config: StepConfig, state: TrainState) -> frozenset[str]:
    """Return the paths of the parameters that never change, whose layers must keep their statistics."""
    frozen_paths = frozenset(
        path for path, leaf in flatten(config.select_trainable(state)).items() if leaf is None
    )
    optimizer = config.phases[0].optimizer
    if (
        config.phases[0].name
        or not jax.tree.leaves(state.model_state)
        or "MaskedState" not in str(jax.tree.structure(state.opt_state))
    ):
        return frozen_paths
    with contextlib.suppress(TypeError, ValueError):  # an optimizer that needs extra arguments
        frozen_paths |= find_zero_updates(
            lambda params, opt_state: optimizer.update(params, opt_state, params)[0],
            state.params,
            state.opt_state,
        )
    return frozen_paths


def _accumulate_gradients(
    config: StepConfig,
    differentiate: Callable[[PyTree, Batch, Any], tuple[PyTree, PhaseResult]],
    model_state: PyTree,
    batch: Batch,
    size: int,
) -> tuple[PyTree, PhaseResult]:
    """Average the gradients of microbatches of `size` rows, each weighted by its examples or tokens."""
    count, differentiate_once = batch.size // size, jax.jit(differentiate, inline=True)
    microbatches, indices = (
        split_into_batches(take_rows(batch, slice(count * size)), count),
        jnp.arange(count),
    )

    def add_microbatch(carry: tuple[PyTree, PhaseResult], inputs: tuple[Batch, Any]) -> Any:
        mean_grads, previous = carry
        grads, result = differentiate_once(previous.model_state, *inputs)
        statistics = config.metrics.merge_statistics(previous.statistics, result.statistics)
        weight = statistics["loss"].weight
        fraction = result.statistics["loss"].weight / jnp.maximum(weight, np.finfo(weight.dtype).tiny)
        return (
            optax.incremental_update(grads, mean_grads, fraction),
            result._replace(statistics=statistics),
        ), None

    traced = differentiate_once.trace(model_state, take_rows(microbatches, 0), indices[0])
    zero_grads, zero_result = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), traced.out_info)
    carry = zero_grads, zero_result._replace(model_state=model_state)
    unroll = is_slow_in_loop(traced.jaxpr, config.backend)
    carry, _ = jax.lax.scan(add_microbatch, carry, (microbatches, indices), unroll=unroll)
    if batch.size % size:
        carry, _ = add_microbatch(carry, (take_rows(batch, slice(count * size, None)), count))
    return carry


def create_value_function(
    compute_loss_and_grads: Callable[[PyTree], tuple[jax.Array, PyTree]], trainable_params: PyTree
) -> Callable[[PyTree], jax.Array]:
    """Return optax's `value_fn`, given `compute_loss_and_grads(trainable_params) -> (loss, grads)`.

    Its gradient is that function's, so that a line search gets accumulation and loss scaling too.
    """

    def scale_grads(grads: PyTree, cotangent: jax.Array) -> tuple[PyTree]:
        return (jax.tree.map(lambda grad: (jnp.conj(grad) * cotangent).astype(grad.dtype), grads),)

    def select_candidate(current: Any, candidate: Any) -> Any:
        # Inside optim.per_path, an optimizer sees only its own leaves.
        return current if current is None or isinstance(candidate, optax.MaskedNode) else candidate

    compute_value = jax.custom_vjp(lambda params: compute_loss_and_grads(params)[0])
    compute_value.defvjp(compute_loss_and_grads, scale_grads)
    return lambda params: compute_value(
        jax.tree.map(select_candidate, trainable_params, params, is_leaf=is_none)
    )
