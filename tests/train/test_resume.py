import errno
import json
import os
import signal
import threading

import pytest
import safetensors.numpy
from helpers import get_leaf_bytes, make_blobs, mark_slow_except

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X, Y = make_blobs()
# The labels are random, so the best validation loss occurs early.
VALIDATION_DATA = make_blobs(40, seed=1)[0], make_blobs(40, seed=2)[1]
pytestmark = pytest.mark.filterwarnings("ignore:.*contains this completed fit")

BATCHES = [(X[start : start + 20], Y[start : start + 20]) for start in range(0, 100, 20)]
TRAINER = tt.Trainer(
    nn.mlp(3, [8], dropout=0.2, norm="batch"), "cross_entropy", optim.adam(optim.cosine(0.05, 99))
)
STATE = TRAINER.init(X[:1])


class InjectedError(Exception):
    pass


def create_failing_callbacks(step):
    def raise_error(*_):
        raise InjectedError

    return [tt.Callback(raise_error, every=step)]


def run_fit(directory, state=STATE, data=(X, Y), **options):
    options = (
        {"validation": VALIDATION_DATA, "progress": False}
        | ({} if "steps" in options else {"epochs": 8})
        | options
    )
    return TRAINER.fit(
        state, data, checkpoint=directory and tt.Checkpoints(directory, every_steps=5, keep=2), **options
    )


def list_saved_steps(directory):
    return sorted(int(path.name[5:]) for path in directory.glob("checkpoints/step-????????"))


@pytest.mark.parametrize("data", [(X, Y), BATCHES], ids=["arrays", "iterable"])
@pytest.mark.parametrize("step", mark_slow_except([3, 10, 17], 17))
def test_resumed_fit_matches_uninterrupted_fit(tmp_path, data, step):
    expected, expected_history = run_fit(None, data=data)
    with pytest.raises(InjectedError):
        run_fit(tmp_path, data=data, callbacks=create_failing_callbacks(step))
    assert TRAINER.latest_state.step == step == list_saved_steps(tmp_path)[-1]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "loss": 1}\n{"step": 2')
    for _ in range(2):  # the second call loads the finished run
        state, history = run_fit(tmp_path, data=data)
        assert get_leaf_bytes(state) == get_leaf_bytes(expected) and history == expected_history
        assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == history


def test_fit_from_loaded_checkpoint_stops_at_stored_last_step(tmp_path):
    with pytest.raises(InjectedError):
        run_fit(tmp_path, callbacks=create_failing_callbacks(7))
    assert get_leaf_bytes(run_fit(tmp_path, tt.load(tmp_path, like=STATE))[0]) == get_leaf_bytes(
        run_fit(None)[0]
    )


def test_script_with_two_fits_resumes(tmp_path):
    with pytest.raises(InjectedError):
        run_fit(tmp_path, run_fit(tmp_path, steps=6)[0], steps=30, callbacks=create_failing_callbacks(28))
    for _ in range(2):
        assert get_leaf_bytes(
            run_fit(tmp_path, run_fit(tmp_path, steps=6)[0], steps=30)[0]
        ) == get_leaf_bytes(run_fit(None, steps=36)[0])


def test_newest_and_best_checkpoints_are_retained(tmp_path):
    state, history = run_fit(tmp_path)
    best_record = min(history, key=lambda record: record["validation"]["loss"])
    assert list_saved_steps(tmp_path) == [best_record["step"], 25, 26]
    assert TRAINER.evaluate(tt.load(tmp_path, like=STATE, which="best"), VALIDATION_DATA) == pytest.approx(
        best_record["validation"]
    )
    assert get_leaf_bytes(tt.load(tmp_path, select="params")) == get_leaf_bytes(state.params)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": (X + 1, Y)}, "x: was float32"),
        ({"batch_size": 8}, "batch_size: was 32, now 8"),
        ({"state": TRAINER.init(X[:1], seed=1)}, "seed: was"),
        (
            {"state": STATE.replace(params=tt.tree.zeros_like(STATE.params))},
            "a finished run from other initial parameters",
        ),
        ({"epochs": 2}, "at step 26 already"),
    ],
)
def test_mismatched_run_is_rejected_without_changing_files(tmp_path, overrides, message):
    run_fit(tmp_path)
    original_files = {file: file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()}
    with pytest.raises(TensortreeError, match=message):
        run_fit(tmp_path, **overrides)
    assert original_files == {file: file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()}


@pytest.mark.parametrize("name", ["manifest.json", "tensors-0.safetensors"])
def test_corrupt_checkpoint_falls_back_to_previous(tmp_path, name):
    expected, _ = run_fit(tmp_path)
    file = tmp_path / "checkpoints/step-00000026" / name
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.warns(UserWarning, match=f"{name} is corrupt"):
        assert (
            get_leaf_bytes(run_fit(tmp_path)[0])
            == get_leaf_bytes(expected)
            == get_leaf_bytes(tt.load(tmp_path, like=STATE))
        )


def test_sigint_saves_checkpoint_before_raising(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_fit(tmp_path, callbacks=[tt.Callback(lambda *_: os.kill(os.getpid(), signal.SIGINT), every=7)])
    assert (
        get_leaf_bytes(TRAINER.latest_state)
        == get_leaf_bytes(tt.load(tmp_path, like=STATE))
        == get_leaf_bytes(run_fit(None, steps=7)[0])
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_concurrent_fits_cannot_share_directory(tmp_path):
    with pytest.raises(TensortreeError, match="another process is training"):
        run_fit(tmp_path, callbacks=[lambda *_: run_fit(tmp_path)])


def test_sigint_aborts_validation_and_resume_writes_record(tmp_path):
    class InterruptingLoader:
        pass_count, interrupt_pass = 0, None

        def __iter__(self):
            self.pass_count += 1
            if self.pass_count == self.interrupt_pass:
                os.kill(os.getpid(), signal.SIGINT)
                pytest.fail("validation continued after SIGINT")
            yield VALIDATION_DATA

    expected, validation = run_fit(None, validation=InterruptingLoader()), InterruptingLoader()
    validation.interrupt_pass = 2
    with pytest.raises(KeyboardInterrupt):
        run_fit(tmp_path, validation=validation)
    assert list_saved_steps(tmp_path)[-1] == 7
    assert get_leaf_bytes(run_fit(tmp_path, validation=validation)) == get_leaf_bytes(expected)


def test_sigint_aborts_blocked_loader(tmp_path):
    release_event = threading.Event()

    def generate_batches_then_block():
        yield from BATCHES
        yield X[:7], Y[:7]  # a new batch shape flushes the pending block
        release_event.wait(60)

    interrupt_callback = tt.Callback(
        lambda *_: threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start(), 5
    )
    with pytest.raises(KeyboardInterrupt):
        run_fit(tmp_path, data=generate_batches_then_block(), steps=99, callbacks=[interrupt_callback])
    release_event.set()
    assert TRAINER.latest_state.step == 5 == list_saved_steps(tmp_path)[-1]


def test_write_failure_is_raised_and_preserves_earlier_checkpoints(tmp_path, monkeypatch):
    def simulate_full_disk(_, record):
        def raise_no_space(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        tt.load(tmp_path)  # waits for the pending save
        monkeypatch.setattr(safetensors.numpy, "save_file", raise_no_space)

    with pytest.raises(OSError, match="No space left"):
        run_fit(tmp_path, callbacks=[tt.Callback(simulate_full_disk, 12)])
    monkeypatch.undo()
    assert tt.load(tmp_path, select="step") == 10
    assert get_leaf_bytes(run_fit(tmp_path)[0]) == get_leaf_bytes(run_fit(None)[0])
