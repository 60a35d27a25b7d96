"""Runs and sweeps whose code, location or preprocessing differs from that in training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensortree as tt
from tensortree import TensortreeError, experiment

SOURCE = """
import os
import numpy as np
import tensortree as tt

def load():
    x = np.linspace(100, 900, 80, dtype="float32").reshape(40, 2)
    limit = float(os.environ["CLIP_LIMIT"])
    split = x, x[:, 0] / 900
    return tt.data.Dataset(split, split, preprocess=lambda x: x.clip(None, limit) / 900)
"""
TABLE_CONFIG = "data: {type: table, path: t.csv, target: y}\nmodel: mlp\ntrain: {steps: 1}\n"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_project(labels):
    Path("project").mkdir()
    Path("project/c.yaml").write_text(TABLE_CONFIG)
    rows = (f"{index % 7},{labels[index % len(labels)]}\n" for index in range(40))
    Path("project/t.csv").write_text("x,y\n" + "".join(rows))


def test_predict_detects_preprocess_change_at_data_scale(monkeypatch):
    Path("clipped_source.py").write_text(SOURCE)
    Path("c.yaml").write_text("data: clipped_source:load\nmodel: mlp\ntrain: {steps: 1}\n")
    np.savez("new.npz", x=np.ones((3, 2), "float32"))
    monkeypatch.setenv("CLIP_LIMIT", "800")
    tt.run("c.yaml", "run", quiet=True)
    assert len(experiment.predict("run", "new.npz")["prediction"]) == 3
    monkeypatch.setenv("CLIP_LIMIT", "500")
    with pytest.raises(TensortreeError, match="the preprocess computes other outputs"):
        experiment.predict("run", "new.npz")


def test_sweep_continues_after_project_moves():
    write_project(["a", "b"])
    tt.sweep("project/c.yaml", ["seed=0"], "project/s", quiet=True)
    Path("project/s/trial-000/summary.json").unlink()
    shutil.move("project", "moved")
    summary = tt.sweep("moved/c.yaml", ["seed=0,1"], "moved/s", quiet=True)
    assert summary["ranking"][0]["runs"] == ["trial-000", "trial-001"]
    shutil.move("moved", "edited")
    with Path("edited/t.csv").open("a") as file:
        file.write("1,a\n")
    with pytest.raises(TensortreeError, match=r"t\.csv has changed since the sweep started"):
        tt.sweep("edited/c.yaml", ["seed=0,1"], "edited/s", quiet=True)


def test_resume_sweep_records_trust_for_finished_trials(tmp_path, monkeypatch):
    Path("clipped_source.py").write_text(SOURCE)
    Path("c.yaml").write_text("data: clipped_source:load\nmodel: mlp\ntrain: {steps: 1}\n")
    monkeypatch.setenv("CLIP_LIMIT", "800")
    tt.sweep("c.yaml", ["seed=0"], "s", quiet=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other_user"))
    with pytest.raises(TensortreeError, match="trust"):
        experiment.evaluate("s/trial-000")
    experiment.resume_sweep("s", quiet=True, trust_code=True)
    assert experiment.evaluate("s/trial-000")["step"] == 1


def test_sweep_rejects_new_trials_with_other_parsing():
    write_project(["AA", "Aa", "aa", "B"])
    tt.sweep("project/c.yaml", ["seed=0"], "s", quiet=True)
    # Convert the trial to one without a fingerprint, whose labels ignore letter case.
    Path("s/trial-000/fingerprint.json").unlink()
    file = Path("s/trial-000/preprocessing.json")
    fitted = json.loads(file.read_text())
    fitted["target"] |= {"labels": ["AA", "B"], "case_sensitive": False}
    file.write_text(json.dumps(fitted))
    with pytest.raises(TensortreeError, match=r"trial-000 .*not be comparable"):
        tt.sweep("project/c.yaml", ["seed=0,1"], "s", quiet=True)
    assert experiment.resume_sweep("s", quiet=True)["ranking"][0]["runs"] == ["trial-000"]
