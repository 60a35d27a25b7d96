import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, get_leaf_bytes, make_blobs, mark_slow_except, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.jaxprs import iterate_equations
from tensortree.train import precision

IDS = np.random.default_rng(0).integers(3, size=(64, 32))
CASES = {
    "resnet": (nn.resnet(3, [8], 1), (sample_normal(16, 8, 8, 2), make_blobs(16)[1])),
    "gru": (nn.gru(3, 3, 8, 16, 1), (IDS, IDS)),
    "transformer": (nn.transformer(3, 3, 16, 2, 2), (IDS, IDS)),
}


@pytest.mark.parametrize("name", mark_slow_except(CASES, "gru"))
@pytest.mark.parametrize("dtype_name", mark_slow_except(["bfloat16", "float16"], "bfloat16"))
def test_matmuls_use_half_precision_and_outputs_use_float32(name, dtype_name):
    model, batch = CASES[name]
    trainer, float32_trainer = (
        tt.Trainer(model, "cross_entropy", precision=dtype_name),
        tt.Trainer(model, "cross_entropy"),
    )
    state = trainer.init(batch[0])
    (loss, grads, _), (expected_loss, expected, _) = (
        trainer.grad(state, batch),
        float32_trainer.grad(state, batch),
    )
    assert loss == pytest.approx(float(expected_loss), rel=0.01)
    assert tt.tree.norm(tt.tree.axpy(grads, -1, expected)) < 0.05 * tt.tree.norm(expected)
    output_leaves = jax.tree.leaves((trainer.step(state, batch), grads, trainer.forward(state, batch[0])))
    assert {leaf.dtype.name for leaf in output_leaves if jnp.issubdtype(leaf.dtype, jnp.floating)} == {
        "float32"
    }
    equations = iterate_equations(jax.make_jaxpr(trainer.forward)(state, batch[0]))
    matmuls = [
        equation
        for equation in equations
        if equation.primitive.name in ("dot_general", "conv_general_dilated")
    ]
    # On a CPU, convolutions and the matmul inside a recurrent loop upcast their operands to float32.
    allowed_dtypes = set() if name == "transformer" else {"float32"}
    assert {operand.aval.dtype.name for matmul in matmuls for operand in matmul.invars} - allowed_dtypes == {
        dtype_name
    }


def test_loss_scale_adapts_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "SCALE_GROWTH_INTERVAL", 5)
    x = sample_normal(32, 2)
    data = x, 3000 * x.sum(1)  # the loss scale must be halved more than ten times
    trainer = tt.Trainer(nn.Dense(1), "mse", optim.const_step(0.1), precision="float16")
    initial_state = trainer.init(x)
    state, history = trainer.fit(initial_state, data, steps=90, log_every=15)
    assert history[0]["skipped"] > 10 and state.extras["loss_scaling"]["scale"] > 100
    assert_close(state.params["kernel"] / 3000, np.ones((2, 1)), 1e-2)
    tt.save(tmp_path, trainer.fit(initial_state, data, steps=23)[0])
    assert get_leaf_bytes(
        trainer.fit(tt.load(tmp_path, like=initial_state), data, steps=67)[0]
    ) == get_leaf_bytes(state)
    # No loss scale prevents an overflow in the forward pass.
    with pytest.raises(TensortreeError, match="10 consecutive steps"):
        trainer.fit(initial_state, (1e6 * x, data[1]), steps=90)


def test_loss_scaling_prevents_float16_gradient_underflow():
    x = sample_normal(64, 2)
    trainer = tt.Trainer(nn.Dense(1), lambda outputs, y: 1e-7 * (outputs - y) ** 2, precision="float16")
    state = trainer.init(x)
    expected = 2 * x.T @ (x @ state.params["kernel"] - 1) / 64
    assert_close(1e7 * trainer.grad(state, (x, np.ones((64, 1))))[1]["kernel"], expected, 1e-2)


def test_float64_run_reaches_twelve_digits_and_restores_jax_config(tmp_path):
    with pytest.raises(TensortreeError, match="jax_enable_x64"):
        tt.Trainer(nn.Dense(1), "mse", precision="float64")
    rows = np.random.default_rng(0).normal(size=(50, 2))
    np.savetxt(tmp_path / "t.csv", np.c_[rows, rows @ [1 / 3, 2]], delimiter=",", header="a,b,y", comments="")
    config = {
        "precision": "float64",
        "data": {"type": "table", "path": tmp_path / "t.csv", "target": "y"},
        "model": {"type": "mlp", "hidden": []},
        "optimizer": {"type": "const_step", "learning_rate": 0.2},
        "train": {"steps": 300},
    }
    assert tt.run(config, tmp_path / "run")["validation"]["rmse"] < 1e-12
    predicted = tt.experiment.predict(tmp_path / "run", tmp_path / "t.csv")["prediction"]
    assert_close(predicted, rows @ [1 / 3, 2], 1e-12)
    assert jnp.ones(1).dtype == np.float32
