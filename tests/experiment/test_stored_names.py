"""The file names and JSON keys of run and sweep directories, and sweeps that an older release stored."""

import json
import shutil

import pytest
from helpers import ROOT, write_table

import tensortree as tt
from tensortree import TensortreeError, experiment
from tensortree.experiment.config.document import Document
from tensortree.experiment.config.yaml_format import format_yaml
from tensortree.experiment.sweep_directory import SweepDirectory

# Each entry is a key path that the simulated older release does not have.
NEW_KEYS = [
    ("kernels",),
    ("train", "accumulate"),
    ("checkpoint", "keep"),
    ("data", "separator"),
    ("model", "layers", 0, "bias"),
    ("optimizer", "clip_value"),
    ("optimizer", "rules", "*", "b2"),
    ("optimizer", "rules", "*", "learning_rate", "warmup_steps"),
]


def read_json(file):
    return json.loads(file.read_text())


def list_file_names(directory):
    return {path.name for path in directory.glob("[!.]*")}


def remove_new_keys(config):
    for *parent_keys, key in NEW_KEYS:
        section = config
        for parent_key in parent_keys:
            section = section[parent_key]
        del section[key]
    return config


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    table_file = write_table(tmp_path_factory.mktemp("data") / "shop.csv")
    optimizer = {"type": "adam", "learning_rate": {"type": "cosine", "peak": 0.01}}
    return {
        "data": {"type": "table", "path": table_file, "target": "kind"},
        "model": {"type": "sequential", "layers": ["dense"]},
        "optimizer": {"type": "per_path", "rules": {"*": optimizer}},
        "train": {"steps": 2},
    }


@pytest.fixture(scope="module")
def finished_sweep(config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    tt.sweep(config, ["seed=0,1"], directory, quiet=True)
    return directory


@pytest.fixture
def old_sweep(finished_sweep, tmp_path, monkeypatch):
    """Return a copy of `finished_sweep` without `NEW_KEYS`, at the default output path."""
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(finished_sweep, tmp_path / "runs/sweep")
    plan = read_json(directory / "sweep.json")
    for name, trial_config in plan["trials"].items():
        remove_new_keys(trial_config)
        config_file = directory / name / "config.yaml"
        config_file.write_text(format_yaml(remove_new_keys(Document(config_file).values)))
    (directory / "sweep.json").write_text(json.dumps(plan))
    return directory


def test_sweep_directory_uses_stored_names(finished_sweep):
    expected_files = {"sweep.json", "summary.json", "best.yaml", "report.html", "trial-000", "trial-001"}
    assert list_file_names(finished_sweep) == expected_files
    assert read_json(finished_sweep / "sweep.json").keys() == {"by", "keys", "files", "trials"}
    summary = read_json(finished_sweep / "summary.json")
    assert summary.keys() == {"by", "ranking", "failed"}
    assert summary["ranking"][0].keys() == {"settings", "scores", "runs", "without_score"}
    assert summary["ranking"][0]["scores"]["loss"].keys() == {"mean", "deviation"}


def test_run_directory_uses_stored_names(finished_sweep, tmp_path):
    run = shutil.copytree(finished_sweep / "trial-000", tmp_path / "run")
    experiment.resume(run, ["train.steps=3"], quiet=True)
    assert list_file_names(run) == {
        *("config.yaml", "summary.json", "outcomes.json", "preprocessing.json", "report.html"),
        *("metrics.jsonl", "timeline.jsonl", "overrides.jsonl", "checkpoints", "fingerprint.json"),
    }
    assert read_json(run / "summary.json").keys() == {"step", "checkpoint", "validation"}
    assert read_json(run / "outcomes.json").keys() == {"split", "labels", "confusion"}
    assert read_json(run / "overrides.jsonl") == {"step": 2, "changes": {"train.steps": {"from": 2, "to": 3}}}
    start_record = json.loads((run / "timeline.jsonl").read_text().splitlines()[0])
    assert start_record.keys() == {"step", "learning_rates", "tree"}
    assert {key for leaf in start_record["tree"].values() for key in leaf} == {"shape", "rule"}
    actual = Document(run / "config.yaml").values
    expected = Document(ROOT / "tests/fixtures/format-1/table-run/config.yaml").values
    assert actual.keys() >= expected.keys()
    for section in ("data", "train", "checkpoint"):
        assert actual[section].keys() >= expected[section].keys()


def test_old_sweep_accepts_more_trials_and_aggregates_them_with_old_seeds(config, old_sweep):
    modification_times = {file: file.stat().st_mtime_ns for file in old_sweep.glob("trial-*/summary.json")}
    (row,) = tt.sweep(config, ["seed=0,1,2"], old_sweep, quiet=True)["ranking"]
    assert row["runs"] == ["trial-000", "trial-001", "trial-002"] and row["settings"] == {}
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}
    assert "trial-000, trial-001, trial-002" in experiment.report(old_sweep).read_text(encoding="utf-8")


def test_old_sweep_rejects_non_default_value_of_new_key(config, old_sweep):
    with pytest.raises(TensortreeError, match="other trials: trial-000 has started"):
        tt.sweep(config, ["seed=0,1", "train.accumulate=2"], old_sweep)


def test_interrupted_old_sweep_is_found_and_resumed(finished_sweep, old_sweep):
    (old_sweep / "summary.json").unlink()
    current_configs = list(read_json(finished_sweep / "sweep.json")["trials"].values())
    assert SweepDirectory.find_available_directory("sweep", current_configs).path.resolve() == old_sweep
    assert experiment.resume_sweep(old_sweep, quiet=True) == read_json(finished_sweep / "summary.json")
