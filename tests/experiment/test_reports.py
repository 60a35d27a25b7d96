import json
import re
import shutil
from html.parser import HTMLParser

import nbclient
import nbformat
import numpy as np
import pytest
from helpers import ROOT, make_blobs, run_command, write_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tensortree as tt
from tensortree import TensortreeError, experiment, nn, optim
from tensortree.experiment.reports.records import RunRecord
from tensortree.train import parameter_statistics

SCRIPT_TAG = '<script>alert("x")</script>'


class ParsedPage(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture
def config(tmp_path):
    file = write_table(tmp_path / "t.csv")
    file.write_text(file.read_text().replace("small", SCRIPT_TAG))
    data = {"type": "table", "path": file, "target": "kind", "drop": "price"}
    return {
        "data": data,
        "model": {"type": "mlp", "hidden": [8]},
        "train": {"epochs": 40, "tensorboard": True},
    }


def test_run_report_escapes_user_text(tmp_path, config, monkeypatch):
    monkeypatch.setattr(parameter_statistics, "NEGLIGIBLE_SECONDS", 100)
    summary = tt.run(config, tmp_path / "<i>")
    page = ParsedPage(tmp_path / "<i>/report.html")
    assert not page.tags & {"script", "i", "src", "href", "link"} and SCRIPT_TAG in page.texts
    assert {
        "loss",
        "accuracy",
        "learning rate",
        "steps per second",
        "hidden0/kernel",
        "adam at 0.001",
    } <= set(page.texts)
    matrix = np.array(json.loads((tmp_path / "<i>/outcomes.json").read_text())["confusion"])
    assert matrix.sum(1).tolist() == [16, 8] and matrix.trace() / 24 == summary["validation"]["accuracy"]


@pytest.mark.slow
def test_comparison_report_lists_differing_settings(tmp_path, config):
    for name, rate in [("slow", 1e-4), ("fast", 0.03)]:
        tt.run(
            config,
            tmp_path / name,
            {"optimizer.learning_rate": rate, "data.target": "price", "data.drop": []},
        )
    points = np.array(json.loads((tmp_path / "fast/outcomes.json").read_text())["points"])
    rmse = experiment.evaluate(tmp_path / "fast")["validation"]["rmse"]
    assert np.sqrt(np.mean(np.diff(points) ** 2)) == pytest.approx(rmse, rel=1e-3)
    assert run_command("report", "slow", "fast", cwd=tmp_path).returncode == 0
    texts = list(filter(None, ParsedPage(tmp_path / "report.html").texts))
    assert texts[texts.index("rank") :][:3] == ["rank", "optimizer.learning_rate", "validation rmse"]
    assert texts.index("fast") < texts.index("slow") and "Predicted against actual" in texts


@pytest.mark.slow
def test_text_run_report_contains_sample(tmp_path):
    (tmp_path / "t.txt").write_text("<b>&" * 200)
    model = {"type": "gru", "features": 8, "layers": 1}
    config = {"data": {"type": "text", "path": tmp_path / "t.txt", "context": 8}, "model": model}
    tt.run(config | {"optimizer": {"learning_rate": 0.1}, "train": {"steps": 40}}, tmp_path / "run")
    assert any("<b>&<b>&" in text for text in ParsedPage(tmp_path / "run/report.html").texts)


def test_probes_match_leaf_norms_and_detect_dead_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(
        parameter_statistics, "NEGLIGIBLE_SECONDS", 100
    )  # This makes probing independent of machine load.
    trainer = tt.Trainer(nn.mlp(3, [4]), "cross_entropy", optim.const_step(0.1))
    data = make_blobs(20)
    initial_state = trainer.init(data[0])
    trainer.fit(initial_state, data, steps=1, checkpoint=tmp_path / "a")
    kernel, grad = (
        initial_state.params["head"]["kernel"],
        trainer.grad(initial_state, data)[1]["head"]["kernel"],
    )
    norm, gradient_norm = np.linalg.norm(kernel - 0.1 * grad), np.linalg.norm(grad)
    (probe,) = RunRecord(tmp_path / "a").probes
    assert probe["leaves"]["head/kernel"] == pytest.approx(
        [norm, gradient_norm, 0.1 * gradient_norm / norm], rel=0.01
    )

    initial_state.params["hidden0"]["bias"] -= 100
    trainer.fit(initial_state, data, steps=100, checkpoint=tmp_path / "b")
    leaf_warnings = {leaf.path: leaf.warning for leaf in RunRecord(tmp_path / "b").build_leaf_rows()}
    assert (leaf_warnings["hidden0/kernel"], leaf_warnings["head/bias"]) == ("dead", "")


def test_diverged_run_report_marks_exploding_leaves(tmp_path, config):
    with pytest.raises(TensortreeError, match="not finite"):
        tt.run(config, tmp_path / "run", ["optimizer={type: const_step, learning_rate: 1e30}"])
    texts = ParsedPage(tmp_path / "run/report.html").texts
    assert "exploding" in texts and any(text.startswith("Diverged") for text in texts)


def test_report_downsamples_long_history_and_keeps_spike(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run")
    lines = (f'{{"step": {10 * n}, "loss": {50 if n == 77_777 else 1}}}\n' for n in range(1, 100_001))
    (run / "metrics.jsonl").write_text("".join(lines))
    page = experiment.report(run, tmp_path / "page.html")
    assert page.stat().st_size < 20_000 and {"40", "1M"} <= set(ParsedPage(page).texts)


@pytest.mark.slow
def test_tensorboard_events_and_learning_rates_follow_resume(tmp_path, config):
    run = tmp_path / "run"
    tt.run(config, run, ["train.epochs=4", "checkpoint={every_steps: 3, keep: 9}"])
    for directory in sorted(run.glob("checkpoints/step-*"))[2:]:  # Simulate a kill after step 6.
        shutil.rmtree(directory)
    for file in run.glob("tensorboard/*"):  # The name has a timestamp with one-second resolution.
        file.rename(file.with_name("events.out.tfevents.1"))
    experiment.resume(run, ["optimizer.learning_rate=0.5"])
    history = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("validation/loss")
    assert [event.step for event in events] == [3, 6, 9, 12]
    assert [event.value for event in events] == pytest.approx([row["validation"]["loss"] for row in history])
    assert dict(RunRecord(run).learning_rates["adam"]) == {
        step: 0.001 if step < 6 else 0.5 for step in range(13)
    }


@pytest.mark.slow
def test_notebook_displays_one_progress_bar_and_html_summary():
    code = """
import numpy as np, tensortree as tt
trainer = tt.Trainer(tt.nn.Sequential(**{"<b>": tt.nn.Dense(1)}), "mse")
state, _ = trainer.fit(trainer.init(np.eye(2)), (np.eye(2), np.ones(2)), epochs=30)
tt.tree.summary(state.params)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    outputs = nbclient.execute(notebook, timeout=120).cells[0].outputs
    progress, summary = (output.data for output in outputs if "data" in output)
    assert re.search(r'(?s)<progress value="1.000">.*step 30/30.*loss', progress["text/html"])
    assert "\n&lt;b&gt;\n" in summary["text/html"] and summary["text/plain"].startswith("path ")
