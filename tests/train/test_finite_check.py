"""Validation of batches on the host, and skipping of steps with a NaN or an infinity."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_leaf_bytes, make_blobs

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X, Y = make_blobs()
TRAINER = tt.Trainer(nn.mlp(3, [4], norm="batch"), "cross_entropy")
STATE = TRAINER.init(X[:1])


def replace_element(array, index, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, replace_element(Y, 70, 3)), r"y\[70\] is 3; expected a class from 0 to 2"),
        ((X, replace_element(Y, 70, -1)), r"y\[70\] is -1"),
        ((X, replace_element(Y, 70, 0.5)), r"y\[70\] is 0.5"),
        ((X, replace_element(Y, 70, 2**32)), "does not fit int32"),
        ((replace_element(X, (70, 2), np.nan), Y), r"x\[70, 2\] is nan"),
        ((X, Y, replace_element(np.ones(103), 70, -1)), r"mask\[70\] is -1"),
        ((X, Y[1:]), r"same number of rows: x is float32\[103, 5\], y is int64\[102\]"),
        ((np.ma.masked_less(X, 0), Y), "mask would be lost"),
        ((X[:0], Y[:0]), "the data is empty"),
        ((X[:, :4], Y), "hidden0: Dense was initialised for 5 features"),
        ((X, Y.astype(str)), "y: expected numbers"),
        (X, r"expected data as \(x, y\)"),
    ],
)
def test_invalid_data_is_rejected_before_training(tmp_path, data, message):
    with pytest.raises(TensortreeError, match=message):
        TRAINER.fit(STATE, data, epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(TensortreeError, match=f"validation: .*({message})"):
        TRAINER.fit(STATE, (X, Y), epochs=1, validation=data, checkpoint=tmp_path / "run")
    with pytest.raises(TensortreeError, match=message):
        TRAINER.evaluate(STATE, data, batch_size=32)
    assert not (tmp_path / "run").exists()


def test_streamed_data_is_validated_per_batch(tmp_path):
    np.save(tmp_path / "x.npy", replace_element(X, (70, 2), np.inf))
    with pytest.raises(TensortreeError, match=r"x\[70, 2\] is inf"):
        TRAINER.fit(STATE, (np.load(tmp_path / "x.npy", mmap_mode="r"), Y), epochs=1)
    with pytest.raises(TensortreeError, match=r"batch 1: y\[70\] is 9"):
        TRAINER.fit(STATE, [(X, Y), (X, replace_element(Y, 70, 9))], epochs=1)


def test_nonfinite_step_is_skipped_and_counted():
    overflowing_batch = np.full_like(X, 3e38), Y
    with pytest.warns(match="Its steps were not finite"):
        state, history = TRAINER.fit(STATE, [overflowing_batch, overflowing_batch], epochs=1, progress=False)
    assert (
        get_leaf_bytes(state.replace(step=STATE.step)) == get_leaf_bytes(STATE)
        and state.step == 2
        and history[0]["skipped"] == 2
    )
    _, history = TRAINER.fit(STATE, [overflowing_batch, (X, Y)], epochs=1, progress=False)
    assert history[0]["loss"] == pytest.approx(TRAINER.grad(STATE, (X, Y))[0])
    state, scores = TRAINER.step(STATE, (X, replace_element(Y, 0, -1)))
    assert scores["skipped"] and get_leaf_bytes(state.params) == get_leaf_bytes(STATE.params)


def test_consecutive_nonfinite_steps_raise_error_with_leaf_path():
    model = nn.from_function(
        lambda params, x: x * params["scale"] + jnp.sqrt(params["root"]), {"scale": 1.0, "root": 1.0}
    )
    trainer = tt.Trainer(model, lambda outputs, _: outputs, optim.const_step(2.0))
    with pytest.raises(TensortreeError, match=r"step 11: 10 consecutive steps .* gradient of root"):
        trainer.fit(trainer.init(np.zeros(1)), (np.zeros(4), None), steps=1000, progress=False)
    assert trainer.latest_state.params == {"scale": 1, "root": 0}
