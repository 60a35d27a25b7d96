import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import assert_close, sample_normal
from hypothesis import given
from hypothesis import strategies as st

from tensortree import TensortreeError, optim

INITIAL_PARAMS, NOISE = sample_normal(7), sample_normal(50, 7)


def run_optimizer(optimizer, noise=NOISE):
    """Return the parameters after one step per `noise` row, with gradients that depend on the parameters."""

    def apply_update(carry, step_noise):
        return optim.update(optimizer, carry[0], {"w": carry[0]["w"] + step_noise}, carry[1]), carry[0]["w"]

    params = {"w": jnp.asarray(INITIAL_PARAMS)}
    return jax.lax.scan(apply_update, (params, optimizer.init(params)), noise)[0][0]["w"]


def run_float64_reference(
    name, learning_rate, momentum=0.9, dampening=0, nesterov=False, decay=0.99, eps=None, weight_decay=0
):
    p, u, s = INITIAL_PARAMS.astype(np.float64), 0, 0
    for t, step_noise in enumerate(NOISE, 1):
        d = g = p + step_noise
        if name == "momentum":
            u = momentum * u + (1 - dampening) * g
            d = g + momentum * u if nesterov else u
        elif name == "adagrad":
            s = s + g**2
            d = g / (np.sqrt(s) + (1e-10 if eps is None else eps))
        elif name == "rmsprop":
            s = decay * s + (1 - decay) * g**2
            d = g / (np.sqrt(s) + (1e-8 if eps is None else eps))
        elif name == "adam":
            u, s = 0.9 * u + 0.1 * g, 0.999 * s + 0.001 * g**2
            d = u / (1 - 0.9**t) / (np.sqrt(s / (1 - 0.999**t)) + (1e-8 if eps is None else eps))
        p = p - learning_rate * (d + weight_decay * p)
    return p


@pytest.mark.parametrize("weight_decay", [0, 0.3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("const_step", {}),
        ("momentum", {}),
        ("momentum", {"nesterov": True}),
        ("momentum", {"momentum": 0.8, "dampening": 0.8}),
        ("adagrad", {}),
        ("adagrad", {"eps": 0.5}),
        ("rmsprop", {}),
        ("rmsprop", {"decay": 0.9, "eps": 0.5}),
        ("adam", {}),
        ("adam", {"eps": 0.5}),
    ],
)
def test_optimizer_matches_float64_reference(name, options, weight_decay):
    actual = run_optimizer(getattr(optim, name)(0.03, **options, weight_decay=weight_decay))
    assert_close(actual, run_float64_reference(name, 0.03, **options, weight_decay=weight_decay))


@pytest.mark.parametrize(
    ("optimizer", "torch_class", "options"),
    [
        (optim.const_step(), torch.optim.SGD, {}),
        (optim.momentum(), torch.optim.SGD, {"momentum": 0.9}),
        (
            optim.momentum(0.02, 0.7, nesterov=True),
            torch.optim.SGD,
            {"lr": 0.02, "momentum": 0.7, "nesterov": True},
        ),
        (optim.adagrad(), torch.optim.Adagrad, {}),
        (optim.adagrad(0.1, eps=0.1), torch.optim.Adagrad, {"lr": 0.1, "eps": 0.1}),
        (optim.rmsprop(), torch.optim.RMSprop, {}),
        (optim.rmsprop(0.02, 0.9, 0.1), torch.optim.RMSprop, {"lr": 0.02, "alpha": 0.9, "eps": 0.1}),
        (optim.adam(), torch.optim.Adam, {}),
        (
            optim.adam(0.02, 0.8, 0.9, weight_decay=0.1),
            torch.optim.AdamW,
            {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1},
        ),
    ],
)
def test_optimizer_matches_pytorch(optimizer, torch_class, options):
    parameter = torch.tensor(INITIAL_PARAMS, dtype=torch.float64, requires_grad=True)
    torch_optimizer = torch_class([parameter], **options)
    for step_noise in NOISE:
        parameter.grad = parameter.detach() + torch.tensor(step_noise)
        torch_optimizer.step()
    assert_close(run_optimizer(optimizer), parameter.detach().numpy(), 2e-6)


@jax.jit
def run_with_traced_hyperparameters(learning_rate, coefficient, decay):
    return run_optimizer(
        optim.momentum(learning_rate, coefficient, coefficient, weight_decay=decay)
    ), run_optimizer(optim.rmsprop(learning_rate, coefficient, decay))


@given(st.floats(1e-3, 0.05), st.floats(0, 0.95), st.floats(0.01, 1))
def test_hyperparameters_may_be_traced(learning_rate, coefficient, decay):
    expected = (
        run_float64_reference("momentum", learning_rate, coefficient, coefficient, weight_decay=decay),
        run_float64_reference("rmsprop", learning_rate, decay=coefficient, eps=decay),
    )
    assert_close(run_with_traced_hyperparameters(learning_rate, coefficient, decay), expected, 1e-3)


@pytest.mark.parametrize(
    ("optimizer", "step_size"), [(optim.adagrad(1.0, eps=0), 1), (optim.rmsprop(1.0, 0.75, eps=0), 2)]
)
def test_zero_eps_gives_zero_update_for_zero_accumulator(optimizer, step_size):
    updates, _ = optimizer.update(jnp.array([0, 1e-30, 3]), optimizer.init(jnp.zeros(3)))
    assert updates.tolist() == [0, 0, -step_size]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"value": 3.5}, [3, 3.5]),
        ({"norm": 1}, [0.6, 0.8]),
        ({"norm": 9}, [3, 4]),
        ({"value": 3, "norm": 2**0.5}, [1, 1]),
    ],
)
def test_clip_limits_value_and_norm(limits, expected):
    optimizer, params = optim.clip(optim.const_step(1.0), **limits), [jnp.zeros(()), jnp.zeros(())]
    assert_close(
        optim.update(optimizer, params, [jnp.array(-3.0), jnp.array(-4.0)], optimizer.init(params))[0],
        expected,
    )


def test_clip_handles_large_and_zero_gradients():
    optimizer = optim.clip(optim.const_step(1.0), norm=1.0)
    for grad, expected in [(jnp.float16(3000), -1), (jnp.float32(1e30), -1), (jnp.float32(0), 0)]:
        assert optimizer.update(grad, optimizer.init(grad))[0] == pytest.approx(expected, rel=1e-3)


def test_schedules_match_expected_values():
    steps = [0, 5, 10, 35, 110, 500]
    assert_close([optim.linear(2, 110, 10, end=1)(step) for step in steps], [0, 1, 2, 1.75, 1, 1])
    assert_close([optim.cosine(2, 110, 10)(step) for step in steps], [0, 1, 2, 1 + 0.5**0.5, 0, 0])
    halving_optimizer = optim.const_step(optax.exponential_decay(1.0, 1, 0.5))
    assert_close(run_optimizer(halving_optimizer, NOISE[:2]), (-NOISE[0] - NOISE[1]) / 2)


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda: optim.adam(-1e-3), "adam: learning_rate: expected a number of at least 0"),
        (lambda: optim.adam("1e-3"), "found '1e-3'"),
        (lambda: optim.adam(None), "found None"),
        (lambda: optim.adam(b2=1), "b2"),
        (lambda: optim.rmsprop(eps=float("nan")), "eps"),
        (lambda: optim.momentum(dampening=0.1, nesterov=True), "nesterov needs dampening=0"),
        (lambda: optim.cosine(1, 10, warmup_steps=10), "warmup_steps"),
    ],
)
def test_invalid_hyperparameters_are_rejected(make_optimizer, message):
    with pytest.raises(TensortreeError, match=message):
        make_optimizer()
