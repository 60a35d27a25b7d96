"""Learning rate schedules with linear warmup and decay. Any optax schedule can be used instead."""

import optax

from tensortree.errors import TensortreeError
from tensortree.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, validate_arguments


@validate_arguments
def cosine(
    peak: NonNegativeFloat, steps: PositiveInt, warmup_steps: NonNegativeInt = 0, end: NonNegativeFloat = 0.0
) -> optax.Schedule:
    """Return a linear warmup from 0 to `peak` over `warmup_steps`, then cosine decay to `end` at `steps`."""
    decay_factor = optax.cosine_decay_schedule(1.0, _count_decay_steps(steps, warmup_steps))
    return _prepend_warmup(lambda step: end + (peak - end) * decay_factor(step), peak, warmup_steps)


@validate_arguments
def linear(
    peak: NonNegativeFloat, steps: PositiveInt, warmup_steps: NonNegativeInt = 0, end: NonNegativeFloat = 0.0
) -> optax.Schedule:
    """Return a linear warmup from 0 to `peak` over `warmup_steps`, then linear decay to `end` at `steps`."""
    return _prepend_warmup(
        optax.linear_schedule(peak, end, _count_decay_steps(steps, warmup_steps)), peak, warmup_steps
    )


def _count_decay_steps(steps: int, warmup_steps: int) -> int:
    if warmup_steps >= steps:
        raise TensortreeError(f"warmup_steps ({warmup_steps}) must be below the schedule's steps ({steps})")
    return steps - warmup_steps


def _prepend_warmup(decay_schedule: optax.Schedule, peak: float, warmup_steps: int) -> optax.Schedule:
    if not warmup_steps:
        return decay_schedule
    return optax.join_schedules(
        [optax.linear_schedule(0.0, peak, warmup_steps), decay_schedule], [warmup_steps]
    )
