"""Running compiled calls on the live training state."""

import itertools
import time
from typing import Any

import jax
import numpy as np

from tensortree import distributed
from tensortree.backend import release_free_memory
from tensortree.errors import DivergenceError
from tensortree.train.blocks import Block
from tensortree.train.compilation import CompiledFunctions, create_totals
from tensortree.train.finite_check import MAX_CONSECUTIVE_SKIPS, StepResult, collect_checked_values
from tensortree.train.input_pipeline import InputPipeline, create_mean_weight
from tensortree.train.loop_state import LoopState
from tensortree.train.state import TrainState
from tensortree.tree import all_finite, flatten, has_nan, to_device
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import format_path

# Each call allocates its scratch memory, about 15 ms for 50 MB, but Ctrl-C waits for the running call.
# The length of a call has no effect on results.
TARGET_CALL_SECONDS = 1.0
LONG_COMPILATION_SECONDS = 0.5


class StepRunner:
    """Owns a copy of the state, which each call donates, and keeps the totals in `loop_state`."""

    def __init__(
        self,
        functions: CompiledFunctions,
        state: TrainState,
        loop_state: LoopState,
        pipeline: InputPipeline,
        initial_params: PyTree,
    ) -> None:
        self.functions, self.config, self.loop_state = functions, functions.config, loop_state
        self.initial_mean_weight = pipeline.initial_mean_weight
        traced = functions.trace_step(state, pipeline.batch_shapes, self.initial_mean_weight, pipeline.mesh)
        self.result_shapes: StepResult = traced.out_info[1]
        self.zero_totals = create_totals(self.result_shapes)
        names = sorted(self.result_shapes.statistics)  # the order in which they are raveled
        self.statistic_slices = dict(
            zip(names, _get_slices([self.result_shapes.statistics[name] for name in names]), strict=True)
        )
        self.leaf_slices = _get_slices(jax.tree.leaves(self.result_shapes.statistics))
        self.live_state, self.step, self.mesh = to_device(state), int(state.step), self.config.devices.mesh
        self.initial_params = initial_params  # of the fit; they may hold deliberate infinities
        self.squared_norms = self.zero_totals.squared_norms
        self.steps_per_call, self.has_compiled = 1, False
        #: False while a call that has consumed the state is running, and after it has failed.
        self.has_valid_state = True

    @property
    def has_diverged(self) -> bool:
        return self.loop_state.consecutive_skips >= MAX_CONSECUTIVE_SKIPS

    def get_state(self) -> TrainState:
        """Return the current state on the trainer's devices. The next call may invalidate it."""
        devices = self.config.devices
        return self.live_state if self.mesh == devices.mesh else devices.copy_state(self.live_state, None)

    def get_trainable_params(self) -> PyTree:
        return self.config.select_trainable(self.live_state)

    def run_steps(self, block: Block, start: int, max_count: int) -> int:
        """Train on at most `max_count` of the block's batches from `start` on. Return their number."""
        if block.mesh != self.mesh:
            self.live_state, self.mesh = (
                self.config.devices.copy_state(self.live_state, block.mesh),
                block.mesh,
            )
        loop_state, start_time = self.loop_state, time.monotonic()
        is_running_mean = loop_state.mean_weight and self.initial_mean_weight is not None
        totals = self.zero_totals._replace(
            statistics=self._get_raveled_statistics(),
            mean_weight=create_mean_weight(*loop_state.mean_weight or ())
            if is_running_mean
            else self.initial_mean_weight,
            skipped_count=np.int32(loop_state.skipped_count),
            consecutive_skips=np.int32(loop_state.consecutive_skips),
            first_nonfinite_index=np.int32(loop_state.first_nonfinite_index),
        )
        stop, self.has_valid_state = start + min(max_count, self.steps_per_call), False
        try:
            self.live_state, *results = self.functions.run_steps(
                self.live_state, totals, block.data, block.indices, start, stop, self.mesh
            )
        except Exception:  # a call that fails to compile has not consumed the state
            self.has_valid_state = not self.live_state.step.is_deleted()
            raise
        totals, end = jax.device_get(results)
        loop_state.statistics = {
            name: totals.statistics[index_slice] for name, index_slice in self.statistic_slices.items()
        }
        if totals.mean_weight is not None and np.isfinite(totals.mean_weight[1]):
            loop_state.mean_weight = totals.mean_weight.tolist()
        loop_state.skipped_count, loop_state.consecutive_skips = (
            int(totals.skipped_count),
            int(totals.consecutive_skips),
        )
        loop_state.first_nonfinite_index, self.squared_norms = (
            int(totals.first_nonfinite_index),
            totals.squared_norms,
        )
        step_count, seconds = int(end) - start, time.monotonic() - start_time
        self.step, self.has_valid_state = self.step + step_count, True

        # A call limited by `max_count` is slower for each step, so it may only raise the estimate.
        minimum = self.steps_per_call if max_count == 1 and seconds < TARGET_CALL_SECONDS else 1
        self.steps_per_call = max(minimum, int(TARGET_CALL_SECONDS * step_count / seconds))
        if not self.has_compiled and seconds > LONG_COMPILATION_SECONDS:
            release_free_memory()
        self.has_compiled = True
        return step_count

    def compute_scores(self) -> dict[str, float]:
        """Return the loss terms and the metrics over the steps since the last record."""
        leaves, structure = jax.tree.flatten(self.result_shapes.statistics)
        raveled = self._get_raveled_statistics().astype(float)
        parts = zip(self.leaf_slices, leaves, strict=True)
        statistics = jax.tree.unflatten(
            structure, [raveled[index_slice].reshape(leaf.shape) for index_slice, leaf in parts]
        )
        return {
            name: float(value) for name, value in self.config.metrics.compute_values(statistics, {}).items()
        }

    def get_squared_norms(self) -> list[tuple[int, str, str, float]]:
        """Return the phase index, kind, path and squared norm of each checked value of the last step."""
        state = self.live_state
        trees = [
            collect_checked_values(0, self.config.select_trainable(state, phase), state.model_state)
            for phase in self.config.phases
        ]
        pairs = zip(jax.tree.leaves_with_path(trees), self.squared_norms.tolist(), strict=True)
        return [(phase.idx, kind.key, format_path(keys), norm) for ((phase, kind, *keys), _), norm in pairs]

    def require_finite_params(self) -> None:
        """Raise if the optimizer has produced NaN or infinity from finite gradients, before it is saved."""

        def is_finite(leaf: Any) -> bool:
            # On a CPU, NumPy reads a leaf in place and compiles nothing.
            is_on_host = self.config.backend.is_cpu and not distributed.is_sharded(leaf)
            return bool(all_finite(np.asarray(leaf) if is_on_host else leaf))

        for path, leaf in flatten(self.get_trainable_params()).items():
            if leaf is None or is_finite(leaf):
                continue
            if has_nan(leaf) or is_finite(flatten(self.initial_params)[path]):
                raise DivergenceError(
                    f"by step {self.step} the optimizer produced NaN or infinity in the parameter {path}. "
                    "Check its settings.",
                    self.step,
                )

    def create_divergence_error(self) -> DivergenceError:
        _, kind, path, _ = self.get_squared_norms()[self.loop_state.first_nonfinite_index]
        hint = " The float16 maximum is 65,504, and bfloat16 has no such limit."
        return DivergenceError(
            f"training stopped at step {self.step}: {MAX_CONSECUTIVE_SKIPS} consecutive steps were not "
            f"finite, starting with the {kind}{f' of {path}' if path else ''}. Those steps changed nothing. "
            f"Lower the learning rate, clip the gradients or scale the data."
            f"{hint if self.config.scales_loss else ''}",
            self.step,
        )

    def _get_raveled_statistics(self) -> np.ndarray:
        """Return the totals as one array. A metric that was added or changed on resume starts from zero."""
        raveled: np.ndarray = self.zero_totals.statistics.copy()
        for name, index_slice in self.statistic_slices.items():
            if (
                len(stored := self.loop_state.statistics.get(name, ()))
                == index_slice.stop - index_slice.start
            ):
                raveled[index_slice] = stored
        return raveled


def _get_slices(trees: list[PyTree]) -> list[slice]:
    """Return the position of each tree's values in the concatenation of all."""
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in trees]
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
