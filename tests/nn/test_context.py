"""Packing, padding, auxiliary losses and frozen parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, get_leaf_bytes, sample_normal, use_kernels

from tensortree import TensortreeError, nn, tree
from tensortree.nn.layer import as_layer

KEY = jax.random.key(0)
X = sample_normal(2, 6, 4)
SEGMENT_IDS = np.array([[1, 1, 1, 2, 2, 0], [0, 5, 5, 3, 3, 3]])
SLOW = pytest.mark.slow


def run_layer(layer, x=X, variables=None, **fields):
    layer, context = as_layer("layer", layer), nn.ApplyContext(KEY, **fields)
    apply = jax.jit(lambda *inputs: layer.apply_with_context(*inputs, context))
    return apply(*(variables or layer.init(KEY, x)), x)


class ActivityPenalty(nn.Pointwise):
    def apply_with_context(self, params, model_state, x, context):
        return 2 * x, model_state, {"activity": jnp.square(x).mean((1, 2)), "count": jnp.ones(())}


class Wrapper:
    """A container that implements only `apply`."""

    def __init__(self, child, transform=lambda function: function):
        self.child, self.transform = child, transform

    def init(self, key, x):
        params, model_state = self.child.init(key, x)
        return {"child": params, "gain": jnp.ones(())}, model_state

    def apply(self, params, model_state, x, **options):
        return self.transform(lambda x: self.child.apply(params["child"], model_state, x, **options))(x)


class DoubledAttention(nn.Attention):
    def apply(self, *args, **kwargs):
        y, model_state = super().apply(*args, **kwargs)
        return 2 * y, model_state


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [("cpu", "float32"), ("cuda", "bfloat16"), pytest.param("reference", "float32", marks=SLOW)],
)
@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=SLOW)])
def test_packed_row_equals_separate_sequences(kernels, dtype, causal):
    model, ids = nn.transformer(3, 7, 8, 2, 2, causal=causal), np.arange(12).reshape(2, 6) % 7
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), model.init(KEY, ids[:, :3])[0])
    with use_kernels(kernels):
        apply = jax.jit(
            lambda ids, **arrays: model.apply(params, {}, ids, key=None, train=False, **arrays)[0]
        )
        packed = apply(ids, mask=SEGMENT_IDS > 0, segment_ids=SEGMENT_IDS)
        for row, segment in [(0, 1), (0, 2), (1, 5), (1, 3)]:
            tokens = SEGMENT_IDS[row] == segment
            assert_close(
                packed[row, tokens], apply(ids[None, row, tokens])[0], 1e-5 if dtype == "float32" else 0.05
            )
    assert np.isfinite(np.float32(packed)).all()


def test_position_embedding_uses_explicit_positions():
    layer, positions = nn.PositionEmbedding(9), np.array([[8, 0, 3, 3, 1, 2]] * 2)
    table = np.asarray(layer.init(KEY, X)[0]["table"])
    assert_close(run_layer(layer, positions=positions)[0], X + table[positions])
    with pytest.raises(TensortreeError, match=r"positions must be integers of shape \(2, 6\)"):
        run_layer(layer, positions=positions[0])


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Conv(2, 3), "Conv"),
        (nn.MaxPool(2), "MaxPool"),
        (nn.GlobalAvgPool(), "GlobalAvgPool"),
        (nn.Flatten(), "Flatten"),
        (nn.GroupNorm(2), "GroupNorm"),
        (nn.Sequential(nn.GRU(2), nn.GRU(2)), "GRU"),
        (nn.Bidirectional(nn.LSTM(2)), "Bidirectional"),
        (Wrapper(nn.Dense(2)), "Wrapper"),
        (DoubledAttention(2), "DoubledAttention"),
        (nn.from_function(lambda params, x: x, {}), "from_function"),
        (nn.from_flax(linen.Dense(2)), "from_flax"),
    ],
)
def test_unsupported_layer_rejects_segment_ids(layer, name):
    with use_kernels("cuda"), pytest.raises(TensortreeError, match=f"body: .*{name}.*segment_ids"):
        run_layer(nn.Sequential(body=layer), segment_ids=SEGMENT_IDS)


def test_named_packing_arguments_are_passed():
    class LinenModule(linen.Module):
        def __call__(self, x, segment_ids, positions):
            return 10 * segment_ids + positions

    class EquinoxModule(eqx.Module):
        def __call__(self, x, segment_ids, positions):
            return 10 * segment_ids + positions

    class UserLayer(nn.Layer):
        def apply(self, params, model_state, x, *, segment_ids, positions, **options):
            return 10 * segment_ids + positions, model_state

    class UserPointwise(UserLayer, nn.Pointwise):
        pass

    function = nn.from_function(lambda params, x, segment_ids, positions: 10 * segment_ids + positions, {})
    for layer in [
        nn.from_flax(LinenModule()),
        nn.from_equinox(EquinoxModule()),
        UserLayer(),
        UserPointwise(),
        function,
    ]:
        y = run_layer(layer, segment_ids=SEGMENT_IDS)[0]
        assert y.tolist() == [[10, 11, 12, 20, 21, 0], [0, 50, 51, 30, 31, 32]]


def test_positions_are_not_ignored():
    with pytest.raises(TensortreeError, match="Wrapper has no argument positions"):
        run_layer(Wrapper(nn.PositionEmbedding()), positions=SEGMENT_IDS)


def test_subclass_apply_can_call_super():
    class TripledAttention(DoubledAttention):
        def apply_with_context(self, *inputs):
            y, model_state, aux_losses = super().apply_with_context(*inputs)
            return 1.5 * y, model_state, aux_losses

    expected = run_layer(nn.Attention(2))[0]
    assert_close(run_layer(DoubledAttention(2))[0], 2 * expected)
    layer = TripledAttention(2)
    assert_close(layer.apply(*layer.init(KEY, X), X, key=None, train=False)[0], 3 * expected)


@pytest.mark.parametrize(
    "model",
    [
        nn.transformer(3, None, 8, 1, 2),
        nn.cnn(3, [2], [4], convolutions=2),
        nn.ConcatSkip(nn.Conv(2, 3, strides=2), nn.Upsample(2), nn.GroupNorm(1)),
        *(
            pytest.param(model, marks=SLOW)
            for model in [
                nn.transformer(3, None, 8, 1, 2, per_step=False),
                nn.mlp(3, [4]),
                nn.resnet(3, [2], 1),
                nn.lstm(3, features=4, bidirectional=True, per_step=False),
                nn.gru(3, features=4),
                nn.Sequential(nn.Conv(4, 2), nn.GroupNorm(2), nn.AvgPool(3, strides=1, padding="same")),
            ]
        ),
    ],
)
def test_left_and_right_padding_agree(model):
    right_mask = np.arange(6) < np.array([[3], [5]])
    left_mask, right, left = right_mask[:, ::-1], np.full_like(X, 7), np.full_like(X, 7)
    right[right_mask] = left[left_mask] = X[right_mask]
    expected, actual = (
        run_layer(model, x, mask=mask)[0] for x, mask in [(right, right_mask), (left, left_mask)]
    )
    if expected.ndim == 3:
        expected, actual = expected[right_mask], actual[left_mask]
    assert_close(actual, expected)


def test_mask_of_output_weights_does_not_shift_inputs():
    model = nn.mlp(6, [4])
    assert_close(run_layer(model, mask=SEGMENT_IDS > 0)[0], run_layer(model)[0])


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(ActivityPenalty(), nn.Residual(ActivityPenalty())),
        nn.Repeat(ActivityPenalty(), 2),
        nn.Repeat(nn.Sequential(Wrapper(ActivityPenalty())), 2, remat=True),
        Wrapper(nn.ConcatSkip(ActivityPenalty(), ActivityPenalty())),
    ],
)
def test_containers_sum_aux_losses(model):
    expected = {"activity": 5 * np.square(X).mean((1, 2)), "count": 2.0}
    assert_close(run_layer(model, train=True)[2], expected)
    grad = jax.grad(lambda x: run_layer(model, x, train=True)[2]["activity"].sum())(X)
    assert_close(grad, 10 * X / 24)


def test_bidirectional_sums_aux_losses():
    class PenalizedGRU(nn.GRU):
        def apply_with_context(self, *inputs):
            y, model_state, _ = super().apply_with_context(*inputs)
            return y, model_state, {"total": y.sum()}

    y, _, aux_losses = run_layer(nn.Bidirectional(PenalizedGRU(3)))
    assert_close(aux_losses, {"total": y.sum()})


def test_apply_reports_lost_aux_losses():
    with pytest.warns(UserWarning, match=r"auxiliary losses \['activity', 'count'\]"):
        ActivityPenalty().apply({}, {}, X, key=KEY, train=True)
    with pytest.raises(TensortreeError, match=r"Define Wrapper\.apply_with_context"):
        run_layer(Wrapper(ActivityPenalty(), jax.checkpoint), train=True)


@pytest.mark.parametrize("options", [{}, {"init_fn": lambda: 0.0, "reduce_fn": jnp.add}])
def test_linen_sown_losses_become_aux_losses(options):
    class Sower(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("losses", "total", x.sum((1, 2)), **options)
            return x

    class Parent(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Sower()(2 * Sower()(x))

    for train in (True, False):
        assert_close(run_layer(nn.from_flax(Parent()), train=train)[2], {"total": 3 * X.sum((1, 2))})


def test_aux_loss_shape_is_validated():
    class Elementwise(nn.Layer):
        def apply_with_context(self, params, model_state, x, context):
            return x, model_state, {"size": x}

    with pytest.raises(TensortreeError, match=r"'size' must be a scalar or have shape \[batch\]"):
        run_layer(Elementwise())


class LinenNorms(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, name="first")(x)
        return x, linen.BatchNorm(name="second")(x, not train)


class JittedLinenNorms(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return JITTED_NORMS(name="norms")(x, train)


JITTED_NORMS = linen.jit(LinenNorms, static_argnums=2)


class NnxNorms(nnx.Module):
    def __init__(self):
        self.first, self.second = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x, train):
        x = self.first(x, use_running_average=not train)
        return x, self.second(x)


class EquinoxNorms(eqx.Module):
    first: eqx.nn.BatchNorm
    second: eqx.nn.BatchNorm

    def __init__(self):
        self.first, self.second = (eqx.nn.BatchNorm(4, "batch", mode="batch") for _ in range(2))

    def __call__(self, x, state, inference):
        x, state = self.first(x, state, inference=inference)
        y, state = self.second(x, state)
        return (x, y), state


NORM_MODELS = {
    "sequential": lambda: nn.Residual(first=nn.BatchNorm(), second=nn.BatchNorm()),
    "repeat": lambda: nn.Repeat(nn.Sequential(first=nn.BatchNorm(), second=nn.BatchNorm()), 2),
    "user container": lambda: Wrapper(nn.Sequential(first=nn.BatchNorm(), second=nn.BatchNorm())),
    "linen": lambda: nn.from_flax(LinenNorms()),
    "linen under jit": lambda: nn.from_flax(JittedLinenNorms()),
    "nnx": lambda: nn.from_flax(NnxNorms()),
    "equinox": lambda: nn.from_equinox(EquinoxNorms()),
}


@pytest.mark.parametrize("name", NORM_MODELS)
def test_frozen_batch_norm_runs_in_evaluation_mode(name):
    model, x = nn.Sequential(body=NORM_MODELS[name]()), 3 + sample_normal(8, 4)
    params, model_state = variables = model.init(KEY, x)
    paths = frozenset(tree.flatten(params))
    first_paths = frozenset(path for path in paths if "/first/" in path)
    before, after = (
        get_leaf_bytes(model_state),
        get_leaf_bytes(run_layer(model, x, variables, train=True, frozen_paths=first_paths)[1]),
    )
    assert {path for path in before if before[path] != after[path]} == {p for p in before if "/second/" in p}
    assert_close(
        run_layer(model, x, variables, train=True, frozen_paths=paths), run_layer(model, x, variables)
    )


def test_frozen_user_layer_keeps_model_state():
    class Counter:
        def init(self, key, x):
            return {"a": 1.0, "b": 2.0}, {"count": 0}

        def apply(self, params, model_state, x, **options):
            return x, {"count": model_state["count"] + 1}

    for paths, expected in [("a", 1), ("ab", 0)]:
        assert run_layer(Counter(), train=True, frozen_paths=frozenset(paths))[1] == {"count": expected}
