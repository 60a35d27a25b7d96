"""The static configuration of the training step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.backend import Backend, Kernels, resolve_backend
from tensortree.distributed import is_single_process
from tensortree.errors import TensortreeError
from tensortree.nn import Layer
from tensortree.objectives.metric_set import MetricSet
from tensortree.objectives.supervised import SupervisedObjective
from tensortree.optim.evaluation_params import get_evaluation_params
from tensortree.optim.updating import select_trainable
from tensortree.train.devices import DevicePlacement
from tensortree.train.phases import ResolvedPhase
from tensortree.train.state import TrainState, merge_trees
from tensortree.tree.leaves import PyTree, is_inexact

#: A `jax.tree_util.Partial` that builds an optimizer and a `postprocess` from its traced arguments.
type Hyperparameters = Any


@dataclass(frozen=True, eq=False)
class StepConfig:
    """Everything that the step's functions depend on other than arrays."""

    model: Layer
    phases: tuple[ResolvedPhase, ...]
    metrics: MetricSet
    init_optimizers: Any  # jitted, so that its traces are cached
    preprocess: Callable[[Any], Any]
    postprocess: Callable[[Any], Any]
    accumulate: int
    average: float | None
    devices: DevicePlacement
    dtype: np.dtype | None
    kernels: Kernels
    deterministic: bool

    @functools.cached_property
    def backend(self) -> Backend:
        shards_parameters = bool(self.devices.shard and self.devices.mesh)
        backend = resolve_backend(
            self.devices.devices[0], self.kernels, self.deterministic, shards_parameters
        )
        return replace(backend, mixed_precision=self.dtype in (jnp.bfloat16, jnp.float16))

    @property
    def scales_loss(self) -> bool:
        return self.dtype is not None and self.dtype == jnp.float16

    @property
    def supervised_objective(self) -> SupervisedObjective | None:
        """The objective, if `loss=` built it."""
        phase = self.phases[0]
        return (
            phase.objective if isinstance(phase.objective, SupervisedObjective) and not phase.name else None
        )

    @property
    def pads_evaluation_batches(self) -> bool:
        """Whether a short batch is padded with repeated rows. A user's objective may compare rows."""
        return bool(self.supervised_objective) or not is_single_process()

    def bind_hyperparameters(self, hyperparameters: Hyperparameters) -> "StepConfig":
        """Return this config with the optimizer and the `postprocess` that `hyperparameters()` builds."""
        if hyperparameters is None:
            return self
        optimizer, postprocess = hyperparameters()
        phases = (replace(self.phases[0], optimizer=optimizer),)
        return replace(self, phases=phases, postprocess=postprocess or self.postprocess)

    def get_microbatch_size(self, batch_size: int) -> int:
        return -(-batch_size // self.accumulate)

    def require_divisible(self, batch_size: int) -> None:
        self.devices.require_divisible(batch_size, self.accumulate)

    def select_trainable(self, state: TrainState, phase: ResolvedPhase | None = None) -> PyTree:
        """Return the parameters with None for each leaf that `phase`, or else any phase, never updates."""
        selections = [
            select_trainable(phase.select_params(state.params), phase.get_optimizer_state(state.opt_state))
            for phase in ([phase] if phase else self.phases)
        ]
        return functools.reduce(merge_trees, selections)

    def select_averaged(self, state: TrainState) -> dict[str, PyTree]:
        """Return what a weight average covers, with None for leaves that never change or are not floats."""
        statistics = jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, state.model_state)
        params = get_evaluation_params(self.select_trainable(state), state.opt_state)
        return {"params": params, "model_state": statistics}

    def require_matching_optimizer_state(self, state: TrainState) -> None:
        def get_signature(opt_state: PyTree) -> object:
            return jax.tree.structure(opt_state), [np.shape(leaf) for leaf in jax.tree.leaves(opt_state)]

        if get_signature(state.opt_state) != get_signature(self.init_optimizers.eval_shape(state.params)):
            raise TensortreeError(
                "state.opt_state belongs to another optimizer, or to other parameters. "
                "trainer.reset_optimizer(state) reinitializes it."
            )
