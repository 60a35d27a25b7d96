"""Deferring Ctrl-C and termination signals until the training state is consistent and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensortree import distributed

# A closed terminal sends SIGHUP, and schedulers such as Slurm send SIGUSR1 before a time limit.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")


class TrainingInterrupted(BaseException):
    """Unwinds the training loop, after which the signal itself is delivered."""


class InterruptHandler:
    """Defers the first signal, except inside `allow_interrupts`. A second one acts immediately.

    Several processes must stop at the same step, so they act only on `global_signal`.
    """

    _shared: "InterruptHandler | None" = None

    def __init__(self, for_other_threads: bool = False) -> None:
        """Signals reach only the main thread. `for_other_threads` forwards them to fits in other threads."""
        self.for_other_threads, self.parent = for_other_threads, InterruptHandler._shared
        self.global_signal: int | None = None
        self.pending_signal: int | None = None
        self.is_interruptible = False
        self.previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "InterruptHandler":
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)):
                # A user-installed handler is not replaced.
                if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                    self.previous_handlers[number] = signal.signal(number, self._handle_signal)
        if self.for_other_threads:
            InterruptHandler._shared = self
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._restore_handlers()
        if self.for_other_threads:
            InterruptHandler._shared = None
        if self.pending_signal == signal.SIGINT and error_type in (None, TrainingInterrupted):
            raise KeyboardInterrupt from None
        if self.pending_signal and error_type in (None, TrainingInterrupted):
            signal.raise_signal(self.pending_signal)

    def raise_if_interrupted(self) -> None:
        if self.parent:
            self.parent.raise_if_interrupted()
        if self.global_signal or (self.pending_signal and distributed.is_single_process()):
            self.pending_signal = self.pending_signal or self.global_signal
            raise TrainingInterrupted

    @contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Let a signal interrupt slow work that changes no state: loading, validation and callbacks."""
        try:
            self.is_interruptible = distributed.is_single_process()
            if self.is_interruptible:
                self.raise_if_interrupted()
            yield
        finally:
            self.is_interruptible = False

    def _handle_signal(self, number: int, _: object) -> None:
        self.pending_signal = number
        self._restore_handlers(ignore_sighup=True)
        if self.is_interruptible:
            raise TrainingInterrupted

    def _restore_handlers(self, ignore_sighup: bool = False) -> None:
        for number, handler in self.previous_handlers.items():
            # Both the shell and the kernel send SIGHUP when a terminal closes.
            is_ignored = ignore_sighup and signal.Signals(number).name == "SIGHUP"
            signal.signal(number, signal.SIG_IGN if is_ignored else handler)
