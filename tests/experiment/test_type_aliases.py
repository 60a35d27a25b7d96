"""A `type` alias in a user's signature gets the conversion and range check of its value."""

import pytest

from tensortree import TensortreeError, nn
from tensortree.experiment.config.config import load_config

USER_MODULE = """
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from tensortree import nn, optim
from tensortree.optim.optimizers import Optimizer
from tensortree.validation import Fraction, PositiveInt

type Width = PositiveInt
type ChainedWidth = Width
type Widths = Sequence[Width] | None
type Pair[T] = tuple[T, T]
type Nested = Width | list[Nested]
type Rate = Annotated[Fraction, "metadata"]
type Mode = Literal["sum", "mean"]
type File = Path
type Block = nn.Layer
type Rules = Mapping[str, Optimizer]
type Undefined = ImportedOnlyForTypeChecking

def build_model(
    width: ChainedWidth = 1, widths: Widths = None, pair: Pair[Width] = (1, 1), nested: Nested = 1,
    rate: Rate = 0.0, mode: Mode = "sum", file: File | None = None, block: Block | None = None,
    undefined: Undefined = None,
):
    return block

def build_optimizer(rules: Rules):
    return optim.per_path(rules)

def log_step(state, record, width: Width = 1):
    pass
"""


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "aliased.py").write_text(USER_MODULE)
    (tmp_path / "c.yaml").write_text("data: digits\nmodel: aliased:build_model\ntrain: {steps: 1}")
    return tmp_path / "c.yaml"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("width", "1e2", 100),
        ("widths", "[2, 3]", [2, 3]),
        ("pair", "[2, 3]", (2, 3)),
        ("nested", "[2, [3]]", [2, [3]]),
        ("mode", "mean", "mean"),
        ("undefined", "text", "text"),
    ],
)
def test_aliased_argument_is_converted(config_file, name, text, expected):
    actual = load_config(config_file, [f"model.{name}={text}"]).model.arguments[name]
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=0", "model.width: expected .*1, found 0"),
        ("model.width=true", "model.width: expected integer"),
        ("model.widths=[2, 0]", "model.widths: expected .*1, found 0"),
        ("model.widths=2", "model.widths: expected list"),
        ("model.pair=[2, 0]", "model.pair: expected .*1, found 0"),
        ("model.nested=[2, [0]]", "model.nested: expected .*1, found 0"),
        ("model.rate=1.5", "model.rate: expected .*, found 1.5"),
        ("model.mode=max", "model.mode: expected 'sum' or 'mean'"),
        ("train.callbacks=[{type: 'aliased:log_step', width: 0}]", "callbacks.0.width: .*1, found 0"),
        ("device=cuda", "device: expected 'auto'"),
    ],
)
def test_aliased_argument_is_validated(config_file, override, message):
    with pytest.raises(TensortreeError, match=message):
        load_config(config_file, [override])


def test_aliased_paths_layers_and_optimizers_are_resolved(config_file):
    overrides = {
        "model.file": "data/../table.csv",
        "model.block": {"type": "dense", "features": 3},
        "optimizer": {"type": "aliased:build_optimizer", "rules": {"*": "adam"}},
    }
    config = load_config(config_file, overrides)
    assert config.model.arguments["file"] == config_file.cwd() / "table.csv"
    assert isinstance(config.model.call_factory(), nn.Dense)
    assert config.to_json()["optimizer"]["rules"]["*"]["learning_rate"] == 0.001
