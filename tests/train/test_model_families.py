import jax
import numpy as np
import pytest
from helpers import assert_close, get_leaf_bytes, mark_slow_except, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.backend import get_backend
from tensortree.train.analysis.model import is_slow_in_loop
from tensortree.train.devices import DevicePlacement

IMAGES, IDS = sample_normal(40, 8, 8, 2), np.random.default_rng(0).integers(5, size=(40, 6))
MASK = np.arange(6) < np.random.default_rng(1).integers(1, 7, size=(40, 1))
FAMILIES = {
    "cnn": (nn.cnn(5, [6, 4], [8], dropout=0.2, norm="batch", flip=True, crop=1), (IMAGES, IDS[:, 0])),
    "resnet": (nn.resnet(5, [4, 6], blocks=1), (IMAGES, IDS[:, 0])),
    "lstm": (nn.lstm(5, 5, 4, 6, dropout=0.2), (IDS, IDS, MASK)),
    "gru": (nn.gru(5, 5, 4, 6, 1, bidirectional=True, per_step=False), (IDS, IDS[:, 0], MASK)),
    "transformer": (nn.transformer(5, 5, 8, 2, 2, dropout=0.2, per_step=False), (IDS, IDS[:, 0], MASK)),
}


@pytest.mark.parametrize("name", mark_slow_except(FAMILIES, "gru"))
def test_data_parallel_cpu_fit_matches_single_steps(name):
    model, data = FAMILIES[name]
    trainer = tt.Trainer(model, "cross_entropy", optim.momentum(0.05))
    initial_state = state = trainer.init(data[0][:1])
    assert (
        jax.default_backend() != "cpu"
        or DevicePlacement(None, False).select_mesh(model, initial_state, 16, data[0]).size > 1
    )
    batches = [tuple(array[offset : offset + 16] for array in data) for offset in (0, 16, 24)]
    for batch in batches:
        state, _ = trainer.step(state, batch)
    assert_close(trainer.fit(initial_state, batches, epochs=1, progress=False)[0], state, 1e-4)
    assert not is_slow_in_loop(jax.make_jaxpr(trainer.grad)(initial_state, batches[0]), get_backend())

    def run_fit(state, steps):
        return trainer.fit(state, data, batch_size=16, steps=steps, progress=False)

    expected, history = run_fit(initial_state, 40)
    assert (
        get_leaf_bytes(run_fit(run_fit(initial_state, 13)[0], 27)[0]) == get_leaf_bytes(expected)
        and not expected.step.committed
    )
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize(
    "model",
    [
        nn.LSTM(6, last=True),
        pytest.param(
            nn.Sequential(nn.Conv(6, 3), nn.Attention(2), nn.GlobalAvgPool()), marks=pytest.mark.slow
        ),
    ],
)
def test_time_mask_is_not_applied_to_output_axis_of_same_size(model):
    trainer, x, y = tt.Trainer(model, "mse"), sample_normal(40, 6, 3), sample_normal(40, 6)
    state = trainer.init(x)
    outputs = trainer.predict(state, np.where(MASK[..., None], x, 1e3), MASK)
    assert_close(outputs[0], trainer.forward(state, x[:1, : MASK[0].sum()])[0])
    assert trainer.evaluate(state, (x, y, MASK))["loss"] == pytest.approx(
        np.mean((outputs - y) ** 2), rel=1e-5
    )


class CustomLayer:
    inner = nn.Sequential(nn.Embedding(5, 3), nn.GlobalAvgPool())

    def init(self, key, x):
        return self.inner.init(key, x["ids"])

    def apply(self, params, model_state, x, **options):
        return self.inner.apply(params, model_state, x["ids"], **options)


@pytest.mark.parametrize("invalid_id", [5, -1])
def test_out_of_vocabulary_id_is_rejected_on_host(invalid_id):
    trainer, x = tt.Trainer(CustomLayer(), "mse"), {"ids": IDS.copy(), "other": IDS + 100}
    state = trainer.init(x)
    x["ids"][33, 2] = invalid_id
    for call in [
        lambda: trainer.fit(state, (x, sample_normal(40, 3)), epochs=1),
        lambda: trainer.predict(state, x, batch_size=16),
    ]:
        with pytest.raises(
            TensortreeError, match=rf"x/ids\[33, 2\] is {invalid_id}; expected an id from 0 to 4"
        ):
            call()
