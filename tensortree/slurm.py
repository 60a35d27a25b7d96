"""The addresses and GPUs of a task in a Slurm job step, from its environment variables."""

import ipaddress
import math
import os
import re
import socket
import warnings
from collections.abc import Iterator

from tensortree.errors import TensortreeError

_VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def list_hosts() -> list[str]:
    """Return the host names of the job step. Task 0 runs on the first."""
    if not (node_list := os.environ.get("SLURM_STEP_NODELIST")):
        raise TensortreeError(
            "slurm=True, but this is no Slurm job step (SLURM_STEP_NODELIST is unset): "
            "start the command with srun"
        )
    patterns = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list)
    return [host for pattern in patterns for host in _expand_ranges(pattern)]


def get_task_count() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or 1)


def get_task_id() -> int:
    return int(os.environ.get("SLURM_PROCID", 0))


def get_coordinator() -> str:
    """Return the `host:port` of task 0. The default port is JAX's, which depends on the job id."""
    port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(os.environ.get("SLURM_JOB_ID", 0)) % 4096
    return os.environ.get("JAX_COORDINATOR_ADDRESS") or f"{list_hosts()[0]}:{port}"


def resolve_addresses(coordinator: str) -> tuple[str, str]:
    """Return the address that this task connects to, and the address that task 0 binds.

    Some hosts files map a node's own name to a loopback address, which other nodes cannot reach. The tasks
    on that node then use the address of the interface that routes to the next node.
    """
    (host, _, port), hosts = coordinator.rpartition(":"), list_hosts()
    if len(hosts) == 1 or not is_loopback_alias(host):
        return coordinator, coordinator
    if local_address := _find_source_address(hosts[1], int(port)):
        return f"{local_address}:{port}", f"{local_address}:{port}"
    warnings.warn(
        f"{host} resolves to a loopback address, and there is no route to {hosts[1]}, so the coordinator "
        "binds every interface. To bind one, pass its IP address as the coordinator.",
        stacklevel=1,
    )
    return coordinator, f"[::]:{port}"


def is_loopback_alias(host: str) -> bool:
    """Return whether `host` resolves only to loopback addresses, although it is no explicit name of one."""
    if host == "localhost" or re.fullmatch(r"[0-9.]+|\[.*\]", host):
        return False
    try:
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def select_local_devices() -> list[int] | None:
    """Return this task's indices into its visible GPUs, or None for JAX's default, which is all of them."""
    task_count, local_id = _count_local_tasks(), int(os.environ.get("SLURM_LOCALID", 0))
    if task_count == 1 or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible_devices = next(filter(None, map(os.environ.get, _VISIBLE_DEVICE_VARIABLES)), None)
    if not visible_devices:
        return [local_id]
    visible_count, requested_count = len(visible_devices.split(",")), _count_requested_gpus()
    if visible_count == requested_count:  # Slurm has bound these GPUs to this task alone
        return list(range(visible_count))
    count = requested_count or max(visible_count // task_count, 1)
    return sorted({(local_id * count + index) % visible_count for index in range(count)})


def _count_requested_gpus() -> int:
    """Return the value of `--gpus-per-task`, which may name a GPU type (`a100:2`), or 0 if it is unset."""
    request = os.environ.get("SLURM_GPUS_PER_TASK") or ",".join(
        re.findall(r"gpu[:=][^,]+", os.environ.get("SLURM_TRES_PER_TASK", ""))
    )
    return sum(map(int, re.findall(r"(?:^|[:=])(\d+)(?=,|$)", request)))


def _count_local_tasks() -> int:
    """Return the number of tasks on this node. Slurm writes 2, 2, 2 and 1 tasks as `2(x3),1`."""
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = [
        int(count)
        for count, repeat_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
        for _ in range(int(repeat_count or 1))
    ]
    node_id = int(os.environ.get("SLURM_NODEID", 0))
    count = counts[node_id] if node_id < len(counts) else math.ceil(get_task_count() / len(list_hosts()))
    return max(count, int(os.environ.get("SLURM_LOCALID", 0)) + 1)


def _expand_ranges(pattern: str) -> Iterator[str]:
    """Yield `gpu07`, `gpu09` and `gpu10` for `gpu[07,09-10]`."""
    if not (match := re.fullmatch(r"([^\[]*)\[([0-9,-]+)\](.*)", pattern)):
        yield pattern
        return
    prefix, ranges, suffix = match.groups()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        for number in range(int(first), int(last or first) + 1):
            yield from _expand_ranges(f"{prefix}{number:0{len(first)}d}{suffix}")


def _find_source_address(peer_host: str, port: int) -> str | None:
    """Return the local address that routes to `peer_host`. Connecting a UDP socket sends no packet."""
    try:
        family, _, _, _, peer_address = socket.getaddrinfo(peer_host, port)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(peer_address)
            address = ipaddress.ip_address(probe.getsockname()[0])
    except OSError:
        return None
    return None if address.is_loopback else f"[{address}]" if address.version == 6 else str(address)
