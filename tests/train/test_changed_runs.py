"""Resume rejects changed data, models and optimizers, and restores loader and callback state."""

import itertools
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import get_leaf_bytes, make_blobs

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.train import interrupts, loader_pipeline
from tensortree.train.host_state import decode_host_state, encode_host_state
from tensortree.train.loop_state import LoopState

pytestmark = pytest.mark.filterwarnings("ignore:.*contains this completed fit")

X, Y = make_blobs(48)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 48, 8)]


class SimulatedCrash(Exception):
    pass


def raise_crash(state, record):
    raise SimulatedCrash


def create_trainer(activation="relu", learning_rate=0.01, loss="cross_entropy", **options):
    return tt.Trainer(nn.mlp(3, [8], activation, dropout=0.1), loss, optim.adam(learning_rate), **options)


TRAINER = create_trainer()
STATE = TRAINER.init(X)


def run_fit(checkpoint, data=(X, Y), trainer=TRAINER, state=STATE, crash_step=None, callbacks=(), **options):
    callbacks = [*([tt.Callback(raise_crash, crash_step)] if crash_step else []), *callbacks]
    options = {"steps": 20, "progress": False} | options
    return trainer.fit(state, data, checkpoint=checkpoint, callbacks=callbacks, **options)[0]


def fit_until_crash(checkpoint, *arguments, crash_step=8, **options):
    with pytest.raises(SimulatedCrash):
        run_fit(checkpoint, *arguments, crash_step=crash_step, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"trainer": create_trainer("tanh")},
            "another model, preprocess or loss: at its first step, the loss was",
        ),
        ({"trainer": create_trainer(preprocess=lambda x: 1.02 * x)}, "another model, preprocess or loss"),
        ({"state": STATE.replace(params=TRAINER.init(X, 1).params)}, "other initial parameters"),
    ],
)
@pytest.mark.parametrize(
    "data", [(X, Y), pytest.param(BATCHES, marks=pytest.mark.slow)], ids=["arrays", "loader"]
)
def test_resume_rejects_edit_by_name_unless_allowed(tmp_path, data, change, message):
    fit_until_crash(tmp_path, data)
    with pytest.raises(TensortreeError, match=message):
        run_fit(tmp_path, data, **change)
    assert tt.load(tmp_path, select="step") == 8
    assert (
        run_fit(tt.Checkpoints(tmp_path, allow_changes=["model", "initial_state"]), data, **change).step == 20
    )


def test_resume_detects_edit_after_manual_checkpoint_load(tmp_path):
    fit_until_crash(tmp_path)
    with pytest.raises(TensortreeError, match="another model"):
        run_fit(tmp_path, trainer=create_trainer("tanh"), state=tt.load(tmp_path, like=STATE))


def test_resume_accepts_rounding_and_new_learning_rate_until_finished(tmp_path):
    fit_until_crash(tmp_path)
    refactored = create_trainer(lambda x: (x + abs(x)) / 2, 0.001, kernels="reference", metrics=["f1"])
    state = STATE.replace(params=tt.tree.axpy(STATE.params, 1e-6, STATE.params))
    expected = get_leaf_bytes(run_fit(tmp_path, trainer=refactored, state=state))
    assert get_leaf_bytes(run_fit(tmp_path, trainer=refactored)) == expected
    with pytest.raises(TensortreeError, match="finished run with another optimizer or learning rate"):
        run_fit(tmp_path)


@pytest.mark.parametrize("crash_step", [8, None])
def test_resume_rejects_changed_loader_batch(tmp_path, crash_step):
    fit_until_crash(tmp_path, BATCHES) if crash_step else run_fit(tmp_path, BATCHES)
    changed = [*BATCHES[:4], (BATCHES[4][0], BATCHES[5][1]), BATCHES[5]]
    with pytest.raises(TensortreeError, match="batch 4 of the loader has changed"):
        run_fit(tmp_path, changed)
    assert run_fit(tt.Checkpoints(tmp_path, allow_changes="data"), changed).step == 20


def create_torch_loader(**options):
    return torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 8, **options)


def test_shuffling_pytorch_loader_resumes_exactly(tmp_path):
    expected = run_fit(None, create_torch_loader(shuffle=True), validation=create_torch_loader(), log_every=2)
    fit_until_crash(
        tmp_path, create_torch_loader(shuffle=True), validation=create_torch_loader(), log_every=2
    )
    loader = create_torch_loader(shuffle=True)
    assert get_leaf_bytes(run_fit(tmp_path, loader, validation=create_torch_loader())) == get_leaf_bytes(
        expected
    )
    assert loader.generator is loader.sampler.generator is None


def test_samplers_receive_epoch_across_fits():
    epochs, sampler = [], torch.utils.data.DistributedSampler(range(48), 1, 0)
    sampler.set_epoch = epochs.append
    loader = create_torch_loader(sampler=sampler)
    run_fit(None, loader, state=run_fit(None, loader, steps=12), steps=6)
    assert epochs == [0, 1, 2]


class StatefulLoader:
    """Reshuffles for each pass from an unseeded generator, so only its saved state can reproduce it."""

    def __init__(self):
        self.order, self.index, self.restored, self.read_count = None, 0, False, 0
        self.random = np.random.default_rng()

    def __iter__(self):
        if not self.restored:
            self.order, self.index = self.random.permutation(6), 0
        self.restored = False
        return iter(self.read_batch, None)

    def read_batch(self):
        self.index, self.read_count = self.index + 1, self.read_count + 1
        return BATCHES[self.order[self.index - 1]] if self.index <= 6 else None

    def state_dict(self):
        return {"order": self.order, "index": self.index, "random": self.random.bit_generator.state}

    def load_state_dict(self, state):
        self.order, self.index, self.restored = state["order"], state["index"], True
        self.random.bit_generator.state = state["random"]


@pytest.mark.parametrize("interval", [0, 100])
def test_stateful_loader_resumes_without_replay(tmp_path, monkeypatch, interval):
    monkeypatch.setattr(loader_pipeline, "SNAPSHOT_INTERVAL_SECONDS", interval)
    first, reference, resumed = StatefulLoader(), StatefulLoader(), StatefulLoader()
    reference.random.bit_generator.state = first.random.bit_generator.state
    fit_until_crash(tmp_path, first, steps=50, crash_step=45)
    assert get_leaf_bytes(run_fit(tmp_path, resumed, steps=50)) == get_leaf_bytes(
        run_fit(None, reference, steps=50)
    )
    assert resumed.read_count < 15


@pytest.mark.slow
def test_grain_loader_resumes_exactly(tmp_path):
    grain = pytest.importorskip("grain")
    loader = grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(0).batch(8).to_iter_dataset()
    fit_until_crash(tmp_path, loader)
    assert get_leaf_bytes(run_fit(tmp_path, loader)) == get_leaf_bytes(run_fit(None, loader))


def test_long_run_on_batch_list_resumes_exactly(tmp_path):
    fit_until_crash(tmp_path, BATCHES, steps=99, crash_step=75)
    assert get_leaf_bytes(run_fit(tmp_path, BATCHES, steps=99)) == get_leaf_bytes(
        run_fit(None, BATCHES, steps=99)
    )


class StepRecorder:
    def __init__(self):
        self.steps = np.zeros(0, int)

    def __call__(self, state, record):
        self.steps = np.append(self.steps, record["step"])
        return len(self.steps) == 7

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_callback_state_is_saved_when_earlier_callback_raises(tmp_path):
    fit_until_crash(tmp_path, callbacks=[tt.Callback(StepRecorder(), 2)])
    recorder = StepRecorder()
    assert run_fit(tmp_path, callbacks=[tt.Callback(recorder, 2)]).step == 14
    assert recorder.steps.tolist() == [2, 4, 6, 8, 10, 12, 14]
    recorder.state_dict = lambda: {"file": object()}
    with pytest.raises(
        TensortreeError, match=r"callback StepRecorder: state_dict\(\) contains an object of type"
    ):
        run_fit(tmp_path / "other", callbacks=[recorder])


def test_host_state_keeps_containers_and_dtypes():
    state = {
        1: (2**80, b"\0", None),
        "a": [np.float16(2), jnp.ones((1, 2), "bfloat16")],
        "t": torch.arange(2),
    }
    decoded = decode_host_state(encode_host_state(state))
    assert decoded[1] == state[1] and get_leaf_bytes(decoded["a"]) == get_leaf_bytes(state["a"])
    assert torch.equal(decoded["t"], state["t"])


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_sighup_and_sigusr1_save_checkpoint_before_delivery(tmp_path, monkeypatch, number):
    saved_steps, raise_signal = [], signal.raise_signal
    previous = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(
        signal, "raise_signal", lambda _: saved_steps.append(tt.load(tmp_path, select="step"))
    )
    try:
        with pytest.raises(interrupts.TrainingInterrupted):
            run_fit(tmp_path, callbacks=[tt.Callback(lambda *_: raise_signal(number), 7)])
    finally:
        assert signal.signal(number, previous) == signal.SIG_DFL
    assert saved_steps == [7]


def test_loop_state_keys_match_format_1():
    stored = {
        "span": {"start": 1, "epochs": 2, "steps": None},
        "identity": {"seed": [0, 3]},
        "default": "best",
        "finished": True,
        "stopped_early": True,
        "first_weights": "0123abcd",
        "best_step": 4,
        "best_loss": 0.5,
        "records_since_best": 6,
        "record_is_owed": True,
        "sums": {"loss": [7.0, 8.0]},
        "skipped": 9,
        "skipped_in_a_row": 2,
        "culprit": 3,
    }
    state = LoopState.from_json(stored)
    assert state.to_json().items() >= stored.items()
    assert (state.best_score, state.validation_pending, state.first_nonfinite_index) == (0.5, True, 3)


def test_rerun_preserves_later_fit_and_edited_state(tmp_path):
    fit_until_crash(tmp_path)
    state = tt.load(tmp_path, like=STATE)
    with pytest.raises(TensortreeError, match="train from the edited state"):
        run_fit(tmp_path, state=state.replace(params=STATE.params))
    run_fit(tmp_path, state=state, steps=12)
    with pytest.raises(TensortreeError, match="a later fit that reached step 20"):
        run_fit(tmp_path)


def test_resume_rejects_changed_but_accepts_reordered_validation_loader(tmp_path):
    fit_until_crash(tmp_path, validation=BATCHES, log_every=5)
    with pytest.raises(TensortreeError, match="other validation data"):
        run_fit(tmp_path, validation=BATCHES[1:])
    assert run_fit(tmp_path, validation=BATCHES[::-1]).step == 20


def test_resume_applies_changed_injected_learning_rate(tmp_path):
    def fit_with_learning_rate(learning_rate, steps):
        trainer = tt.Trainer(nn.Dense(3), "cross_entropy", optax.inject_hyperparams(optax.sgd)(learning_rate))
        return run_fit(tmp_path, trainer=trainer, state=trainer.init(X), steps=steps).params

    assert get_leaf_bytes(fit_with_learning_rate(0.1, 3)) == get_leaf_bytes(fit_with_learning_rate(0.0, 6))


def test_checkpoint_is_saved_despite_unserializable_callback_state(tmp_path):
    recorder = StepRecorder()
    recorder.state_dict = lambda: object() if len(recorder.steps) else {}
    with pytest.raises(TensortreeError, match="state_dict"):
        run_fit(tmp_path, callbacks=[recorder])
    assert tt.load(tmp_path, select="step") == 20


def test_rerun_raises_after_divergence_at_last_step(tmp_path):
    for _ in range(2):
        with pytest.raises(TensortreeError, match="consecutive steps"):
            run_fit(tmp_path, (np.full_like(X, 3e38), Y), steps=10)


def test_loaders_sharing_a_generator_resume_exactly(tmp_path):
    def create_loaders():
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        return {
            "data": create_torch_loader(**options),
            "validation": create_torch_loader(**options),
            "log_every": 2,
        }

    fit_until_crash(tmp_path, **create_loaders())
    assert get_leaf_bytes(run_fit(tmp_path, **create_loaders())) == get_leaf_bytes(
        run_fit(None, **create_loaders())
    )


def test_loader_with_other_later_passes_warns_and_resumes(tmp_path):
    class Loader:
        def __init__(self, later_batches):
            self.passes = itertools.chain([BATCHES], itertools.repeat(later_batches))

        def __iter__(self):
            return iter(next(self.passes))

    fit_until_crash(tmp_path, Loader(BATCHES))
    with pytest.warns(match="continues in another order"):
        assert run_fit(tmp_path, Loader(BATCHES[::-1])).step == 20


def test_resume_detects_annealed_weight_and_allows_phase_learning_rate(tmp_path):
    def fit_phases(learning_rate, weight, steps):
        def compute_loss(apply, batch, step):
            return apply(batch.x) ** 2 * (1 + weight * jnp.minimum(step / 100, 1))

        phases = {
            "a": tt.UpdatePhase("mse", optim.adam(learning_rate)),
            "b": tt.UpdatePhase(compute_loss, optim.adam()),
        }
        trainer = tt.Trainer(nn.Dense(1), phases=phases)
        return run_fit(tmp_path, trainer=trainer, state=trainer.init(X), steps=steps)

    assert [fit_phases(rate, 1, steps).step for rate, steps in [(0.5, 2), (0.01, 4), (0.01, 6)]] == [2, 4, 6]
    with pytest.raises(TensortreeError, match="another model"):
        fit_phases(0.01, 2, 8)
