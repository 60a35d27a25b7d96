import copy
from dataclasses import FrozenInstanceError

import pytest
from helpers import make_blobs

from tensortree.data import Dataset
from tensortree.experiment.config.config import load_config
from tensortree.experiment.config.document import Document
from tensortree.experiment.config.resolution import get_first_example, resolve_config
from tensortree.experiment.sweeps import grid

VALUES = {"data": {"type": "npz", "path": "unused.npz"}, "model": "mlp", "train": {"epochs": 2}}


def resolve_with_dataset(config, dataset):
    return resolve_config(config, dataset, get_first_example(dataset.train))


def test_resolve_config_leaves_config_reusable_for_another_dataset():
    config, (x, y) = load_config(VALUES), make_blobs(size=64, classes=3)
    original_values = config.to_json()
    for dataset, expected in [
        (Dataset((x, y), classes=3), ("classification", 3, "cross_entropy", ["accuracy"])),
        (Dataset((x, x[:, :2])), ("regression", 2, "mse", ["rmse"])),
    ]:
        resolved = resolve_with_dataset(config, dataset)
        data, model, train = (resolved.to_json()[name] for name in ("data", "model", "train"))
        assert (data["task"], model["outputs"], train["loss"], train["metrics"]) == expected
        assert resolved.total_steps == 4
        assert config.to_json() == original_values


def test_config_and_resolved_config_reject_assignment():
    unresolved = load_config(VALUES)
    for config in (unresolved, resolve_with_dataset(unresolved, Dataset(make_blobs(), classes=3))):
        with pytest.raises(FrozenInstanceError):
            config.model = None
        for section in (config.train, config.top_level, config.checkpoint, config.model.arguments):
            with pytest.raises(TypeError, match="item assignment"):
                section["key"] = 1


def test_trial_generation_does_not_modify_document():
    document = Document(VALUES | {"sweep": {"seed": [0, 1]}})
    original_values = copy.deepcopy(document.values)
    _, trials = grid.generate_trials(grid.add_sweep_values(document, ["model.dropout=0,0.5"]))
    assert len(trials) == 4 and document.values == original_values
