"""Edits of a run's stored files or of its data never change a result silently."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import make_blobs, write_idx_directory, write_table

import tensortree as tt
from tensortree import TensortreeError, experiment


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    data = {"type": "table", "path": write_table(directory / "shop.csv"), "target": "kind"}
    model = {"type": "mlp", "hidden": [4], "activation": "tanh"}
    tt.run({"data": data, "model": model, "train": {"steps": 3}}, directory / "run", quiet=True)
    return directory / "run"


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def replace_text(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.yaml", "activation: tanh", "activation: gelu", r"model.activation \(from 'tanh' to 'gelu'"),
        ("config.yaml", "  activation: tanh\n", "", r"model.activation \(from 'tanh' to 'relu'"),
        ("config.yaml", "loss: cross_entropy", "loss: mse", "train.loss"),
        ("preprocessing.json", "blue", "green", "preprocessing.json was edited"),
        ("fingerprint.json", '"splits"', '"other"', "fingerprint.json is corrupt"),
    ],
)
def test_edited_file_is_rejected_by_name(run, finished_run, name, old, new, message):
    replace_text(run / name, old, new)
    with pytest.raises(TensortreeError, match=message):
        experiment.predict(run, finished_run.parent / "shop.csv")
    for command in (experiment.evaluate, experiment.resume):
        with pytest.raises(TensortreeError, match=message):
            command(run)


def test_deleted_preprocessing_is_rejected(run):
    (run / "preprocessing.json").unlink()
    with pytest.raises(TensortreeError, match="edited or deleted"):
        experiment.evaluate(run)


def test_edit_of_resumable_key_is_reported_and_recorded(run):
    replace_text(run / "config.yaml", "  steps: 3", "  steps: 5  # a comment")
    with pytest.warns(UserWarning, match=r"train.steps \(from 3 to 5\)"):
        assert experiment.resume(run, quiet=True)["step"] == 5
    changes = json.loads((run / "overrides.jsonl").read_text())["changes"]
    assert changes == {"train.steps": {"from": 3, "to": 5}}


def test_optimizer_override_without_remaining_steps_is_rejected(run):
    with pytest.raises(TensortreeError, match=r"no step would use optimizer\.learning_rate"):
        experiment.resume(run, ["optimizer.learning_rate=0.5"])
    assert (run / "summary.json").exists() and "0.5" not in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_changed_test_split_is_rejected(tmp_path):
    x, y = make_blobs()
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    config = {"data": {"type": "npz", "path": tmp_path / "d.npz"}, "model": "mlp", "train": {"steps": 2}}
    tt.run(config, tmp_path / "run", quiet=True)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y[::-1])
    for command in (experiment.evaluate, experiment.resume):
        with pytest.raises(TensortreeError, match=r"(?s)the data has changed.*test y: was"):
            command(tmp_path / "run")


@pytest.fixture
def sweep_config(tmp_path, monkeypatch):
    """Return a config whose data directory also contains the sweep."""
    monkeypatch.chdir(tmp_path)
    write_idx_directory(tmp_path)
    return {
        "data": {"type": "idx", "path": "."},
        "model": {"type": "mlp", "hidden": []},
        "train": {"steps": 2},
    }


def test_sweep_restores_missing_report_and_rejects_edits(sweep_config):
    summary = tt.sweep(sweep_config, ["seed=0,1"], "s", quiet=True)
    report_file = Path("s/trial-001/report.html")
    report = report_file.read_bytes()
    report_file.unlink()
    assert experiment.resume_sweep("s", quiet=True) == summary and report_file.read_bytes() == report

    replace_text(Path("s/trial-000/config.yaml"), "learning_rate: 0.001", "learning_rate: 0.1")
    with pytest.raises(TensortreeError, match=r"was edited after training: optimizer\.learning_rate"):
        experiment.resume_sweep("s")
    write_idx_directory(Path(), size=64)
    with pytest.raises(TensortreeError, match="has changed since the sweep started"):
        tt.sweep(sweep_config, ["seed=0,1,2"], "s")


@pytest.mark.slow
def test_sweep_trains_without_cpu_backend(sweep_config, monkeypatch):
    count_devices = jax.local_device_count

    def count_accelerators(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return count_devices(backend)

    monkeypatch.setattr(jax, "local_device_count", count_accelerators)
    assert len(tt.sweep(sweep_config, ["seed=0,1"], "s", quiet=True)["ranking"][0]["runs"]) == 2
