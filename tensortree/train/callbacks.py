"""Callbacks, and their saved state."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensortree.errors import prefix_errors
from tensortree.objectives.objective import get_function_name
from tensortree.train.host_state import decode_host_state, encode_host_state, has_state_dict
from tensortree.train.interrupts import InterruptHandler
from tensortree.train.loop_state import Record
from tensortree.train.state import TrainState
from tensortree.tree import copy
from tensortree.validation import PositiveInt, validate_arguments

CallbackFunction = Callable[[TrainState, Record], Any]


class Callback:
    """Calls `function(state, record)` every `every` steps. If it returns True, training stops.

    `record` has the step and the training scores since the last record of the history. A plain function
    in `callbacks` is called with each record of the history, validation scores included. A callback that has
    `state_dict()` and `load_state_dict(state)` is saved with each checkpoint.
    """

    @validate_arguments
    def __init__(self, function: CallbackFunction, every: PositiveInt | None = None) -> None:
        self.function, self.every = function, every

    def __call__(self, state: TrainState, record: Record) -> Any:
        return self.function(state, record)


class CallbackRunner:
    """Runs a fit's callbacks, and saves and restores their states."""

    def __init__(self, callbacks: Sequence[CallbackFunction] | CallbackFunction) -> None:
        self.callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        self.intervals: list[int | None] = [getattr(callback, "every", None) for callback in self.callbacks]
        # Keyed by name, so that adding or removing another callback does not mix up the states.
        self.stateful: dict[str, Any] = {}
        name_counts: Counter[str] = Counter()
        for owner in [owner for owner in map(_find_state_owner, self.callbacks) if owner is not None]:
            name_counts[name := get_function_name(owner)] += 1
            self.stateful[f"{name} {name_counts[name]}"] = owner

    def get_states(self) -> dict[str, Any]:
        states = {}
        for name, owner in self.stateful.items():
            with prefix_errors(f"callback {get_function_name(owner)}"):
                states[name] = encode_host_state(owner.state_dict())
        return states

    def load_states(self, states: dict[str, Any]) -> None:
        for name in self.stateful.keys() & states.keys():
            self.stateful[name].load_state_dict(decode_host_state(states[name]))

    def run_callbacks(
        self,
        get_state: Callable[[], TrainState],
        record: Record,
        is_record_step: bool,
        interrupts: InterruptHandler,
    ) -> tuple[bool, BaseException | None]:
        """Run the callbacks that are due. Return whether one requests a stop, and the first exception.

        A checkpoint follows an exception, so callbacks with saved state still run, and are not interrupted.
        """
        due = [
            callback
            for callback, every in zip(self.callbacks, self.intervals, strict=True)
            if (record["step"] % every == 0 if every else is_record_step)
        ]
        if not due:
            return False, None
        snapshot = copy(get_state())  # a callback may keep the state
        should_stop, first_error = False, None
        for callback in due:
            is_stateful = _find_state_owner(callback) is not None
            if first_error and not is_stateful:
                continue
            try:
                with (
                    nullcontext()
                    if is_stateful or interrupts.pending_signal
                    else interrupts.allow_interrupts()
                ):
                    result = callback(snapshot, dict(record))
                should_stop |= result is True or bool(getattr(result, "dtype", None) == np.bool_ and result)
            except BaseException as error:
                first_error = first_error or error
        return should_stop, first_error


def _find_state_owner(callback: object) -> Any:
    """Return the object with a `state_dict`: the callback, its function, or the instance of that method."""
    function = callback.function if isinstance(callback, Callback) else callback
    return next(filter(has_state_dict, [callback, function, getattr(function, "__self__", None)]), None)
