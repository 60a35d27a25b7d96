import io
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, run_command, write_idx_directory

import tensortree as tt


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def config(tmp_path):
    write_idx_directory(tmp_path / "images", zipped=True)
    (tmp_path / "c.yaml").write_text("data: {type: idx, path: images}\nmodel: mlp\ntrain: {epochs: 20}\n")
    return tmp_path / "c.yaml"


@pytest.mark.slow
def test_train_resume_eval_and_inspect_commands(tmp_path, config):
    run = tmp_path / "run"
    trained = run_command("train", config, "model.hidden=[16]", "--out", run, "optimizer.learning_rate=1e-2")
    assert "test at the last step" in trained.stdout, trained.stderr
    assert "from the checkpoint at step 34" in run_command("resume", run, "train.steps=50").stderr
    scores = json.loads(run_command("eval", run).stdout)
    assert scores["step"] == 50 and scores["test"]["accuracy"] == 1
    assert "(64, 16)" in run_command("inspect", run, "--select", "params").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", ROOT / "configs/digits.yaml", "model.droput=0"], "Did you mean 'dropout'"),
        pytest.param(["train", "absent.yaml"], "no such config file", marks=pytest.mark.slow),
        pytest.param(["resume", "."], "not a run directory", marks=pytest.mark.slow),
        pytest.param(["inspect", "."], "not a checkpoint", marks=pytest.mark.slow),
    ],
)
def test_input_error_prints_one_line_without_traceback(tmp_path, arguments, message):
    result = run_command(*arguments, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_jax():
    result = run_command("train", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--out" in result.stdout and "typer" in imported and not {"jax", "numpy"} & imported


def test_version_option_prints_versions():
    assert re.match(r"tensortree \d+\.\d+\.\d+, jax 0\.", run_command("--version").stdout)


@pytest.mark.slow
def test_import_does_not_change_jax_config():
    code = "import jax; old = dict(jax.config.values); from tensortree import *; "
    code += "print(old == jax.config.values)"
    assert run_python(code) == "True\n"


@pytest.mark.slow
def test_compilation_cache_is_reused_and_corrupt_entry_is_rewritten(tmp_path, config):
    def run_training(name):
        result = run_command(
            "train", config, "--out", tmp_path / name, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        )
        assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stderr
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("tensortree/*-cache")}

    entries = run_training("a")
    assert entries and run_training("b") == entries
    largest = max(entries, key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    run_training("c")
    assert largest.stat().st_size > 100


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_signal_saves_checkpoint_and_exits(tmp_path, config, signal_number):
    run = tmp_path / "run"
    arguments = [sys.executable, "-m", "tensortree", "train", config, "train.epochs=1e8", "--out", run]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not any(run.glob("checkpoints/step-*")):
                time.sleep(0.02)
            assert "another process is training" in run_command("resume", run).stderr
            process.send_signal(signal_number)
            stderr = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode in (-signal_number, 128 + signal_number) and "Traceback" not in stderr
    assert f"interrupted at step {tt.load(run, select='step')}, and saved" in stderr


@pytest.mark.slow
def test_commands_read_and_write_utf8_in_ascii_locale(tmp_path):
    rows = [f"{city},{city}n" for city in ["Zoë", "Łódź"] * 20]
    (tmp_path / "städte.csv").write_text("\n".join(["ort,größe", *rows]), encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in [
        ["init", "städte.csv", "--target", "größe", "--out", "c.yaml"],
        ["train", "c.yaml", "train.steps=30", "--out", "run"],
        ["predict", "run", "städte.csv"],
    ]:
        result = run_command(*arguments, cwd=tmp_path, env=environment, encoding="utf-8")
        assert result.returncode == 0 and "größe" in result.stdout, result.stderr
    assert result.stdout.splitlines()[2].startswith("Łódź,Łódźn,Łódźn,")


def test_run_escapes_characters_that_stdout_cannot_encode(tmp_path, monkeypatch):
    (tmp_path / "d.csv").write_text("x,y\n" + "1,é\n2,e\n" * 10, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    data = {"type": "table", "path": tmp_path / "d.csv", "target": "y"}
    tt.run({"data": data, "model": "mlp", "train": {"steps": 1}}, tmp_path / "run")
    assert rb"2 classes: e, \xe9" in stream.buffer.getvalue()
