import json

import numpy as np
import pytest
from helpers import run_command, sample_normal

import tensortree as tt
from tensortree import TensortreeError, experiment

LINE = "the quick brown fox jumps\n"


def create_text_config(tmp_path, model, steps=150):
    (tmp_path / "t.txt").write_text(LINE * 40)
    return {
        "data": {"type": "text", "path": tmp_path / "t.txt", "context": 12, "stride": 1},
        "model": model,
        "optimizer": {"learning_rate": 0.01},
        "train": {"steps": steps, "batch_size": 16},
    }


@pytest.mark.parametrize(
    "model", [{"type": "gru", "features": 32, "layers": 1}, {"type": "transformer", "width": 32, "layers": 1}]
)
@pytest.mark.slow
def test_text_model_trains_samples_and_evaluates_new_file(tmp_path, model):
    run = tmp_path / "run"
    scores = tt.run(create_text_config(tmp_path, model), run)["validation"]
    assert scores["loss"] < 0.2 and scores["perplexity"] == pytest.approx(np.exp(scores["loss"]))
    assert json.loads((run / "vocabulary.json").read_text()) == sorted(set(LINE))
    (tmp_path / "t.txt").unlink()
    assert (
        run_command("sample", run, "--prompt", "the q", "--length", 47, "--temperature", 0).stdout
        == LINE * 2 + "\n"
    )
    (tmp_path / "other.txt").write_text("quick brown")
    assert experiment.evaluate(run, tmp_path / "other.txt")["test"]["loss"] < 0.3
    with pytest.raises(TensortreeError, match="prompt: line 1 has the character 'T'"):
        experiment.sample(run, "The")


@pytest.mark.slow
def test_text_run_rejects_non_causal_model(tmp_path):
    def create_conv_model(padding):
        layers = [
            {"type": "embedding", "features": 4},
            {"type": "conv", "features": 4, "kernel_size": 3, "padding": padding},
        ]
        return {"type": "sequential", "layers": [*layers, "dense"]}

    for model in [
        {"type": "rnn", "bidirectional": True},
        {"type": "transformer", "causal": False},
        create_conv_model("same"),
    ]:
        with pytest.raises(TensortreeError, match="the model is not causal"):
            tt.run(create_text_config(tmp_path, model), tmp_path / "run")
    assert (
        tt.run(create_text_config(tmp_path, create_conv_model([[2, 0]]), steps=1), tmp_path / "run")["step"]
        == 1
    )


def test_sequence_model_infers_one_output_per_sequence(tmp_path):
    x = sample_normal(200, 5, 2)
    np.savez(tmp_path / "d.npz", x=x, y=x[:, -1, 0] > 0)
    model = {"type": "lstm", "features": 8, "layers": 1}
    config = {"data": {"type": "npz", "path": tmp_path / "d.npz"}, "model": model, "train": {"steps": 200}}
    assert tt.run(config, tmp_path / "run", ["optimizer.learning_rate=0.02"])["validation"]["accuracy"] > 0.9


def test_nested_layer_error_names_key_path(tmp_path):
    layers = ["flatten", {"type": "residual", "layers": [{"type": "Dense", "featurs": 3}]}]
    with pytest.raises(TensortreeError, match=r"model.layers.1.layers.0.featurs: .*Did you mean 'features'"):
        tt.run(create_text_config(tmp_path, {"type": "sequential", "layers": layers}), tmp_path / "run")
