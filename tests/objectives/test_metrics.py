"""Dataset-level metrics, compared with scikit-learn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_blobs, sample_normal
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

import tensortree as tt
from tensortree import TensortreeError, nn, objectives, optim

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")

IDENTITY = nn.from_function(lambda _, x: x, {})
COUNTS = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
CURVES = {"roc_auc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
AVERAGED = [f"{name}_{average}" for name in COUNTS | CURVES for average in ("micro", "weighted")]


@functools.cache
def get_trainer(loss, names, device_count=1):
    return tt.Trainer(IDENTITY, loss, metrics=names, devices=jax.devices("cpu")[:device_count])


def assert_scores(loss, data, expected, batch_size=16, device_count=1):
    trainer = get_trainer(loss, tuple(expected), device_count)
    scores = trainer.evaluate(trainer.init(np.zeros((1, 1))), data, batch_size=batch_size)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def compute_expected(y, predicted, indicators, scores, weights, default_average, names=(*COUNTS, *CURVES)):
    expected = {}
    for name in names:
        base, average = name.rsplit("_", 1) if name in AVERAGED else (name, default_average)
        if base in COUNTS:
            expected[name] = COUNTS[base](
                y, predicted, average=average, sample_weight=weights, zero_division=0
            )
        else:
            average = average.replace("binary", "macro")
            expected[name] = CURVES[base](indicators, scores, average=average, sample_weight=weights)
    return expected


@given(st.integers(0, 999), st.sampled_from([1e-4, 1, 50]), st.booleans(), st.sampled_from([1, 2]))
def test_binary_metrics_match_sklearn(seed, scale, has_ties, output_count):
    random = np.random.default_rng(seed)
    y, weights = np.append(random.random(68) < 0.2, [0, 1]), random.integers(1, 4, 70).astype("f4")
    logits = sample_normal(70, seed=seed) + y
    logits = ((logits.round() if has_ties else logits) * scale).astype("f4")
    expected = compute_expected(y, logits > 0, y, logits, weights, "binary")
    expected["balanced_accuracy"] = sk.balanced_accuracy_score(y, logits > 0, sample_weight=weights)
    outputs = np.stack([0 * logits, logits], 1)[:, -output_count:]
    assert_scores(
        "cross_entropy" if output_count == 2 else "binary_cross_entropy", (outputs, y, weights), expected
    )


@pytest.mark.parametrize(("batch_size", "device_count"), [(7, 1), (8, 4), (1000, 1)])
def test_multiclass_metrics_match_sklearn(batch_size, device_count):
    y = make_blobs(150, classes=5)[1]
    logits, weights = sample_normal(150, 5) + np.eye(5, dtype="f4")[y], np.arange(150) % 3 * 0.7
    predicted, probabilities = logits.argmax(1), softmax(logits.astype(float), 1)
    names = [*COUNTS, *CURVES, *AVERAGED]
    expected = compute_expected(y, predicted, np.eye(5)[y], probabilities, weights, "macro", names)
    expected["balanced_accuracy"] = sk.balanced_accuracy_score(y, predicted, sample_weight=weights)
    expected["top_k_accuracy"] = sk.top_k_accuracy_score(y, logits, sample_weight=weights)
    expected["top_3_accuracy"] = sk.top_k_accuracy_score(y, logits, k=3, sample_weight=weights)
    assert_scores("cross_entropy", (logits, y, weights), expected, batch_size, device_count)


def test_multilabel_metrics_match_sklearn():
    y = sample_normal(90, 4, seed=1) > 0.5
    logits = sample_normal(90, 4) + y - 0.5
    expected = compute_expected(y, logits > 0, y, logits, None, "macro", [*COUNTS, *CURVES, *AVERAGED])
    expected["balanced_accuracy"] = np.mean(list(map(sk.balanced_accuracy_score, y.T, logits.T > 0)))
    assert_scores("binary_cross_entropy", (logits, y), expected)


def test_token_metrics_skip_ignored_labels_and_absent_classes_across_lengths():
    batches = [(sample_normal(6, length, 5), np.arange(6 * length).reshape(6, -1) % 4) for length in (3, 5)]
    for logits, y in batches:
        logits[..., 4], y[:, 0] = -9, -100
    logits, y = (
        np.concatenate([part[:, 1:].reshape(-1, *part.shape[2:]) for part in parts])
        for parts in zip(*batches, strict=True)
    )
    expected = compute_expected(y, logits.argmax(1), np.eye(4)[y], softmax(logits, 1)[:, :4], None, "macro")
    assert_scores("cross_entropy", batches, expected)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_r2_matches_sklearn_with_large_offset(batch_size):
    y = np.c_[1e5 + sample_normal(50), sample_normal(50, seed=1), np.full(50, 0.1)].astype("f4")
    outputs, weights = y + 0.5 * sample_normal(50, 3), np.arange(50) % 4 * 0.5
    expected = (
        sk.r2_score(y[:, :2].astype(float), outputs[:, :2].astype(float), sample_weight=weights) * 2 / 3
    )
    trainer = get_trainer("mse", ("r2",))
    scores = trainer.evaluate(trainer.init(y), (outputs, y, weights), batch_size=batch_size)
    assert scores["r2"] == pytest.approx(expected, abs=1e-4)


def test_training_metrics_approximate_evaluation_metrics():
    x, y = sample_normal(600, 3), make_blobs(600, classes=2)[1]
    names = ["roc_auc", "average_precision", "f1", "r2"]
    trainer = tt.Trainer(nn.Dense(1), "binary_cross_entropy", optim.frozen(), names, accumulate=2)
    data = x + y[:, None], y
    _, (record,) = trainer.fit(
        trainer.init(x), data, epochs=1, batch_size=50, validation=data, progress=False
    )
    assert {name: record[name] for name in record["validation"]} == pytest.approx(
        record["validation"], abs=2e-3
    )


class MaxError:
    mode = "min"

    def compute_statistics(self, outputs, batch):
        return jnp.where(batch.loss_weights > 0, abs(outputs - batch.y), 0).max()

    def merge_statistics(self, first, second):
        return jnp.maximum(first, second)

    def compute_value(self, statistics):
        return statistics


class TotalRatio:
    def compute_statistics(self, outputs, batch):
        return {"outputs": outputs @ batch.loss_weights, "targets": batch.y @ batch.loss_weights}

    def compute_value(self, statistics):
        return statistics["outputs"] / statistics["targets"]


def test_user_metrics_aggregate_over_all_batches():
    outputs, y = sample_normal(37), 3 + sample_normal(37, seed=1)
    median = objectives.DatasetMetric(lambda outputs, y, _: sk.median_absolute_error(y, outputs))
    trainer = tt.Trainer(
        IDENTITY, "mse", metrics={"max": MaxError(), "ratio": TotalRatio(), "median": median}
    )
    scores = trainer.evaluate(trainer.init(y), (outputs, y), batch_size=8)
    expected = [sk.max_error(y, outputs), outputs.sum() / y.sum(), np.median(abs(outputs - y))]
    assert [scores["max"], scores["ratio"], scores["median"]] == pytest.approx(expected, rel=1e-5)


def test_ambiguous_targets_require_task():
    def compute_loss(logits, y):
        return optax.sigmoid_binary_cross_entropy(logits, y)

    logits, y = sample_normal(30, 3), sample_normal(30, 3, seed=1) > 0
    with pytest.raises(TensortreeError, match="one-hot classes or independent labels"):
        assert_scores(compute_loss, (logits, np.eye(3)[logits.argmax(1)]), {"f1": 0})
    trainer = tt.Trainer(
        IDENTITY, compute_loss, metrics=[objectives.create_metric("f1", task="multilabel", threshold=0.3)]
    )
    assert trainer.evaluate(trainer.init(y), (logits, y))["f1"] == pytest.approx(
        sk.f1_score(y, logits > 0.3, average="macro")
    )
    trainer = tt.Trainer(nn.Dense(1, "sigmoid"), compute_loss, metrics=["f1"])
    with pytest.raises(TensortreeError, match=r"threshold=0\.5"):
        trainer.evaluate(trainer.init(logits), (logits, y[:, :1]))


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_early_stopping_monitors_metric(tmp_path, has_checkpoints):
    x, y = make_blobs(classes=2)
    validation = sample_normal(60, 5), np.arange(60) % 2
    trainer = tt.Trainer(
        nn.Dense(2), "cross_entropy", optim.adam(0.05), {"auc": "roc_auc", "mine": lambda out, _: out}
    )
    options = {"epochs": 40, "validation": validation, "patience": 3, "progress": False}
    options["checkpoint"] = tmp_path if has_checkpoints else None
    with pytest.raises(TensortreeError, match="needs mode"):
        trainer.fit(trainer.init(x), (x, y), monitor="mine", **options)
    with pytest.raises(TensortreeError, match="unknown monitor 'acu'"):
        trainer.fit(trainer.init(x), (x, y), monitor="acu", **options)
    state, history = trainer.fit(trainer.init(x), (x, y), monitor="auc", **options)
    best = max(history, key=lambda record: record["validation"]["auc"])
    assert state.step == best["step"] == history[-4]["step"]
    if has_checkpoints:
        assert tt.load(tmp_path, select="step", which="best") == best["step"]
        with pytest.raises(TensortreeError, match="monitor: was max auc"):
            trainer.fit(trainer.init(x), (x, y), **options)


def test_fit_raises_if_monitor_is_never_finite():
    x, y = make_blobs(classes=2)
    trainer = tt.Trainer(nn.Dense(2), "cross_entropy", metrics=["roc_auc"])
    with pytest.raises(TensortreeError, match="never a finite number"):
        trainer.fit(trainer.init(x), (x, y), epochs=9, validation=(x, 0 * y), monitor="roc_auc", patience=2)
