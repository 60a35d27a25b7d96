"""Detecting an edited model, loss or optimizer on resume.

A fit stores the norms of its first step's loss, gradients and batch statistics. A resumed fit repeats that
step with the same compiled function and compares within a tolerance, so a library upgrade or a refactoring
is not reported as a change.
"""

import contextlib
import dataclasses
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from tensortree import optim
from tensortree.data.batches import compute_checksum
from tensortree.errors import TensortreeError
from tensortree.jaxprs import iterate_equations
from tensortree.objectives.objective import FunctionObjective
from tensortree.train.checkpoint_manager import Checkpoints
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.initialization import init_state
from tensortree.train.input_pipeline import InputPipeline
from tensortree.train.loop_state import FitRange, LoopState
from tensortree.train.state import TrainState, get_injected_hyperparameters
from tensortree.train.step_config import StepConfig
from tensortree.train.step_runner import StepRunner
from tensortree.tree.leaves import PyTree, get_shapes

FLOAT32_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 3e-2
SCHEDULED_OBJECTIVE_STEP = 1001
SIGNATURE_VERSION = 1  # increment it with any change to the operations of `optim`


def summarize_first_step(runner: StepRunner) -> dict[str, Any]:
    """Return the results of the one step that `runner` has run, with the settings that they depend on."""
    config = runner.config
    return {
        "norms": [math.sqrt(norm) for *_, norm in runner.get_squared_norms()],
        "accumulate": config.accumulate,
        "is_low_precision": config.backend.mixed_precision or not config.backend.is_cpu,  # GPUs use TF32
    }


def has_scheduled_objective(config: StepConfig) -> bool:
    """Return whether an objective names `step`, so that a term may have weight 0 at first."""
    return any(
        isinstance(phase.objective, FunctionObjective) and phase.objective.uses_step
        for phase in config.phases
    )


def run_first_step(
    functions: CompiledFunctions, state: TrainState, fit_range: FitRange, pipeline: InputPipeline
) -> StepRunner:
    """Run the fit's first step on a copy of `state`. A scheduled objective runs as at a later step."""
    if has_scheduled_objective(functions.config):
        state = state.replace(step=state.step + SCHEDULED_OBJECTIVE_STEP)
    runner = StepRunner(functions, state, LoopState(fit_range, {}), pipeline, state.params)
    runner.run_steps(pipeline.create_first_block(fit_range), 0, 1)
    return runner


def compute_optimizer_signature(config: StepConfig, state: TrainState) -> dict[str, str]:
    """Return a checksum of the optimizers' constants, and the versions that traced them."""

    def apply_all_optimizers(params: PyTree, opt_state: PyTree) -> PyTree:
        def compute_value(params: PyTree) -> jax.Array:
            return jnp.zeros(())

        selections = [
            (phase.select_params(params), phase.get_optimizer_state(opt_state)) for phase in config.phases
        ]
        return [
            optim.update(
                phase.optimizer, selected, selected, phase_state, value=jnp.zeros(()), value_fn=compute_value
            )
            for phase, (selected, phase_state) in zip(config.phases, selections, strict=True)
        ]

    equations = iterate_equations(
        jax.make_jaxpr(apply_all_optimizers)(*get_shapes((state.params, state.opt_state)))
    )
    literals = (
        operand for equation in equations for operand in equation.invars if isinstance(operand, core.Literal)
    )
    constants = [np.asarray(value).tolist() for value in get_injected_hyperparameters(state).values()]
    constants += [np.asarray(literal.val).tolist() for literal in literals]
    constants += [config.average, *(phase.every for phase in config.phases)]
    versions = f"signature {SIGNATURE_VERSION}, jax {jax.__version__}, optax {optax.__version__}"
    return {"checksum": f"{zlib.crc32(repr(constants).encode()):08x}", "versions": versions}


def require_same_training_setup(
    functions: CompiledFunctions,
    initial_state: TrainState,
    initial: LoopState,
    stored: LoopState,
    pipeline: InputPipeline,
    options: Checkpoints,
    is_complete: bool,
) -> None:
    """Raise if the fit `initial` would have trained differently from the `stored` one that it resumes."""

    def raise_unless_allowed(kind: str, change: str) -> None:
        if kind not in options.allow_changes:
            raise TensortreeError(
                f"{options.directory} contains a {'finished ' if is_complete else ''}run {change}. Undo the "
                f'change, choose another directory, or pass Checkpoints(directory, allow_changes=["{kind}"]).'
            )

    old, new = stored.optimizer_signature, initial.optimizer_signature
    if is_complete and old and new and old["versions"] == new["versions"] and old != new:
        raise_unless_allowed("optimizer", "with another optimizer or learning rate")
    has_same_params = stored.initial_checksum == initial.initial_checksum
    if int(initial_state.step) != stored.fit_range.start:  # the script loaded a checkpoint itself
        recreated = _recreate_initial_state(functions.config, initial_state, stored, pipeline)
        if recreated is None:
            return
        initial_state, has_same_params = recreated, True
    if not stored.first_step:
        if is_complete and not has_same_params:
            raise_unless_allowed("initial_state", "from other initial parameters")
        return
    kind = "model" if has_same_params else "initial_state"
    if kind in options.allow_changes or ("data" in options.allow_changes and stored.pipeline_state):
        stored.first_step = None  # it no longer describes the run
        return
    if (accumulate := stored.first_step["accumulate"]) != functions.config.accumulate:
        config = dataclasses.replace(functions.config, accumulate=accumulate)  # it changes dropout's keys
        functions = CompiledFunctions(config, functions.hyperparameters)
    runner = run_first_step(functions, initial_state, stored.fit_range, pipeline)
    first_step = summarize_first_step(runner)
    # Later phases see the first one's update, which another learning rate changes.
    names = [
        f"the {kind}{f' norm of {path}' if path else ''}"
        for index, kind, path, _ in runner.get_squared_norms()
        if not index or (new and old == new)
    ]
    if difference := _compare_first_steps(stored.first_step, first_step, names):
        change = (
            "with another model, preprocess or loss" if has_same_params else "from other initial parameters"
        )
        raise_unless_allowed(kind, f"{change}: at its first step, {difference}")
    if old != new:
        stored.first_step = first_step


def _compare_first_steps(old: dict[str, Any], new: dict[str, Any], names: list[str]) -> str | None:
    """Describe a difference beyond rounding among the norms that have `names`, or return None."""
    is_low_precision = old["is_low_precision"] or new["is_low_precision"]
    tolerance = LOW_PRECISION_TOLERANCE if is_low_precision else FLOAT32_TOLERANCE
    if len(old["norms"]) != len(new["norms"]):
        return f"it had {len(old['norms'])} gradients and statistics, now {len(new['norms'])}"
    before, after = (np.array(step["norms"][: len(names)], float) for step in (old, new))
    # A gradient that is analytically zero consists of rounding error, and a loss may be a small difference.
    floor = 0.1 * np.linalg.norm(np.nan_to_num(before[np.char.startswith(names, "the gradient")], posinf=0))
    with np.errstate(invalid="ignore"):  # an overflow in float16 compares as equal
        differs = abs(before - after) > tolerance * (np.maximum(before, after) + floor)
    if not differs.any():
        return None
    index = np.flatnonzero(differs)[-1]  # the loss is last
    return f"{names[index]} was {before[index]:.5g}, now {after[index]:.5g}"


def _recreate_initial_state(
    config: StepConfig, state: TrainState, stored: LoopState, pipeline: InputPipeline
) -> TrainState | None:
    """Return `Trainer.init`'s state for the run's seed, if the stored fit began from it."""
    if stored.fit_range.start == 0 and stored.first_step:
        x = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), pipeline.batch_shapes.x)
        with contextlib.suppress(TensortreeError, TypeError, KeyError):  # an objective may build other inputs
            recreated = init_state(config, x, int(np.asarray(state.key)[1]))
            return recreated if compute_checksum(recreated.params) == stored.initial_checksum else None
    return None
