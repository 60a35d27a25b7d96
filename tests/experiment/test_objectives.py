"""Objectives, metrics, monitors and the optimizers that need more than gradients, through the runner."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, make_blobs, sample_normal, write_image_directory
from sklearn import metrics

import tensortree as tt
from tensortree import TensortreeError, experiment
from tensortree.experiment.runs.assembly import build_setup, load_dataset
from tensortree.experiment.runs.trained_run import TrainedRun

USER_MODULE = """
import jax.numpy as jnp
import optax
from tensortree.objectives.metrics import Metric

def compute_penalized_loss(apply, batch):
    logits = apply(batch.x)
    error = optax.softmax_cross_entropy_with_integer_labels(logits, batch.y)
    penalty = 0.1 * jnp.square(logits).mean(1)
    return {"loss": error + penalty, "label_error": error, "penalty": penalty}

def compute_reconstruction_loss(apply, batch):
    pixels = batch.x.reshape(len(batch.x), -1)
    return jnp.square(apply(batch.x) - pixels).mean(1)

class HitRate(Metric):
    mode = "max"

    def compute_statistics(self, outputs, batch):
        hits = (outputs.argmax(1) == batch.y) * batch.loss_weights
        return hits.sum(), batch.loss_weights.sum()

    def compute_value(self, statistics):
        return statistics[0] / statistics[1]

hit_rate = HitRate()
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_objectives.py").write_text(USER_MODULE)
    x = sample_normal(200, 3)
    y = (x[:, 0] + sample_normal(200) > 0).astype(int)
    np.savez("d.npz", x_train=x[:120], y_train=y[:120], x_val=x[120:], y_val=y[120:])
    np.savez("validation.npz", x=x[120:], y=y[120:])
    return {
        "data": {"type": "npz", "path": "d.npz"},
        "model": {"type": "mlp", "hidden": []},
        "optimizer": {"learning_rate": 0.1},
        "train": {"steps": 20},
    }


def read_history(run):
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def test_objective_terms_appear_in_all_outputs(config):
    overrides = ["train.objective=my_objectives:compute_penalized_loss", "train.tensorboard=true"]
    scores = tt.run(config, "run", overrides)["validation"]
    params, validation = tt.load("run", select="params/head"), np.load("validation.npz")
    logits = validation["x"] @ params["kernel"] + params["bias"]
    assert_close(scores["penalty"], 0.1 * np.square(logits).mean())
    assert_close(scores["loss"], scores["penalty"] + scores["label_error"])
    record = read_history("run")[-1]
    assert (
        record["validation"] == scores == experiment.evaluate("run")["validation"] and record["penalty"] > 0
    )
    (event_file,) = Path("run/tensorboard").rglob("events*")
    assert event_file.read_bytes().count(b"label_error") == 2 * len(read_history("run"))
    assert Path("run/report.html").read_text(encoding="utf-8").count("label_error") >= 2


@pytest.mark.slow
def test_autoencoder_trains_on_images_with_classes(config):
    write_image_directory(Path("pets"))
    config["data"] = {"type": "images", "path": "pets", "size": 4}
    overrides = ["train.objective=my_objectives:compute_reconstruction_loss", "model.outputs=48"]
    summary = tt.run(config, "run", [*overrides, "optimizer.learning_rate=0.01", "train.steps=60"])
    assert summary == experiment.evaluate("run") and summary["validation"].keys() == {"loss"}
    assert summary["validation"]["loss"] < read_history("run")[0]["loss"] / 2
    assert json.loads(Path("run/outcomes.json").read_text()) == {}
    assert experiment.predict("run", "pets")["prediction"].shape == (20, 48)
    assert "loss" in experiment.report("run").read_text(encoding="utf-8")


def test_ignored_labels_are_excluded_from_confusion_matrix(config):
    x, y = make_blobs(90)
    y[::3] = -100
    np.savez("d.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    assert tt.run(config, "run")["validation"]["accuracy"] == 1
    outcomes = json.loads(Path("run/outcomes.json").read_text())
    assert outcomes["labels"] == ["0", "1", "2"]
    assert outcomes["confusion"] == np.diag(np.bincount(y[y >= 0])).tolist()


@pytest.mark.slow
def test_monitored_metric_selects_best_checkpoint(config):
    names = "[roc_auc, f1, accuracy, my_objectives:HitRate]"
    overrides = [f"train.metrics={names}", "train.monitor=roc_auc", "train.patience=2", "train.log_every=1"]
    scores = tt.run(config, "run", overrides)["validation"]
    predictions, y = experiment.predict("run", "validation.npz"), np.load("validation.npz")["y"]
    assert_close(scores["roc_auc"], metrics.roc_auc_score(y, predictions["probability_1"]))
    assert_close(scores["f1"], metrics.f1_score(y, predictions["prediction"]))
    assert_close(scores["HitRate"], scores["accuracy"])
    assert scores["roc_auc"] == max(record["validation"]["roc_auc"] for record in read_history("run"))
    assert experiment.resume("run")["validation"] == scores


@pytest.mark.slow
def test_monitored_term_requires_mode(config):
    overrides = ["train.objective=my_objectives:compute_penalized_loss", "train.monitor=penalty"]
    with pytest.raises(TensortreeError, match="needs mode"):
        tt.run(config, "run", overrides)
    tt.run(config, "run", [*overrides, "train.mode=max"])
    expected = max(record["validation"]["penalty"] for record in read_history("run"))
    assert experiment.evaluate("run", which="best")["validation"]["penalty"] == expected


@pytest.mark.parametrize(
    ("values", "name", "is_maximized"),
    [
        ({"by": "hits"}, "hits", True),
        pytest.param({"by": "area"}, "area", True, marks=pytest.mark.slow),
        pytest.param({"by": "min:hits"}, "hits", False, marks=pytest.mark.slow),
        pytest.param({"by": "max:loss"}, "loss", True, marks=pytest.mark.slow),
        pytest.param({"train.monitor": "hits"}, "hits", True, marks=pytest.mark.slow),
        pytest.param({"train.monitor": "area", "train.mode": "min"}, "area", False, marks=pytest.mark.slow),
    ],
)
def test_sweep_ranks_in_direction_of_metric(config, values, name, is_maximized):
    config["train"]["metrics"] = {"hits": "my_objectives:hit_rate", "area": "roc_auc"}
    summary = tt.sweep(config, {"optimizer.learning_rate": [1e-6, 0.1], **values}, "s", quiet=True)
    first, second = (row["scores"][name]["mean"] for row in summary["ranking"])
    assert summary["by"] == name and first != second and (first > second) == is_maximized
    assert experiment.resume_sweep("s", quiet=True) == summary


@pytest.mark.slow
def test_lbfgs_solves_least_squares(config):
    x = sample_normal(64, 3)
    np.savez("d.npz", x_train=x, y_train=x @ [1, 2, -1], x_val=x, y_val=x @ [1, 2, -1])
    config |= {"optimizer": "optax:lbfgs", "train": {"steps": 10, "batch_size": 64}}
    tt.run(config, "run")
    assert experiment.resume("run", ["train.steps=15"])["validation"]["rmse"] < 1e-3


@pytest.mark.slow
def test_schedule_free_run_uses_evaluation_parameters(config):
    config["optimizer"] = {"type": "optax.contrib:schedule_free_adamw", "learning_rate": 0.3}
    summary = tt.run(config, "run")
    stored_config = TrainedRun("run", None).config
    state = tt.load("run", like=build_setup(stored_config, load_dataset(stored_config)).state)
    state_type = optax.contrib.ScheduleFreeState
    nodes = jax.tree.leaves(state.opt_state, is_leaf=lambda node: isinstance(node, state_type))
    (optimizer_state,) = (node for node in nodes if isinstance(node, state_type))
    expected = optax.contrib.schedule_free_eval_params(optimizer_state, state.params)
    assert abs(expected["head"]["kernel"] - state.params["head"]["kernel"]).max() > 1e-3

    experiment.export("run", "weights.npz")
    assert_close(tt.load_weights("weights.npz"), expected)
    logits = np.load("validation.npz")["x"] @ expected["head"]["kernel"] + expected["head"]["bias"]
    probabilities = experiment.predict("run", "validation.npz")["probability_1"]
    assert_close(probabilities, 1 / (1 + np.exp(logits[:, 0] - logits[:, 1])))
    assert_close(experiment.evaluate("run")["validation"], summary["validation"])
