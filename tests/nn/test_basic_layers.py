import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_close, get_leaf_bytes, sample_normal
from jax.test_util import check_grads

from tensortree import TensortreeError, nn, tree

KEY = jax.random.key(0)


def test_mlp_matches_pytorch_in_outputs_gradients_and_statistics():
    x, cotangent = sample_normal(9, 2, 3), sample_normal(9, 4)
    model = nn.Sequential(
        nn.Flatten(), nn.Dense(5, "tanh"), nn.BatchNorm(), nn.Dense(4, "gelu"), nn.LayerNorm()
    )
    params, state = model.init(KEY, x)
    params = jax.tree.map(lambda leaf: leaf + 0.3 * sample_normal(*leaf.shape), params)
    t = torch.nn
    modules = {"1": t.Linear(6, 5), "2": t.BatchNorm1d(5), "3": t.Linear(5, 4), "4": t.LayerNorm(4)}
    oracle = t.Sequential(
        t.Flatten(), modules["1"], t.Tanh(), modules["2"], modules["3"], t.GELU(), modules["4"]
    )
    torch_params = {
        path: getattr(modules[path[0]], "bias" if path.endswith("bias") else "weight")
        for path in tree.paths(params)
    }
    for path, leaf in tree.flatten(params).items():
        torch_params[path].data = torch.tensor(np.array(leaf).T)

    y, pullback, state = jax.vjp(
        lambda p: model.apply(p, state, x, key=KEY, train=True), params, has_aux=True
    )
    expected = oracle(torch.tensor(x))
    expected.backward(torch.tensor(cotangent))
    assert_close(y, expected.detach().numpy())
    assert_close(
        tree.flatten(pullback(cotangent)[0]),
        {path: torch_param.grad.numpy().T for path, torch_param in torch_params.items()},
        1e-4,
    )
    assert_close(state, {"2": {"mean": modules["2"].running_mean, "variance": modules["2"].running_var}})
    assert_close(
        model.apply(params, state, x, key=None, train=False)[0], oracle.eval()(torch.tensor(x)).detach()
    )


def test_batch_norm_excludes_padding():
    x, mask = sample_normal(4, 5, 3), sample_normal(4, 5) > 0
    layer = nn.BatchNorm()
    variables = layer.init(KEY, x)
    y, state = layer.apply(*variables, np.where(mask[..., None], x, 1e6), key=KEY, train=True, mask=mask)
    assert_close((y[mask], state), layer.apply(*variables, x[mask], key=KEY, train=True))


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_dropout_is_unbiased_and_independent(rate):
    def apply_dropout(seed):
        return np.asarray(
            nn.Dropout(rate).apply({}, {}, jnp.ones((512, 512)), key=jax.random.key(seed), train=True)[0]
        )

    a, b = apply_dropout(0), apply_dropout(1)
    assert_close(np.unique(a), np.array([0, 1 / (1 - rate)]))
    assert (a == 0).mean() == pytest.approx(rate, abs=0.004)
    for other in [b, np.roll(a, 1, 0), np.roll(a, 1, 1), np.roll(b, 1, 1)]:
        assert abs(np.corrcoef(a.ravel(), other.ravel())[0, 1]) < 0.008
    assert nn.Dropout(rate).apply({}, {}, a, key=None, train=False)[0] is a


def test_initial_weights_depend_only_on_layer_name():
    x = sample_normal(1, 4)
    short, _ = nn.Sequential(a=nn.Dense(4), b=nn.Dense(4)).init(KEY, x)
    long, _ = nn.Sequential(a=nn.Dense(4), extra=nn.Dense(4), b=nn.Dense(4)).init(KEY, x)
    assert get_leaf_bytes(short["b"]) == get_leaf_bytes(long["b"]) != get_leaf_bytes(long["a"])


def test_from_function_excludes_static_leaves():
    model = nn.from_function(
        lambda p, x: p["f"](p["w"] * x), {"w": torch.tensor(2.0), "f": jnp.square, "on": True}
    )
    params, state = model.init(KEY, None)
    assert params == {"w": 2, "f": None, "on": None}
    assert model.apply(params, state, 3.0, key=None, train=False)[0] == 36


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Dense(0), "Dense: features"),
        (lambda: nn.Dense(3, "reul"), "Did you mean 'relu'"),
        (lambda: nn.GroupNorm(2).init(KEY, np.ones((1, 3))), "groups=2 must divide the 3 channels"),
        (lambda: nn.Reshape([2, 2])(np.ones((1, 3))), "needs 4 values"),
        (lambda: nn.SinusoidalEmbedding(3), "must be even"),
        (lambda: nn.CrossAttention(1).init(KEY, np.ones((1, 2, 3))), r"needs \(x, memory\)"),
        (lambda: nn.Dropout(1.0), "below 1"),
        (lambda: nn.Sequential(nn.Flatten), "expected a layer"),
        (
            lambda: nn.Sequential(head=nn.Dense(3)).init(KEY, np.ones(4)),
            r"head: Dense needs .* found shape \(4,\)",
        ),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(TensortreeError, match=message):
        build()


def test_masked_batch_norm_has_correct_derivatives():
    with jax.enable_x64():
        layer, x, mask = nn.BatchNorm(), sample_normal(3, 4, 2).astype("f8"), sample_normal(3, 4) > -0.5
        params, state = layer.init(KEY, x)

        def apply(params, x):
            return layer.apply(params, state, x, key=KEY, train=True, mask=mask)[0]

        check_grads(jax.jit(apply), (params, x), order=2, modes=["fwd", "rev"])
