import inspect
from importlib import resources

import pytest

import tensortree as tt


@pytest.mark.parametrize(
    "module",
    [tt, tt.data, tt.experiment, tt.nn, tt.objectives, tt.ops, tt.optim, tt.tree],
    ids=lambda module: module.__name__,
)
def test_public_names_have_docstrings(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_trainer_methods_have_docstrings_and_package_is_typed():
    methods = inspect.getmembers(tt.Trainer, inspect.isfunction)
    assert [name for name, method in methods if name[0] != "_" and not method.__doc__] == []
    assert resources.files("tensortree").joinpath("py.typed").is_file()
