"""Every layer under forward mode and under export with a symbolic batch size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal, use_kernels

from tensortree import nn, ops

KEY = jax.random.key(0)
IMAGES, SEQUENCES, MASK = sample_normal(3, 4, 4, 2), sample_normal(3, 4, 4), np.tri(3, 4, 1, bool)
MODELS = {
    "convolution": (nn.Sequential(nn.Conv(2, 3), nn.BatchNorm(), nn.MaxPool(2)), IMAGES, None),
    "recurrence": (nn.Bidirectional(nn.GRU(2)), SEQUENCES, MASK),
    "image layers": (
        nn.Sequential(
            nn.RandomFlip(),
            nn.RandomCrop(1),
            nn.ConcatSkip(nn.AvgPool(2), nn.ConvTranspose(2, 2, strides=2), nn.GroupNorm(1)),
            nn.Conv(4, 3, groups=4),
            nn.Upsample(1.5),
            nn.GlobalAvgPool(),
            nn.Reshape([2, 2]),
            nn.Flatten(),
        ),
        IMAGES,
        None,
    ),
    "recurrent stack": (nn.Sequential(nn.LSTM(2), nn.Dropout(0.3), nn.LSTM(2), nn.RNN(2)), SEQUENCES, None),
    "transformer": (
        nn.transformer(2, 5, 4, 2, 2, 0.1, per_step=False),
        np.arange(12, dtype=np.int32).reshape(3, 4) % 5,
        MASK,
    ),
    "repeat": (nn.Repeat(nn.Residual(nn.Conv(4, 3), nn.BatchNorm()), 2, remat=True), SEQUENCES, MASK),
    "masked cnn": (nn.cnn(2, [2], [], activation="tanh"), SEQUENCES, MASK[:, ::-1]),
    "cross-attention": (nn.CrossAttention(2), (SEQUENCES, sample_normal(3, 4, 3), MASK), None),
    "sinusoidal": (nn.Sequential(nn.SinusoidalEmbedding(4), nn.Dense(2)), sample_normal(3), None),
}
CASES = pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(
            name,
            kernels,
            marks=()
            if (name, kernels) in [("convolution", "cpu"), ("recurrence", "cuda")]
            else pytest.mark.slow,
        )
        for name in MODELS
        for kernels in ("cpu", "cuda")
    ],
)


@CASES
def test_jvp_and_hessian_match_reference(name, kernels):
    model, x, mask = MODELS[name]
    params, model_state = model.init(KEY, x)

    def compute_loss(offsets):
        shifted = jax.tree.map(lambda leaf: leaf + 0.1 * sample_normal(*leaf.shape, 2) @ offsets, params)
        return jnp.sin(model.apply(shifted, model_state, x, key=KEY, train=True, mask=mask)[0]).mean()

    results, offsets = [], sample_normal(2)
    for kernel_set in (kernels, "reference"):
        with use_kernels(kernel_set):
            results.append(
                jax.jit(lambda t: (jax.jvp(compute_loss, [t], [t]), jax.hessian(compute_loss)(t)))(offsets)
            )
    assert_close(*results, 1e-4)


@CASES
def test_export_supports_symbolic_batch_size(name, kernels):
    model, x, mask = MODELS[name]
    params, model_state = model.init(KEY, x)

    def apply(x, mask):
        def compute_loss(params):
            y, new_state = model.apply(params, model_state, x, key=KEY, train=True, mask=mask)
            return jnp.sin(y).mean(), new_state

        y, _ = model.apply(params, model_state, x, key=None, train=False, mask=mask)
        return y, jax.grad(compute_loss, has_aux=True)(params)

    with use_kernels(kernels):
        exported = jax.export.export(jax.jit(apply))(*jax.export.symbolic_args_specs((x, mask), "batch, ..."))
    inputs = jax.tree.map(lambda leaf: leaf[:2], (x, mask))
    with use_kernels("reference"):
        assert_close(exported.call(*inputs), jax.jit(apply)(*inputs), 1e-4)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_derivatives_of_forward_mode_match_reference(outer):
    def compute_loss(scales):
        return jnp.sin(ops.conv(scales[0] * IMAGES, scales[1] * sample_normal(3, 3, 2, 2))).mean()

    with use_kernels("reference"):
        expected = jax.jit(jax.hessian(compute_loss))(sample_normal(2))
    with use_kernels("cpu"):
        assert_close(jax.jit(outer(jax.jacfwd(compute_loss)))(sample_normal(2)), expected, 1e-4)


def test_fused_attention_has_forward_mode(monkeypatch):
    def attend_like_cudnn(*operands, mask, **options):
        def attend(*operands):
            return original(*operands[:3], mask=operands[3], **options)

        reverse_only = jax.custom_vjp(attend)
        reverse_only.defvjp(
            lambda *operands: jax.vjp(attend, *operands), lambda pullback, grad: pullback(grad)
        )
        return reverse_only(*operands, mask)

    def compute_loss(scales):
        operands = [
            (scale * sample_normal(1, 4, 2, 8, seed=n)).astype("bfloat16") for n, scale in enumerate(scales)
        ]
        return jnp.sin(ops.attention(*operands, mask=MASK[1:2], causal=True).astype(float)).mean()

    original, results = jax.nn.dot_product_attention, []
    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_like_cudnn)
    for kernels in ("cuda", "reference"):
        with use_kernels(kernels):
            results.append(
                jax.jit(lambda t: (jax.jacfwd(compute_loss)(t), jax.hessian(compute_loss)(t)))(
                    sample_normal(3)
                )
            )
    assert_close(*results, 0.02)


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_gradient_of_vmap_matches_reference(kernels):
    model, x = nn.Sequential(nn.Conv(2, 3), nn.BatchNorm(), nn.GRU(2)), sample_normal(3, 5, 4, 2)
    params, model_state = model.init(KEY, x[:, 0])

    def compute_loss(params, x):
        apply = jax.vmap(lambda x: model.apply(params, model_state, x, key=KEY, train=True)[0], in_axes=1)
        return jnp.sin(apply(x)).sum()

    results = []
    for kernel_set in (kernels, "reference"):
        with use_kernels(kernel_set):
            results.append(jax.jit(jax.grad(compute_loss, (0, 1)))(params, x))
    assert_close(*results, 1e-4)
