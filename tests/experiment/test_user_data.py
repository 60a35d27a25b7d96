import csv
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from helpers import (
    ROOT,
    assert_close,
    get_leaf_bytes,
    make_blobs,
    run_command,
    write_idx_directory,
    write_image_directory,
    write_table,
)

import tensortree as tt
from tensortree import TensortreeError, experiment


@pytest.fixture(scope="module")
def table_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    table = write_table(directory / "shop.csv")
    for target, dropped_column in [("kind", "price"), ("price", "kind")]:
        config = experiment.init(
            table, directory / f"{target}.yaml", {"data.drop": [dropped_column]}, target=target
        )
        tt.run(config, directory / target, quiet=True)
    return directory


def test_regression_metrics_use_original_target_units(table_runs, tmp_path):
    predicted = experiment.predict(table_runs / "price", table_runs / "shop.csv")["prediction"]
    actual = np.loadtxt(table_runs / "shop.csv", delimiter=",", skiprows=1, usecols=3)
    rmse = np.sqrt(np.mean((predicted - actual) ** 2))
    assert 1 < rmse < 200
    assert experiment.evaluate(table_runs / "price", table_runs / "shop.csv")["test"][
        "rmse"
    ] == pytest.approx(rmse, 1e-3)
    summary = json.loads((table_runs / "price/summary.json").read_text())
    assert experiment.evaluate(table_runs / "price") == summary
    run_copy = shutil.copytree(table_runs / "price", tmp_path / "run")
    assert experiment.resume(run_copy, ["train.epochs=205"], quiet=True)["validation"]["rmse"] < 300


@pytest.mark.slow
def test_prediction_csv_preserves_order_and_escapes_formulas(table_runs, tmp_path):
    csv_text = "=note;COLOUR;prediction;body_weight\n@cmd;Red;x;7,5\n-1,5;green;;2\n+x;;; \nok;blue;;900\n"
    (tmp_path / "new.csv").write_text(csv_text)
    result = run_command("predict", table_runs / "kind", tmp_path / "new.csv")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["'=note"] for row in rows] == ["'@cmd", "-1,5", "'+x", "ok"]
    assert [row["prediction"] for row in rows] == ["'=big", "small", "small", "'=big"]
    assert rows[0]["input_prediction"] == "x" and float(rows[0]["probability_=big"]) > 0.9
    assert all(
        float(row["probability_=big"]) + float(row["probability_small"]) == pytest.approx(1) for row in rows
    )
    assert "row 3, column 'COLOUR': 'green' is a category not seen" in result.stderr
    assert "row 5, column 'body_weight': '900' is far outside" in result.stderr


def test_predict_accepts_single_row_without_training_data(table_runs, tmp_path):
    run = shutil.copytree(table_runs / "kind", tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("shop.csv", "missing.csv"))
    (tmp_path / "one.csv").write_text('colour,Body Weight,note\npink,2.000,"3,5"\n')
    with pytest.warns(UserWarning, match="'pink'"):
        assert experiment.predict(run, tmp_path / "one.csv", out=tmp_path / "out.csv")["prediction"] == [
            "small"
        ]
    (tmp_path / "one.csv").write_text("colour,Body Weight\n,8\n")
    assert experiment.predict(run, tmp_path / "one.csv")["prediction"].tolist() == ["=big"]
    with pytest.raises(TensortreeError, match="is an input data file"):
        experiment.predict(run, tmp_path / "one.csv", out=tmp_path / "one.csv")
    (tmp_path / "one.csv").write_text("colour,Body Weight,kind\nred,8,huge\n")
    with pytest.raises(TensortreeError, match="row 2, column 'kind': 'huge' is not a label"):
        experiment.evaluate(run, tmp_path / "one.csv")
    (tmp_path / "one.csv").write_text("colour;Body Weight\nred;2.000\n")
    with pytest.raises(TensortreeError, match="is ambiguous"):
        experiment.predict(run, tmp_path / "one.csv")
    assert experiment.predict(run, tmp_path / "one.csv", ["data.decimal=."])["prediction"].tolist() == [
        "small"
    ]
    (tmp_path / "one.csv").write_text("colour,weight\nred,8\n")
    with pytest.raises(TensortreeError, match="no column 'Body Weight'"):
        experiment.predict(run, tmp_path / "one.csv")


@pytest.mark.slow
def test_image_run_supports_init_predict_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "pets")
    assert tt.run(experiment.init("pets"), "run", quiet=True)["validation"]["accuracy"] == 1
    predictions = experiment.predict("run", "pets", out="out.csv")
    assert [name.split("/")[0] for name in predictions["file"]] == predictions["prediction"].tolist()
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("dark/0.png,dark,")
    assert experiment.predict("run", "pets/light/2.png")["prediction"].tolist() == ["light"]
    experiment.predict("run", "pets", out="out.npz")
    assert np.load("out.npz")["file"].tolist() == predictions["file"].tolist()
    with pytest.raises(TensortreeError, match="never overwritten"):
        experiment.init("pets")

    experiment.export("run", "w.safetensors")
    assert {"head.kernel", "stage0.norm0.mean"} < set(safetensors.torch.load_file("w.safetensors"))
    assert "variance" in experiment.inspect("w.safetensors", select="stage0")
    tt.run("pets.yaml", "restored", ["init=w.safetensors", "optimizer=frozen", "train.steps=1"], quiet=True)
    assert get_leaf_bytes(tt.load("restored", select="params")) == get_leaf_bytes(
        tt.load("run", select="params")
    )


@pytest.mark.slow
def test_init_generates_trainable_configs_for_text_and_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = make_blobs()
    np.savez("blobs.npz", x=x, y=y)
    _, labels = write_idx_directory(tmp_path / "digits")
    tt.run(experiment.init("blobs.npz"), "a", quiet=True)
    assert np.mean(experiment.predict("a", "blobs.npz", out="out.npz")["prediction"] == y) > 0.95
    assert_close(sum(np.load("out.npz")[f"probability_{n}"] for n in range(3)), np.ones(len(y)))
    tt.run(experiment.init("digits"), "b", quiet=True)
    assert (experiment.predict("b", "digits/t10k-images-idx3-ubyte")["prediction"] == labels).all()
    summary = tt.run(
        experiment.init(ROOT / "README.md"), "c", ["train.steps=20", "model.features=16"], quiet=True
    )
    assert summary["validation"]["loss"] < np.log(len(set((ROOT / "README.md").read_text())))


USER_MODULE = """
import equinox, jax, numpy as np, tensortree as tt
from tables import WIDTH

def load_rows(batch_size, seed):
    x = np.random.default_rng(seed).normal(size=(64, 3)).astype("f4")
    batches = [(chunk, chunk.sum(1)) for chunk in np.split(x, 64 // batch_size)]
    return tt.data.Dataset(batches, batches)

def build_model(inputs, outputs, seed):
    return equinox.nn.MLP(inputs, outputs, WIDTH, 1, key=jax.random.key(seed))

def cubic_error(outputs, targets):
    return abs(outputs[:, 0] - targets) ** 3

def log_step(state, record, file):
    with open(file, "a") as stream:
        print(record["step"], file=stream)
"""
CONFIG = """
data: user_code:load_rows
model: user_code:build_model
optimizer: {learning_rate: 0.03}
train:
  epochs: 10
  batch_size: 16
  loss: user_code:cubic_error
  metrics: [user_code:cubic_error]
  callbacks: [{type: user_code:log_step, file: steps.txt, every: 15}]
"""


@pytest.mark.slow
def test_run_reimports_user_modules_from_config_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for width in (6, 9):  # Two directories provide the same module names in one process.
        directory = tmp_path / str(width)
        directory.mkdir()
        for name, text in [
            ("user_code.py", USER_MODULE),
            ("tables.py", f"WIDTH = {width}"),
            ("c.yaml", CONFIG),
        ]:
            (directory / name).write_text(text)
        summary = tt.run(directory / "c.yaml", f"run{width}", quiet=True)
        assert tt.load(f"run{width}", select="params/layers/0/bias").shape == (width,)
    assert summary["validation"]["cubic_error"] == summary["validation"]["loss"] < 0.2
    assert (tmp_path / "steps.txt").read_text().split() == ["15", "30"] * 2
    assert json.loads(run_command("eval", "run9").stdout) == summary
    directory.rename("moved")
    assert experiment.resume("run9", ["code=moved", "train.epochs=11"], quiet=True)["step"] == 44
    assert experiment.evaluate("run9")["step"] == 44


def test_user_module_with_shadowed_name_is_rejected(tmp_path):
    (tmp_path / "json.py").write_text("def model(): pass")
    (tmp_path / "c.yaml").write_text("data: digits\nmodel: json:model\ntrain: {steps: 1}")
    with pytest.raises(TensortreeError, match=r"c\.yaml:2: .*json\.py has the name of another module"):
        tt.run(tmp_path / "c.yaml", tmp_path / "run")
