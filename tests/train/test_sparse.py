import numpy as np
import optax
import pytest
from helpers import assert_close

import tensortree as tt
from tensortree import nn, ops, optim
from tensortree.train import sparse

IDS = np.random.default_rng(0).integers(30, size=(40, 3)) ** 2 % 499  # ids repeat within a batch
DATA = IDS, IDS[:, 0] % 3
EMBEDDING_MODEL = nn.Sequential(words=nn.Embedding(500, 4), flatten=nn.Flatten(), head=nn.Dense(3))


class TiedEmbedding(nn.Embedding):
    def apply(self, params, model_state, x, **options):
        vectors = super().apply(params, model_state, x, **options)[0]
        return ops.gemm(vectors.sum(1), params["table"], transpose_b=True), model_state


class ScaledEmbedding(nn.Embedding):
    def apply(self, params, model_state, x, **options):
        vectors = super().apply(params, model_state, x, **options)[0]
        return vectors.sum(1) / params["table"].shape[0], model_state


@pytest.mark.parametrize(
    ("model", "optimizer", "options", "is_sparse"),
    [
        pytest.param(
            EMBEDDING_MODEL,
            optim.const_step(optim.cosine(0.5, 9)),
            {"accumulate": 2},
            True,
            marks=pytest.mark.slow,
        ),
        (EMBEDDING_MODEL, optim.clip(optim.adagrad(0.1), norm=0.5), {}, True),
        pytest.param(
            EMBEDDING_MODEL,
            optim.per_path({"words/*": optim.adagrad(0.1), "*": optim.adam(0.1)}),
            {},
            True,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            EMBEDDING_MODEL, optim.adagrad(0.1, weight_decay=0.1), {}, False, marks=pytest.mark.slow
        ),
        (EMBEDDING_MODEL, optim.rmsprop(), {}, False),
        pytest.param(
            EMBEDDING_MODEL,
            optax.chain(optim.const_step(0.5), optax.ema(0.5)),
            {},
            False,
            marks=pytest.mark.slow,
        ),
        pytest.param(EMBEDDING_MODEL, optim.const_step(0.5), {"average": 0.5}, False, marks=pytest.mark.slow),
        (TiedEmbedding(500, 4), optim.const_step(0.1), {}, False),
        pytest.param(ScaledEmbedding(500, 4), optim.const_step(0.1), {}, False, marks=pytest.mark.slow),
    ],
)
def test_sparse_updates_match_dense_updates(monkeypatch, model, optimizer, options, is_sparse):
    calls, run_sparse_step = [], sparse.run_sparse_step
    monkeypatch.setattr(sparse, "run_sparse_step", lambda *args: calls.append(1) or run_sparse_step(*args))
    trainer = tt.Trainer(model, "cross_entropy", optimizer, **options)
    batches = [tuple(array[start : start + 8] for array in DATA) for start in range(0, 40, 8)]
    dense_state = initial_state = trainer.init(IDS)
    for batch in batches:
        dense_state, _ = trainer.step(dense_state, batch)
    assert not calls
    assert_close(trainer.fit(initial_state, batches, epochs=1)[0], dense_state)
    assert bool(calls) == is_sparse
