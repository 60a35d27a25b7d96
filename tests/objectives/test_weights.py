"""Loss weights, ignored labels and the sequence fields of a batch."""

import numpy as np
import optax
import pytest
import torch
from helpers import assert_close, get_leaf_bytes, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.data import Batch

IDS = np.random.default_rng(0).integers(7, size=(8, 6))
TRAINER = tt.Trainer(nn.transformer(7, 7, 8, 1, 2), "cross_entropy", metrics=["accuracy"], devices=1)
STATE = TRAINER.init(IDS)
IS_ANSWER = np.broadcast_to(np.arange(6) >= 4, IDS.shape)


def test_model_receives_zero_weight_tokens():
    labels = np.where(IS_ANSWER, IDS[::-1], -100)
    logits = torch.tensor(TRAINER.predict(STATE, IDS))
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).flatten()).item()
    for data in [(IDS, labels), Batch(IDS, IDS[::-1], loss_weights=IS_ANSWER)]:
        assert TRAINER.evaluate(STATE, data)["loss"] == pytest.approx(expected, rel=1e-5)


def test_padding_mask_overrides_loss_weights():
    mask = np.broadcast_to(np.arange(6) < 5, IDS.shape)
    actual = TRAINER.evaluate(STATE, Batch(IDS, IDS, mask, IS_ANSWER))
    assert_close(actual, TRAINER.evaluate(STATE, Batch(IDS[:, :5], IDS[:, :5], None, IS_ANSWER[:, :5])))


def test_packed_rows_match_separate_rows():
    packed = Batch(IDS, IDS[::-1], segment_ids=np.broadcast_to(np.arange(6) // 3, IDS.shape))
    assert_close(
        TRAINER.grad(STATE, packed), TRAINER.grad(STATE, (IDS.reshape(16, 3), IDS[::-1].reshape(16, 3)))
    )
    assert_close(TRAINER.predict(STATE, packed).reshape(16, 3, 7), TRAINER.predict(STATE, IDS.reshape(16, 3)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segment_ids": IDS[:, :3]}, r"segment_ids: expected integers shaped \[batch, time\]"),
        ({"positions": IDS - 1}, "expected a position of at least 0"),
        ({"loss_weights": np.full(8, np.nan)}, r"loss_weights\[0\] is nan"),
    ],
)
def test_invalid_batch_fields_are_rejected(fields, message):
    with pytest.raises(TensortreeError, match=message):
        TRAINER.evaluate(STATE, Batch(IDS, IDS, **fields))


def test_minus_100_is_ignored_only_in_labels():
    def compute_loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def evaluate_loss(loss, outputs, y):
        trainer = tt.Trainer(nn.from_function(lambda _, x: x, {}), loss)
        return trainer.evaluate(trainer.init(outputs), (outputs, np.array(y)))["loss"]

    assert evaluate_loss("mse", np.zeros(2), [-100, 0]) == 5000
    assert evaluate_loss("binary_cross_entropy", np.array([[9.0, 0]]), [[-100, 1]]) == pytest.approx(
        np.log(2)
    )
    assert evaluate_loss(compute_loss, np.array([[9.0, 0], [0, 0]]), [-100, 1]) == pytest.approx(np.log(2))
    with pytest.raises(TensortreeError, match="convert them to floats"):
        evaluate_loss(compute_loss, np.zeros((2, 2)), [-100, -3])


@pytest.mark.parametrize("source", ["arrays", "loader", "step"])
def test_weighted_optimum_is_independent_of_batch_size(source):
    y, weights = np.arange(20.0) < 2, np.where(np.arange(20) < 2, 900.0, 100.0)
    data, step_count = (np.zeros((20, 1)), y, weights), 1000
    trainer = tt.Trainer(nn.Dense(1), "mse", optim.const_step(optim.cosine(0.01, step_count)))
    state, rows = trainer.init(data[0]), [tuple(part[[row]] for part in data) for row in range(20)]
    if source == "step":
        for row in rows * 50:
            state, _ = trainer.step(state, row, mean_weight=weights.mean())
    else:
        options = {"batch_size": 1} if source == "arrays" else {}
        state, _ = trainer.fit(state, data if options else rows, steps=step_count, progress=False, **options)
    assert state.params["bias"].item() == pytest.approx(0.5, abs=0.02)


def test_weighted_loader_resumes_exactly(tmp_path):
    batches = [(sample_normal(4, 2, seed=seed), np.ones(4), np.arange(4.0) ** seed) for seed in range(3)]
    trainer = tt.Trainer(nn.Dense(1), "mse", optim.const_step(0.1))
    state = trainer.init(batches[0][0])
    trainer.fit(state, batches, steps=4, checkpoint=tmp_path, progress=False)
    resumed, _ = trainer.fit(state, batches, steps=9, checkpoint=tmp_path, progress=False)
    assert get_leaf_bytes(resumed) == get_leaf_bytes(trainer.fit(state, batches, steps=9, progress=False)[0])
