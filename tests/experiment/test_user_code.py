"""A run keeps its user code, detects changed behavior, and runs no code of another user."""

import importlib
import json
import multiprocessing
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import get_leaf_bytes, make_blobs, run_command

import tensortree as tt
from tensortree import TensortreeError, experiment
from tensortree.experiment.config.config import load_config
from tensortree.experiment.run_directory import RunDirectory

MODEL_MODULE = """
import importlib
from pathlib import Path
from tensortree import nn

with open("imports.txt", "a") as stream:
    print(__name__, file=stream)

def build_model(outputs):
    from model_settings.activations import NAME  # This import is lazy and transitive.

    width = importlib.import_module("model_" + "sizes").WIDTH
    depth = int(Path(__file__).with_name("depth.txt").read_text())
    return nn.mlp(outputs, [width] * depth, activation=NAME)
"""
INSTALLED_MODULE = """
import numpy as np
import optax
import tensortree as tt

ACTIVATION, INPUT_SCALE, LOSS_SCALE, TRAIN_SEED, VALIDATION_SEED = "relu", 1, 1, 0, 1

def create_batches(seed):
    x = np.random.default_rng(seed).normal(size=(2, 8, 5)).astype("f4")
    return [(rows, (rows[:, 0] > 0).astype("i4")) for rows in x]

def load_data():
    splits = create_batches(TRAIN_SEED), create_batches(VALIDATION_SEED)
    return tt.data.Dataset(*splits, classes=2, preprocess=lambda x: x * INPUT_SCALE)

def build_model(outputs):
    return tt.nn.mlp(outputs, [4], activation=ACTIVATION)

def compute_loss(logits, labels):
    return LOSS_SCALE * optax.softmax_cross_entropy_with_integer_labels(logits, labels)
"""
CONFIG = "data: {type: npz, path: ../blobs.npz}\nmodel: my_model:build_model\ntrain: {steps: 4}"


def write_project(directory, activation):
    (directory / "model_settings").mkdir(parents=True, exist_ok=True)
    for name, text in {
        "my_model.py": MODEL_MODULE,
        "model_settings/activations.py": f"NAME = {activation!r}",
        "model_sizes.py": "WIDTH = 4",
        "unrelated.py": "",
        "depth.txt": "1",
        "c.yaml": CONFIG,
    }.items():
        (directory / name).write_text(text)
    return directory / "c.yaml"


@pytest.fixture(autouse=True)
def use_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    np.savez("blobs.npz", **dict(zip("xy", make_blobs(), strict=True)))


@pytest.fixture
def config(tmp_path):
    return write_project(tmp_path / "project", "relu")


@pytest.fixture
def installed_module(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/installed_library.py").write_text(INSTALLED_MODULE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield importlib.import_module("installed_library")
    del sys.modules["installed_library"]


def switch_user(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("other-state").absolute()))
    Path("imports.txt").unlink(missing_ok=True)


def test_runs_use_code_snapshots_after_edit_and_move(config):
    first = tt.run(config, "first", quiet=True)
    write_project(config.parent, "tanh")
    second = tt.run(config, "second", quiet=True)
    stored_files = {str(file.relative_to("first/code_snapshot")) for file in Path("first").rglob("*.py")}
    assert stored_files == {"my_model.py", "model_settings/activations.py", "model_sizes.py"}
    for file in config.parent.rglob("*.py"):
        file.unlink()
    Path("first").rename("renamed")
    assert experiment.evaluate("renamed") == first != second == experiment.evaluate("second")
    assert "my_model" not in sys.modules and str(config.parent) not in sys.path


@pytest.mark.slow
def test_resume_after_edit_equals_uninterrupted_run(config):
    tt.run(config, "expected", ["train.steps=8"], quiet=True)
    tt.run(config, "run", quiet=True)
    write_project(config.parent, "tanh")
    experiment.resume("run", ["train.steps=8"], quiet=True)
    assert get_leaf_bytes(tt.load("run")) == get_leaf_bytes(tt.load("expected"))


@pytest.mark.slow
def test_code_override_replaces_copy_only_with_equivalent_code(config):
    summary = tt.run(config, "run", quiet=True)
    write_project(config.parent, "tanh")
    for command in (experiment.evaluate, experiment.resume):
        with pytest.raises(TensortreeError, match=r"the model computes other outputs.*my_model:build_model"):
            command("run", overrides=["code=project"])
    write_project(config.parent, "relu")
    (config.parent / "my_model.py").write_text(MODEL_MODULE + "def stop_training(state, record): return True")
    overrides = ["train.steps=30", "train.callbacks=[my_model:stop_training]"]
    with pytest.raises(TensortreeError, match="code=DIRECTORY"):
        experiment.resume("run", overrides)
    assert experiment.evaluate("run") == summary
    assert experiment.resume("run", [*overrides, "code=project"], quiet=True)["step"] == 10
    assert "stop_training" in Path("run/code_snapshot/my_model.py").read_text()
    assert experiment.evaluate("run")["step"] == 10


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ACTIVATION", "tanh", "the model computes other"),
        pytest.param("INPUT_SCALE", 2, "the preprocess computes other", marks=pytest.mark.slow),
        pytest.param("LOSS_SCALE", 2, "the loss computes other", marks=pytest.mark.slow),
        pytest.param("VALIDATION_SEED", 2, "validation loss: was", marks=pytest.mark.slow),
    ],
)
def test_changed_installed_module_is_rejected(installed_module, monkeypatch, name, value, message):
    train = {"steps": 4, "loss": "installed_library:compute_loss"}
    config = {"data": "installed_library:load_data", "model": "installed_library:build_model", "train": train}
    summary = tt.run(config, "run", quiet=True)
    with monkeypatch.context() as patch:
        patch.setattr(installed_module, name, value)
        for command in (experiment.evaluate, experiment.resume):
            with pytest.raises(TensortreeError, match=message):
                command("run")
        assert experiment.evaluate("run", None, ["checkpoint.allow_changes=[model]"]) != summary
        if "computes" in message:
            with pytest.raises(TensortreeError, match=message):
                experiment.predict("run", "blobs.npz")
    assert json.loads(Path("run/summary.json").read_text()) == summary == experiment.evaluate("run")


@pytest.mark.parametrize(
    ("name", "value", "kind"), [("TRAIN_SEED", 5, "data"), ("ACTIVATION", "tanh", "model")]
)
@pytest.mark.slow
def test_error_recommends_override_that_resumes(installed_module, monkeypatch, name, value, kind):
    config = {"data": "installed_library:load_data", "model": "installed_library:build_model"}
    tt.run(config | {"train": {"steps": 3}}, "run", quiet=True)
    monkeypatch.setattr(installed_module, name, value)
    with pytest.raises(TensortreeError, match=rf"override checkpoint.allow_changes=\[{kind}\]"):
        experiment.resume("run", ["train.steps=6"])
    summary = experiment.resume("run", ["train.steps=6", f"checkpoint.allow_changes=[{kind}]"], quiet=True)
    assert summary["step"] == 6 and experiment.evaluate("run") == summary


@pytest.mark.slow
def test_changed_objective_is_rejected_in_run_with_init(installed_module, monkeypatch):
    installed_module.objective = lambda apply, batch: installed_module.compute_loss(apply(batch.x), batch.y)
    config = {"data": {"type": "npz", "path": "blobs.npz"}, "model": "mlp", "train": {"steps": 3}}
    tt.run(config, "source", quiet=True)
    tt.run(config, "run", ["init=source", "train.objective=installed_library:objective"], quiet=True)
    assert experiment.resume("run", ["train.steps=4"], quiet=True)["step"] == 4
    monkeypatch.setattr(installed_module, "LOSS_SCALE", 2)
    with pytest.raises(TensortreeError, match="another model, preprocess or loss"):
        experiment.resume("run", ["train.steps=6"])


def test_run_of_another_user_requires_trust_code(config, monkeypatch):
    summary = tt.run(config, "run", quiet=True)
    switch_user(monkeypatch)
    shutil.copytree("state", "run/state")  # A record inside the run directory has no effect.
    for command in [
        lambda: experiment.evaluate("run"),
        lambda: experiment.evaluate("run", None, ["code=project"]),
        lambda: experiment.predict("run", "blobs.npz"),
        lambda: experiment.resume("run"),
        lambda: experiment.sample("run"),
        lambda: tt.run("run/config.yaml", "new"),
        lambda: tt.sweep("run/config.yaml", ["seed=0,1"], "new"),
    ]:
        with pytest.raises(TensortreeError, match=r"my_model:build_model is code.*--trust-code"):
            command()
    experiment.report("run"), experiment.inspect("run"), experiment.export("run", "weights.npz")
    builtin_config = {"data": {"type": "npz", "path": "blobs.npz"}, "train": {"steps": 1}, "init": "run"}
    tt.run(builtin_config | {"model": {"type": "mlp", "hidden": [4]}}, "fine-tuned", quiet=True)
    assert not Path("imports.txt").exists()
    assert experiment.evaluate("run", trust_code=True) == summary
    with pytest.raises(TensortreeError, match="--trust-code"):
        experiment.evaluate("run")


@pytest.mark.slow
def test_modified_copy_of_trusted_run_runs_no_new_code(config):
    summary = tt.run(config, "run", quiet=True)
    source = "open('marker', 'w').close()\n"
    shutil.copytree("run", "copy")
    Path("copy/my_model.py").write_text(source + MODEL_MODULE)
    assert experiment.evaluate("copy") == summary
    for name in ["my_model.py", "additional_module.py"]:
        copy = shutil.copytree("run", Path(f"copy-{name}"))
        (copy / "code_snapshot" / name).write_text(source + MODEL_MODULE)
        with pytest.raises(TensortreeError, match="--trust-code"):
            experiment.evaluate(copy)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "section",
    [
        "data: {type: 'os:mkdir', path: marker}",
        "model: {type: sequential, layers: [{type: 'os:mkdir', path: marker}]}",
        "optimizer: {type: 'optax:_src.alias.jax.devices'}",
        "optimizer: {learning_rate: {type: 'optax_plugin:create_schedule'}}",
        "train: {steps: 1, loss: 'os:mkdir'}",
        "train: {steps: 1, objective: 'os:mkdir'}",
        "train: {steps: 1, metrics: {score: 'os:mkdir'}}",
        "train: {steps: 1, callbacks: ['os:mkdir']}",
    ],
)
def test_every_reference_in_untrusted_config_is_rejected(section):
    sections = {"data": "data: digits", "model": "model: mlp", "train": "train: {steps: 1}"}
    Path("run").mkdir()
    Path("run/config.yaml").write_text("\n".join((sections | {section.partition(":")[0]: section}).values()))
    with pytest.raises(TensortreeError, match="--trust-code"):
        experiment.resume("run")
    assert not Path("marker").exists()


@pytest.mark.slow
def test_optax_function_and_typed_override_need_no_trust(monkeypatch):
    config = {"data": {"type": "npz", "path": "blobs.npz"}, "model": "mlp", "train": {"steps": 2}}
    tt.run(config, "run", ["optimizer={type: 'optax:lion', learning_rate: 0.01}"], quiet=True)
    switch_user(monkeypatch)
    Path("my_callbacks.py").write_text("def stop_training(state, record): return True")
    overrides = ["train.steps=30", "train.callbacks=[my_callbacks:stop_training]"]
    assert experiment.resume("run", overrides, quiet=True)["step"] == experiment.evaluate("run")["step"] == 10


@pytest.mark.slow
def test_commands_accept_trust_code_option(config, monkeypatch):
    tt.run(config, "run", quiet=True)
    switch_user(monkeypatch)
    assert "--trust-code" in run_command("predict", "run", "blobs.npz").stderr
    assert len(run_command("predict", "run", "blobs.npz", "--trust-code").stdout.splitlines()) == 104
    assert run_command("resume", "run", "--trust-code").returncode == 0
    assert experiment.evaluate("run")["step"] == 4  # This user has now trained it.


@pytest.mark.slow
def test_sweep_resumes_with_stored_code_and_rejects_edited_code(config, monkeypatch):
    summary = tt.sweep(config, ["seed=0,1,2"], "s", quiet=True)
    shutil.rmtree("s/trial-001")
    Path("s/trial-002/summary.json").unlink()
    write_project(config.parent, "tanh")
    with pytest.raises(TensortreeError, match=r"activations\.py has changed since the sweep started"):
        tt.sweep(config, ["seed=0,1,2,3"], "s")
    assert experiment.resume_sweep("s", quiet=True) == summary

    switch_user(monkeypatch)
    with pytest.raises(TensortreeError, match="--trust-code"):
        experiment.resume_sweep("s")
    with pytest.raises(TensortreeError, match="--trust-code"):
        tt.run("s/best.yaml", "new")
    with pytest.raises(TensortreeError, match="other trials"):
        tt.sweep(config, ["model=mlp", "seed=0,1"], "s")
    experiment.report("s")
    assert not Path("imports.txt").exists()
    assert experiment.resume_sweep("s", quiet=True, trust_code=True) == summary


@pytest.mark.parametrize(
    "model",
    [
        "eqx.nn.MLP(5, 3, 4, 1, getattr(jax.nn, library.ACTIVATION), key=jax.random.key(0))",
        "linen.Sequential([linen.BatchNorm(True), getattr(jax.nn, library.ACTIVATION), linen.Dense(3)])",
        "nn.mlp(3, [4], activation=library.ACTIVATION, norm='batch', dropout=0.5)",
    ],
    ids=["equinox", "linen", "batch_norm"],
)
@pytest.mark.slow
def test_predict_rejects_changed_dependency_of_stored_module(installed_module, monkeypatch, model):
    imports = "import equinox as eqx, jax, installed_library as library"
    imports += "\nfrom flax import linen\nfrom tensortree import nn"
    Path("wrapper.py").write_text(f"{imports}\ndef build_model(): return {model}")
    config = {
        "data": {"type": "npz", "path": "blobs.npz"},
        "model": "wrapper:build_model",
        "train": {"steps": 2},
    }
    tt.run(config, "run", quiet=True)
    assert len(experiment.predict("run", "blobs.npz")["prediction"]) == 103
    monkeypatch.setattr(installed_module, "ACTIVATION", "gelu")
    with pytest.raises(TensortreeError, match="the model computes other outputs"):
        experiment.predict("run", "blobs.npz")


@pytest.mark.slow
def test_sample_rejects_changed_installed_model(installed_module):
    Path("t.txt").write_text("one two three " * 20)
    installed_module.build_model = lambda vocabulary: tt.nn.Sequential(
        tt.nn.Embedding(vocabulary, 4), tt.nn.Activation(installed_module.ACTIVATION), tt.nn.Dense(vocabulary)
    )
    data = {"type": "text", "path": "t.txt", "context": 4}
    tt.run({"data": data, "model": "installed_library:build_model", "train": {"steps": 2}}, "run", quiet=True)
    assert len(experiment.sample("run", length=5)) == 5
    installed_module.ACTIVATION = "tanh"
    with pytest.raises(TensortreeError, match="the model computes other outputs"):
        experiment.sample("run")


@pytest.mark.slow
def test_sweep_rejects_changed_installed_module(installed_module):
    data = {"type": "npz", "path": "blobs.npz"}
    config = {"data": data, "model": "installed_library:build_model", "train": {"steps": 2}}
    tt.sweep(config, ["seed=0,1"], "s", quiet=True)
    installed_module.ACTIVATION = "tanh"
    with pytest.raises(TensortreeError, match=r"the model computes other outputs.*choose another directory"):
        tt.sweep(config, ["seed=0,1,2"], "s")
    installed_module.ACTIVATION = "relu"
    assert len(tt.sweep(config, ["seed=0,1,2"], "s", quiet=True)["ranking"][0]["runs"]) == 3


@pytest.mark.slow
def test_worker_process_imports_stored_copy(config):
    tt.run(config, "run", quiet=True)
    (config.parent / "model_sizes.py").write_text("WIDTH = 5")
    context = multiprocessing.get_context("spawn")
    with RunDirectory("run").read_config().use_environment(), context.Pool(1) as pool:
        assert pool.apply(eval, ["__import__('model_sizes').WIDTH"]) == 4


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older versions evaluate annotations at definition")
def test_unquoted_type_checking_annotation_is_accepted():
    Path("annotated.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import jax\n    from jax import Array\n"
        "def build_model(width: int, a: Array | None = None, b: list[jax.Array] = ()) -> Array: pass"
    )
    model = {"type": "annotated:build_model", "width": 1e2, "a": 1, "b": [2]}
    arguments = load_config({"data": "digits", "model": model, "train": {"steps": 1}}).model.arguments
    assert arguments == {"width": 100, "a": 1, "b": [2]} and type(arguments["width"]) is int
