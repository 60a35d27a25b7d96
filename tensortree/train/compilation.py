"""The jitted functions of one `StepConfig`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tensortree import distributed
from tensortree.backend import jit_with_options
from tensortree.data.batches import Batch, take_rows
from tensortree.train import step_loop
from tensortree.train.analysis.model import ModelAnalysis, analyze_model
from tensortree.train.finite_check import StepResult, StepTotals
from tensortree.train.forward import compute_outputs
from tensortree.train.gradients import compute_gradients, evaluate_batch
from tensortree.train.state import TrainState
from tensortree.train.step import train_step
from tensortree.train.step_config import Hyperparameters, StepConfig
from tensortree.train.step_loop import Carry, JittedStep
from tensortree.tree.leaves import PyTree


@dataclass(frozen=True, eq=False)
class CompiledFunctions:
    """Copies that differ only in `hyperparameters` share `jitted`, and so every compilation."""

    config: StepConfig
    hyperparameters: Hyperparameters = None
    jitted: dict[Any, Any] = field(default_factory=dict)

    def analyze_model(self, state: TrainState, batch: Batch, with_objective: bool) -> ModelAnalysis:
        """Analyze the forward pass for these shapes, or with `with_objective` the objectives."""
        function = self._jit_function(_analyze_model, static_argnums=3)
        analysis: ModelAnalysis = function.eval_shape(self.hyperparameters, state, batch, with_objective)
        return analysis

    def trace_step(self, state: TrainState, batch: Batch, mean_weight: Any, mesh: Mesh | None) -> Any:
        return self._get_step(self.config, self.hyperparameters).trace(state, batch, mean_weight, mesh)

    def forward(self, state: TrainState, batch: Batch, path: str) -> PyTree:
        return self._jit_function(_run_forward, is_nestable=True, static_argnums=3)(
            self.hyperparameters, state, batch, path
        )

    def grad(self, state: TrainState, batch: Batch, phase_index: int) -> tuple[jax.Array, PyTree, PyTree]:
        function = self._jit_function(_compute_grads, is_nestable=True, static_argnums=3)
        loss, grads, model_state = function(self.hyperparameters, state, batch, phase_index)
        return loss, grads, model_state

    def step(
        self, state: TrainState, batch: Batch, mean_weight: Any
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        results = self._jit_function(_run_step, is_nestable=True)(
            self.hyperparameters, state, batch, mean_weight
        )
        state, scores = self.synchronize_results(results, self.config.devices.mesh)
        return state, scores

    def predict_block(self, state: TrainState, *block: Any, mesh: Mesh | None) -> PyTree:
        function = self._jit_function(_predict_block, is_outermost=True, static_argnums=5)
        return function(self.hyperparameters, state, *block, mesh)

    def evaluate_block(self, state: TrainState, *block: Any, mesh: Mesh | None) -> PyTree:
        function = self._jit_function(_evaluate_block, is_outermost=True, static_argnums=5)
        return function(self.hyperparameters, state, *block, mesh)

    def run_steps(
        self,
        state: TrainState,
        totals: StepTotals,
        data: Batch,
        indices: Any,
        start: int,
        stop: int,
        mesh: Mesh | None,
    ) -> Carry:
        """Train on a block's batches from `start` to `stop`, or the first few. `state` is donated."""
        launch, step_count = self._prepare_launch(state, totals, data, indices, mesh)
        index, end = np.int32(start), np.int32(stop)
        if step_count:
            # Placed as the results will be, so that the second launch does not compile again.
            sharding = state.step.sharding if state.step.committed else None
            totals, index, end = jax.tree.map(
                lambda leaf: distributed.put_on_devices(np.asarray(leaf), sharding), (totals, index, end)
            )
        # Each launch continues from the index that the last one left on the device, so the host never waits.
        for _ in range(start, stop, step_count or stop - start):
            results = launch(self.hyperparameters, state, totals, data, indices, index, end, mesh, step_count)
            state, totals, index = self.synchronize_results(results, mesh)
        return state, totals, index  # type: ignore[return-value]

    def lower_steps(
        self, state: TrainState, data: Batch, batch: Batch, mesh: Mesh | None
    ) -> jax.stages.Lowered:
        """Lower what `run_steps` runs, for the block `data` of batches shaped like `batch`."""
        totals = create_totals(self.trace_step(state, batch, None, mesh).out_info[1])
        launch, step_count = self._prepare_launch(state, totals, data, None, mesh)
        arguments = state, totals, data, None, np.int32(0), np.int32(1), mesh, step_count
        lowered: jax.stages.Lowered = launch.lower(self.hyperparameters, *arguments)
        return lowered

    def synchronize_results[T](self, results: T, mesh: Mesh | None) -> T:
        """Wait on a CPU mesh, whose devices share a thread pool in which overlapping collectives deadlock."""
        if mesh and self.config.backend.is_cpu:
            jax.block_until_ready(results)
        return results

    def _prepare_launch(
        self, state: TrainState, totals: StepTotals, data: Batch, indices: Any, mesh: Mesh | None
    ) -> tuple[Any, int | None]:
        """Return the jitted loop, and the number of steps in a launch if that must be static."""
        launch = self._jit_function(
            step_loop.run_steps, is_outermost=True, takes_step=True, static_argnums=(7, 8), donate_argnums=1
        )
        if not self.config.backend.needs_static_control_flow:
            return launch, None
        plan = self._jit_function(step_loop.plan_launch, takes_step=True, static_argnums=5)
        return launch, plan.eval_shape(
            self.hyperparameters, state, totals.mean_weight, data, indices, mesh
        ).step_count

    def _get_step(self, config: StepConfig, hyperparameters: Hyperparameters) -> JittedStep:
        return JittedStep(config, self._jit_function(train_step, static_argnums=6), hyperparameters)

    def _jit_function(
        self,
        function: Callable[..., Any],
        *,
        is_outermost: bool = False,
        is_nestable: bool = False,
        takes_step: bool = False,
        **options: Any,
    ) -> Any:
        """Return `function` jitted, with the hyperparameters in place of its first argument.

        That argument is the bound config, or with `takes_step` a `JittedStep`. Compiler options apply to a
        function that `is_outermost`, and to one that `is_nestable` whenever it is called outside a trace.
        """
        if function in self.jitted:
            return self.jitted[function]

        def call_bound(hyperparameters: Hyperparameters, *arguments: Any) -> Any:
            config = self.config.bind_hyperparameters(hyperparameters)
            return function(self._get_step(config, hyperparameters) if takes_step else config, *arguments)

        call_bound.__name__ = function.__name__
        is_small_model = not self.config.model.traits.prefers_data_parallelism
        compiler_options = self.config.backend.get_compiler_options(is_small_model)
        if is_nestable:
            return self.jitted.setdefault(function, jit_with_options(call_bound, compiler_options, **options))
        options |= {"compiler_options": compiler_options} if is_outermost else {}
        return self.jitted.setdefault(function, jax.jit(call_bound, **options))


def create_totals(shapes: StepResult) -> StepTotals:
    """Return zero totals for steps whose results have `shapes`."""
    size = sum(leaf.size for leaf in jax.tree.leaves(shapes.statistics))
    norms = shapes.squared_norms
    return StepTotals(
        np.zeros(size, jax.dtypes.canonicalize_dtype(float)), np.zeros(norms.shape, norms.dtype)
    )


def _analyze_model(
    config: StepConfig, state: TrainState, batch: Batch, with_objective: bool
) -> ModelAnalysis:
    def evaluate_one_batch(state: TrainState, batch: Batch) -> PyTree:
        return evaluate_batch(config, state, batch, None, 0, None)

    forward = evaluate_one_batch if with_objective else functools.partial(compute_outputs, config)
    return analyze_model(forward, state, batch, config.backend)


def _run_forward(config: StepConfig, state: TrainState, batch: Batch, path: str) -> PyTree:
    outputs = compute_outputs(config, state, batch, mesh=config.devices.mesh, path=path)
    return config.devices.constrain_replicated(outputs if path else config.postprocess(outputs))


def _compute_grads(
    config: StepConfig, state: TrainState, batch: Batch, phase_index: int
) -> tuple[jax.Array, PyTree, PyTree]:
    config.require_matching_optimizer_state(state)
    grads, result = compute_gradients(config, config.phases[phase_index], state, batch, config.devices.mesh)
    return result.statistics["loss"].compute_mean(), grads, result.model_state


def _run_step(
    config: StepConfig, state: TrainState, batch: Batch, mean_weight: Any
) -> tuple[TrainState, PyTree]:
    state, result = train_step(config, state, batch, mean_weight, mesh=config.devices.mesh)
    scores = config.metrics.compute_values(result.statistics, {})
    return state, scores | {"skipped": ~jnp.isfinite(result.squared_norms).all()}


def _predict_block(
    config: StepConfig,
    state: TrainState,
    block: Batch,
    is_valid_row: jax.Array,
    first_index: Any,
    mesh: Mesh | None,
) -> PyTree:
    def predict_batch(index: Any) -> PyTree:
        return config.postprocess(
            compute_outputs(config, state, take_rows(block, index), first_index + index, mesh)
        )

    return config.devices.constrain_replicated(_map_batches(predict_batch, is_valid_row))


def _evaluate_block(
    config: StepConfig,
    state: TrainState,
    block: Batch,
    is_valid_row: jax.Array,
    first_index: Any,
    mesh: Mesh | None,
) -> PyTree:
    def evaluate_one_batch(index: Any) -> PyTree:
        row_mask = is_valid_row[index] if config.pads_evaluation_batches else None
        return evaluate_batch(config, state, take_rows(block, index), row_mask, first_index + index, mesh)

    return config.devices.constrain_replicated(_map_batches(evaluate_one_batch, is_valid_row))


def _map_batches(function: Callable[[Any], PyTree], is_valid_row: jax.Array) -> PyTree:
    """Stack `function(index)` over a block's batches. The last ones, if they have no real row, give zeros."""
    if len(is_valid_row) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(0))
    traced_once = jax.jit(function, inline=True)

    def store_result(index: jax.Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda stack, leaf: stack.at[index].set(leaf), results, traced_once(index))

    batch_count = is_valid_row.any(1).sum()
    shapes = traced_once.eval_shape(batch_count)
    zeros = jax.tree.map(lambda leaf: jnp.zeros((len(is_valid_row), *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(jnp.zeros_like(batch_count), batch_count, store_result, zeros)
