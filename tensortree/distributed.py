"""Multi-process initialization, collectives and array transfers. A single process never communicates."""

import os
import re
import sys
import warnings
import zlib
from collections.abc import Mapping
from types import TracebackType
from typing import TypeGuard

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding
from jax.typing import ArrayLike

from tensortree import slurm
from tensortree.errors import TensortreeError

HEARTBEAT_TIMEOUT_SECONDS = 30  # if one process sends no heartbeat for this long, the others exit


def initialize_distributed(
    coordinator: str | None, processes: int | None, process_id: int | None, use_slurm: bool
) -> None:
    """Connect this process to the `coordinator`, and make an uncaught exception abort the process."""
    local_device_ids = None
    if use_slurm:
        slurm.list_hosts()  # raises outside a job step
        coordinator, local_device_ids = coordinator or slurm.get_coordinator(), slurm.select_local_devices()
        processes = slurm.get_task_count() if processes is None else processes
        process_id = slurm.get_task_id() if process_id is None else process_id
    if not coordinator or not re.fullmatch(r".+:\d+", coordinator):
        raise TensortreeError(f"coordinator: expected process 0's host:port, found {coordinator!r}")
    if process_id is None or not 0 <= process_id < (processes or 0):
        raise TensortreeError(
            f"expected 0 <= process_id < processes, found process_id={process_id} and processes={processes}"
        )
    coordinator, bind_address = _resolve_addresses(coordinator, use_slurm)
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=local_device_ids,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,  # the default binds every interface
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
    )
    previous_excepthook = sys.excepthook

    def report_and_abort(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if re.search("Connection (closed|reset)", str(error)) and "Gloo" in str(error):
            print("error: another process has exited; see its output, then resume the run.", file=sys.stderr)
        else:
            previous_excepthook(error_type, error, traceback)
        abort_distributed_process()

    sys.excepthook = report_and_abort


def _resolve_addresses(coordinator: str, use_slurm: bool) -> tuple[str, str]:
    """Return the address that this process connects to, and the address that process 0 binds."""
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if bind_address:
        return coordinator, bind_address
    if use_slurm:
        return slurm.resolve_addresses(coordinator)
    if slurm.is_loopback_alias(host := coordinator.rpartition(":")[0]):
        warnings.warn(
            f"coordinator: {host} resolves to a loopback address, which other hosts cannot reach. "
            "For several hosts, pass the IP address of process 0.",
            stacklevel=1,
        )
    return coordinator, coordinator


def abort_distributed_process() -> None:
    """Exit a failed process of a multi-process run immediately; a normal exit would deadlock."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def is_single_process() -> bool:
    return int(jax.process_count()) == 1


def is_primary_process() -> bool:
    """Return whether this is process 0, which writes files and messages."""
    return jax.process_index() == 0


def allgather_integers(*numbers: int) -> np.ndarray:
    """Return one row of `numbers` per process. This collective blocks until every process calls it."""
    local_row = np.array([number % 2**31 for number in numbers], np.int32)
    return (
        local_row[None] if is_single_process() else np.asarray(multihost_utils.process_allgather(local_row))
    )


def require_equal_across_processes(named_values: Mapping[str, object]) -> None:
    """Raise `TensortreeError` if any of `named_values` differs between processes."""
    if is_single_process():
        return
    # The names are compared first, because the second allgather needs the same count in every process.
    for names in [["settings"], list(named_values)]:
        values = [list(named_values)] if names == ["settings"] else named_values.values()
        checksums = allgather_integers(*(zlib.crc32(repr(value).encode()) for value in values))
        if differing_names := [
            name for name, column in zip(names, checksums.T, strict=True) if len(set(column)) > 1
        ]:
            raise TensortreeError(
                f"the processes must have equal settings, but differ in: {', '.join(differing_names)}"
            )


def wait_at_barrier() -> None:
    allgather_integers(0)


def _is_concrete_array(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_global(leaf: object) -> bool:
    """Return whether `leaf` is an array with shards on devices of other processes."""
    return _is_concrete_array(leaf) and not leaf.is_fully_addressable


def is_sharded(leaf: object) -> bool:
    """Return whether `leaf` is an array that is not fully replicated."""
    return _is_concrete_array(leaf) and not leaf.is_fully_replicated


def get_global_sharding(leaf: jax.Array) -> Sharding | None:
    """Return the `device` argument with which `jax.device_put` preserves the placement of `leaf`."""
    return leaf.sharding if is_global(leaf) else None


def gather_to_host(leaf: ArrayLike) -> np.ndarray:
    """Return `leaf` as one NumPy array. If it is sharded across processes, each must call this."""
    if not isinstance(leaf, jax.Array) or not is_sharded(leaf):
        return np.asarray(leaf)
    if is_global(leaf):
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    # np.asarray would cache its result in `leaf`, and so keep the entire state in host memory.
    host_array = np.empty(leaf.shape, leaf.dtype)
    for shard in leaf.addressable_shards:
        host_array[shard.index] = fetch_without_caching(shard.data)
    return host_array


def find_cpu_device() -> jax.Device | None:
    """Return a local CPU device, or None if `JAX_PLATFORMS` excludes the CPU backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def fetch_without_caching(array: jax.Array) -> np.ndarray:
    """Return a single-device `array` on the host, through a temporary JAX array that holds the cache."""
    if cpu_device := find_cpu_device():
        return np.asarray(jax.device_put(array, cpu_device))
    return np.asarray(jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array]))


def put_on_devices(array: np.ndarray, placement: jax.Device | Sharding | None) -> jax.Array:
    """Transfer `array`, which every process holds, to `placement`. The result may alias `array`."""
    if isinstance(placement, Sharding) and not placement.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, placement, lambda index: array[index])
    device_array: jax.Array = jax.device_put(array, placement)
    return device_array
