"""Distributed training in two processes on 127.0.0.1, each with two CPU devices."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, make_blobs

import tensortree as tt
from tensortree import experiment

CONFIG = """
device: cpu
data: {type: npz, path: blobs.npz}
model: {type: mlp, hidden: [64, 32], dropout: 0.2, norm: batch}
optimizer: {type: momentum, learning_rate: 0.01}
train: {steps: 60, batch_size: 16, log_every: 10, callbacks: [{type: "faults:inject_fault", every: 5}]}
checkpoint: {every_steps: 10}
"""
FAULT_MODULE = """
import os, jax

def inject_fault(state, record):
    if record["step"] == 35 and jax.process_index() == 1 and os.environ["FAULT"]:
        if os.environ["FAULT"] == "raise":
            raise RuntimeError("injected fault")
        os.kill(os.getpid(), int(os.environ["FAULT"]))
"""
SCRIPT = """
import sys, jax, numpy as np, tensortree as tt
index = int(sys.argv[-1])
tt.configure(coordinator=sys.argv[2], processes=2, process_id=index)
x, y = (np.load("blobs.npz")[name] for name in "xy")
trainer = tt.Trainer(tt.nn.mlp(3, [256]), "cross_entropy", shard=True, kernels="cuda")
batches = [(x[start : start + 8], y[start : start + 8]) for start in range(0, 103, 8)]
state, _ = trainer.fit(trainer.init(x), batches[:12][index::2], epochs=2)
tt.save("saved", state)
state = tt.load("saved", like=state)
np.savez(f"results{index}", outputs=trainer.predict(state, x), **trainer.evaluate(state, batches[index::2]))
trainer.fit(state, batches[:12], epochs=1)
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    np.savez(directory / "blobs.npz", **dict(zip("xy", make_blobs(), strict=True)))
    for name, text in [("config.yaml", CONFIG), ("faults.py", FAULT_MODULE), ("script.py", SCRIPT)]:
        (directory / name).write_text(text)
    tt.run(directory / "config.yaml", directory / "single-process", quiet=True)
    return directory


def run_two_processes(directory, *arguments, fault="", second_arguments=()):
    """Return both exit codes and outputs. Only process 1 receives `second_arguments`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        common_arguments = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", "2"]
    environment = os.environ | {"FAULT": str(fault), "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    commands = (
        [sys.executable, *arguments, *common_arguments, "--process-id", index, *extra_arguments]
        for index, extra_arguments in [("0", ()), ("1", second_arguments)]
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, cwd=directory, env=environment, **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def assert_matches_single_process(run_name, directory):
    def read_results(path):
        records = list(map(json.loads, (path / "metrics.jsonl").read_text().splitlines()))
        return tt.load(path), records, json.loads((path / "summary.json").read_text())["validation"]

    assert_close(read_results(directory / run_name), read_results(directory / "single-process"), 1e-4)


@pytest.mark.parametrize("shard", ["false", "true"])
@pytest.mark.slow
def test_sigterm_to_one_process_saves_checkpoint_and_resumes(directory, shard):
    train_arguments = ["-m", "tensortree", "train", "config.yaml", f"shard={shard}", "--out", shard]
    exit_codes, outputs = run_two_processes(directory, *train_arguments, fault=int(signal.SIGTERM))
    assert exit_codes == [-signal.SIGTERM] * 2, outputs
    assert tt.load(directory / shard, select="step") == 35
    assert "4 x cpu in 2 processes" in outputs[0] and "training on" not in outputs[1]
    exit_codes, outputs = run_two_processes(directory, "-m", "tensortree", "resume", shard)
    assert exit_codes == [0, 0], outputs
    assert_matches_single_process(shard, directory)


@pytest.mark.parametrize("fault", [int(signal.SIGKILL), "raise"])
@pytest.mark.slow
def test_process_failure_exits_peer_and_single_process_resumes(directory, fault):
    run_name = f"fault-{fault}"
    train_arguments = ["-m", "tensortree", "train", "config.yaml", "shard=true", "--out", run_name]
    exit_codes, outputs = run_two_processes(directory, *train_arguments, fault=fault)
    assert all(exit_codes) and tt.load(directory / run_name, select="step") == 30, outputs
    experiment.resume(directory / run_name, ["shard=false"], quiet=True)
    assert_matches_single_process(run_name, directory)


@pytest.mark.parametrize(
    ("second_arguments", "message"),
    [
        (["optimizer.learning_rate=0.5"], "differ in: optimizer.learning_rate"),
        (["--out", "other"], "one directory"),
    ],
)
@pytest.mark.slow
def test_mismatched_processes_are_rejected(directory, second_arguments, message):
    exit_codes, outputs = run_two_processes(
        directory,
        "-m",
        "tensortree",
        "train",
        "config.yaml",
        "--out",
        "mismatched",
        second_arguments=second_arguments,
    )
    assert all(exit_codes) and message in "".join(outputs), outputs


@pytest.mark.slow
def test_fit_with_per_process_loaders_matches_single_process(directory):
    exit_codes, outputs = run_two_processes(directory, "script.py")
    assert all(exit_codes) and "must read only its own shard" in "".join(outputs), outputs
    x, y = make_blobs()
    trainer = tt.Trainer(tt.nn.mlp(3, [256]), "cross_entropy", devices=1)
    state, _ = trainer.fit(
        trainer.init(x),
        [(x[offset : offset + 16], y[offset : offset + 16]) for offset in range(0, 96, 16)],
        epochs=2,
    )
    assert_close(tt.load(directory / "saved", like=state), state, 1e-4)
    for index in "01":
        expected = {"outputs": trainer.predict(state, x), **trainer.evaluate(state, (x, y))}
        assert_close(dict(np.load(directory / f"results{index}.npz")), expected, 1e-4)
