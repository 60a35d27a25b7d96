"""The compilation cache, and Slurm against mocks of the resolver, of sockets and of JAX's coordinator."""

import errno
import os
import resource
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tensortree import TensortreeError, compilation_cache, settings, slurm


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Return the default cache directory, and restore JAX's settings after the test."""
    names = ["jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"]
    values = {name: jax.config.values[name] for name in names}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    with mock.patch.object(
        jax.monitoring, "register_event_listener", wraps=jax.monitoring.register_event_listener
    ) as register:
        yield tmp_path / "tensortree"
    for call in register.call_args_list:
        jax.monitoring.unregister_event_listener(*call.args)
    for name, value in values.items():
        jax.config.update(name, value)
    reset_cache()


def compile_programs(*factors):
    """Call `configure` under `-W error`, run one program per factor, and return the displayed warnings."""
    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.showwarning = lambda message, *_: messages.append(str(message))
        settings.configure()
        for factor in factors:
            assert jax.jit(lambda x, factor=factor: x * factor)(np.float32(2)).item() == 2 * factor
    return messages


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRY_COUNT", 3), ("MAX_BYTES", 35)])
def test_cache_evicts_oldest_entries_once_per_interval(cache_directory, monkeypatch, limit, value):
    (cache_directory / "images").mkdir(parents=True)
    for index in range(6):
        (cache_directory / f"old{index}-cache").write_bytes(bytes(10))
        os.utime(cache_directory / f"old{index}-cache", (100 if index == 0 else index, index))
    monkeypatch.setattr(compilation_cache, limit, value)
    monkeypatch.setattr(compilation_cache, "EVICTION_INTERVAL_SECONDS", np.inf)
    assert not compile_programs(3, 4)
    assert sorted(file.name for file in cache_directory.glob("old*")) == [
        "old0-cache",
        "old4-cache",
        "old5-cache",
    ]
    assert len(list(cache_directory.glob("jit*-cache"))) == 2 and (cache_directory / "images").exists()
    assert jax.config.values["jax_compilation_cache_max_size"] == -1


def test_cache_stays_bounded_within_one_process(cache_directory, monkeypatch):
    monkeypatch.setattr(compilation_cache, "MAX_ENTRY_COUNT", 1)
    monkeypatch.setattr(compilation_cache, "EVICTION_INTERVAL_SECONDS", 0)
    assert not compile_programs(3, 4, 5, 6) and len(list(cache_directory.iterdir())) == 2


def test_cache_rewrites_truncated_entry(cache_directory):
    compile_programs(3)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:20])
    assert not compile_programs(3) and entry.stat().st_size > 20


@pytest.mark.parametrize("is_read_only", [False, True])
def test_unwritable_cache_warns_once(cache_directory, monkeypatch, is_read_only):
    compile_programs(3)
    next(cache_directory.iterdir()).write_bytes(b"truncated")
    if is_read_only:
        monkeypatch.setattr(Path, "unlink", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only")))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # every write to a file fails
    try:
        (message,) = compile_programs(3, 4, 5, 6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "set JAX_COMPILATION_CACHE_DIR" in message
    assert sum(not file.stat().st_size for file in cache_directory.iterdir()) == 1  # one attempt to write


def test_invalid_cache_directory_warns_once(cache_directory):
    cache_directory.touch()
    (message,) = compile_programs(3, 4)
    assert str(cache_directory) in message


def test_configure_needs_no_home_directory(cache_directory, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    with mock.patch.object(Path, "home", side_effect=RuntimeError):
        assert not compile_programs(3) and jax.config.values["jax_compilation_cache_dir"] is None


@pytest.fixture
def configure_task(cache_directory, monkeypatch):
    """Return a function that configures a task of a mock job, and returns the arguments that JAX receives."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "JAX_COORDINATOR", "JAX_LOCAL")) or name.endswith("VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def configure(environment=(), addresses=(), **arguments):
        addresses = {"gpu007": "10.0.0.7", "gpu010": "10.0.0.10", **dict(addresses)}
        job = {"SLURM_STEP_NODELIST": "gpu[007,010]", "SLURM_JOB_ID": "4097", "SLURM_NTASKS": "8"}

        def resolve_host(host, port):
            if not addresses.get(host):
                raise socket.gaierror
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (addresses[host], port))]

        with (
            mock.patch.dict(os.environ, job | dict(environment)),
            mock.patch.object(socket, "getaddrinfo", resolve_host),
            mock.patch.object(socket, "socket") as create_socket,
            warnings.catch_warnings(),
        ):
            create_socket().__enter__().getsockname.return_value = ("10.0.0.7", 1234)
            settings.configure(**arguments or {"slurm": True})
        names = ["coordinator", "processes", "process_id"]
        return dict(zip(names, initialize.call_args.args, strict=True)) | initialize.call_args.kwargs

    return configure


@pytest.mark.parametrize(
    ("environment", "node_address", "coordinator", "bind_address"),
    [
        ({}, "10.0.0.7", "gpu007:61441", "gpu007:61441"),
        ({}, "127.0.1.1", "10.0.0.7:61441", "10.0.0.7:61441"),
        ({"SLURM_STEP_NODELIST": "gpu007"}, "127.0.1.1", "gpu007:61441", "gpu007:61441"),
        ({"JAX_COORDINATOR_PORT": "99"}, "10.0.0.7", "gpu007:99", "gpu007:99"),
        ({"JAX_COORDINATOR_ADDRESS": "10.1.0.7:99"}, "127.0.1.1", "10.1.0.7:99", "10.1.0.7:99"),
        ({"JAX_COORDINATOR_BIND_ADDRESS": "[::]:61441"}, "127.0.1.1", "gpu007:61441", "[::]:61441"),
    ],
)
def test_slurm_coordinator_binds_reachable_address(
    configure_task, environment, node_address, coordinator, bind_address
):
    arguments = configure_task(environment | {"SLURM_PROCID": "3"}, {"gpu007": node_address})
    assert (arguments["coordinator"], arguments["coordinator_bind_address"]) == (coordinator, bind_address)
    assert (arguments["processes"], arguments["process_id"]) == (8, 3)


def test_slurm_coordinator_binds_every_interface_without_route(configure_task):
    with pytest.warns(UserWarning, match="no route to gpu010"):
        arguments = configure_task(addresses={"gpu007": "127.0.1.1", "gpu010": None})
    assert arguments["coordinator_bind_address"] == "[::]:61441"


def test_configure_warns_about_loopback_host_name(configure_task):
    with pytest.warns(UserWarning, match="pass the IP address"):
        configure_task(addresses={"node": "127.0.1.1"}, coordinator="node:1", processes=2, process_id=0)


@pytest.mark.parametrize(
    ("visible_devices", "tasks_per_node", "local_id", "environment", "expected_ids"),
    [
        ("3", "4(x2)", 3, {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("3", "4(x2)", 3, {}, [0]),
        ("0,1,2,3", "4(x2)", 3, {}, [3]),
        ("0,1,2,3", "4(x2)", 3, {"SLURM_GPUS_PER_TASK": "1"}, [3]),
        ("0,1,2,3", "2(x2)", 1, {}, [2, 3]),
        ("0,1,2,3", "1(x2)", 0, {}, None),
        ("0,1,2,3", "4(x2),2", 1, {"SLURM_NODEID": "2"}, [2, 3]),
        ("2,3", "2(x2)", 1, {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2,3", "2(x2)", 1, {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, [0, 1]),
        ("2,3", "4(x2)", 3, {}, [1]),
        ("", "4(x2)", 3, {}, [3]),
        ("0,1,2,3", "4(x2)", 3, {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_slurm_task_selects_visible_gpus(
    configure_task, visible_devices, tasks_per_node, local_id, environment, expected_ids
):
    task = {
        "CUDA_VISIBLE_DEVICES": visible_devices,
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_LOCALID": str(local_id),
    }
    arguments = configure_task(task | environment)
    assert arguments["local_device_ids"] == expected_ids
    assert arguments["cluster_detection_method"] == "deactivate"  # JAX would replace None by SLURM_LOCALID


def test_list_hosts_expands_ranges(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu[07,09-10],cpu1,r[1-2]n[3]-ib")
    assert slurm.list_hosts() == ["gpu07", "gpu09", "gpu10", "cpu1", "r1n3-ib", "r2n3-ib"]


def test_configure_rejects_invalid_process_arguments(configure_task):
    with pytest.raises(TensortreeError, match="start the command with srun"):
        configure_task({"SLURM_STEP_NODELIST": ""})
    with pytest.raises(TensortreeError, match="process_id=2 and processes=2"):
        configure_task(coordinator="127.0.0.1:1", processes=2, process_id=2)
