import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_close, assert_matches_torch, get_leaf_bytes, sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.nn import functional
from torch.nn.utils import rnn

import tensortree as tt
from tensortree import TensortreeError, nn, tree

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(7, size=(3, 9))


def assert_layer_matches_torch(model, compute_expected, x, mask=None):
    """Compare the model in training with `compute_expected(x, {path: tensor})`, on perturbed weights."""
    params, state = model.init(KEY, x)
    flat = {path: leaf + 0.1 * sample_normal(*leaf.shape) for path, leaf in tree.flatten(params).items()}

    def compute_actual(x, *leaves):
        varied_params = tree.unflatten(dict(zip(flat, leaves, strict=True)), like=params)
        return model.apply(varied_params, state, x, key=KEY, train=True, mask=mask)[0]

    assert_matches_torch(
        compute_actual,
        lambda x, *leaves: compute_expected(x, dict(zip(flat, leaves, strict=True))),
        x,
        *flat.values(),
    )


def test_image_layers_match_pytorch():
    model = nn.Sequential(
        a=nn.Conv(6, 3, groups=2, activation="relu6"),
        b=nn.MaxPool(2),
        c=nn.Residual(
            nn.ConvTranspose(4, 2, strides=2),
            nn.BatchNorm(),
            shortcut=nn.Sequential(nn.Upsample(2), nn.Conv(4, 1)),
        ),
        d=nn.AvgPool(3, strides=2, padding=1, include_pad=False),
        e=nn.Activation("tanh"),
        f=nn.GlobalAvgPool(),
    )

    def compute_expected(x, p):
        x = functional.conv2d(
            x.movedim(-1, 1), p["a/kernel"].permute(3, 2, 0, 1), p["a/bias"], padding=1, groups=2
        )
        x = functional.max_pool2d(functional.relu6(x), 2)
        y = functional.conv_transpose2d(x, p["c/0/kernel"].permute(2, 3, 0, 1), p["c/0/bias"], 2)
        y = functional.batch_norm(y, None, None, p["c/1/scale"], p["c/1/bias"], training=True)
        x = functional.interpolate(x, scale_factor=2)
        y = y + functional.conv2d(x, p["c/shortcut/1/kernel"].permute(3, 2, 0, 1), p["c/shortcut/1/bias"])
        return functional.avg_pool2d(y, 3, 2, 1, count_include_pad=False).tanh().mean((2, 3))

    assert_layer_matches_torch(model, compute_expected, sample_normal(3, 7, 9, 4))


@pytest.mark.parametrize(
    "kind", ["GRU", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("RNN", "LSTM"))]
)
@settings(max_examples=3)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=2, max_size=4),
    features=st.integers(2, 5),
    last=st.booleans(),
)
def test_masked_bidirectional_stack_matches_pytorch(kind, lengths, features, last):
    model = nn.Sequential(
        *(nn.Bidirectional(getattr(nn, kind)(features, last=last and n == 1)) for n in range(2))
    )
    module = getattr(torch.nn, kind)(3, features, 2, batch_first=True, bidirectional=True).double()

    def compute_expected(x, p):
        weights = {}
        for n, (direction, suffix) in (
            (n, pair) for n in "01" for pair in [("forward", ""), ("backward", "_reverse")]
        ):
            bias = p[f"{n}/{direction}/bias"]
            weights |= {
                f"weight_ih_l{n}{suffix}": p[f"{n}/{direction}/kernel"].T,
                f"weight_hh_l{n}{suffix}": p[f"{n}/{direction}/recurrent_kernel"].T,
                f"bias_ih_l{n}{suffix}": bias,
                f"bias_hh_l{n}{suffix}": p.get(f"{n}/{direction}/recurrent_bias", 0 * bias),
            }
        y, final = functional_call(module, weights, (rnn.pack_padded_sequence(x, lengths, True, False),))
        return (
            torch.cat(list(jax.tree.leaves(final)[0][2:]), -1)
            if last
            else rnn.pad_packed_sequence(y, True, 0, 6)[0]
        )

    assert_layer_matches_torch(
        model, compute_expected, sample_normal(len(lengths), 6, 3), np.arange(6) < np.array(lengths)[:, None]
    )


@settings(max_examples=6)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 7), st.booleans(), st.booleans())
def test_transformer_matches_pytorch(layers, heads, time, causal, remat):
    mask = np.arange(time) < np.array([[time], [time - 1]])
    block = torch.nn.TransformerEncoderLayer(
        3 * heads, heads, 12 * heads, 0, "gelu", batch_first=True, norm_first=True
    )
    names = {
        "attention/norm/": "norm1.",
        "attention/heads/qkv/": "self_attn.in_proj_",
        "attention/heads/out/": "self_attn.out_proj.",
        "feed_forward/norm/": "norm2.",
        "feed_forward/mlp/up/": "linear1.",
        "feed_forward/mlp/down/": "linear2.",
    }

    def compute_expected(x, p):
        x = x + p["0/table"][:time]
        future = torch.ones(time, time, dtype=bool).triu(1) if causal else None
        for n in range(layers):
            weights = {
                f"{torch_prefix}bias": p[f"1/{prefix}bias"][n] for prefix, torch_prefix in names.items()
            }
            for prefix, torch_prefix in names.items():
                weights[f"{torch_prefix}weight"] = p[
                    f"1/{prefix}{'scale' if 'norm' in prefix else 'kernel'}"
                ][n].t()
            x = functional_call(block, weights, (x, future, torch.tensor(~mask)))
        return x

    model = nn.Sequential(nn.PositionEmbedding(8), nn.Transformer(layers, heads, causal=causal, remat=remat))
    assert_layer_matches_torch(model, compute_expected, sample_normal(2, time, 3 * heads), mask)


def test_embedding_matches_pytorch():
    def lookup_rows(table, ids=IDS):
        return nn.Embedding(7, 4).apply({"table": table}, {}, ids, key=None, train=False)[0]

    assert_matches_torch(
        lookup_rows, lambda table: functional.embedding(torch.tensor(IDS), table), sample_normal(7, 4)
    )
    assert np.isnan(jax.jit(lookup_rows)(sample_normal(7, 4), np.array([-1, 7, 6, -7]))).all(1).tolist() == [
        True,
        True,
        False,
        True,
    ]


def test_repeat_matches_sequential_blocks():
    block, x = nn.Residual(nn.Dense(3, "tanh"), nn.BatchNorm()), sample_normal(5, 3)
    params, state = nn.Repeat(block, 4).init(KEY, x)
    assert len({kernel.tobytes() for kernel in np.array(params["0"]["kernel"])}) == 4
    expected, states = x, []
    for n in range(4):
        expected, block_state = block.apply(
            *jax.tree.map(lambda leaf, n=n: leaf[n], (params, state)), expected, key=KEY, train=True
        )
        states.append(block_state)
    actual = nn.Repeat(block, 4, remat=True).apply(params, state, x, key=KEY, train=True)
    assert_close(actual, (expected, jax.tree.map(lambda *leaves: np.stack(leaves), *states)))
    dropped, _ = nn.Repeat(nn.Dropout(0.5), 3).apply({}, {}, jnp.ones(9999), key=KEY, train=True)
    assert (dropped != 0).mean() == pytest.approx(1 / 8, abs=0.02)


def test_repeat_jaxpr_size_is_independent_of_depth():
    def count_equations(depth):
        trainer = tt.Trainer(nn.Repeat(nn.Dense(3, "relu"), depth), "mse")
        return str(
            jax.make_jaxpr(trainer.grad)(trainer.init(sample_normal(2, 3)), (sample_normal(2, 3),) * 2)
        ).count(" = ")

    assert count_equations(2) == count_equations(500)


def test_augmentations_produce_all_flips_and_crops():
    x = jnp.tile(jnp.arange(1.0, 10).reshape(1, 3, 3, 1), (400, 1, 1, 1))
    flipped, cropped = (
        layer.apply({}, {}, x, key=KEY, train=True)[0] for layer in (nn.RandomFlip(), nn.RandomCrop(1))
    )
    assert {y.tobytes() for y in np.array(flipped)} == {x[0].tobytes(), x[0, :, ::-1].tobytes()}
    padded = np.pad(x[0], [(1, 1), (1, 1), (0, 0)])
    assert {y.tobytes() for y in np.array(cropped)} == {
        padded[i : i + 3, j : j + 3].tobytes() for i, j in np.ndindex(3, 3)
    }
    assert get_leaf_bytes(nn.RandomCrop(1).apply({}, {}, x, key=None, train=False)[0]) == get_leaf_bytes(x)


SEQUENCE_MODELS = {
    "rnn": nn.rnn(7, 7, 4, 5),
    "lstm": nn.lstm(7, 7, 4, 5, dropout=0.5),
    "gru": nn.gru(7, 7, 4, 5),
    "transformer": nn.transformer(7, 7, 8, 2, 2),
    "repeat": nn.Sequential(nn.Embedding(7, 7), nn.Repeat(nn.Residual(nn.BatchNorm(), nn.LSTM(7)), 2)),
}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, id=name, marks=() if name in ("lstm", "transformer") else pytest.mark.slow)
        for name, model in SEQUENCE_MODELS.items()
    ],
)
def test_step_and_generate_match_apply(model):
    params, state = model.init(KEY, IDS)
    apply_full = jax.jit(lambda ids: model.apply(params, state, ids, key=None, train=False)[0])
    carry, outputs = model.init_carry(params, 3, 9), []
    for chunk in np.split(IDS, [4, 5], axis=1):
        y, carry = jax.jit(model.step)(params, state, chunk, carry)
        outputs.append(y)
    assert_close(np.concatenate(outputs, 1), apply_full(IDS))
    greedy = nn.generate(model, params, state, IDS[:, :3], 6, temperature=0)
    assert (greedy == apply_full(np.hstack([IDS[:, :3], greedy]))[:, 2:-1].argmax(-1)).all()


@pytest.mark.parametrize("unroll_bytes", [0, 2**40])
def test_generate_restarts_from_half_context(unroll_bytes, monkeypatch):
    monkeypatch.setattr("tensortree.nn.generation.UNROLL_BYTES", unroll_bytes)
    model = copy.copy(SEQUENCE_MODELS["transformer"])  # so that it is traced again
    params, state = model.init(KEY, IDS[:, :4])
    text = np.hstack([IDS[:, :6], nn.generate(model, params, state, IDS[:, :6], 7, context=4, temperature=0)])
    for position, window_length in zip(range(6, 13), [4, 2, 3, 4, 2, 3, 4], strict=True):
        logits, _ = model.apply(
            params, state, text[:, position - window_length : position], key=None, train=False
        )
        assert (logits[:, -1].argmax(-1) == text[:, position]).all()


@pytest.mark.parametrize(
    ("options", "weights"),
    [({}, [1, 2, 3, 4]), ({"temperature": 0.5}, [1, 4, 9, 16]), ({"top_k": 2}, [0, 0, 3, 4])],
)
def test_generate_samples_from_softmax(options, weights):
    model, params = nn.Embedding(4, 4), {"table": np.log(np.tile([1.0, 2, 3, 4], (4, 1)))}
    samples = [nn.generate(model, params, {}, [[0]] * 100, 100, seed=seed, **options) for seed in (0, 0, 1)]
    assert_close(np.bincount(samples[0].ravel()) / 1e4, np.divide(weights, sum(weights)), 0.015)
    assert get_leaf_bytes(samples[0]) == get_leaf_bytes(samples[1]) != get_leaf_bytes(samples[2])


@pytest.mark.parametrize(
    ("model", "x", "mask", "message"),
    [
        (nn.Residual(nn.Dense(2)), sample_normal(2, 3), None, r"cannot add shapes \(2, 3\) and \(2, 2\)"),
        (nn.ConcatSkip(nn.MaxPool(2)), sample_normal(2, 4, 3), None, "equal except in the last axis"),
        (nn.Repeat(nn.Dense(2), 2), sample_normal(2, 3), None, "must keep its input's shape"),
        (nn.Embedding(3, 2), sample_normal(2, 3), None, "integers"),
        (nn.Attention(2), sample_normal(2, 3, 5), None, "2 heads must divide"),
        (
            nn.Sequential(nn.MaxPool(2), nn.GRU(2)),
            sample_normal(2, 4, 3),
            np.ones((2, 4)),
            "must keep the number of time steps",
        ),
        (nn.cnn(2), sample_normal(2, 64), None, "stage0: conv0: Conv: expected"),
    ],
)
def test_invalid_inputs_raise(model, x, mask, message):
    with pytest.raises(TensortreeError, match=message):
        model.apply(*model.init(KEY, x), x, key=KEY, train=True, mask=mask)


@pytest.mark.parametrize(
    "layer",
    [nn.Conv(3, 3, activation="relu"), nn.BatchNorm(activation="relu"), nn.Activation("relu")],
    ids=["conv", "norm", "alone"],
)
def test_relu_pool_swap_preserves_gradients(layer):
    batch = sample_normal(4, 6, 6, 3), sample_normal(4, 3, 3, 3)

    def compute_grads(pool):
        trainer = tt.Trainer(nn.Sequential(nn.Conv(3, 1), layer, pool), "mse")
        return trainer.grad(trainer.init(batch[0]), batch)

    assert_close(compute_grads(nn.MaxPool(2)), compute_grads(nn.Sequential(nn.MaxPool(2))))


def test_unet_blocks_match_pytorch():
    model = nn.Sequential(
        nn.Reshape([4, 4, 6]),
        nn.ConcatSkip(nn.AvgPool(2), nn.GroupNorm(3, activation="silu"), nn.Upsample(2)),
    )

    def compute_expected(x, p):
        x = x.reshape(-1, 4, 4, 6).movedim(-1, 1)
        y = functional.silu(
            functional.group_norm(functional.avg_pool2d(x, 2), 3, p["1/1/scale"], p["1/1/bias"])
        )
        return torch.cat([x, functional.interpolate(y, scale_factor=2)], 1).movedim(1, -1)

    assert_layer_matches_torch(model, compute_expected, sample_normal(3, 96))


def test_group_norm_excludes_padding():
    layer, x, mask = nn.GroupNorm(2), sample_normal(1, 5, 4), np.array([[0, 1, 1, 1, 0]])
    y, _ = layer.apply(*layer.init(KEY, x), x, key=None, train=True, mask=mask)
    assert_close(y[:, 1:4], functional.group_norm(torch.tensor(x[:, 1:4]).mT, 2).mT)


def test_cross_attention_matches_pytorch():
    layer, x, memory, mask = (
        nn.CrossAttention(2),
        sample_normal(2, 3, 4),
        sample_normal(2, 5, 6),
        np.tri(2, 5, 2, dtype=bool),
    )
    params, _ = layer.init(KEY, {"x": x, "memory": memory})
    flat = {path: leaf + 0.1 * sample_normal(*leaf.shape) for path, leaf in tree.flatten(params).items()}
    module = torch.nn.MultiheadAttention(4, 2, kdim=6, vdim=6, batch_first=True)

    def apply(x, memory, *leaves):
        params = tree.unflatten(dict(zip(flat, leaves, strict=True)))
        return layer.apply(params, {}, (x, memory, mask), key=None, train=False)[0]

    def compute_expected(x, memory, *leaves):
        p = dict(zip(flat, leaves, strict=True))
        weights = {
            "q_proj_weight": p["query/kernel"].T,
            "k_proj_weight": p["key_value/kernel"][:, :4].T,
            "v_proj_weight": p["key_value/kernel"][:, 4:].T,
            "in_proj_bias": torch.cat([p["query/bias"], p["key_value/bias"]]),
            "out_proj.weight": p["out/kernel"].T,
            "out_proj.bias": p["out/bias"],
        }
        return functional_call(module, weights, (x, memory, memory, torch.tensor(~mask)))[0]

    assert_matches_torch(apply, compute_expected, x, memory, *flat.values())


def test_sinusoidal_embedding_matches_formula():
    angles = np.outer([0, 3, 50], [1, 0.1])
    actual = nn.SinusoidalEmbedding(4, max_period=100)(np.array([0, 3, 50]))
    assert_close(actual, np.hstack([np.sin(angles), np.cos(angles)]))


@pytest.mark.slow
def test_config_builds_unet_layers(tmp_path):
    skip = {"type": "concat_skip", "layers": [{"type": "group_norm", "groups": 2}]}
    layers = [{"type": "reshape", "shape": [4, 4, 4]}, skip, "flatten", "dense"]
    config = {"data": "digits", "model": {"type": "sequential", "layers": layers}, "train": {"epochs": 10}}
    assert tt.run(config, tmp_path / "run")["validation"]["accuracy"] > 0.8
