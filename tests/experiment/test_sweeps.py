import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import CompilationRecorder, assert_close, get_leaf_bytes, make_blobs, run_command, write_table

import tensortree as tt
from tensortree import TensortreeError, experiment
from tensortree.data import npz_files
from tensortree.experiment.config.document import Document
from tensortree.experiment.sweeps import grid

CONFIG = """
data: {type: npz, path: blobs.npz}
model: {type: mlp, hidden: [8], dropout: 0.1}
optimizer: {type: momentum, learning_rate: {type: cosine, peak: 0.1, warmup_steps: 2}}
train: {epochs: 3, batch_size: 16}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("blobs.npz", **dict(zip("xy", make_blobs(), strict=True)))
    (tmp_path / "c.yaml").write_text(CONFIG)
    return tmp_path / "c.yaml"


@pytest.mark.slow
def test_trials_share_data_and_compilation_and_match_standalone_runs(config, monkeypatch, capsys):
    reads, read = [], npz_files.read_npz
    monkeypatch.setattr(npz_files, "read_npz", lambda file: reads.append(file) or read(file))
    values = ["optimizer.learning_rate.peak=0.001,0.1,1e30", "optimizer.weight_decay=0,0.1", "seed=0,1"]
    with CompilationRecorder() as compiled:
        summary = tt.sweep(config, values, "s")
    assert len(reads) == 1 and (compiled.count("jit(run_steps)"), compiled.count("jit(_evaluate_block)")) == (
        1,
        1,
    )

    best, worst = summary["ranking"][0], summary["ranking"][-1]
    assert len(summary["ranking"]) == 6 and best["settings"]["optimizer.learning_rate.peak"] == 0.1
    assert list(worst["without_score"].values()) == ["diverged"] * 2 and "±" in capsys.readouterr().out
    losses = [experiment.evaluate(f"s/{run}")["validation"]["loss"] for run in best["runs"]]
    assert_close(best["scores"]["loss"], {"mean": np.mean(losses), "deviation": np.std(losses, ddof=1)})
    tt.run("s/best.yaml", "best")
    assert_close(tt.load("best"), tt.load(f"s/{best['runs'][0]}"))
    tt.run(config, "standalone", ["optimizer.weight_decay=0.1", "seed=1"])
    assert_close(tt.load("standalone"), tt.load("s/trial-007"))
    assert len(experiment.predict("s/trial-007", "blobs.npz")["prediction"]) == 103
    assert experiment.resume("s/trial-007", ["train.epochs=4"])["step"] == 21


@pytest.mark.slow
def test_regression_trials_use_per_seed_target_scaling(tmp_path):
    data = {"type": "table", "path": write_table(tmp_path / "t.csv"), "target": "price"}
    config = {"data": data, "model": "mlp", "train": {"epochs": 2}}
    with CompilationRecorder() as compiled:
        tt.sweep(
            config,
            {"seed": range(2), "optimizer.type": ["adam", "optax:sgd"], "optimizer.learning_rate": 0.01},
            tmp_path / "s",
        )
    assert compiled.count("jit(run_steps)") == 2
    standalone = tt.run(config, tmp_path / "standalone", {"seed": 1, "optimizer.learning_rate": 0.01})
    trial = json.loads((tmp_path / "s/trial-002/summary.json").read_text())
    assert_close(trial["validation"], standalone["validation"])


def test_sweep_validates_all_configs_before_training(config):
    for values, message in [
        (["model.dropout=0,1.5"], "model.dropout: expected a number"),
        (["optimizer.type=adam,adma"], "Did you mean 'adam'"),
        (["model.dropout={uniform: [0, 0.5]}"], "needs draws"),
        ({"seed": range(101), "train.epochs": range(1, 101)}, "10,000"),
        ([], "needs lists"),
        (["seed=0,1", "by=acuracy"], "Did you mean 'accuracy'"),
    ]:
        with pytest.raises(TensortreeError, match=message):
            tt.sweep(config, values, "s")
    assert not (config.parent / "s").exists()


@pytest.mark.slow
def test_failed_trial_does_not_affect_other_trials(config):
    with pytest.raises(TensortreeError, match=r"(?s)1 of 2 trials failed.*trial-000.*no such file"):
        tt.sweep(config, ["data.path=missing.npz,blobs.npz"], "s")
    assert json.loads((config.parent / "s/summary.json").read_text())["ranking"][0]["runs"] == ["trial-001"]
    (config.parent / "failing.py").write_text("def check_width(state, record, width): assert width != 3")
    with pytest.raises(TensortreeError, match="trial-000: AssertionError"):
        tt.sweep(config, ["train.callbacks=[{type: 'failing:check_width', width: 3}],[]"], "callbacks")
    assert (config.parent / "callbacks/trial-001/summary.json").exists()

    assert not tt.sweep(config, ["data.path=blobs.npz"], "s")["failed"]  # An unstarted trial can be removed.
    np.savez("blobs.npz", **dict(zip("xy", make_blobs(seed=1), strict=True)))
    with pytest.raises(TensortreeError, match="has changed since"):
        tt.sweep(config, ["seed=0,1"], "s")


def test_ranking_and_best_config_reflect_resumed_trial(config):
    tt.sweep(config, ["model.hidden.0=1,2", "by=loss"], "s")
    experiment.resume("s/trial-000", ["train.epochs=60"])
    assert experiment.resume_sweep("s")["ranking"][0]["settings"] == {"model.hidden": [1], "train.epochs": 60}
    assert Document("s/best.yaml").values["train"]["epochs"] == 60


def test_draws_stay_in_bounds_and_extend_deterministically(config):
    section = """
sweep:
  optimizer.learning_rate.peak: {log_uniform: [1e-4, 1]}
  optimizer.momentum: {uniform: [0.99, 0.9999]}
  train.epochs: {integer: [2, 3]}
  seed: [0, 1]
"""
    config.write_text(CONFIG + section)

    def generate_configs(count):
        document = grid.add_sweep_values(Document(config), [f"draws={count}"])
        return [trial.values for trial in grid.generate_trials(document)[1]]

    trial_configs = generate_configs(200)
    assert len(trial_configs) == 400 and trial_configs[:6] == generate_configs(3)
    rates = np.log10([trial["optimizer"]["learning_rate"]["peak"] for trial in trial_configs])
    assert rates.min() >= -4 and rates.max() <= 0 and abs(np.median(rates) + 2) < 0.4
    assert len({trial["optimizer"]["momentum"] for trial in trial_configs}) > 150
    assert {trial["train"]["epochs"] for trial in trial_configs} == {2, 3}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_interrupted_sweep_resumes_without_repeating_trials(config, signal_number):
    values = ["seed=0,1,2,3,4,5", "train.epochs=150"]
    sweep = subprocess.Popen([sys.executable, "-m", "tensortree", "sweep", config, *values, "--quiet"])
    directory = config.parent / "runs/c-sweep"
    while sweep.poll() is None and not list(directory.glob("trial-*/report.html")):
        time.sleep(0.01)
    sweep.send_signal(signal_number)
    assert sweep.wait(60) == -signal_number
    finished = {file: file.stat().st_mtime_ns for file in directory.glob("trial-*/summary.json")}
    assert 0 < len(finished) < 6
    resumed = (
        run_command("resume", directory)
        if signal_number == signal.SIGTERM
        else run_command("sweep", config, *values)
    )
    assert f"{6 - len(finished)} remaining" in resumed.stdout, resumed.stderr
    assert finished == {file: file.stat().st_mtime_ns for file in finished}

    tt.sweep(config, values, "uninterrupted", quiet=True)
    for trial in (f"trial-00{n}" for n in range(6)):
        assert get_leaf_bytes(tt.load(directory / trial)) == get_leaf_bytes(tt.load(f"uninterrupted/{trial}"))
    assert (
        len(tt.sweep(config, ["seed=0,1,2,3,4,5,6", values[1]], "uninterrupted")["ranking"][0]["runs"]) == 7
    )
    with pytest.raises(TensortreeError, match="other trials"):
        tt.sweep(config, values[:1], "uninterrupted")


def test_sweep_rejects_changed_init_source(config):
    tt.run(config, "base", quiet=True)
    tt.sweep(config, ["init=base", "seed=0"], "s", quiet=True)
    experiment.resume("base", ["train.epochs=4"], quiet=True)
    with pytest.raises(TensortreeError, match=r"init: .*base has changed since the sweep started"):
        tt.sweep(config, ["init=base", "seed=0,1"], "s", quiet=True)
