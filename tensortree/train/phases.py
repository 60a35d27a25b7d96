"""The phases of a training step: each is an objective, an optimizer and the parameters that it updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensortree import optim
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.objectives.losses import LossFunction
from tensortree.objectives.objective import FunctionObjective, Objective
from tensortree.objectives.supervised import SupervisedObjective
from tensortree.optim.optimizers import Optimizer, require_optimizer
from tensortree.tree import flatten, select
from tensortree.tree.leaves import PyTree, is_inexact
from tensortree.tree.paths import raise_on_differences
from tensortree.validation import PositiveInt, validate_arguments


class UpdatePhase:
    """One of several optimizers in a training step, as for a GAN.

    `optimizer` minimizes `objective`, a function or the name of a loss, over the parameters that match the
    glob patterns `paths`, at every `every`-th step.
    """

    @validate_arguments
    def __init__(
        self,
        objective: str | Callable[..., Any],
        optimizer: Optimizer,
        paths: str | Sequence[str] = "*",
        *,
        every: PositiveInt = 1,
    ) -> None:
        self.objective, self.optimizer, self.every = objective, optimizer, every
        self.paths = (paths,) if isinstance(paths, str) else tuple(paths)


@dataclass(frozen=True)
class ResolvedPhase:
    """`name` is None for a trainer with one optimizer, whose state is the whole of `opt_state`."""

    name: str | None
    objective: Objective
    optimizer: Optimizer
    paths: tuple[str, ...] = ("*",)
    every: int = 1

    def select_params(self, params: PyTree) -> PyTree:
        """Return `params` with None for each leaf outside this phase."""
        with prefix_errors(f"phase {self.name}"):
            return params if self.name is None else select(params, *self.paths)

    def get_optimizer_state(self, opt_state: PyTree) -> PyTree:
        return opt_state if self.name is None else opt_state[self.name]

    def set_optimizer_state(self, opt_state: PyTree, phase_state: PyTree) -> PyTree:
        return phase_state if self.name is None else opt_state | {self.name: phase_state}


def resolve_phases(
    loss: str | LossFunction | None,
    objective: Callable[..., Any] | None,
    phases: Mapping[str, UpdatePhase] | None,
    optimizer: Optimizer | None,
) -> tuple[ResolvedPhase, ...]:
    """Return the phases that a trainer's arguments describe."""
    arguments = {"loss": loss, "objective": objective, "phases": phases}
    if len(provided_names := [name for name, value in arguments.items() if value is not None]) != 1:
        raise TensortreeError(
            f"expected exactly one of loss, objective and phases, "
            f"found {' and '.join(provided_names) or 'none'}"
        )
    if phases is None:
        resolved: Objective = SupervisedObjective(loss) if loss is not None else FunctionObjective(objective)  # type: ignore[arg-type]
        return (ResolvedPhase(None, resolved, require_optimizer("optimizer", optimizer or optim.adam())),)
    if optimizer is not None:
        raise TensortreeError("with phases, each UpdatePhase has its own optimizer; remove optimizer=")
    is_mapping = isinstance(phases, Mapping) and all(isinstance(name, str) for name in phases)
    if not (is_mapping and phases and all(isinstance(phase, UpdatePhase) for phase in phases.values())):
        raise TensortreeError(f"phases: expected {{name: UpdatePhase(...)}}, found {phases!r:.200}")
    return tuple(_resolve_phase(name, phase) for name, phase in phases.items())


def _resolve_phase(name: str, phase: UpdatePhase) -> ResolvedPhase:
    with prefix_errors(f"phase {name}"):
        source = phase.objective
        objective: Objective = (
            SupervisedObjective(source) if isinstance(source, str) else FunctionObjective(source)
        )
        return ResolvedPhase(
            name, objective, require_optimizer("optimizer", phase.optimizer), phase.paths, phase.every
        )


def init_optimizers(phases: Sequence[ResolvedPhase], params: PyTree) -> PyTree:
    """Return the initial `opt_state`. Every float parameter must belong to a phase."""
    if phases[0].name is None:
        return phases[0].optimizer.init(params)
    selections = [phase.select_params(params) for phase in phases]
    covered = {path for tree in selections for path, leaf in flatten(tree).items() if leaf is not None}
    raise_on_differences(
        "no phase has these parameters in its paths. To freeze them, add them to a phase whose optimizer "
        "gives them optim.frozen() through optim.per_path",
        [path for path, leaf in flatten(params).items() if is_inexact(leaf) and path not in covered],
    )
    return {phase.name: phase.optimizer.init(tree) for phase, tree in zip(phases, selections, strict=True)}
