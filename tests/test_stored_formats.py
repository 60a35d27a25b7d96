"""Backward compatibility with each stored format version. The fixtures are never regenerated."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, get_leaf_bytes

import tensortree as tt
from tensortree import experiment

FORMAT_1 = ROOT / "tests/fixtures/format-1"
TREE = {
    "matrix": np.arange(6, dtype="f4").reshape(2, 3).T,
    "kinds": [
        np.array([1.5], jnp.bfloat16),
        np.array(2**40),
        np.array([True]),
        np.array([1j]),
        jax.random.key(7),
    ],
    "plain": (1, 2.5, "text", None, {}),
    "a/b.c": {3: np.zeros((0, 2), "u1")},
}


def test_load_reads_format_1_checkpoint():
    assert (
        get_leaf_bytes(tt.load(FORMAT_1 / "checkpoint"))
        == get_leaf_bytes(TREE)
        == get_leaf_bytes(tt.load(FORMAT_1 / "checkpoint", like=TREE))
    )


def test_format_1_run_evaluates_and_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    summary = json.loads((run_directory / "summary.json").read_text())
    assert experiment.evaluate(run_directory)["validation"] == pytest.approx(summary["validation"], rel=1e-5)
    original_metrics = (run_directory / "metrics.jsonl").read_text()
    resumed = experiment.resume(run_directory, ["train.epochs=9"])
    assert resumed["validation"]["loss"] < summary["validation"]["loss"]
    assert (run_directory / "metrics.jsonl").read_text().startswith(original_metrics)


def test_format_1_table_run_predicts_and_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "table-run", tmp_path / "run")
    predictions = experiment.predict(run_directory, run_directory / "shop.csv")["prediction"]
    assert predictions[:2] == pytest.approx([56681.3, 54131.7], rel=1e-5)
    assert "hidden0/kernel" in experiment.report(run_directory, tmp_path / "page.html").read_text(
        encoding="utf-8"
    )
    assert experiment.resume(run_directory, ["train.steps=30"])["step"] == 30


def test_format_1_interrupted_run_matches_uninterrupted_run(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "interrupted-run", tmp_path / "run")
    summary = experiment.resume(run_directory)
    records = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    # The expected values come from an uninterrupted run of the release that wrote the fixture.
    assert [record["loss"] for record in records] == pytest.approx(
        [2.29804, 1.83272, 1.57329, 1.57775], rel=1e-3
    )
    assert summary["validation"]["loss"] == pytest.approx(1.48491, rel=1e-3)


def test_format_1_image_run_predicts_and_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "image-run", tmp_path / "run")
    predictions = experiment.predict(run_directory, run_directory / "images")["probability_dark"]
    assert predictions[[0, 4]] == pytest.approx([0.965568, 7.0338e-4], rel=1e-3)
    assert experiment.resume(run_directory, ["train.steps=35"])["step"] == 35


def test_format_1_text_run_samples_and_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "text-run", tmp_path / "run")
    assert experiment.sample(run_directory, "one", 20, temperature=0) == "one two three. one two "
    assert experiment.resume(run_directory, ["train.steps=155"])["validation"]["loss"] < 0.1


def test_format_1_sweep_adds_trials_and_keeps_stored_trials(tmp_path):
    sweep_directory = shutil.copytree(FORMAT_1 / "sweep", tmp_path / "sweep")
    stored_ranking = json.loads((sweep_directory / "summary.json").read_text())["ranking"]
    assert experiment.resume_sweep(sweep_directory)["ranking"] == stored_ranking
    config = {
        "data": "digits",
        "model": {"type": "mlp", "hidden": []},
        "optimizer": {"type": "const_step"},
        "train": {"steps": 20},
    }
    ranking = tt.sweep(config, {"optimizer.learning_rate": [0.1, 0.5, 0.001]}, out=sweep_directory)["ranking"]
    assert ranking[:2] == stored_ranking and ranking[2]["runs"] == ["trial-002"]


def test_format_1_run_keeps_split_with_missing_class(tmp_path):
    run = shutil.copytree(FORMAT_1 / "rare-class-run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    assert experiment.evaluate(run)["validation"] == pytest.approx(summary["validation"], rel=1e-5)
    for steps in (6, 7):
        assert experiment.resume(run, [f"train.steps={steps}"])["step"] == steps
