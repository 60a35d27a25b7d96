"""Writers and readers that share a path, and file systems that lack POSIX features."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest

import tensortree as tt
from tensortree import TensortreeError, filesystem
from tensortree.checkpoint import manifest, reading, run_layout, tensor_files, writing

WEIGHT_FILES = ["w.safetensors", "w.safetensors.index.json", "w.npz", "w.json"]


@pytest.fixture(autouse=True)
def use_one_file_per_leaf(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 1)


def make_tree(version):
    return {name: np.full(50, version) for name in "abc"}


def get_version(tree):
    assert tree.keys() == set("abc")
    (version,) = np.unique(list(tree.values()))
    return version


def get_writer_and_reader(name):
    return (tt.export_weights, tt.load_weights) if "." in name else (tt.save, tt.load)


def make_failing_function(error_number):
    def raise_error(*_args, **_kwargs):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


def call_after_first_call(monkeypatch, module, name, action):
    """Run `action` when the first call of `module.name` returns, as a concurrent process could."""
    function = getattr(module, name)

    def call_and_run_action(*args):
        monkeypatch.setattr(module, name, function)
        result = function(*args)
        action()
        return result

    monkeypatch.setattr(module, name, call_and_run_action)


@pytest.mark.parametrize(
    ("name", "has_flock"),
    [("checkpoint", True), ("checkpoint", False), *((name, True) for name in WEIGHT_FILES)],
)
def test_concurrent_threads_read_complete_versions(tmp_path, monkeypatch, name, has_flock):
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", make_failing_function(errno.ENOLCK))
    (write, read), path, barrier = get_writer_and_reader(name), tmp_path / name, threading.Barrier(3)

    def write_and_read(first_version):
        barrier.wait()
        for version in range(first_version, first_version + 6):
            write(path, make_tree(version))
            assert all(get_version(read(path)) % 10 < 6 for _ in range(3))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_and_read, [0, 10, 20]))
    assert get_version(read(path)) in (5, 15, 25)
    file_count = sum(entry.is_file() for entry in tmp_path.rglob("*"))
    assert file_count == (4 if name in ("checkpoint", "w.safetensors.index.json") else 1)


@pytest.mark.slow
def test_concurrent_processes_read_complete_versions(tmp_path):
    code = """if True:
        import sys, numpy as np, tensortree as tt
        from tensortree.checkpoint import writing
        writing.SHARD_BYTES = 1
        print(flush=True)
        input()
        for version in range(int(sys.argv[1]), 100, 2):
            tt.save("c", {name: np.full(50, version) for name in "abc"})
            assert len(np.unique(list(tt.load("c").values()))) == 1
    """
    options = {"cwd": tmp_path, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", code, "0"], **options) as first,
        subprocess.Popen([sys.executable, "-c", code, "1"], **options) as second,
    ):
        assert first.stdout.readline() and second.stdout.readline()
        first.stdin.write(b"\n")
        second.stdin.write(b"\n")
    assert first.returncode == second.returncode == 0 and get_version(tt.load(tmp_path / "c")) in (98, 99)


def test_save_replaces_checkpoint_created_during_staging(tmp_path, monkeypatch):
    call_after_first_call(monkeypatch, writing, "_write_shard", lambda: tt.save(tmp_path / "c", make_tree(1)))
    tt.save(tmp_path / "c", make_tree(2))
    assert get_version(tt.load(tmp_path / "c")) == 2 and list(tmp_path.iterdir()) == [tmp_path / "c"]


@pytest.mark.parametrize(
    ("module", "name", "max_open_files", "expected_version"),
    [(manifest, "read_manifest", 3, 2), (reading, "_read_array", 3, 1), (reading, "_read_array", 1, 2)],
)
@pytest.mark.parametrize("is_run", [False, True])
def test_load_survives_replacement_and_pruning(
    tmp_path, monkeypatch, is_run, module, name, max_open_files, expected_version
):
    old, new = (run_layout.get_step_directory(tmp_path, step) if is_run else tmp_path for step in (1, 2))

    def replace_checkpoint():
        tt.save(new, make_tree(2))
        if is_run:
            shutil.rmtree(old)

    tt.save(old, make_tree(1))
    monkeypatch.setattr(reading, "MAX_OPEN_FILES", max_open_files)
    call_after_first_call(monkeypatch, module, name, replace_checkpoint)
    assert get_version(tt.load(tmp_path)) == expected_version


def test_open_checkpoint_keeps_its_version(tmp_path):
    tt.save(tmp_path, make_tree(1))
    checkpoint = reading.open_checkpoint(tmp_path)
    tt.save(tmp_path, make_tree(2))
    assert get_version({name: checkpoint.load(select=name) for name in "abc"}) == 1


def test_load_weights_never_mixes_shards_of_two_exports(tmp_path, monkeypatch):
    def export_twice():
        for version in (2, 3):
            tt.export_weights(tmp_path / "model.safetensors.index.json", make_tree(version))

    tt.export_weights(tmp_path / "model.safetensors.index.json", make_tree(1))
    call_after_first_call(monkeypatch, tensor_files, "read_safetensors", export_twice)
    assert get_version(tt.load_weights(tmp_path)) == 3


def test_failed_sharded_export_preserves_previous_export(tmp_path, monkeypatch):
    def fill_disk():
        monkeypatch.setattr(tensor_files, "write_safetensors", make_failing_function(errno.ENOSPC))

    tt.export_weights(index_file := tmp_path / "model.safetensors.index.json", make_tree(1))
    call_after_first_call(monkeypatch, tensor_files, "write_safetensors", fill_disk)
    with pytest.raises(OSError, match="No space"):
        tt.export_weights(index_file, make_tree(2))
    assert get_version(tt.load_weights(tmp_path)) == 1 and len(list(tmp_path.iterdir())) == 4


def test_save_recovers_from_kill_before_first_commit(tmp_path):
    (tmp_path / ".saving-0").mkdir()
    for name in [".saving-0/manifest.json", ".saving-lock", "tensors-0.safetensors"]:
        (tmp_path / name).touch()
    tt.save(tmp_path, make_tree(1))
    assert get_version(tt.load(tmp_path)) == 1 and len(list(tmp_path.iterdir())) == 4


def test_replace_atomically_deletes_only_stale_temporary_files(tmp_path):
    stale, active = (tmp_path / f".saving-{digit * 32}-file" for digit in "01")
    stale.touch()
    active.touch()
    os.utime(stale, (0, 0))
    filesystem.write_file_atomically(tmp_path / "file", b"")
    assert set(tmp_path.iterdir()) == {active, tmp_path / "file"}


@pytest.mark.parametrize("name", ["checkpoint", *WEIGHT_FILES[:2]])
@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_writes_succeed_without_directory_fsync_chmod_and_flock(tmp_path, monkeypatch, name, error_number):
    fsync, raise_error = os.fsync, make_failing_function(error_number)
    monkeypatch.setattr(
        os, "fsync", lambda fd: (raise_error if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync)(fd)
    )
    monkeypatch.setattr(Path, "chmod", make_failing_function(errno.EPERM))
    monkeypatch.setattr(fcntl, "flock", raise_error)
    write, read = get_writer_and_reader(name)
    for version in (1, 2):
        write(tmp_path / name, make_tree(version))
        assert get_version(read(tmp_path / name)) == version
    assert not list(tmp_path.rglob(".*"))


def test_soft_lock_timeout_names_lock_file(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(errno.ENOLCK))
    monkeypatch.setattr(filesystem, "SOFT_LOCK_TIMEOUT_SECONDS", 0)
    with (
        filelock.SoftFileLock(tmp_path / ".saving-soft-lock"),
        pytest.raises(TensortreeError, match=r"soft-lock has been locked.*delete that file"),
    ):
        tt.save(tmp_path, make_tree(1))


@pytest.mark.parametrize("url", ["gs://bucket/w.npz", "S3://b/w.npz", Path("az://b/w.npz"), "file:///w.npz"])
def test_path_arguments_reject_urls(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for function, arguments in [
        (tt.save, [1]),
        (tt.export_weights, [{}]),
        (tt.load, []),
        (tt.load_weights, []),
    ]:
        with pytest.raises(TensortreeError, match=r"is a URL, and \w+:// is not supported"):
            function(url, *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["C:/runs/a", "runs/12:30/a", "12:30/a", "lr:0.1/a", "/data/gs:/a"])
def test_parse_local_path_accepts_colons(path):
    assert filesystem.parse_local_path(path) == Path(path)
