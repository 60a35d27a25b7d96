"""Runs the table in docs/operations.md against float64 NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, sample_normal

TEXT = (ROOT / "docs/operations.md").read_text(encoding="utf-8").partition("## The rest is JAX's")[2]
CALLS = dict(re.findall(r"^\| (.+?) \| `(.+?)` \|", TEXT, re.MULTILINE))
NUMBERS = {"a": -0.5, "b": 1.5, "c": 2.0, "ids": np.array([3, 0, 3])}

# Each oracle is written independently, in the plain form of the operation's name.
ELEMENTWISE = {
    **{name: f"np.{name}(x)" for name in ["exp", "log", "sqrt", "abs", "sign", "floor", "ceil"]},
    **{
        f"{arc}{name}{h}": f"np.{arc}{name}{h}(x)"
        for arc in ["", "arc"]
        for name in ["sin", "cos", "tan"]
        for h in ["", "h"]
    },
    **{
        name: expression
        for reciprocal, base in {"cot": "tan", "sec": "cos", "csc": "sin"}.items()
        for h in ["", "h"]
        for name, expression in [
            (f"{reciprocal}{h}", f"1 / np.{base}{h}(x)"),
            (f"arc{reciprocal}{h}", f"np.arc{base}{h}(1 / x)"),
        ]
    },
    "negate": "0 - x",
    "round": "np.rint(x)",
    "clip": "np.minimum(np.maximum(x, a), b)",
    "gradient of clip": "((a < x) & (x < b)) + 0.5 * ((x == a) | (x == b))",
    "sigmoid": "1 / (1 + np.exp(-x))",
    "relu": "np.maximum(x, 0)",
    "mask of relu": "np.where(x > 0, 1, 0)",
    "a·x + b": "a * x + b",
    "f·xᵖ": "a * np.power(x, b)",
    "exp(bx) + c": "np.exp(b * x) + c",
    "1/(exp(bx) + c)": "1 / (np.exp(b * x) + c)",
    "log(x + b)": "np.log(x + b)",
    "1/(√(x + b) + c)": "1 / (np.sqrt(x + b) + c)",
}
BROADCASTING = {
    "scaled add": "a * x + b * y",
    "scaled subtract": "a * x - b * y",
    "scaled multiply": "a * x * y",
    "scaled divide": "a * x / y",
    "scaled power": "a * np.power(x, y)",
}
REDUCTIONS = {
    **{name: f"np.{name}(x, axis)" for name in ["sum", "max", "min", "mean"]},
    "product of elements": "np.prod(x, axis)",
    "sum of squares": "np.square(x).sum(axis)",
    "mean of squares": "np.square(x).mean(axis)",
    "log-sum": "np.log(x.sum(axis))",
    "log-sum-exp": "np.logaddexp.reduce(x, axis)",
    "arg-max": "x.argmax(2)",
    "arg-max over several axes": "np.array([x[:, j].argmax() for j in range(x.shape[1])])",
}
MATRICES = {
    "product": "np.einsum('ik,kj', x, y)",
    "product, left transposed": "np.einsum('ki,kj', x, y)",
    "product, right transposed": "np.einsum('ik,jk', x, y)",
    "dot": "(x * y).sum()",
    "reshape": "x.reshape(12, 3)",
    "transpose": "x.T",
    "concat": "np.hstack([x, y])",
    "tile": "np.block([[x] * 3] * 2)",
    "expand": "np.stack([x, x])",
    "pad with a constant": "np.pad(x, (1, 2), constant_values=c)",
    "pad by reflection": "x[np.ix_(*[[1, *range(6), 4, 3]] * 2)]",
    "pad with the edge": "x[np.ix_(*[[0, *range(6), 5, 5]] * 2)]",
    "gather": "x[:, ids]",
    "row selection": "x[2, :]",
    "slice": "x[1:6][:, [0, 2, 4]]",
    "set an element": "set_elements(x, np.s_[1, 2], c)",
    "set a column": "set_elements(x, np.s_[:, 1], y[:, 0])",
    "set a block": "set_elements(x, np.s_[1:3, :2], y[:2, :2])",
    "copy": "x",
    "range": "np.linspace(a, b, 8, endpoint=False)",
    "constant fill": "c * np.ones((2, 3))",
}
ORACLES = ELEMENTWISE | BROADCASTING | REDUCTIONS | MATRICES
SMOOTH_POINTS = np.array([-200.3, -20.3, -1.2, -0.7, -0.01, 0.01, 0.3, 0.9, 1.2, 2.7, 20.3, 200.3], "f4")
EXTREMES = np.array([0, 0.5, 1, 1.5, 2.5, 1e-30, 88, 1e4, 1e30, np.inf], "f4")


def set_elements(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def evaluate_call(name, x, y=None, **variables):
    return eval(CALLS[name], {"jax": jax, "jnp": jnp, "x": jnp.asarray(x), "y": y, **NUMBERS, **variables})


def evaluate_oracle(name, x, y=0, **variables):
    with np.errstate(all="ignore"):
        return eval(
            ORACLES[name],
            {
                "np": np,
                "set_elements": set_elements,
                "x": np.float64(x),
                "y": np.float64(y),
                **NUMBERS,
                **variables,
            },
        )


def assert_arrays_close(actual, expected, rtol=2e-5, atol=1e-37):
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(actual, np.asarray(expected).astype("f4"), rtol=rtol, atol=atol)
    assert np.shape(actual) == np.shape(expected)


def assert_values_and_grads(name, x, y, **variables):
    expected = evaluate_oracle(name, x, y, **variables)
    assert_arrays_close(evaluate_call(name, x, jnp.asarray(y), **variables), expected, atol=1e-6)
    if not name.startswith("arg-max"):
        weights, tangents = (
            sample_normal(*np.shape(expected), seed=7),
            [sample_normal(*part.shape, seed=8) for part in (x, y)],
        )
        grads = jax.grad(lambda x, y: (evaluate_call(name, x, y, **variables) * weights).sum(), (0, 1))(x, y)
        endpoints = [
            evaluate_oracle(
                name, x + h * np.float64(tangents[0]), y + h * np.float64(tangents[1]), **variables
            )
            for h in (1e-7, -1e-7)
        ]
        slope = ((endpoints[0] - endpoints[1]) * weights).sum() / 2e-7
        assert sum(map(np.vdot, grads, tangents)) == pytest.approx(slope, rel=1e-3, abs=1e-5)


def test_every_row_is_tested():
    assert CALLS.keys() == ORACLES.keys() | {"cast", "random-normal fill", "free a buffer"}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations_match_numpy(name):
    x = np.concatenate([SMOOTH_POINTS, EXTREMES[name == "csch" :], -EXTREMES[1:]])
    assert_arrays_close(evaluate_call(name, x), evaluate_oracle(name, x))
    assert np.isnan(evaluate_call(name, np.float32("nan"))) or name in ("mask of relu", "gradient of clip")
    x = SMOOTH_POINTS[np.abs(evaluate_oracle(name, SMOOTH_POINTS)) < 1e38]
    slope = (evaluate_oracle(name, np.float64(x) + 1e-6) - evaluate_oracle(name, np.float64(x) - 1e-6)) / 2e-6
    assert_arrays_close(jax.grad(lambda x: evaluate_call(name, x).sum())(x), slope, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", BROADCASTING)
def test_broadcasting_operations_match_numpy(name):
    assert_values_and_grads(name, np.abs(sample_normal(3, 1)) + 0.1, sample_normal(4))
    x, y = EXTREMES[:, None], np.array([0, -1, 2, 1e30, np.inf], "f4")
    assert_arrays_close(evaluate_call(name, x, y), evaluate_oracle(name, x, y))


@pytest.mark.parametrize("axis", [1, (0, 2), None])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_match_numpy(name, axis):
    assert_values_and_grads(name, np.abs(sample_normal(2, 3, 4)) + 0.3, sample_normal(1), axis=axis)
    for value in [0, 1e4, 1e30, np.inf, -np.inf]:
        x = set_elements(np.ones((2, 3, 4), "f4"), (1, 1, 1), value)
        assert_arrays_close(evaluate_call(name, x, axis=axis), evaluate_oracle(name, x, axis=axis))


@pytest.mark.parametrize("name", MATRICES)
def test_matrix_operations_match_numpy(name):
    assert_values_and_grads(name, sample_normal(6, 6), sample_normal(6, 6, seed=1))
    x, y = np.resize(EXTREMES, (6, 6)), np.abs(sample_normal(6, 6))
    assert_arrays_close(evaluate_call(name, x, y), evaluate_oracle(name, x, y))


def test_remaining_operations_match_documentation():
    with np.errstate(over="ignore"):
        assert evaluate_call("cast", EXTREMES).tolist() == EXTREMES.astype("f2").tolist()
    samples = evaluate_call("random-normal fill", 0, key=jax.random.key(0))
    assert (samples.mean(), samples.std()) == pytest.approx((-0.5, 1.5), abs=0.02)
    x = jnp.ones(3)
    evaluate_call("free a buffer", x)
    assert x.is_deleted()
    assert [jax.grad(lambda x, name=name: evaluate_call(name, x))(0.0) for name in ("abs", "relu")] == [1, 0]
    assert jax.grad(lambda x: evaluate_call("max", x, axis=None))(jnp.ones(2)).tolist() == [0.5, 0.5]
    assert np.isnan(evaluate_call("gather", np.ones((1, 3)))[0, 0])
