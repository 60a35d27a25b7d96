"""Checkpoints store optimizer state by path, so these literal paths must never change."""

import jax.numpy as jnp
import pytest

from tensortree import optim, tree

PARAMS = {"body": jnp.ones(2), "head": jnp.ones(3)}

# For each optimizer: the prefixes of its per-parameter moments, and the paths of its step counts.
STATE_PATHS = {
    "const_step": ([], ["2/count"]),
    "momentum": (["0/1/trace"], ["2/count"]),
    "adagrad": (["0/trace"], ["2/count"]),
    "rmsprop": (["0/ema"], ["0/count", "2/count"]),
    "adam": (["0/mu", "0/nu"], ["0/count", "2/count"]),
}


def get_state_paths(optimizer):
    return set(tree.flatten({"opt_state": optimizer.init(PARAMS)}))


def get_expected_paths(name, prefix, parameter_paths=("body", "head")):
    moments, counts = STATE_PATHS[name]
    suffixes = [*counts, *(f"{moment}/{path}" for moment in moments for path in parameter_paths)]
    return {f"{prefix}/{suffix}" for suffix in suffixes}


@pytest.mark.parametrize("name", STATE_PATHS)
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"learning_rate": optim.cosine(0.1, 10, 2)}])
def test_optimizer_state_paths_are_stable(name, options):
    assert get_state_paths(getattr(optim, name)(**options)) == get_expected_paths(name, "opt_state")


@pytest.mark.parametrize("name", STATE_PATHS)
@pytest.mark.parametrize("limits", [{}, {"norm": 1.0}, {"value": 1.0}, {"norm": 1.0, "value": 1.0}])
def test_clip_state_paths_are_stable(name, limits):
    optimizer = optim.clip(getattr(optim, name)(), **limits)
    assert get_state_paths(optimizer) == get_expected_paths(name, "opt_state/2")


@pytest.mark.parametrize("name", STATE_PATHS)
def test_per_path_state_paths_are_stable(name):
    optimizer = optim.per_path({"body": optim.frozen(), "*": getattr(optim, name)()})
    expected = get_expected_paths(name, "opt_state/inner_states/1/inner_state", ["head"])
    assert get_state_paths(optimizer) == expected


def test_clipped_per_path_state_paths_are_stable():
    optimizer = optim.clip(optim.per_path({"head": optim.adam(), "*": optim.momentum()}), norm=1.0)
    assert get_state_paths(optimizer) == {
        "opt_state/2/inner_states/0/inner_state/0/count",
        "opt_state/2/inner_states/0/inner_state/0/mu/head",
        "opt_state/2/inner_states/0/inner_state/0/nu/head",
        "opt_state/2/inner_states/0/inner_state/2/count",
        "opt_state/2/inner_states/1/inner_state/0/1/trace/body",
        "opt_state/2/inner_states/1/inner_state/2/count",
    }


def test_frozen_state_has_no_leaves():
    assert get_state_paths(optim.frozen()) == set()
