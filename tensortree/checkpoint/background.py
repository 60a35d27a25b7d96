"""Asynchronous saving of a host snapshot on a background thread."""

import sys
import threading
import weakref
from collections.abc import Callable

import jax

from tensortree.tree import to_host
from tensortree.tree.leaves import PyTree


class PendingSave:
    """A handle to an asynchronous save. The process does not exit before the save finishes."""

    _latest_thread: threading.Thread | None = None
    _start_lock = threading.Lock()

    def __init__(self, write: Callable[[PyTree], None], tree: PyTree) -> None:
        errors: list[BaseException] = []

        def write_snapshot(snapshot: PyTree) -> None:
            try:
                write(snapshot)
            except BaseException as error:
                errors.append(error)

        self._errors = errors
        with self._start_lock:
            self.wait_for_latest()  # keeps one snapshot in memory at a time, and commits saves in order
            self._thread = threading.Thread(
                target=write_snapshot, args=(_take_snapshot(tree),), name="tensortree-save"
            )
            self._thread.start()
            PendingSave._latest_thread = self._thread
        weakref.finalize(self, _report_unhandled_error, self._thread, errors)

    @classmethod
    def wait_for_latest(cls) -> None:
        if cls._latest_thread:
            cls._latest_thread.join()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Block until the checkpoint is committed, or raise the exception that the save raised."""
        self._thread.join()
        if self._errors:
            raise self._errors.pop()


def _take_snapshot(tree: PyTree) -> PyTree:
    """Copy the arrays of `tree` to the host. Python scalars are immutable and keep their types."""
    leaves, structure = jax.tree.flatten(tree)
    copies = to_host([leaf if hasattr(leaf, "shape") else None for leaf in leaves])
    return jax.tree.unflatten(
        structure,
        [leaf if host_copy is None else host_copy for leaf, host_copy in zip(leaves, copies, strict=True)],
    )


def _report_unhandled_error(thread: threading.Thread, errors: list[BaseException]) -> None:
    """Print the exception of a save that was never awaited to standard error."""

    def join_and_raise() -> None:
        thread.join()
        if errors:
            raise errors.pop()

    join_and_raise() if sys.is_finalizing() or not thread.is_alive() else threading.Thread(
        target=join_and_raise
    ).start()
