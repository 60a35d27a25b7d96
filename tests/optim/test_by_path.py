import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, get_leaf_bytes

from tensortree import TensortreeError, optim, tree


def make_params():
    return {"body": {"kernel": jnp.array([-0.0, 2.0]), "bias": jnp.ones(2)}, "head": {"kernel": jnp.ones(2)}}


def apply_first_update(optimizer, params, grads=None):
    grads = jax.tree.map(jnp.ones_like, params) if grads is None else grads
    return optim.update(optimizer, params, grads, optimizer.init(params))


def test_per_path_uses_first_matching_glob():
    optimizer = optim.per_path(
        {"*/bias": optim.const_step(1), "body/*": optim.const_step(2), "*": optim.const_step(4)}
    )
    actual = tree.flatten(apply_first_update(optimizer, make_params())[0])
    assert {path: leaf.tolist() for path, leaf in actual.items()} == {
        "body/bias": [0, 0],
        "body/kernel": [-2, 0],
        "head/kernel": [-3, -3],
    }


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        (["haed/kernel", "*"], "'haed/kernel' matches no leaf. Did you mean 'head/kernel'"),
        (["body/k*", "head/*"], r"(?s)no pattern covers.*Did you mean 'body/k\*'.*\n  body/bias"),
        (["*", "head/*"], r"'head/\*' never applies"),
    ],
)
def test_per_path_rejects_invalid_patterns(globs, message):
    with pytest.raises(TensortreeError, match=message):
        optim.per_path(dict.fromkeys(globs, optim.adam())).init(make_params())


def test_frozen_leaves_are_excluded_from_decay_and_global_norm():
    inner = optim.per_path({"body/*": optim.frozen(), "*": optim.momentum(1.0)})
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), inner, optax.add_decayed_weights(-0.5))
    grads = {
        "body": jax.tree.map(lambda leaf: leaf * np.nan, make_params()["body"]),
        "head": {"kernel": jnp.array([3.0, 4])},
    }
    params, state = apply_first_update(optimizer, make_params(), grads)
    assert get_leaf_bytes(params["body"]) == get_leaf_bytes(make_params()["body"])
    assert_close(params["head"]["kernel"], np.array([-0.1, -0.3]))
    assert [path.endswith("head/kernel") for path in tree.flatten(state) if "count" not in path] == [True]


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.momentum(0.1, weight_decay=0.1),
        optim.adagrad(0.1),
        optim.rmsprop(0.1),
        optim.clip(optim.adam(0.1, weight_decay=0.1), norm=1.0),
        optim.per_path({"0": optim.adam(0.1), "*": optim.momentum(0.1)}),
        optax.lion(0.1),
        optax.adafactor(0.1),
        optax.sm3(0.1),
    ],
)
def test_update_skips_integer_leaves_and_none_gradients(optimizer):
    params, old_state = apply_first_update(optimizer, (jnp.ones(2), jnp.ones(3), jnp.arange(4)))
    new_params, new_state = jax.jit(lambda *arguments: optim.update(optimizer, *arguments))(
        params, (jnp.full(2, 3.0), None, jnp.ones(4)), old_state
    )
    assert get_leaf_bytes(new_params[1:]) == get_leaf_bytes(params[1:]) and new_params[2].tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert (new_params[0] < params[0]).all()
    moments = [
        (old, new)
        for old, new in zip(jax.tree.leaves(old_state), jax.tree.leaves(new_state), strict=True)
        if old.size > 1
    ]
    assert {old.size for old, new in moments if get_leaf_bytes(old) != get_leaf_bytes(new)} == {2}


def test_adam_shares_step_count_across_leaves():
    optimizer, params = optim.adam(1.0), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    params, state = apply_first_update(optimizer, params, {"a": 1.0, "b": None})
    params, _ = optim.update(optimizer, params, {"a": 1.0, "b": 1.0}, state)
    assert params["b"] == pytest.approx(-(0.1 / (1 - 0.9**2)) / (0.001 / (1 - 0.999**2)) ** 0.5, rel=1e-4)


def test_per_path_does_not_call_callable_pytree():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Module:
        a: jax.Array
        b: jax.Array

        def __call__(self, x):
            raise AssertionError

    params, _ = apply_first_update(
        optim.per_path({"a": optim.frozen(), "b": optim.const_step(1)}), Module(jnp.ones(()), jnp.ones(()))
    )
    assert (params.a, params.b) == (1, 0)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.polyak_sgd()])
def test_update_error_names_missing_loss_value(optimizer):
    with pytest.raises(TensortreeError, match=r"cannot update from gradients, parameters: .*'value'"):
        apply_first_update(optimizer, make_params())
