"""Optimizers that need more than gradients, or that evaluate at other parameters."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, make_blobs, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X = sample_normal(60, 4) * np.array([1, 3, 10, 0.3], "f4")
Y = X @ [1, -2, 0.1, 3] + sample_normal(60)


def run_fit(optimizer, steps, trainer_options=None, **options):
    trainer = tt.Trainer(nn.Dense(1), "mse", optimizer, **trainer_options or {})
    options = {"batch_size": 60, "progress": False} | options
    return trainer, trainer.fit(trainer.init(X), (X, Y), steps=steps, **options)[0]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"accumulate": 4, "kernels": "cuda"}, marks=pytest.mark.slow)]
)
def test_lbfgs_converges_to_least_squares_solution(tmp_path, options):
    _, state = run_fit(optax.lbfgs(), 40, options, checkpoint=tmp_path)
    expected = np.linalg.lstsq(np.c_[X, np.ones(60)], Y)[0]
    assert_close(np.append(state.params["kernel"], state.params["bias"]), expected, 2e-3)


@pytest.mark.slow
def test_lbfgs_supports_frozen_parameters():
    _, state = run_fit(optim.clip(optim.per_path({"bias": optim.frozen(), "*": optax.lbfgs()})), 40)
    assert_close(state.params, {"bias": np.zeros(1), "kernel": np.linalg.lstsq(X, Y[:, None])[0]}, 2e-3)


def test_reduce_on_plateau_receives_training_loss():
    optimizer = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=2))
    trainer = tt.Trainer(
        nn.from_function(lambda bias, x: 0 * x + bias, 0.0), lambda out, _: out * 0 + 1, optimizer
    )
    with pytest.warns(match="changed no parameter"):
        state, _ = trainer.fit(trainer.init(X), (X, None), steps=7, progress=False)
    assert optax.tree.get(state.opt_state, "scale") == 0.5**3


@pytest.mark.parametrize("is_nested", [False, True])
def test_schedule_free_evaluation_uses_evaluation_params(is_nested):
    optimizer = optax.contrib.schedule_free_adamw(0.3)
    trainer, state = run_fit(
        optim.clip(optim.per_path({"*": optimizer})) if is_nested else optimizer, 20, batch_size=4
    )
    inner = state.opt_state[2].inner_states["0"].inner_state if is_nested else state.opt_state
    params = optax.contrib.schedule_free_eval_params(inner, state.params)
    expected = np.array(X @ params["kernel"] + params["bias"])
    for outputs in (
        trainer.predict(state, X),
        trainer.forward(state, X),
        trainer.predict(state.averaged(), X),
    ):
        assert_close(outputs, expected, 1e-4)
    assert trainer.evaluate(state, (X, Y))["loss"] == pytest.approx(
        np.mean((expected[:, 0] - Y) ** 2), rel=1e-4
    )
    loaded = {"kernel": np.ones((4, 1), "f4"), "bias": np.zeros(1, "f4")}
    assert_close(trainer.predict(state.replace(params=loaded), X)[:, 0], X.sum(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        optax.contrib.sophia(0.05),
        optax.contrib.sam(optax.adam(0.1), optax.sgd(1e-3), opaque_mode=True),
        optax.contrib.sam(optax.adam(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(5.0 / 100))),
    ],
    ids=["polyak", "sophia", "opaque sam", "sam"],
)
def test_other_optimizers_with_extra_arguments_train(optimizer):
    trainer, state = run_fit(optimizer, 301)
    assert trainer.evaluate(state, (X, Y))["loss"] < Y.var() / 5


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(optax.adam(0.1), 5, 0.5), "lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd"),
    ],
)
def test_unsupported_optimizers_are_rejected_by_name(optimizer, name):
    with pytest.raises(TensortreeError, match=name):
        run_fit(optimizer, 1)


def test_frozen_batch_norm_preserves_and_uses_running_statistics():
    x, y = make_blobs()
    model = nn.Sequential(norm=nn.BatchNorm(), head=nn.Dense(3))
    trainer = tt.Trainer(
        model, "cross_entropy", optim.per_path({"norm/*": optim.frozen(), "*": optim.adam()})
    )
    stepped, scores = trainer.step(state := trainer.init(x), (x, y))
    assert_close(
        (stepped.model_state, scores["loss"]), (state.model_state, trainer.evaluate(state, (x, y))["loss"])
    )


def test_integer_weight_is_rejected_unless_frozen():
    model = nn.from_function(lambda params, x: x * params["w"] + params["b"], {"w": 1.0, "b": 0})
    for optimizer in (optim.adam(), optim.per_path({"w": optim.adam()})):
        with pytest.raises(TensortreeError, match="uses them as floats: b"):
            tt.Trainer(model, "mse", optimizer).init(X)
    assert (
        tt.Trainer(model, "mse", optim.per_path({"b": optim.frozen(), "w": optim.adam()})).init(X).params["b"]
        == 0
    )


def test_trainable_half_precision_parameters_are_promoted():
    trainer = tt.Trainer(nn.from_function(lambda scale, x: scale * x, 1.0), "mse", optim.adam(1e-4))
    state = trainer.init(X).replace(params=jnp.ones((), jnp.bfloat16))
    for start in (state, trainer.reset_optimizer(state)):
        assert trainer.fit(start, (X, 2 * X), steps=10, progress=False)[0].params == pytest.approx(
            1.001, abs=1e-4
        )


def test_infinite_parameters_are_never_returned():
    with pytest.raises(TensortreeError, match="NaN or infinity in the parameter kernel"):
        run_fit(optax.sgd(1e38), 1)


def test_batch_norm_frozen_through_optax_keeps_statistics():
    optimizer = optax.partition(
        {"a": optax.set_to_zero(), "b": optax.adam(0.1)}, {"frozen": "a", "trained": "b"}
    )
    trainer = tt.Trainer(nn.Sequential(frozen=nn.BatchNorm(), trained=nn.BatchNorm()), "mse", optimizer)
    model_state = trainer.step(trainer.init(X), (X, X))[0].model_state
    assert not model_state["frozen"]["mean"].any() and model_state["trained"]["mean"].all()
