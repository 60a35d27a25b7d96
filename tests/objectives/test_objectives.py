"""Objective functions, named terms and auxiliary losses."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import assert_close, get_leaf_bytes, make_blobs, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X, Y = make_blobs(40)


def evaluate_objective(objective, data=(X, Y), model=None, batch_size=256, **options):
    trainer = tt.Trainer(model or nn.Dense(3), objective=objective, **options)
    return trainer.evaluate(trainer.init(data[0]), data, batch_size=batch_size)


def test_input_gradient_penalty_matches_pytorch():
    def compute_loss(apply, batch, key):
        slopes = jax.grad(lambda x: apply(x).sum())(batch.x)
        error, penalty = (apply(batch.x)[:, 0] - batch.y) ** 2, (slopes**2).sum(1)
        return {"loss": error + 3 * penalty, "penalty": penalty}

    trainer = tt.Trainer(nn.mlp(1, [4], "tanh"), objective=compute_loss, accumulate=3)
    state = trainer.init(X)
    params = {
        k: torch.tensor(np.array(v), requires_grad=True) for k, v in tt.tree.flatten(state.params).items()
    }
    x = torch.tensor(X, requires_grad=True)
    outputs = torch.tanh(x @ params["hidden0/kernel"] + params["hidden0/bias"]) @ params["head/kernel"]
    outputs = (outputs + params["head/bias"])[:, 0]
    penalty = (torch.autograd.grad(outputs.sum(), x, create_graph=True)[0] ** 2).sum(1).mean()
    expected = ((outputs - torch.tensor(Y)) ** 2).mean() + 3 * penalty
    expected.backward()
    loss, grads, _ = trainer.grad(state, (X, Y))
    assert_close((loss, tt.tree.flatten(grads)), (expected.item(), {k: v.grad for k, v in params.items()}))
    assert_close(
        trainer.evaluate(state, (X, Y), batch_size=7), {"loss": expected.item(), "penalty": penalty.item()}
    )


def test_loss_terms_appear_in_history_log_and_progress(tmp_path, capsys):
    def compute_loss(apply, batch, rng, params, step, train):
        error = jnp.square(apply(batch.x) - batch.x).mean(1)
        return {"loss": error + jnp.square(params["bias"]).sum(), "error": error, "time": step * train}

    trainer = tt.Trainer(nn.Dense(5), objective=compute_loss, preprocess=lambda x: x / 255)
    data = np.full((8, 5), 255, np.uint8), None
    _, history = trainer.fit(
        trainer.init(data[0]), data, steps=4, log_every=2, validation=data, checkpoint=tmp_path
    )
    assert [record["time"] for record in history] == [0.5, 2.5] and history[0]["validation"]["time"] == 0
    assert history[0]["error"] < 10  # the objective sees preprocessed inputs
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == history
    assert "validation error" in capsys.readouterr().err


@pytest.mark.parametrize(
    "result", [lambda v: {"reconstruction": 10 * v, "kl": 2 * v}, lambda v: (10 * v, 2 * v)]
)
def test_multiple_terms_without_loss_key_are_rejected(result):
    with pytest.raises(TensortreeError, match=r'return \{"loss"'):
        evaluate_objective(lambda apply, batch, key: result(jnp.ones(batch.size)))
    with pytest.raises(TensortreeError, match=r'return \{"loss"'):
        evaluate_objective(None, loss=lambda outputs, y: result(jnp.ones(len(y))))


def test_loss_function_returns_named_terms():
    scores = evaluate_objective(None, loss=lambda _, y: {"loss": 0.0 * y + 12, "kl": 0.0 * y + 2})
    assert scores == {"loss": 12, "kl": 2}


def test_scalar_loss_is_exact_unweighted_and_rejects_weights():
    def compute_loss(apply, batch, key):
        return batch.x.mean()

    assert evaluate_objective(compute_loss, batch_size=16)["loss"] == pytest.approx(X.mean(), rel=1e-5)
    with pytest.raises(TensortreeError, match="Do not take the mean"):
        evaluate_objective(compute_loss, (X, Y, np.arange(40.0)))


def test_cross_row_objective_receives_no_padding():
    def count_equal_rows(apply, batch, key):
        return (batch.x[:, None] == batch.x).all(-1).sum(1)

    assert evaluate_objective(count_equal_rows, batch_size=16)["loss"] == 1


@pytest.mark.parametrize("batch_size", [1, 50])
def test_evaluation_noise_is_reproducible_and_differs_between_batches(batch_size):
    def compute_loss(apply, batch, key):
        return {"loss": jax.random.uniform(key, (batch.size,)), "model": apply(batch.x)}

    class Noise(nn.Layer):
        def apply(self, params, model_state, x, *, key, train, mask=None):
            return jax.random.uniform(key, x.shape), model_state

    trainer, x = tt.Trainer(Noise(), objective=compute_loss), np.zeros(3000)
    state = trainer.init(x)
    scores = trainer.evaluate(state, (x, None), batch_size=batch_size)
    assert scores == trainer.evaluate(state, (x, None), batch_size=batch_size)
    assert scores == pytest.approx({"loss": 0.5, "model": 0.5}, abs=0.02)
    assert len(np.unique(trainer.predict(state, x, batch_size=batch_size))) > 2990


def test_each_apply_call_resamples_dropout_and_updates_statistics():
    def compute_loss(apply, batch, key):
        first, second = (apply(batch.x, path="dropout") for _ in range(2))
        apply(batch.x, path="norm"), apply(batch.x, path="norm"), apply(batch.x, train=False)
        return (first != second).mean(1)

    trainer = tt.Trainer(nn.Sequential(dropout=nn.Dropout(0.5), norm=nn.BatchNorm()), objective=compute_loss)
    x = np.ones((50, 100))
    loss, _, model_state = trainer.grad(trainer.init(x), (x, None))
    assert loss == pytest.approx(0.5, abs=0.03) and model_state["norm"]["mean"][0] == pytest.approx(0.19)


class ActivityPenalty(nn.Layer):
    def apply_with_context(self, params, model_state, x, context):
        return x, model_state, {"activity": 0.1 * jnp.square(x).sum(1)}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_auxiliary_losses_are_minimized_and_logged(accumulate):
    def compute_loss(logits, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits, y) + 0.1 * jnp.square(logits).sum(1)

    data = X, Y, np.arange(40.0) % 3
    trainer = tt.Trainer(
        nn.Sequential(nn.Dense(3), ActivityPenalty()), "cross_entropy", accumulate=accumulate
    )
    state = trainer.init(X)
    assert_close(
        trainer.grad(state, data), tt.Trainer(nn.Sequential(nn.Dense(3)), compute_loss).grad(state, data)
    )
    expected = np.average(0.1 * np.square(trainer.predict(state, X)).sum(1), weights=data[2])
    assert trainer.evaluate(state, data, batch_size=16)["activity"] == pytest.approx(expected, rel=1e-5)


def test_metrics_use_batch_outputs_or_returned_outputs():
    def compute_loss(apply, batch, key, returns_outputs=False):
        apply(2 * batch.x)
        loss = optax.softmax_cross_entropy_with_integer_labels(apply(batch.x), batch.y)
        return {"loss": loss} | ({"outputs": jax.nn.one_hot(batch.y, 3)} if returns_outputs else {})

    data = X, np.where(np.arange(40) % 4, Y, -100)
    expected = evaluate_objective(None, data, loss="cross_entropy", metrics=["accuracy", "f1"])
    assert_close(evaluate_objective(compute_loss, data, metrics=["accuracy", "f1"]), expected)
    scores = evaluate_objective(lambda *arguments: compute_loss(*arguments, None, True), metrics=["accuracy"])
    assert scores["accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": lambda apply, batch, key, epoch: 0}, "may also name params, step and train"),
        ({"objective": "mse"}, "as loss="),
        ({"objective": None}, "exactly one of loss, objective and phases, found none"),
        ({"objective": lambda apply, batch: {"loss": batch.x, "step": batch.x}}, "'step' is used twice"),
        ({"objective": lambda apply, batch: apply(batch.x, path="head")}, "unknown sublayer 'head'"),
        (
            {"objective": lambda apply, batch: apply(-batch.x) + apply(-batch.x), "metrics": ["mse"]},
            '"outputs"',
        ),
        (
            {
                "objective": lambda apply, batch: jax.jvp(apply, [batch.x], [batch.x])[1],
                "model": ActivityPenalty(),
            },
            "only inside jax.grad",
        ),
    ],
)
def test_invalid_objectives_are_rejected(options, message):
    with pytest.raises(TensortreeError, match=message):
        evaluate_objective(**options)


def create_two_player_trainer(every=1, **options):
    def compute_critic_loss(apply, batch, key):
        return apply(apply(batch.x, path="actor"), path="critic") ** 2

    def compute_actor_loss(apply, batch, key):
        outputs = apply(batch.x)
        return {"loss": (outputs - 1) ** 2, "output": outputs}

    phases = {
        "critic": tt.UpdatePhase(compute_critic_loss, optim.adam(0.01), "critic/*"),
        "actor": tt.UpdatePhase(
            compute_actor_loss, optim.momentum(0.01), ["actor/kernel", "actor/bias"], every=every
        ),
    }
    return tt.Trainer(nn.Sequential(actor=nn.Dense(2), critic=nn.Dense(1)), phases=phases, **options)


@pytest.mark.parametrize("every", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_phases_match_two_pytorch_optimizers(every):
    trainer = create_two_player_trainer(every)
    state = trainer.init(X)
    params = {
        k: torch.tensor(np.array(v), requires_grad=True) for k, v in tt.tree.flatten(state.params).items()
    }
    critic = torch.optim.Adam([params["critic/kernel"], params["critic/bias"]], 0.01)
    actor = torch.optim.SGD([params["actor/kernel"], params["actor/bias"]], 0.01, 0.9)
    for step in range(6):
        for optimizer, target in [(critic, 0), (actor, 1)][: 1 if step % every else 2]:
            hidden = torch.tensor(X) @ params["actor/kernel"] + params["actor/bias"]
            optimizer.zero_grad()
            ((hidden @ params["critic/kernel"] + params["critic/bias"] - target) ** 2).mean().backward()
            optimizer.step()
    state, (record,) = trainer.fit(state, (X, None), steps=6, batch_size=40, progress=False)
    assert_close(tt.tree.flatten(state.params), {path: leaf.detach() for path, leaf in params.items()})
    assert (
        record["loss"] == pytest.approx(record["actor_loss"] + record["critic_loss"])
        and "actor_output" in record
    )
    assert trainer.grad(state, (X, None), "actor")[1]["critic"]["kernel"] is None
    expected = X @ state.params["actor"]["kernel"] + state.params["actor"]["bias"]
    assert_close(trainer.forward(state, X, path="actor"), expected)


def test_phases_resume_exactly_and_skip_nonfinite_step_atomically(tmp_path):
    trainer = create_two_player_trainer(average=0.9, kernels="cuda")
    state, options = trainer.init(X), {"batch_size": 8, "log_every": 5, "progress": False}
    expected = trainer.fit(state, (X, None), steps=20, **options)
    trainer.fit(state, (X, None), steps=5, checkpoint=tmp_path, **options)
    assert get_leaf_bytes(
        trainer.fit(state, (X, None), steps=20, checkpoint=tmp_path, **options)
    ) == get_leaf_bytes(expected)
    phases = {
        "a": tt.UpdatePhase("mse", optim.adam()),
        "b": tt.UpdatePhase(lambda f, batch: f(batch.x) / 0, optim.adam()),
    }
    trainer = tt.Trainer(nn.Dense(1), phases=phases)
    stepped, scores = trainer.step(state := trainer.init(X), (X, Y))
    assert scores["skipped"] and get_leaf_bytes(stepped.replace(step=state.step)) == get_leaf_bytes(state)


def test_parameter_without_phase_is_rejected():
    with pytest.raises(TensortreeError, match=r"(?s)no phase has these parameters.*bias"):
        tt.Trainer(nn.Dense(1), phases={"a": tt.UpdatePhase("mse", optim.adam(), "kernel")}).init(
            sample_normal(2, 2)
        )


IDENTITY = nn.from_function(lambda _, x: x, {})


@pytest.mark.parametrize("y", [Y, Y[:, None], X[:, 0]])
def test_broadcasting_outputs_against_targets_is_rejected(y):
    def compute_loss(apply, batch, shape=(-1,) if y.ndim == 2 else (-1, 1)):
        return jnp.square(apply(batch.x).reshape(shape) - batch.y).reshape(batch.size, -1).mean(1)

    with pytest.raises(TensortreeError, match="compares every example"):
        evaluate_objective(compute_loss, (X, y), nn.Dense(1))


def test_pairwise_objective_is_accepted():
    def compute_loss(apply, batch):
        outputs = apply(batch.x)
        return jnp.square((outputs - outputs.T) - (batch.y[:, None] - batch.y))

    assert evaluate_objective(compute_loss, (X[:, :1], X[:, 0]), IDENTITY)["loss"] == 0


def test_ignored_labels_shifted_by_objective_are_rejected():
    def compute_loss(apply, batch):
        return optax.softmax_cross_entropy_with_integer_labels(apply(batch.x)[:, :-1], batch.y[:, 1:])

    logits, labels = np.zeros((2, 3, 200)), np.ones((2, 3), int)
    assert evaluate_objective(compute_loss, (logits, labels), IDENTITY)["loss"] == pytest.approx(np.log(200))
    with pytest.raises(TensortreeError, match="Shift y in the data"):
        evaluate_objective(compute_loss, (logits, -100 * labels), IDENTITY)


def test_metrics_ignore_apply_call_with_other_params():
    def compute_loss(apply, batch):
        return jnp.square(apply(batch.x, params=-1.0) - apply(batch.x))

    model = nn.from_function(lambda scale, x: scale * x, 1.0)
    assert evaluate_objective(compute_loss, (X, X.argmax(1)), model, metrics=["accuracy"])["accuracy"] == 1


def test_user_loss_receives_ignored_labels_and_metrics_receive_raw_labels():
    def count_ignored(logits, y):
        return (y == -100).sum(1)

    options = {"metrics": {"label": lambda _, y: y}, "postprocess": jax.nn.softmax, "loss": count_ignored}
    scores = evaluate_objective(None, (np.zeros((1, 2, 4)), np.array([[3, -100]])), IDENTITY, **options)
    assert scores == {"loss": 1, "label": 3}


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (
            nn.Dense(3, jax.nn.softmax),
            Y,
            {"phases": {"a": tt.UpdatePhase("cross_entropy", optim.adam())}},
            "takes logits",
        ),
        (
            nn.Dense(2),
            Y,
            {"phases": {"a": tt.UpdatePhase("cross_entropy", optim.adam())}},
            "a class from 0 to 1",
        ),
        (nn.Dense(1, "sigmoid"), Y > 0, {"objective": lambda apply, batch: apply(batch.x)}, "threshold=0.5"),
        (nn.Dense(5, "sigmoid"), X > 0, {"loss": lambda outputs, _: outputs}, "threshold=0.5"),
        (nn.Dense(5), X > 0, {"loss": lambda outputs, _: outputs}, "several labels in a row"),
        (nn.Dense(1), Y, {"loss": "mse"}, "needs binary targets"),
    ],
)
def test_metrics_reject_incompatible_outputs_or_targets(model, y, options, message):
    with pytest.raises(TensortreeError, match=message):
        evaluate_objective(**{"objective": None} | options, data=(X, y), model=model, metrics=["accuracy"])


def test_binary_objective_rejects_broadcast_targets():
    with pytest.raises(TensortreeError, match="compares every example"):
        evaluate_objective(
            lambda apply, batch: optax.sigmoid_binary_cross_entropy(apply(batch.x), batch.y),
            (X, Y > 0),
            nn.Dense(1),
        )


def test_user_loss_and_metric_may_shift_labels():
    def compute_loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], labels[:, 1:])

    data = np.zeros((2, 3, 4)), np.ones((2, 3), int)
    for loss in (compute_loss, "cross_entropy"):
        scores = evaluate_objective(None, data, IDENTITY, loss=loss, metrics={"shifted": compute_loss})
        assert scores == pytest.approx({"loss": np.log(4), "shifted": np.log(4)})
