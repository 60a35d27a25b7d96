import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, assert_close, get_leaf_bytes, make_blobs, sample_normal, write_idx_directory

import tensortree as tt
from tensortree import TensortreeError, experiment


@pytest.fixture
def config(tmp_path):
    x, y = make_blobs()
    np.savez(tmp_path / "blobs.npz", x=x, y=y)
    return {
        "data": {"type": "npz", "path": tmp_path / "blobs.npz"},
        "model": {"type": "mlp", "hidden": [8], "dropout": 0.1, "norm": "batch"},
        "optimizer": {"type": "adam", "learning_rate": 0.03},
        "train": {"epochs": 4, "batch_size": 16},
    }


@pytest.mark.slow
def test_digits_config_reaches_97_percent_accuracy(tmp_path):
    summary = tt.run(ROOT / "configs/digits.yaml", tmp_path)
    assert summary["validation"]["accuracy"] >= 0.97
    assert json.loads((tmp_path / "summary.json").read_text()) == summary == experiment.evaluate(tmp_path)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["validation"]) == (summary["step"], summary["validation"])


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.stem)
@pytest.mark.slow
def test_example_config_reduces_loss(tmp_path, file):
    write_idx_directory(tmp_path / "fashion")
    overrides = {"data.path": tmp_path / "fashion"} if file.stem.startswith("fashion") else {}
    if file.stem.startswith("char"):
        overrides = {"data.path": ROOT / "pyproject.toml", "data.context": 16, "model.layers": 1}
    if "warmup_steps" in file.read_text():
        overrides["optimizer.learning_rate.warmup_steps"] = 2
    tt.run(
        file, tmp_path / "run", {"train.steps": 20, "train.log_every": 10, "train.batch_size": 8, **overrides}
    )
    history = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert history[-1]["step"] == 20 and history[-1]["loss"] < history[0]["loss"]


def test_run_prints_optimizer_of_each_leaf(tmp_path, capsys):
    tt.run(ROOT / "configs/digits_per_path.yaml", tmp_path, ["train.steps=1"])
    lines_by_path = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "frozen" in lines_by_path["hidden0/bias"] and "momentum at 0.05" in lines_by_path["head/bias"]
    assert "optax:lion" in lines_by_path["head/kernel"]


def test_run_infers_regression_from_targets(tmp_path, config):
    x = sample_normal(300, 3)
    np.savez(config["data"]["path"], x=x, y=x @ [1, 2, -1])
    summary = tt.run(config, tmp_path / "run", ["model={type: mlp, hidden: []}", "train.epochs=30"])
    assert summary["validation"]["rmse"] < 0.01
    np.savez(tmp_path / "other.npz", x=np.zeros((3, 3)), y=np.full(3, 5))
    assert experiment.evaluate(tmp_path / "run", tmp_path / "other.npz")["test"]["rmse"] == pytest.approx(
        5, abs=0.01
    )


def test_stored_config_reproduces_run(tmp_path, config):
    tt.run(config, tmp_path / "a")
    tt.run(tmp_path / "a/config.yaml", tmp_path / "b")
    assert get_leaf_bytes(tt.load(tmp_path / "a")) == get_leaf_bytes(tt.load(tmp_path / "b"))


def test_resume_with_more_epochs_equals_uninterrupted_run(tmp_path, config):
    expected = tt.run(config, tmp_path / "a", ["train.epochs=7"])
    tt.run(config, tmp_path / "b")
    assert (
        experiment.resume(tmp_path / "b", ["train.epochs=7"]) == expected == experiment.resume(tmp_path / "b")
    )
    assert get_leaf_bytes(tt.load(tmp_path / "a")) == get_leaf_bytes(tt.load(tmp_path / "b"))
    for name in ["metrics.jsonl", "config.yaml"]:
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


def test_resume_applies_and_records_new_learning_rate(tmp_path, config):
    step = tt.run(config, tmp_path / "run")["step"]
    previous_params = tt.load(tmp_path / "run", select="params")
    experiment.resume(
        tmp_path / "run", ["train.steps=40", "optimizer.learning_rate=0", "optimizer.clip_norm=1"]
    )
    assert get_leaf_bytes(tt.load(tmp_path / "run", select="params")) == get_leaf_bytes(previous_params)
    record = json.loads((tmp_path / "run/overrides.jsonl").read_text())
    assert record["step"] == step and record["changes"]["optimizer.learning_rate"] == {"from": 0.03, "to": 0}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden=[9]", "model.hidden"),
        pytest.param("seed=1", "seed cannot change", marks=pytest.mark.slow),
        pytest.param("train.batch_size=8", "train.batch_size cannot change", marks=pytest.mark.slow),
        ("train.epochs=1", "already"),
        ("data.path=other.npz", "x: was"),
    ],
)
def test_resume_rejects_incompatible_override(tmp_path, monkeypatch, config, override, message):
    monkeypatch.chdir(tmp_path)
    np.savez("other.npz", x=make_blobs()[0] + 1, y=make_blobs()[1])
    summary = tt.run(config, "run")
    with pytest.raises(TensortreeError, match=message):
        experiment.resume("run", [override])
    assert experiment.resume("run") == summary and not (tmp_path / "run/overrides.jsonl").exists()


def test_run_never_overwrites_existing_directory(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    tt.run(config), tt.run(config)
    assert sorted(directory.name for directory in (tmp_path / "runs").iterdir()) == ["run", "run-2"]
    for out in ["runs/run", "runs", "blobs.npz"]:
        with pytest.raises(TensortreeError, match="never overwritten"):
            tt.run(config, out)


def test_early_stopping_summary_reports_best_checkpoint(tmp_path, config):
    np.savez(config["data"]["path"], x=sample_normal(103, 5), y=make_blobs()[1])
    summary = tt.run(config, tmp_path / "run", ["train.epochs=50", "train.patience=2", "train.average=0.5"])
    history = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert summary == {
        "checkpoint": "best",
        "step": history[-3]["step"],
        "validation": history[-3]["validation"],
    }
    assert experiment.evaluate(tmp_path / "run") == summary == experiment.resume(tmp_path / "run")
    assert experiment.evaluate(tmp_path / "run", which="last")["validation"] == history[-1]["validation"]


@pytest.mark.slow
def test_init_section_restores_weights_of_another_run(tmp_path, config):
    tt.run(config, tmp_path / "a", ["train.average=0.9"])
    source_params = tt.load(tmp_path / "a", select="extras/average/params")
    init_overrides = {"init": tmp_path / "a", "optimizer": "frozen", "train.steps": 1}
    assert tt.run(config, tmp_path / "b", init_overrides)["step"] == 1
    assert get_leaf_bytes(tt.load(tmp_path / "b", select="params")) == get_leaf_bytes(source_params)

    with pytest.raises(TensortreeError, match=r"(?s)init: .*params/head/bias: float32\[7\]"):
        tt.run(config, tmp_path / "c", init_overrides | {"model.outputs": 7})
    with pytest.warns(UserWarning, match="params/head/kernel"):
        tt.run(
            config,
            tmp_path / "c",
            init_overrides | {"model.outputs": 7, "init": {"path": tmp_path / "a", "partial": True}},
        )
    assert get_leaf_bytes(tt.load(tmp_path / "c", select="params/hidden0")) == get_leaf_bytes(
        source_params["hidden0"]
    )
    shutil.rmtree(tmp_path / "a")
    assert experiment.resume(tmp_path / "b", ["train.steps=2"])["step"] == 2


def test_diverged_run_keeps_last_finite_state(tmp_path, config):
    np.savez(config["data"]["path"], x=sample_normal(50, 3), y=sample_normal(50))
    with pytest.raises(TensortreeError, match="not finite"):
        tt.run(
            config,
            tmp_path / "run",
            ["model=mlp", "optimizer={type: const_step, learning_rate: 30}", "train.steps=99"],
        )
    assert tt.tree.all_finite(tt.load(tmp_path / "run"))


def test_evaluate_rejects_changed_data_but_accepts_explicit_file(tmp_path, config):
    schedule = {"optimizer.learning_rate": {"type": "cosine", "peak": 0.03, "warmup_steps": 10}}
    tt.run(config, tmp_path / "run", schedule)
    np.savez(config["data"]["path"], x=make_blobs()[0][:9], y=make_blobs()[1][:9])
    with pytest.raises(TensortreeError, match="the data has changed"):
        experiment.evaluate(tmp_path / "run")
    assert experiment.evaluate(tmp_path / "run", config["data"]["path"])["test"]["accuracy"] == 1


def test_resume_replaces_constant_rate_with_schedule(tmp_path, config):
    tt.run(config, tmp_path / "run")
    previous_params = tt.load(tmp_path / "run", select="params")
    experiment.resume(
        tmp_path / "run", ["train.steps=40", "optimizer.learning_rate={type: linear, peak: 1, steps: 9}"]
    )
    assert_close(
        tt.load(tmp_path / "run", select="params"), previous_params
    )  # The schedule reached 0 before the resume.
