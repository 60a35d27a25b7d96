"""Each tuned kernel's values and gradients against the reference kernel's, on the default device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal, use_kernels
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensortree import nn, ops
from tensortree.ops.kernels import dispatch, reference
from tensortree.ops.kernels.cuda import attention as cuda_attention
from tensortree.ops.kernels.cuda import embedding as cuda_embedding
from tensortree.ops.kernels.cuda import normalization as cuda_normalization

KEY = jax.random.key(0)
TUNED = pytest.mark.parametrize("kernels", ["cpu", "cuda"])


def compute_values_and_grads(kernels, function, arrays):
    @jax.jit
    def compute(arrays):
        outputs, pullback = jax.vjp(function, *arrays)
        return outputs, pullback(
            jax.tree.map(lambda y: sample_normal(*y.shape, seed=9).astype(y.dtype), outputs)
        )

    with use_kernels(kernels):
        return compute(arrays)


def assert_matches_reference(kernels, function, *arrays, dtype=np.float32):
    """Compare with the reference in float32, on values that `dtype` holds exactly."""
    arrays = jax.tree.map(lambda array: np.asarray(array).astype(dtype), arrays)
    actual = compute_values_and_grads(kernels, function, arrays)
    expected = compute_values_and_grads("reference", function, jax.tree.map(np.float32, arrays))
    tolerance = 1e-4 if dtype == np.float32 else 4 * float(jnp.finfo(dtype).eps)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, dtype), path
        error = np.linalg.norm(np.asarray(a, np.float64) - b)
        assert error <= tolerance * max(np.linalg.norm(b), 1), path


def assert_layer_matches_reference(kernels, layer, x, mask=None, dtype=np.float32):
    params, model_state = layer.init(KEY, x)
    params = jax.tree.map(lambda leaf: leaf + 0.1 * sample_normal(*leaf.shape), params)

    def apply(params, x):
        return layer.apply(params, model_state, x, key=KEY, train=True, mask=mask)[0]

    assert_matches_reference(kernels, apply, params, x, dtype=dtype)


def test_tuned_kernels_replace_reference_kernels():
    replaced = {function for table in dispatch.KERNELS.values() for function in table}
    assert {function.__module__ for function in replaced} == {reference.__name__}


@TUNED
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.float16])
def test_gemm_matches_reference(kernels, dtype):
    gemm = functools.partial(ops.gemm, activation="gelu")
    assert_matches_reference(
        kernels, gemm, sample_normal(5, 30, 7), sample_normal(7, 11), sample_normal(11), dtype=dtype
    )


def test_gemm_scales_before_float16_rounding():
    with use_kernels("cuda"):
        y = ops.gemm(np.full((1, 8), 200, np.float16), np.full((8, 1), 200, np.float16), alpha=0.01)
    assert y.item() == 3200


@TUNED
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("layer", [nn.LayerNorm(), nn.BatchNorm()], ids=["layer", "batch"])
@pytest.mark.parametrize("mask", [None, np.tri(6, 9)], ids=["unmasked", "masked"])
def test_normalization_matches_reference(kernels, dtype, layer, mask):
    assert_layer_matches_reference(kernels, layer, 30 + 3 * sample_normal(6, 9, 13), mask, dtype)


@TUNED
@pytest.mark.parametrize("options", [{}, {"strides": 2, "padding": "same"}])
def test_max_pool_matches_reference(kernels, options):
    assert_matches_reference(kernels, lambda x: ops.max_pool(x, 3, **options), sample_normal(2, 7, 8, 3))


def test_convolution_matches_reference():
    conv = functools.partial(ops.conv, strides=2, groups=2)
    assert_matches_reference(
        "cuda", conv, sample_normal(2, 7, 8, 4), sample_normal(3, 2, 2, 6), sample_normal(6)
    )


def test_log_normalizer_handles_extreme_logits():
    logits = sample_normal(4, 1000) * np.float32([[1], [1e4], [1e-4], [30]]) - 200
    logits[3, ::2] = -np.inf
    expected = np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
    np.testing.assert_allclose(cuda_normalization.compute_log_normalizer(logits), expected, rtol=1e-6)


ATTENTION_MASKS = {
    "none": lambda queries, keys: None,
    "right padding": lambda queries, keys: np.arange(keys) < np.array([[keys], [keys // 2]]),
    "left padding": lambda queries, keys: np.arange(keys) >= np.array([[1], [keys]]),
    "per head": lambda queries, keys: sample_normal(1, 3, queries, keys) > 0,
}


@pytest.mark.parametrize(
    "mask_name",
    [
        pytest.param(name, marks=() if name == "left padding" else pytest.mark.slow)
        for name in ATTENTION_MASKS
    ],
)
@pytest.mark.parametrize(
    ("query_count", "key_count", "size", "value_size", "causal", "dtype"),
    [
        (64, 64, 64, 64, True, jnp.bfloat16),
        (37, 37, 20, 20, True, jnp.float16),
        (5, 131, 8, 24, False, jnp.bfloat16),
        (33, 34, 128, 128, False, jnp.bfloat16),
    ],
)
def test_fused_attention_matches_reference(
    monkeypatch, mask_name, query_count, key_count, size, value_size, causal, dtype
):
    def attend_with_cudnn_checks(query, key, value, mask, **options):
        assert query.shape[1] % 2 == key.shape[1] % 2 == query.shape[3] % 8 == 0 and key.shape == value.shape
        assert mask is None or mask.shape[2:] == (query.shape[1], key.shape[1])
        return original(query, key, value, mask=mask, **options)

    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_with_cudnn_checks)
    mask = ATTENTION_MASKS[mask_name](query_count, key_count)
    arrays = sample_normal(2, query_count, 3, size), sample_normal(2, key_count, 3, size, seed=1)
    arrays += (sample_normal(2, key_count, 3, value_size, seed=2),)
    with use_kernels("cuda"):
        assert cuda_attention.supports_inputs(*(part.astype(dtype) for part in arrays), mask, causal)
    attend = functools.partial(ops.attention, mask=mask, causal=causal)
    assert_matches_reference("cuda", attend, *arrays, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("size", [136, 256, 264])
def test_attention_with_large_heads_matches_reference(size):
    attend = functools.partial(ops.attention, mask=np.tri(2, 9, 6), causal=True)
    arrays = [sample_normal(2, 9, 2, size, seed=seed) for seed in range(3)]
    assert_matches_reference("cuda", attend, *arrays, dtype=jnp.bfloat16)


@TUNED
def test_long_attention_matches_reference(kernels):
    attend = functools.partial(ops.attention, mask=sample_normal(1, 300) > -1, causal=True)
    assert_matches_reference(kernels, attend, *(sample_normal(1, 300, 2, 4, seed=seed) for seed in range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("max_one_hot_size", [0, 2**24])
@settings(max_examples=8)
@given(row_count=st.integers(1, 300), id_count=st.integers(1, 700), skew=st.sampled_from([1, 4, 30]))
@example(row_count=2, id_count=512, skew=1)
def test_embedding_gradient_sums_rows_by_id(monkeypatch, max_one_hot_size, row_count, id_count, skew):
    monkeypatch.setattr(cuda_embedding, "MAX_ONE_HOT_SIZE", max_one_hot_size)
    ids = (np.random.default_rng(0).random(id_count) ** skew * row_count).astype(int)
    ids[1:3] = [-1, row_count][: id_count - 1]
    table, grad, is_valid = (
        sample_normal(row_count, 5),
        sample_normal(id_count, 5),
        (ids >= 0) & (ids < row_count),
    )
    with use_kernels("cuda"):
        vectors, pullback = jax.vjp(jax.jit(lambda table: cuda_embedding.gather_rows(table, ids)), table)
    expected = np.zeros(table.shape)
    np.add.at(expected, ids[is_valid], grad[is_valid])
    np.testing.assert_allclose(pullback(grad)[0], expected, atol=1e-4)
    assert (vectors[is_valid] == table[ids[is_valid]]).all() and np.isnan(vectors[~is_valid]).all()


RECURRENT_MODELS = {
    "rnn": nn.RNN(5, "relu", reverse=True),
    "bidirectional gru": nn.Bidirectional(nn.GRU(5)),
    "bidirectional last lstm": nn.Bidirectional(nn.LSTM(5, last=True)),
    "lstm stack": nn.Sequential(nn.LSTM(5), nn.LSTM(5)),
    "reversed stack": nn.Sequential(nn.RNN(5, reverse=True), nn.RNN(5, reverse=True, last=True)),
    "gru stack with dropout": nn.Sequential(
        nn.GRU(5), nn.Dropout(0.5), nn.GRU(5), nn.GRU(5), nn.Dropout(0.5)
    ),
    "unequal layers": nn.Sequential(nn.RNN(5), nn.RNN(5, "relu"), nn.RNN(4, "relu")),
    "shortcut": nn.Residual(nn.RNN(5), shortcut=nn.RNN(5)),
}


@TUNED
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "lstm stack" else pytest.mark.slow) for name in RECURRENT_MODELS],
)
@pytest.mark.parametrize("mask", [None, sample_normal(3, 17) > -0.5], ids=["unmasked", "masked"])
def test_recurrent_layers_match_reference(kernels, name, mask):
    assert_layer_matches_reference(kernels, RECURRENT_MODELS[name], sample_normal(3, 17, 4), mask)


def test_bidirectional_calls_subclass_apply():
    class DoubledGRU(nn.GRU):
        def apply(self, *args, **kwargs):
            y, model_state = super().apply(*args, **kwargs)
            return 2 * y, model_state

    x, plain, doubled = sample_normal(2, 3, 4), nn.Bidirectional(nn.GRU(5)), nn.Bidirectional(DoubledGRU(5))
    params, _ = plain.init(KEY, x)
    expected, actual = (layer.apply(params, {}, x, key=None, train=False)[0] for layer in (plain, doubled))
    assert_close(actual, 2 * expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm stack", "bidirectional gru"])
def test_recurrent_layers_match_reference_in_bfloat16(name):
    assert_layer_matches_reference("cuda", RECURRENT_MODELS[name], sample_normal(3, 6, 4), dtype=jnp.bfloat16)


@TUNED
@pytest.mark.parametrize("length", [1, 4])
def test_recurrence_with_initial_state_matches_reference(kernels, length):
    def run_lstm(x, kernel, recurrent_kernel, initial):
        return ops.lstm(x, kernel, recurrent_kernel, initial=initial, mask=np.tri(2, length, -1))

    initial = sample_normal(2, 3), sample_normal(2, 3, seed=1)
    assert_matches_reference(
        kernels, run_lstm, sample_normal(2, length, 4), sample_normal(4, 12), sample_normal(3, 12), initial
    )


@pytest.mark.parametrize("max_one_hot_size", [0, 2**24])
def test_embeddings_and_layer_norms_keep_forward_mode(monkeypatch, max_one_hot_size):
    monkeypatch.setattr(cuda_embedding, "MAX_ONE_HOT_SIZE", max_one_hot_size)
    model, ids = nn.Sequential(nn.Embedding(4, 3), nn.LayerNorm()), np.array([[0, 3, 3, 1]])
    params, hessians = model.init(KEY, ids)[0], []
    for kernels in ("cuda", "reference"):
        with use_kernels(kernels):
            hessian = jax.hessian(lambda p: jnp.sin(model.apply(p, {}, ids, key=None, train=True)[0]).sum())
            hessians.append(jax.jit(hessian)(params))
    assert_close(*hessians, 1e-3)


@pytest.mark.parametrize("remat", [False, True])
def test_unrolled_transformer_blocks_match_reference(remat):
    layer = nn.Transformer(2, 2, causal=True, dropout=0.2, remat=remat)
    assert_layer_matches_reference("cuda", layer, sample_normal(2, 7, 16), np.tri(2, 7, 4))
