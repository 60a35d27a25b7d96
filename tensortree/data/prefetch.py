"""Prefetching from an iterator on a background thread."""

import queue
import threading
from collections.abc import Generator, Iterator


def prefetch_items[T](items: Iterator[T], buffer_size: int = 2) -> Generator[T, None, None]:
    """Yield `items`, producing up to `buffer_size` in advance. Exceptions are re-raised in order."""
    results: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    free_slots = threading.Semaphore(buffer_size)
    cancelled = threading.Event()

    def produce_items() -> None:
        try:
            while free_slots.acquire() and not cancelled.is_set():
                results.put((next(items),))
        except BaseException as error:
            results.put(error)

    # A daemon thread, because a blocked source must not prevent the process from exiting.
    threading.Thread(target=produce_items, name="tensortree-prefetch", daemon=True).start()
    try:
        while True:
            result = results.get()
            if isinstance(result, StopIteration):
                return
            if isinstance(result, BaseException):
                raise result
            free_slots.release()
            yield result[0]
    finally:
        cancelled.set()
        free_slots.release()
