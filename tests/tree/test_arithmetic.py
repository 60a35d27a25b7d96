import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensortree import TensortreeError, tree

EAGER_AND_JIT = pytest.mark.parametrize(
    "transform", [lambda function: function, jax.jit], ids=["eager", "jit"]
)


def make_mixed_tree():
    return {"host": sample_normal(3), "device": jnp.asarray(sample_normal(2, 2)), "none": None}


def test_arithmetic_preserves_placement():
    swapped = {"host": jnp.ones(3), "device": np.ones((2, 2)), "none": None}
    for result in [
        tree.zeros_like(make_mixed_tree()),
        tree.copy(make_mixed_tree()),
        tree.axpy(make_mixed_tree(), jnp.float32(2), swapped),
    ]:
        assert isinstance(result["host"], np.ndarray) and isinstance(result["device"], jax.Array)
        assert result["none"] is None
        assert result["host"].dtype == result["device"].dtype == np.float32


@EAGER_AND_JIT
def test_values_match_float64(transform):
    y = make_mixed_tree()
    flat = np.concatenate([y["host"], np.ravel(y["device"])]).astype(np.float64)
    assert transform(tree.norm)(y) == pytest.approx(np.linalg.norm(flat))
    assert_close(transform(tree.axpy)(y, 0.5, y), jax.tree.map(lambda leaf: 1.5 * np.asarray(leaf), y))
    assert_close(transform(lambda alpha: tree.axpy(y, alpha, y))(-1.0), transform(tree.zeros_like)(y))
    assert_close(transform(tree.copy)(y), y, 0)


@EAGER_AND_JIT
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, -np.inf])
def test_reductions_detect_nan_and_infinity(transform, to_array, value):
    leaves = {
        "a": to_array(np.array([1, value], jnp.bfloat16)),
        "b": jnp.ones(2),
        "n": np.arange(2),
        "k": jax.random.key(0),
    }
    assert bool(transform(tree.has_nan)(leaves)) == np.isnan(value)
    assert bool(transform(tree.all_finite)(leaves)) == np.isfinite(value)
    np.testing.assert_allclose(transform(tree.norm)(leaves), np.sqrt(4 + value**2), rtol=1e-6)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 6e4), (jnp.bfloat16, 1e30), ("f4", 1e38), ("f4", 1e-30)]
)
def test_norm_avoids_overflow_and_underflow(to_array, dtype, value):
    leaf = np.full(4, value, dtype)
    assert float(tree.norm([to_array(leaf), to_array(leaf)])) == pytest.approx(
        float(leaf[0]) * 8**0.5, rel=1e-5, abs=0
    )


@given(
    st.lists(arrays.arrays("f4", st.sampled_from([(), (0,), (3,)]), elements=st.floats(-1e4, 1e4, width=32)))
)
def test_norm_matches_numpy_on_generated_trees(leaves):
    expected = np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in leaves))
    for placed_leaves in [leaves, tree.to_device(leaves)]:
        assert float(tree.norm(placed_leaves)) == pytest.approx(expected, rel=1e-5)


def test_norm_gradient_is_finite_with_zero_leaf():
    grads = jax.grad(tree.norm)({"a": jnp.array([3.0, 4.0]), "zero": jnp.zeros(2)})
    assert_close(grads, {"a": np.array([0.6, 0.8]), "zero": np.zeros(2)})


def test_device_arithmetic_makes_no_host_transfer():
    leaves = tree.to_device(make_mixed_tree())
    with jax.transfer_guard_device_to_host("disallow"):
        results = [
            tree.norm(leaves),
            tree.has_nan(leaves),
            tree.all_finite(leaves),
            tree.axpy(leaves, 2.0, leaves),
        ]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results))


def test_axpy_rejects_float_result_in_integer_leaf():
    assert tree.axpy({"n": np.int32(1)}, 2, {"n": np.int32(3)}) == {"n": 7}
    with pytest.raises(TensortreeError, match="n is int32"):
        tree.axpy({"n": np.int32(1)}, 0.5, {"n": np.int32(3)})


def test_transfers_and_copies_do_not_alias():
    buffer = np.zeros(4096 + 16, np.float32)
    aligned = buffer[-buffer.ctypes.data % 64 // 4 :][:4096]  # device_put would alias this buffer
    moved, copied = tree.to_device(aligned), tree.copy(aligned)
    aligned += 1
    assert not moved.any() and not copied.any()

    copies = [tree.to_host(moved), tree.to_device(moved), tree.copy(moved)]
    jax.jit(lambda x: x + 1, donate_argnums=0)(moved).block_until_ready()
    assert moved.is_deleted() and copies[0].flags.writeable
    assert not any(leaf.any() for leaf in copies)


def test_to_device_rounds_floats_and_rejects_overflow():
    moved = tree.to_device({"f": np.array([0.1, np.inf]), "i": np.array([2**31 - 1]), "s": "text"})
    assert (
        moved["f"].tolist() == [np.float32(0.1), np.inf]
        and moved["i"][0] == 2**31 - 1
        and moved["s"] == "text"
    )
    for leaf in [np.array([1, 2**40]), np.array([1e300]), np.uint64(2**32), -(2**31) - 1, 2**80]:
        with pytest.raises(TensortreeError, match="a/big: "):
            tree.to_device({"a": {"big": leaf}})
    with jax.enable_x64():
        assert tree.to_device(np.array(2**40)) == 2**40


def test_summary_lists_leaves_and_totals():
    params = {"layer10": {"w": np.full(4, 2, "f4")}, "layer2": {"w": jnp.ones((3, 3), jnp.bfloat16)}}
    text = tree.summary(params, {"layer10": None, "layer2": {"w": np.full((3, 3), 2.0)}})
    device = f"{jax.devices()[0].platform}:0"
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "path shape dtype placement norm gradient norm",
        "layer2",
        f"w (3, 3) bfloat16 device {device} 3 6",
        "layer10",
        "w (4,) float32 host 4 -",
        "total: 2 leaves, 13 values, 34 B, norm 5, gradient norm 6",
    ]
    assert "\x1b" not in tree.summary({"\x1b[2J": 1.0})
