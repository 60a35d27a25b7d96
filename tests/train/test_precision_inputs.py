"""Mixed precision rounds an input only where a product would round it anyway."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal

import tensortree as tt
from tensortree import nn
from tensortree.jaxprs import iterate_equations

TIMES = np.arange(990, 1000, dtype="f4")[:, None]  # bfloat16 has a spacing of 4 here


def run_forward(model, x):
    """Return the outputs in bfloat16 precision, and the operand dtypes of each matrix product."""
    trainer = tt.Trainer(model, "mse", precision="bfloat16", kernels="reference")
    state = trainer.init(x)
    equations = iterate_equations(jax.make_jaxpr(trainer.forward)(state, x))
    dtypes = [{v.aval.dtype.name for v in e.invars} for e in equations if e.primitive.name == "dot_general"]
    return trainer.forward(state, x), dtypes


def test_time_steps_stay_float32_with_bfloat16_features():
    model = nn.from_function(
        lambda kernel, x: (x["features"] @ kernel, jnp.sin(x["time"])), sample_normal(8, 2)
    )
    (_, sines), dtypes = run_forward(model, {"features": sample_normal(10, 8), "time": TIMES})
    assert_close(sines, np.sin(TIMES))
    assert dtypes == [{"bfloat16"}]


def test_layers_use_bfloat16_after_float32_encoding():
    model = nn.Sequential(nn.Activation(lambda t: jnp.sin(t * np.arange(1, 9))), nn.Dense(8), nn.Dense(1))
    outputs, dtypes = run_forward(model, TIMES)
    reference = tt.Trainer(model, "mse")
    assert_close(outputs, reference.forward(reference.init(TIMES), TIMES), 0.03)
    assert dtypes == [{"bfloat16"}] * 2


def test_first_matmul_receives_float32_coordinates():
    trainer = tt.Trainer(nn.Dense(1), "mse", precision="bfloat16")
    state = trainer.init(TIMES).replace(params={"kernel": np.ones((1, 1), "f4"), "bias": np.zeros(1, "f4")})
    assert_close(trainer.predict(state, TIMES), TIMES)


def test_lax_convolution_runs_after_input_arithmetic():
    model = nn.from_function(
        lambda kernel, x: jax.lax.conv((x - 992)[:, None], kernel, (1,), "VALID"), np.ones((1, 1, 1))
    )
    assert run_forward(model, TIMES)[0].ravel() == pytest.approx(TIMES[:, 0] - 992)
