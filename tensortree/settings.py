"""Process-wide JAX settings. Only `configure` applies them; the runner calls it, and no import does."""

import contextlib
import os
from pathlib import Path

import jax

from tensortree.compilation_cache import enable_compilation_cache
from tensortree.distributed import abort_distributed_process, initialize_distributed

__all__ = ["abort_distributed_process", "configure", "disable_async_dispatch", "get_cache_directory"]

MAX_CPU_DEVICES = 8


def configure(
    *,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    slurm: bool = False,
) -> None:
    """Enable the compilation cache and multiple CPU devices. Call this before the first use of JAX.

    Compiled programs are cached in `JAX_COMPILATION_CACHE_DIR` if that is set, and otherwise in `tensortree`
    in the user's cache directory. Up to 8 CPU cores become one JAX device each, unless JAX is already
    initialized or has a configured device count.

    For multi-process training, pass each process the `coordinator` (process 0's `host:port`), the number of
    `processes` and its `process_id`. With `slurm=True`, these are read from the Slurm job.
    """
    if slurm or (coordinator, processes, process_id) != (None, None, None):
        initialize_distributed(coordinator, processes, process_id, slurm)
    is_device_count_unset = jax.config.values["jax_num_cpu_devices"] < 0
    if (
        is_device_count_unset
        and not jax.distributed.is_initialized()
        and "device_count" not in os.environ.get("XLA_FLAGS", "")
    ):
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):  # the device count is fixed once JAX is initialized
            jax.config.update("jax_num_cpu_devices", min(core_count, MAX_CPU_DEVICES))
    try:
        cache_directory = get_cache_directory()
    except RuntimeError:  # a container's user may have no home directory
        cache_directory = None
    enable_compilation_cache(cache_directory)


def disable_async_dispatch() -> None:
    """Disable asynchronous CPU dispatch, which takes a sixth of the run time if all cores are busy."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensortree"
