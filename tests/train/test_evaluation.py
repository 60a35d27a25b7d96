import jax
import numpy as np
import optax
import pytest
import torch
from helpers import CompilationRecorder, assert_close, make_blobs, sample_normal
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import tensortree as tt
from tensortree import TensortreeError, nn

X, Y = make_blobs()
IDENTITY = nn.from_function(lambda _, x: x, {})


def compute_scores(loss, *data, metrics=(), **options):
    trainer = tt.Trainer(IDENTITY, loss, metrics=metrics)
    return trainer.evaluate(trainer.init(data[0]), data, **options)


def test_partial_last_batch_is_counted_once_without_recompilation():
    trainer = tt.Trainer(nn.mlp(3, norm="batch"), "cross_entropy", metrics=["accuracy"])
    state = trainer.init(X[:1])
    with CompilationRecorder() as compiled_names:
        actual = trainer.evaluate(state, (X, Y), batch_size=32)
        loader_scores = trainer.evaluate(
            state, [(X[start : start + 32], Y[start : start + 32]) for start in range(0, 103, 32)]
        )
    assert len(compiled_names) == 1
    logits = torch.tensor(np.array(trainer.forward(state, X)), dtype=torch.float64)
    loss = functional.cross_entropy(logits, torch.tensor(Y)).item()
    assert (
        actual
        == loader_scores
        == pytest.approx({"loss": loss, "accuracy": (logits.argmax(1).numpy() == Y).mean()})
    )
    predictions = trainer.predict(state, X, batch_size=32)
    assert isinstance(predictions, np.ndarray)
    assert_close(predictions, logits)


@pytest.mark.parametrize(
    ("loss", "torch_loss"),
    [
        ("mse", functional.mse_loss),
        ("mae", functional.l1_loss),
        ("huber", functional.huber_loss),
        ("binary_cross_entropy", functional.binary_cross_entropy_with_logits),
        ("cross_entropy", functional.cross_entropy),
        (optax.huber_loss, functional.huber_loss),
    ],
)
def test_losses_match_pytorch(loss, torch_loss):
    outputs, targets = 3 * sample_normal(21, 4), np.array(jax.nn.softmax(sample_normal(21, 4, seed=1)))
    expected = torch_loss(torch.tensor(outputs), torch.tensor(targets)).item()
    assert compute_scores(loss, outputs, targets, batch_size=8)["loss"] == pytest.approx(expected, rel=1e-5)


SEQUENCE_TRAINER = tt.Trainer(IDENTITY, "cross_entropy", metrics=["perplexity"])


@given(st.integers(1, 30), st.sampled_from([1, 4, 7]), st.integers(0, 99))
@pytest.mark.slow
def test_scores_are_mask_weighted_means(size, batch_size, seed):
    logits, labels = (
        sample_normal(size, 5, 3, seed=seed),
        np.random.default_rng(seed).integers(3, size=(size, 5)),
    )
    mask = np.maximum(sample_normal(size, 5, seed=seed), 0)
    mask[0, 0] = 1
    losses = (
        np.log(np.exp(logits, dtype=float).sum(-1))
        - np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    )
    loss = np.average(losses, weights=mask)
    data = logits, np.where(mask, labels, -100), mask
    actual = SEQUENCE_TRAINER.evaluate(SEQUENCE_TRAINER.init(logits), data, batch_size=batch_size)
    assert actual == pytest.approx({"loss": loss, "perplexity": np.exp(loss)}, rel=1e-5)


def test_masked_targets_may_be_nan():
    trainer = tt.Trainer(nn.Dense(2), "mse")
    state, y, mask = trainer.init(X), sample_normal(103, 2), sample_normal(103, 2, seed=1) > 0
    assert_close(
        trainer.grad(state, (X, np.where(mask, y, np.nan), mask)), trainer.grad(state, (X, y, mask)), 0
    )


def test_mask_may_be_pytree():
    outputs = {"a": np.array([1.0, 2]), "b": np.array([10.0, 20])}
    assert (
        compute_scores(
            lambda outputs, _: outputs, outputs, None, {"b": np.array([0, 1]), "a": np.array([1, 0])}
        )["loss"]
        == 10.5
    )


def test_single_output_never_broadcasts_against_1d_targets():
    outputs, targets = sample_normal(9, 1), sample_normal(9)
    actual = compute_scores("mse", outputs, targets, metrics=["rmse"], batch_size=4)
    assert actual["rmse"] == pytest.approx(np.sqrt(np.mean((outputs[:, 0] - targets) ** 2)))
    assert compute_scores(lambda outputs, y: (outputs[:, 0] - y) ** 2, outputs, targets)[
        "loss"
    ] == pytest.approx(actual["loss"])
    for loss in [optax.huber_loss, lambda outputs, y: optax.log_cosh(outputs, y).mean(-1)]:
        with pytest.raises(TensortreeError, match="broadcast against targets"):
            compute_scores(loss, outputs, targets)


def test_accuracy_definition_depends_on_loss():
    logits, targets = np.array([[2.0, 1], [-1, 3]]), np.array([[1, 0], [0, 1]])
    assert compute_scores("cross_entropy", logits, targets, metrics=["accuracy"])["accuracy"] == 1
    assert compute_scores("binary_cross_entropy", logits, targets, metrics=["accuracy"])["accuracy"] == 0.75


def test_accuracy_rounds_outputs_with_regression_loss():
    assert (
        compute_scores("mse", np.array([[0.2], [0.9]]), np.array([0, 1]), metrics=["accuracy"])["accuracy"]
        == 1
    )


def test_loss_reduced_over_batch_is_rejected():
    with pytest.raises(TensortreeError, match="Do not take the mean"):
        compute_scores(lambda outputs, y: ((outputs - y) ** 2).mean(), X, X)


DOUBLING_TRAINER = tt.Trainer(nn.from_function(lambda _, x: 2 * x, {}), "mse")


@given(st.integers(1, 150), st.sampled_from([2, 4]))
def test_evaluation_blocks_preserve_row_count_and_order(row_count, batch_size):
    x, y, mask = (
        sample_normal(row_count, 2),
        sample_normal(row_count, 2, seed=1),
        np.arange(row_count) % 3 + 1.0,
    )
    state = DOUBLING_TRAINER.init(x)
    assert np.array_equal(DOUBLING_TRAINER.predict(state, x, batch_size=batch_size), 2 * x)
    expected = np.average(np.square(2.0 * x - y).mean(1), weights=mask)
    assert DOUBLING_TRAINER.evaluate(state, (x, y, mask), batch_size=batch_size)["loss"] == pytest.approx(
        expected, 1e-5
    )
