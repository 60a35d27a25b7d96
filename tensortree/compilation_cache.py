"""JAX's persistent compilation cache, with a bounded size and with failures that never stop a program."""

import math
import os
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 2**30
MAX_ENTRY_COUNT = 10_000
EVICTION_INTERVAL_SECONDS = 60
_ERROR_PATTERN = r"Error (reading|writing) persistent compilation cache entry for '([^']*)'"


def enable_compilation_cache(default_directory: Path | None) -> None:
    """Cache every compiled program, in `default_directory` unless JAX already has a cache directory."""
    if _get_directory() is None and default_directory:
        # jax_compilation_cache_max_size stays unset: with it, JAX locks and scans the directory per write.
        jax.config.update("jax_compilation_cache_dir", str(default_directory))
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache
        jax.monitoring.register_event_listener(_EvictionListener(default_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("always", _ERROR_PATTERN)  # under `-W error`, it would abort the compilation
    if not isinstance(warnings.showwarning, _CacheErrorHandler):
        warnings.showwarning = _CacheErrorHandler()


def evict_entries(directory: Path) -> None:
    """Delete the least recently used entries in excess of `MAX_BYTES` and `MAX_ENTRY_COUNT`."""
    entries = []
    with suppress(OSError), os.scandir(directory) as files:
        for file in files:
            with suppress(OSError):  # another process can evict concurrently
                if file.name.endswith("-cache"):
                    stat = file.stat()
                    entries.append((max(stat.st_atime, stat.st_mtime), stat.st_size, file.path))
    total_bytes = 0
    for index, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        total_bytes += size
        if total_bytes > MAX_BYTES or index >= MAX_ENTRY_COUNT:
            with suppress(OSError):
                Path(path).unlink()
                Path(f"{path.removesuffix('-cache')}-atime").unlink()  # exists under JAX's size limit


def _get_directory() -> str | None:
    directory: str | None = jax.config.values["jax_compilation_cache_dir"]
    return directory


class _EvictionListener:
    """A JAX event listener that evicts before the first write to the cache, and then once per interval."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.next_eviction_time = directory, -math.inf

    def __call__(self, event: str, **_: object) -> None:
        if event == "/jax/compilation_cache/cache_misses" and time.monotonic() >= self.next_eviction_time:
            self.next_eviction_time = time.monotonic() + EVICTION_INTERVAL_SECONDS
            evict_entries(self.directory)


class _CacheErrorHandler:
    """A warning handler that deletes corrupt entries, and reports an unusable cache only once."""

    def __init__(self) -> None:
        self.show_warning, self.has_reported = warnings.showwarning, False

    def __call__(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := re.match(_ERROR_PATTERN, str(message)):
            operation, program_name = match.groups()
            if operation == "reading" and _delete_entries(program_name):
                return
            if operation == "writing" and re.search(r"\[(Errno|WinError) \d+\]", str(message)):
                jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # stops all writes
            if self.has_reported:
                return
            self.has_reported = True
            message = UserWarning(
                f"continuing without the compilation cache in {_get_directory()}. To use a cache, set "
                f"JAX_COMPILATION_CACHE_DIR to a writable directory with free space. {message}"
            )
        self.show_warning(message, *args, **kwargs)


def _delete_entries(program_name: str) -> bool:
    """Delete the entries of a program, because JAX never overwrites one. Return whether that succeeded."""
    if not (directory := _get_directory()):
        return False
    try:
        for file in Path(directory).iterdir():
            if file.name.startswith(f"{program_name}-"):
                file.unlink(missing_ok=True)
    except OSError:
        return False
    return True
