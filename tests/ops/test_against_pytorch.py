import functools

import numpy as np
import pytest
import torch
from helpers import assert_matches_torch, sample_normal, use_kernels
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from tensortree import ops
from tensortree.ops import elementwise
from tensortree.ops.kernels.cpu import convolution as cpu_convolution

ACTIVATIONS = {
    None: lambda x: x,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "hard_sigmoid": functional.hardsigmoid,
    **{name: getattr(functional, name) for name in elementwise.ACTIVATIONS if hasattr(functional, name)},
}


@pytest.fixture(params=["cpu", "reference"])
def each_kernel_set(request):
    with use_kernels(request.param):
        yield


def make_integer_list_strategy(size, low, high):
    return st.lists(st.integers(low, high), min_size=size, max_size=size)


@st.composite
def draw_window_geometry(draw):
    rank = draw(st.integers(1, 3))
    window, strides, dilation = (draw(make_integer_list_strategy(rank, 1, high)) for high in (3, 3, 2))
    space = [(size - 1) * rate + draw(st.integers(1, 6)) for size, rate in zip(window, dilation, strict=True)]
    pairs = [draw(make_integer_list_strategy(2, 0, 3)) for _ in range(rank)]
    return space, window, strides, dilation, draw(st.sampled_from([pairs, "same", "valid"]))


def resolve_padding(padding, same):
    if isinstance(padding, str):
        return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in same]
    return padding


def pad_channels_first(x, pairs, value=0.0):
    return functional.pad(x.movedim(-1, 1), [int(n) for pair in reversed(pairs) for n in pair], value=value)


def compute_same_totals(space, window, strides, dilation=1):
    return np.maximum(
        (np.ceil(np.divide(space, strides)) - 1) * strides + (np.array(window) - 1) * dilation + 1 - space, 0
    )


@pytest.mark.parametrize("name", elementwise.ACTIVATIONS)
def test_activations_match_pytorch(name):
    assert_matches_torch(
        elementwise.ACTIVATIONS[name],
        ACTIVATIONS[name],
        np.append(4 * sample_normal(40), np.float32([-90, 90])),
    )


@example([20, 3, 5], ((), ()), False, False, 1, None)  # tall, with either side the narrower
@example([20, 5, 3], ((2,), ()), False, True, 1, None)
@given(
    make_integer_list_strategy(3, 1, 5),
    st.sampled_from([((), ()), ((2,), ()), ((), (3,)), ((2, 1), (3,))]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2),
    st.sampled_from([None, "relu6"]),
)
def test_gemm_matches_pytorch(sizes, batches, transpose_a, transpose_b, c_axes, activation):
    m, k, n = sizes
    a, b = (
        sample_normal(*batches[0], *((k, m) if transpose_a else (m, k))),
        sample_normal(*batches[1], *((n, k) if transpose_b else (k, n)), seed=1),
    )
    assert_matches_torch(
        functools.partial(
            ops.gemm,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            alpha=1.5,
            beta=-2,
            activation=activation,
        ),
        lambda a, b, c: ACTIVATIONS[activation](
            1.5 * (a.mT if transpose_a else a) @ (b.mT if transpose_b else b) - 2 * c
        ),
        a,
        b,
        sample_normal(*(m, n)[c_axes:], seed=2),
    )


@pytest.mark.slow
@given(
    geometry=draw_window_geometry(),
    channels=make_integer_list_strategy(3, 1, 3),
    activation=st.sampled_from([None, "relu", "relu6"]),
)
@example(geometry=([7, 5], [3, 3], [2, 1], [1, 1], "same"), channels=[2, 3, 2], activation=None)
@example(geometry=([6, 7], [3, 2], [1, 2], [2, 1], [(-1, 4), (0, 1)]), channels=[1, 5, 4], activation=None)
@example(geometry=([6, 7], [3, 2], [2, 2], [1, 1], "same"), channels=[1, 9, 4], activation=None)
def test_conv_matches_pytorch(monkeypatch, each_kernel_set, geometry, channels, activation):
    monkeypatch.setattr(cpu_convolution, "PATCH_BYTES", 2000)  # so that some cases are chunked
    (space, window, strides, dilation, padding), (groups, inputs, outputs) = geometry, channels

    def compute_expected(x, kernel, bias):
        x = pad_channels_first(
            x, resolve_padding(padding, compute_same_totals(space, window, strides, dilation))
        )
        y = getattr(functional, f"conv{len(space)}d")(
            x, kernel.movedim((-1, -2), (0, 1)), bias, strides, 0, dilation, groups
        )
        return ACTIVATIONS[activation](y.movedim(1, -1))

    compute_actual = functools.partial(
        ops.conv, strides=strides, padding=padding, dilation=dilation, groups=groups, activation=activation
    )
    assert_matches_torch(
        compute_actual,
        compute_expected,
        sample_normal(4, *space, groups * inputs),
        sample_normal(*window, inputs, groups * outputs),
        sample_normal(groups * outputs),
    )


@pytest.mark.slow
@given(draw_window_geometry(), make_integer_list_strategy(3, 1, 3))
def test_conv_transpose_matches_pytorch(geometry, channels):
    (space, window, strides, dilation, padding), (groups, inputs, outputs) = geometry, channels
    space = np.add(space, 0 if isinstance(padding, str) else 6)
    excess = (np.array(window) - 1) * dilation + 1 - strides
    cropping = [
        (0, n) if n < 0 and padding == "same" else pair
        for n, pair in zip(excess, resolve_padding(padding, excess), strict=True)
    ]

    def compute_expected(x, kernel, bias):
        kernel = (
            kernel.unflatten(-1, (groups, outputs))
            .movedim((-2, -3, -1), (0, 1, 2))
            .flatten(0, 1)
            .contiguous()
        )
        y = getattr(functional, f"conv_transpose{len(space)}d")(
            x.movedim(-1, 1), kernel, None, strides, 0, 0, groups, dilation
        )
        y = pad_channels_first(y.movedim(1, -1), -np.array(cropping)).movedim(1, -1)
        assert padding != "same" or y.shape[1:-1] == tuple(space * strides)
        return (y + bias).relu()

    compute_actual = functools.partial(
        ops.conv_transpose,
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation="relu",
    )
    assert_matches_torch(
        compute_actual,
        compute_expected,
        sample_normal(2, *space, groups * inputs),
        sample_normal(*window, inputs, groups * outputs),
        sample_normal(groups * outputs),
    )


@pytest.mark.slow
@given(geometry=draw_window_geometry(), tiled=st.booleans())
@example(geometry=([10, 11], [9, 9], [1, 1], [1, 1], "same"), tiled=False)
def test_pooling_with_ties_matches_pytorch(each_kernel_set, geometry, tiled):
    space, window, strides, _, padding = geometry
    strides = window if tiled else strides
    if not isinstance(padding, str):
        padding = np.minimum(padding, np.array(window)[:, None] - 1).tolist()
    pairs = resolve_padding(padding, compute_same_totals(space, window, strides))

    def compute_expected(x):
        max_pool_function, avg_pool_function = (
            getattr(functional, f"{kind}_pool{len(space)}d") for kind in ("max", "avg")
        )
        mean, valid_fraction = (
            avg_pool_function(pad_channels_first(part, pairs), window, strides)
            for part in (x, torch.ones_like(x))
        )
        return [
            y.movedim(1, -1)
            for y in (
                max_pool_function(pad_channels_first(x, pairs, -np.inf), window, strides),
                mean,
                mean / valid_fraction,
            )
        ]

    def compute_actual(x):
        options = {"strides": None if tiled else strides, "padding": padding}
        return [
            ops.max_pool(x, window, **options),
            *(ops.avg_pool(x, window, **options, include_pad=n) for n in (True, False)),
        ]

    assert_matches_torch(compute_actual, compute_expected, sample_normal(2, *space, 3).round())


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.integers(2, 9), st.sampled_from([0.5, 1, 1.5, 1.7, 2, 2.25, 3])), min_size=1, max_size=3
    )
)
def test_upsample_matches_pytorch(axes):
    space, scales = zip(*axes, strict=True)

    def compute_expected(x):
        # PyTorch's backward pass rounds differently, so only its forward pass selects the inputs.
        indices = torch.arange(float(np.prod(space))).reshape(1, 1, *space)
        return x.flatten(1, -2)[:, functional.interpolate(indices, scale_factor=scales)[0, 0].long()]

    assert_matches_torch(lambda x: ops.upsample(x, scales), compute_expected, sample_normal(2, *space, 2))


def test_normalize_and_hard_sigmoid_match_pytorch():
    assert_matches_torch(
        lambda x, *moments: ops.hard_sigmoid(ops.normalize(x, *moments, eps=0.1), 0.4, 0.3),
        lambda x, mean, variance, scale, bias: (
            0.4 * ((x - mean) / (variance + 0.1).sqrt() * scale + bias) + 0.3
        ).clamp(0, 1),
        sample_normal(9, 4, 3),
        sample_normal(3),
        sample_normal(4, 1) ** 2,
        sample_normal(3, seed=1),
        sample_normal(),
    )
    assert_matches_torch(ops.hard_sigmoid, functional.hardsigmoid, np.float32([-3, 0, 3]))


@pytest.mark.slow
@given(make_integer_list_strategy(4, 1, 5), st.integers(1, 6), st.booleans(), st.booleans())
def test_attention_matches_pytorch(sizes, keys, causal, masked):
    batch, queries, heads, size = sizes
    mask = sample_normal(batch, keys) > -0.5 if masked else None
    visible = torch.ones(queries, keys, dtype=bool).tril(0 if causal else keys)
    visible = visible & torch.tensor(mask)[:, None, None] if masked else visible
    assert_matches_torch(
        functools.partial(ops.attention, mask=mask, causal=causal),
        lambda *parts: functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts), visible
        ).transpose(1, 2),
        *(
            sample_normal(batch, length, heads, size, seed=seed)
            for seed, length in enumerate([queries, keys, keys])
        ),
    )


@pytest.mark.slow
@given(
    st.sampled_from(["tanh", "relu", "lstm", "gru"]),
    make_integer_list_strategy(4, 1, 5),
    st.booleans(),
    st.booleans(),
)
def test_recurrences_match_pytorch(kind, sizes, reverse, masked):
    batch, time, inputs, features = sizes
    width = {"lstm": 4, "gru": 3}.get(kind, 1) * features
    mask = (
        sample_normal(batch, time) > -0.5 if masked else np.ones((batch, time), bool)
    )  # masked at arbitrary steps

    def compute_actual(x, kernel, recurrent, bias, recurrent_bias, h, c):
        options = {
            "mask": mask if masked else None,
            "reverse": reverse,
            "initial": (h, c) if kind == "lstm" else h,
        }
        if kind == "gru":
            return ops.gru(x, kernel, recurrent, bias, recurrent_bias, **options)
        operation = ops.lstm if kind == "lstm" else functools.partial(ops.rnn, activation=kind)
        return operation(x, kernel, recurrent, bias + recurrent_bias, **options)

    def compute_expected(x, kernel, recurrent, bias, recurrent_bias, h, c):
        cell = getattr(torch, f"{kind}_cell" if kind in ("lstm", "gru") else f"rnn_{kind}_cell")
        outputs = [None] * time
        for t in range(time)[:: -1 if reverse else 1]:
            new = cell(x[:, t], (h, c) if kind == "lstm" else h, kernel.T, recurrent.T, bias, recurrent_bias)
            valid = torch.tensor(mask[:, t, None])
            h, c = (
                torch.where(valid, a, b)
                for a, b in zip(new if kind == "lstm" else (new, c), (h, c), strict=True)
            )
            outputs[t] = h * valid
        return torch.stack(outputs, 1), (h, c) if kind == "lstm" else h

    shapes = [
        (batch, time, inputs),
        (inputs, width),
        (features, width),
        (width,),
        (width,),
        *[(batch, features)] * 2,
    ]
    assert_matches_torch(
        compute_actual,
        compute_expected,
        *(0.5 * sample_normal(*shape, seed=seed) for seed, shape in enumerate(shapes)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "causal", "masked"), [(401, True, False), (300, True, True), (450, False, True)]
)
def test_blockwise_attention_matches_pytorch(keys, causal, masked):
    test_attention_matches_pytorch.hypothesis.inner_test([2, 401, 2, 4], keys, causal, masked)


@pytest.mark.parametrize(("padding", "dilation"), [(0, 1), (1, 1), (5, 2)])
def test_two_sided_kernel_gradient_matches_pytorch(padding, dilation):
    assert_matches_torch(
        functools.partial(ops.conv, padding=padding, dilation=dilation, strides=(1, 2)),
        lambda x, kernel, bias: functional.conv2d(
            x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, (1, 2), padding, dilation
        ).permute(0, 2, 3, 1),
        *(sample_normal(2, 9, 8, 6), sample_normal(3, 4, 6, 5), sample_normal(5)),
    )
