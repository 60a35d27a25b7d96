"""The fused, chunked output projection and cross-entropy, compared with an unfused custom loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from helpers import assert_close, mark_slow_except, sample_normal

import tensortree as tt
from tensortree import nn, ops, optim
from tensortree.backend import Backend
from tensortree.objectives import supervised
from tensortree.ops import linear_cross_entropy
from tensortree.train.analysis import head
from tensortree.train.evaluator import Evaluator

CLASS_COUNT = 301
TOKEN_IDS = np.random.default_rng(0).integers(CLASS_COUNT, size=(12, 8))
X, Y = TOKEN_IDS[:, :-1], TOKEN_IDS[:, 1:]
TIED_PARAMS = {"table": 0.5 * sample_normal(CLASS_COUNT, 6), "bias": sample_normal(CLASS_COUNT)}


@pytest.fixture
def fused_calls(monkeypatch):
    """Enable chunked fusion for small heads. Return a list that records the input shape of each call."""
    calls, original_function = [], supervised.compute_linear_cross_entropy

    def record_call(inputs, *args, **kwargs):
        calls.append(inputs.shape)
        return original_function(inputs, *args, **kwargs)

    monkeypatch.setattr(supervised, "compute_linear_cross_entropy", record_call)
    monkeypatch.setattr(head, "MIN_FUSED_LOGITS", 0)
    monkeypatch.setattr(linear_cross_entropy, "MIN_CHUNK_ROWS", 11)
    monkeypatch.setattr(Backend, "logit_chunk_bytes", 0)
    return calls


def compute_unfused_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.reshape(logits.shape[:-1]))


def compute_max_token_loss(logits, labels):
    assert logits.shape[1:] == (7, CLASS_COUNT)
    return compute_unfused_loss(logits, labels).max(1)


def create_tied_model(project):
    return nn.from_function(lambda params, x: project(jnp.tanh(params["table"][x]), params), TIED_PARAMS)


class TiedLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        embedding = linen.Embed(CLASS_COUNT, 6)
        return embedding.attend(linen.Dense(6)(embedding(x)))


class EquinoxModel(eqx.Module):
    embedding: eqx.nn.Embedding
    head: eqx.nn.Linear

    def __call__(self, x):
        return jax.vmap(self.head)(jax.vmap(self.embedding)(x))


KEY = jax.random.key(0)
DENSE_MODEL = nn.Sequential(
    nn.Embedding(CLASS_COUNT, 6), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(CLASS_COUNT)
)
FUSED_MODELS = {
    "dense": DENSE_MODEL,
    "tied gemm": create_tied_model(
        lambda hidden, params: ops.gemm(hidden, params["table"], transpose_b=True)
    ),
    "tied einsum": create_tied_model(
        lambda hidden, params: params["bias"] + jnp.einsum("btd,vd->btv", hidden, params["table"])
    ),
    "nested jit": create_tied_model(
        lambda hidden, params: jax.jit(ops.gemm)(hidden, params["table"].T, params["bias"]) + params["bias"]
    ),
    "linen": nn.from_flax(TiedLinen()),
    "equinox": nn.from_equinox(
        EquinoxModel(eqx.nn.Embedding(CLASS_COUNT, 6, key=KEY), eqx.nn.Linear(6, CLASS_COUNT, key=KEY))
    ),
}
matmul_with_doubled_gradient = jax.custom_jvp(jnp.matmul)
matmul_with_doubled_gradient.defjvp(
    lambda primals, tangents: (jnp.matmul(*primals), 2 * tangents[0] @ primals[1])
)
UNFUSED_MODELS = {
    "activation": create_tied_model(
        lambda hidden, params: ops.gemm(hidden, params["table"].T, activation="tanh")
    ),
    "positional bias": create_tied_model(
        lambda hidden, params: hidden @ params["table"].T + sample_normal(7, CLASS_COUNT)
    ),
    "time major": create_tied_model(
        lambda hidden, params: (hidden.swapaxes(0, 1) @ params["table"].T).swapaxes(0, 1)
    ),
    "custom gradient": create_tied_model(
        lambda hidden, params: matmul_with_doubled_gradient(hidden, params["table"].T)
    ),
    "explicit precision": create_tied_model(
        lambda hidden, params: jnp.matmul(hidden, params["table"].T, precision="high")
    ),
    "stopped gradient": create_tied_model(
        lambda hidden, params: jax.lax.stop_gradient(hidden @ params["table"].T) + params["bias"]
    ),
}


def assert_matches_unfused(model, batch, metrics=("accuracy", "perplexity"), tolerance=1e-5, **options):
    actual, expected = [], []
    for loss, results in [("cross_entropy", actual), (compute_unfused_loss, expected)]:
        trainer = tt.Trainer(model, loss, optim.const_step(1.0), metrics, **options)
        state = trainer.init(batch[0])
        results += [trainer.step(state, batch), trainer.evaluate(state, batch, batch_size=8)]
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("name", mark_slow_except(FUSED_MODELS | UNFUSED_MODELS, "dense", "activation"))
def test_head_fuses_only_if_linear_projection(fused_calls, name):
    assert_matches_unfused((FUSED_MODELS | UNFUSED_MODELS)[name], (X, Y))
    assert fused_calls == [(12, 7, 6), (8, 7, 6)] * (name in FUSED_MODELS)


@pytest.mark.parametrize("kernels", ["cpu", "cuda", "reference"])
@pytest.mark.parametrize(
    "batch",
    [
        (X, np.where(np.tri(12, 7), Y, -100), np.tri(12, 7) * abs(sample_normal(12, 7))),
        (X, Y[..., None], np.arange(12.0)),
    ],
    ids=["token weights", "example weights"],
)
@pytest.mark.slow
def test_weighted_fused_loss_matches_unfused(fused_calls, kernels, batch):
    assert_matches_unfused(DENSE_MODEL, batch, kernels=kernels)
    assert fused_calls


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 5},
        {"devices": "cpu"},
        {"devices": "cpu", "shard": True},
        {"precision": "bfloat16", "kernels": "cuda", "tolerance": 0.02},
        {"precision": "float16", "kernels": "cuda", "tolerance": 0.003},
        {"metrics": [compute_max_token_loss, "accuracy"]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.slow
def test_fused_loss_matches_unfused_with_trainer_options(fused_calls, options):
    options = options | ({"devices": jax.devices("cpu")} if "devices" in options else {})
    assert_matches_unfused(DENSE_MODEL, (X, Y, np.tri(12, 7, 2)), **options)
    assert fused_calls


def test_fused_classifier_collects_predictions_for_report(fused_calls):
    trainer, data = tt.Trainer(nn.Dense(CLASS_COUNT), "cross_entropy"), (sample_normal(50, 4), np.arange(50))
    state = trainer.init(data[0])
    _, (targets, predictions) = Evaluator(trainer.functions, state, 8).evaluate(data)
    assert fused_calls and (targets == data[1]).all()
    assert (predictions == trainer.predict(state, data[0]).argmax(1)).all()


@pytest.mark.parametrize("label", mark_slow_except([-1, CLASS_COUNT], -1))
def test_out_of_range_label_skips_step(fused_calls, label):
    trainer = tt.Trainer(DENSE_MODEL, "cross_entropy", kernels="cuda")
    _, scores = trainer.step(trainer.init(X), (X, np.where(np.eye(12, 7), label, Y)))
    assert fused_calls and scores["skipped"]


@pytest.mark.parametrize("shape", mark_slow_except([(8, 1024), (1, 8192)], (8, 1024)))
def test_step_never_materializes_all_logits(shape):
    model = nn.Sequential(nn.Embedding(49_001, 16), nn.Dense(49_001))
    trainer, ids = tt.Trainer(model, "cross_entropy", metrics=["accuracy"]), np.zeros(shape, int)
    memory = trainer.lower(trainer.init(ids[:1, :1]), (ids, ids)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.7 * 8192 * 49_001 * 4
