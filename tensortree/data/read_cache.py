"""A scoped cache of file reads, for sweeps that split the same file with several seeds."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import cast

type ReadCache = dict[Hashable, object]

_active_cache: ContextVar[ReadCache | None] = ContextVar("read_cache", default=None)


@contextlib.contextmanager
def use_read_cache(cache: ReadCache) -> Iterator[None]:
    """Store the results of `cache_reads` functions in `cache` within this context."""
    token = _active_cache.set(cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def cache_reads[**P, T](read: Callable[P, T]) -> Callable[P, T]:
    """Memoize `read` by its arguments while a `use_read_cache` context is active."""

    @functools.wraps(read)
    def read_with_cache(*args: P.args, **kwargs: P.kwargs) -> T:
        cache, key = _active_cache.get(), (read, repr((args, kwargs)))
        if cache is None:
            return read(*args, **kwargs)
        if key not in cache:
            cache[key] = read(*args, **kwargs)
        return cast(T, cache[key])

    return read_with_cache
