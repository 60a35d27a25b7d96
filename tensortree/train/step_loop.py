"""The compiled loop that runs the training step on a range of a block's batches."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tensortree.data.batches import Batch, take_rows
from tensortree.nn.context import ApplyContext
from tensortree.train import sparse
from tensortree.train.analysis.model import count_values, is_slow_in_loop
from tensortree.train.finite_check import MAX_CONSECUTIVE_SKIPS, StepResult, StepTotals, select_tree
from tensortree.train.state import TrainState, derive_stream_key
from tensortree.train.step_config import StepConfig
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree

# Steps that compute fewer values share a launch, whose cost on the host would otherwise leave a GPU idle.
VALUES_PER_LAUNCH = 2**28
MAX_STEPS_PER_LAUNCH = 16

type Carry = tuple[TrainState, StepTotals, jax.Array]  # the last is the index of the next batch


@dataclass(frozen=True)
class JittedStep:
    """`train_step` under an inner jit, so that all its users share one trace."""

    config: StepConfig
    function: Any
    hyperparameters: PyTree

    def __call__(self, *arguments: Any) -> tuple[TrainState, StepResult]:
        result: tuple[TrainState, StepResult] = self.function(self.hyperparameters, *arguments)
        return result

    def trace(self, state: TrainState, batch: Batch, mean_weight: Any, mesh: Mesh | None) -> Any:
        """Trace the step with the argument types that the loop passes."""
        is_active = np.True_ if self.config.backend.needs_static_control_flow else None
        return self.function.trace(self.hyperparameters, state, batch, mean_weight, is_active, None, mesh)


@jax.tree_util.register_static  # so that jit caches one for each input signature
@dataclass(frozen=True)
class LaunchPlan:
    """The length of the loop, for a backend that needs it static."""

    step_count: int


def plan_launch(
    step: JittedStep, state: TrainState, mean_weight: Any, data: Batch, indices: Any, mesh: Mesh | None
) -> LaunchPlan:
    jaxpr = step.trace(state, _get_batch(data, indices, jnp.int32(0)), mean_weight, mesh).jaxpr
    capacity = data.size if indices is None else len(indices)
    step_count = min(VALUES_PER_LAUNCH // count_values(jaxpr), MAX_STEPS_PER_LAUNCH, capacity)
    return LaunchPlan(1 if step_count < 1 or is_slow_in_loop(jaxpr, step.config.backend) else step_count)


def run_steps(
    step: JittedStep,
    state: TrainState,
    totals: StepTotals,
    data: Batch,
    indices: jax.Array | None,
    start: jax.Array,
    stop: jax.Array,
    mesh: Mesh | None,
    step_count: int | None,
) -> Carry:
    """Train on the batches from `start` to `stop`, or the first few: with `step_count`, at most that many.

    The bounds are traced, so one program serves all of them and gives the same bits for each.
    """
    config, first_batch = step.config, _get_batch(data, indices, start)
    id_paths = {} if mesh else _find_sparse_tables(config, state, first_batch)

    def is_unfinished(carry: Carry) -> jax.Array:
        return jnp.asarray((carry[2] < stop) & (carry[1].consecutive_skips < MAX_CONSECUTIVE_SKIPS))

    def run_step(carry: Carry, is_active: Any = None) -> Carry:
        state, totals, index = carry
        batch = _get_batch(data, indices, jnp.minimum(index, stop - 1))

        def step_on_batch(state: TrainState, table_rows: Any = None) -> tuple[TrainState, StepResult]:
            return step(state, batch, totals.mean_weight, is_active, table_rows, mesh)

        ids = {table: flatten(batch.x)[path] for table, path in id_paths.items()}
        new_state, result = sparse.run_sparse_step(step_on_batch, state, ids) if ids else step_on_batch(state)
        index += (new_state.step - state.step).astype(index.dtype)
        return new_state, select_tree(is_active, totals.add_step(result, config.metrics), totals), index

    carry: Carry = state, totals, start
    if step_count:
        # A step after the last one, or after divergence, changes nothing.
        carry = jax.lax.fori_loop(
            0, step_count, lambda _, carry: run_step(carry, is_unfinished(carry)), carry
        )
    elif is_slow_in_loop(step.trace(state, first_batch, totals.mean_weight, mesh).jaxpr, config.backend):
        carry = run_step(carry)
    else:
        carry = jax.lax.while_loop(is_unfinished, run_step, carry)
    return config.devices.constrain_state(carry[0], mesh), *config.devices.constrain_replicated(carry[1:])


def _get_batch(data: Batch, indices: jax.Array | None, index: jax.Array) -> Batch:
    def get_entry(block: jax.Array) -> Any:
        return jax.lax.dynamic_index_in_dim(block, index, keepdims=False, allow_negative_indices=False)

    return Batch(*jax.tree.map(get_entry, data)) if indices is None else take_rows(data, get_entry(indices))


def _find_sparse_tables(config: StepConfig, state: TrainState, batch: Batch) -> dict[str, str]:
    if config.average or not config.supervised_objective:
        return {}

    def apply(params: PyTree, x: PyTree) -> PyTree:
        mask = batch.mask if isinstance(batch.mask, jax.Array) else None
        context = ApplyContext(
            derive_stream_key(state.key, "step"), True, mask, batch.segment_ids, batch.positions
        )
        return config.model.apply_with_context(params, state.model_state, config.preprocess(x), context)

    return sparse.find_sparse_tables(apply, config.phases[0].optimizer, state.params, batch.x)
