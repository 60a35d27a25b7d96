"""Every operation under JAX's transformations and in every precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal, use_kernels

from tensortree import TensortreeError, ops

IMAGE, SEQUENCE = (2, 5, 4, 4), (2, 3, 2)
CASES = {
    "gemm": (functools.partial(ops.gemm, transpose_b=True, activation="gelu"), (2, 3, 4), (5, 4), (5,)),
    "conv": (functools.partial(ops.conv, strides=(2, 1)), IMAGE, (3, 2, 4, 3), (3,)),
    "grouped": (functools.partial(ops.conv, groups=2), IMAGE, (2, 2, 2, 4)),
    "depthwise": (functools.partial(ops.conv, groups=4), IMAGE, (2, 2, 1, 8)),
    "conv_transpose": (functools.partial(ops.conv_transpose, strides=2), IMAGE, (3, 2, 4, 3), (3,)),
    "max_pool": (lambda x: ops.max_pool(x, 2), IMAGE),
    "overlapping": (lambda x: ops.max_pool(x, 3, strides=2, padding="same"), IMAGE),
    "avg_pool": (lambda x: ops.avg_pool(x, 3, strides=2, padding="same", include_pad=False), IMAGE),
    "upsample": (lambda x: ops.upsample(x, (2, 1.5)), IMAGE),
    "normalize": (lambda x, mean, root: ops.normalize(x, mean, 1 + root * root), IMAGE, (4,), (4,)),
    "hard_sigmoid": (ops.hard_sigmoid, IMAGE),
    "dropout": (lambda x: ops.dropout(jax.random.key(0), x, 0.5), IMAGE),
    "rnn": (lambda *arrays: ops.rnn(*arrays)[0], SEQUENCE, (2, 3), (3, 3), (3,)),
    "lstm": (lambda *arrays: ops.lstm(*arrays, mask=np.tri(2, 3))[0], SEQUENCE, (2, 12), (3, 12), (12,)),
    "gru": (lambda *arrays: ops.gru(*arrays, reverse=True)[0], SEQUENCE, (2, 9), (3, 9), (9,), (9,)),
    "attention": (functools.partial(ops.attention, causal=True), IMAGE, IMAGE, IMAGE),
}
parametrize_cases = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("conv", "gru") else pytest.mark.slow) for name in CASES]
)


def build_case(name, seed=0):
    """Return the operation, a scalar loss of it, and arguments that every precision holds exactly."""
    operation, *shapes = CASES[name]
    arrays = [
        (0.5 * sample_normal(*shape, seed=seed + n)).astype(jnp.bfloat16).astype("f4")
        for n, shape in enumerate(shapes)
    ]
    return operation, lambda arrays: jnp.sin(operation(*arrays).astype(float)).sum(), arrays


@parametrize_cases
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_matches_float32(name, dtype):
    operation, compute_loss, arrays = build_case(name)
    compute_value_and_grad = jax.jit(lambda arrays: (operation(*arrays), jax.grad(compute_loss)(arrays)))
    actual = compute_value_and_grad([array.astype(dtype) for array in arrays])
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype(dtype)}
    assert_close(actual, compute_value_and_grad(arrays), 10 * float(jnp.finfo(dtype).eps))


@parametrize_cases
def test_vmap_of_gradient_matches_loop(name):
    (_, compute_loss, first), (*_, second) = build_case(name), build_case(name, seed=5)
    compute_value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
    stack = functools.partial(jax.tree.map, lambda *leaves: np.stack(leaves))
    assert_close(
        jax.vmap(compute_value_and_grad)(stack(first, second)),
        stack(compute_value_and_grad(first), compute_value_and_grad(second)),
        1e-4,
    )


@parametrize_cases
def test_second_derivatives_and_forward_mode_match_finite_differences(name):
    with jax.enable_x64():
        _, compute_loss, arrays = build_case(name)
        arrays = [
            array + 1e-3 * sample_normal(*array.shape, seed=8).astype("f8") for array in arrays
        ]  # no ties
        tangents = [sample_normal(*array.shape, seed=9).astype("f8") for array in arrays]
        compute_value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
        endpoints = [
            compute_value_and_grad(
                [array + h * tangent for array, tangent in zip(arrays, tangents, strict=True)]
            )
            for h in (1e-7, -1e-7)
        ]
        slope, curvature = jax.tree.map(lambda a, b: (a - b) / 2e-7, *endpoints)
        second = jax.grad(lambda arrays: sum(map(jnp.vdot, jax.grad(compute_loss)(arrays), tangents)))
        assert_close(jax.jit(second)(arrays), curvature, 1e-5)
        assert_close(jax.jit(functools.partial(jax.jvp, compute_loss))([arrays], [tangents])[1], slope, 1e-5)


@parametrize_cases
def test_reference_kernels_have_forward_mode(name):
    _, compute_loss, arrays = build_case(name)
    tangents = [sample_normal(*array.shape, seed=9) for array in arrays]
    with use_kernels("reference"):
        slope = jax.jit(functools.partial(jax.jvp, compute_loss))([arrays], [tangents])[1]
    assert_close(slope, sum(map(jnp.vdot, jax.jit(jax.grad(compute_loss))(arrays), tangents)), 1e-4)


@pytest.mark.parametrize(
    ("operation", "first", "second"),
    [
        (ops.gemm, (2, 3), (4, 5)),
        (ops.gemm, (2, 1, 3), (4, 3, 5)),
        (ops.conv, (1, 8, 8, 3), (3, 3, 4, 8)),
        (ops.conv_transpose, (1, 8, 3), (3, 3, 3, 8)),
        (functools.partial(ops.normalize, variance=1.0), (2, 3), (2,)),
        (functools.partial(ops.lstm, recurrent_kernel=np.ones((2, 8))), (1, 5, 3), (4, 8)),
        (functools.partial(ops.attention, value=np.ones((1, 2, 3, 4))), (1, 2, 3, 5), (1, 2, 3, 4)),
        (lambda x, window: ops.max_pool(x, window.shape), (1, 2, 2, 1), (3, 3)),
    ],
)
def test_shape_error_names_operation_and_shapes(operation, first, second):
    with pytest.raises(TensortreeError) as caught:
        operation(np.ones(first), np.ones(second))
    assert str(caught.value).split(":")[0] in ops.__all__
    assert str(first) in str(caught.value) and str(second) in str(caught.value)


def test_empty_sequence_keeps_state():
    y, state = ops.gru(np.ones((2, 0, 3)), np.ones((3, 12)), np.ones((4, 12)), initial=np.full((2, 4), 0.5))
    assert y.shape == (2, 0, 4) and (state == 0.5).all()
