"""Accumulation, weight averaging and early stopping."""

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, get_leaf_bytes, make_blobs, mark_slow_except, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X, Y = make_blobs()
# The labels are random, so the best validation loss occurs early.
MISLABELED_DATA = make_blobs(40, seed=1)[0], make_blobs(40, seed=2)[1]


@pytest.mark.parametrize("accumulate", mark_slow_except([2, 3, 40], 3))
def test_accumulation_matches_full_batch(accumulate):
    ids = np.random.default_rng(0).integers(5, size=(32, 6))
    # The first rows are fully masked, so some microbatches have a total weight of 0.
    mask = np.arange(6) < np.maximum(np.arange(32) // 3 - 4, 0)[:, None]
    results = []
    for microbatch_count in (1, accumulate):
        trainer = tt.Trainer(
            nn.gru(5, 5, 3, 4, 1),
            "cross_entropy",
            optim.momentum(0.5),
            ["accuracy"],
            accumulate=microbatch_count,
        )
        results.append(trainer.fit(trainer.init(ids), (ids, ids[::-1], mask), steps=3, progress=False))
    assert_close(*results)


def test_microbatches_have_separate_dropout_masks_and_statistics():
    x = np.ones((4, 3000), "f4")
    trainer = tt.Trainer(
        nn.Sequential(nn.Dropout(0.5), nn.Dense(1)), lambda outputs, _: outputs, accumulate=4
    )
    assert len(np.unique(np.round(trainer.grad(trainer.init(x), (x, None))[1]["1"]["kernel"], 3))) == 5
    trainer = tt.Trainer(nn.BatchNorm(), lambda outputs, _: outputs, accumulate=2)
    assert_close(trainer.grad(trainer.init(x), (x, None))[2]["mean"], np.full(3000, 0.19))


def test_evaluation_uses_weight_average():
    optimizer = optim.per_path({"hidden0/*": optim.frozen(), "*": optim.adam(0.1)})
    model = nn.mlp(3, [4], norm="batch")
    trainer, snapshots = tt.Trainer(model, "cross_entropy", optimizer, average=0.8), []
    state, _ = trainer.fit(
        trainer.init(X),
        (X, Y),
        steps=6,
        callbacks=[tt.Callback(lambda snapshot, _: snapshots.append(snapshot), 1)],
        progress=False,
    )
    averaged_variables = jax.tree.map(
        lambda *leaves: np.average(np.float64(leaves), 0, 0.8 ** np.arange(6)[::-1]),
        *((snapshot.params, snapshot.model_state) for snapshot in snapshots),
    )
    assert_close(
        trainer.predict(state, X), model.apply(*averaged_variables, X, key=None, train=False)[0], 1e-4
    )
    assert state.extras["average"]["params"]["hidden0"]["kernel"] is None
    plain_trainer = tt.Trainer(model, "cross_entropy", optimizer)
    assert_close(
        plain_trainer.fit(plain_trainer.init(X), (X, Y), steps=6, progress=False)[0].params, state.params
    )
    with pytest.raises(TensortreeError, match="needs a trainer with average="):
        plain_trainer.evaluate(state, (X, Y))


@pytest.mark.filterwarnings("ignore:.*contains this completed fit")
@pytest.mark.parametrize("uses_checkpoints", mark_slow_except([False, True], True))
def test_early_stopping_returns_best_state(tmp_path, uses_checkpoints):
    trainer = tt.Trainer(nn.mlp(3, [4]), "cross_entropy", optim.adam(0.02))

    def run_fit(patience):
        options = {
            "validation": MISLABELED_DATA,
            "checkpoint": tmp_path if uses_checkpoints else None,
            "progress": False,
        }
        return trainer.fit(trainer.init(X), (X, Y), epochs=99, patience=patience, **options)

    for patience in (3, 3, 5):  # the same `patience` trains no further, and a larger one resumes
        state, history = run_fit(patience)
        best_record = min(history, key=lambda record: record["validation"]["loss"])
        assert history[-1 - patience] == best_record and state.step == best_record["step"]
        assert trainer.evaluate(state, MISLABELED_DATA) == pytest.approx(best_record["validation"])
    if uses_checkpoints:
        assert get_leaf_bytes(tt.load(tmp_path, like=state)) == get_leaf_bytes(state)
        assert tt.load(tmp_path, select="step", which="last") == history[-1]["step"]


def test_nan_from_optimizer_is_detected_before_saving(tmp_path):
    trainer = tt.Trainer(nn.Dense(1), "mse", optax.rmsprop(0.1, eps=0))
    with pytest.raises(TensortreeError, match="NaN or infinity in the parameter kernel"):
        trainer.fit(
            trainer.init(X),
            (0 * X, sample_normal(103)),
            steps=5,
            checkpoint=tt.Checkpoints(tmp_path, every_steps=1),
        )
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_fit_after_early_stopping_is_not_treated_as_resume(tmp_path):
    trainer = tt.Trainer(nn.mlp(3, [4]), "cross_entropy", optim.adam(0.02))
    options = {
        "epochs": 99,
        "validation": MISLABELED_DATA,
        "checkpoint": tmp_path,
        "patience": 2,
        "progress": False,
    }
    best_state, _ = trainer.fit(trainer.init(X), (X, Y), **options)
    with pytest.raises(TensortreeError, match="would overwrite it"):
        trainer.fit(best_state, (X, Y), **options)
    with pytest.warns(UserWarning, match="stored result is returned"):
        trainer.fit(trainer.init(X), (X, Y), **options)


@pytest.mark.slow
def test_fit_with_different_loss_resets_best_score(tmp_path):
    data, results = (X, X @ np.arange(5.0)), []
    for directory in (None, tmp_path):
        first_trainer, second_trainer = (
            tt.Trainer(nn.Dense(1), loss, optim.adam(0.01)) for loss in ("mae", "mse")
        )
        options = {"epochs": 5, "validation": data, "checkpoint": directory, "progress": False}
        results.append(
            second_trainer.fit(
                first_trainer.fit(first_trainer.init(X), data, **options)[0], data, patience=2, **options
            )
        )
    assert get_leaf_bytes(results[0]) == get_leaf_bytes(results[1])


def test_replacing_params_resets_weight_average():
    trainer, plain_trainer = (
        tt.Trainer(nn.Dense(3), "cross_entropy", average=average) for average in (0.9, None)
    )
    other_state = plain_trainer.init(X, seed=1)
    for state in (trainer.init(X), trainer.step(trainer.init(X), (X, Y))[0]):
        assert trainer.evaluate(state.replace(params=other_state.params), (X, Y)) == plain_trainer.evaluate(
            other_state, (X, Y)
        )


def test_changing_optimizer_requires_reset_optimizer():
    first_trainer = tt.Trainer(nn.mlp(3, [4]), "cross_entropy")
    finetuning_trainer = tt.Trainer(
        first_trainer.model,
        "cross_entropy",
        optim.per_path({"head/*": optim.momentum(), "*": optim.frozen()}),
    )
    state = first_trainer.init(X)
    with pytest.raises(TensortreeError, match="reset_optimizer"):
        finetuning_trainer.fit(state, (X, Y), steps=1)
    finetuned_state, _ = finetuning_trainer.fit(
        finetuning_trainer.reset_optimizer(state), (X, Y), steps=1, progress=False
    )
    assert [
        get_leaf_bytes(finetuned_state.params[name]) == get_leaf_bytes(state.params[name])
        for name in ("hidden0", "head")
    ] == [True, False]


@pytest.mark.parametrize("model", [nn.mlp(3, [4, 4]), nn.mlp(3, []), nn.mlp(5, [4])])
def test_predict_rejects_state_of_different_model(model):
    with pytest.raises(TensortreeError, match="belong to another model"):
        tt.Trainer(model, "mse").predict(tt.Trainer(nn.mlp(3, [4]), "mse").init(X), X)
