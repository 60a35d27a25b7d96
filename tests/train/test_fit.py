import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from helpers import CompilationRecorder, assert_close, get_leaf_bytes, make_blobs, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.train import blocks
from tensortree.train.analysis.model import is_slow_in_loop

X, Y = make_blobs()
BATCHES = [(X[start : start + 16], Y[start : start + 16]) for start in range(0, 103, 16)]
MODEL = nn.mlp(3, [8], dropout=0.2, norm="batch")
TRAINER = tt.Trainer(MODEL, "cross_entropy", optim.adam(optim.cosine(0.05, 100)), ["accuracy"])
STATE = TRAINER.init(X[:1])


def run_fit(data=(X, Y), state=STATE, **options):
    return TRAINER.fit(state, data, progress=False, **options)


def test_full_batch_training_matches_pytorch():
    trainer = tt.Trainer(nn.mlp(3, [8], "tanh"), "cross_entropy", optim.adam(0.01))
    state = trainer.init(X[:1])
    params = {
        path: torch.tensor(np.array(leaf), requires_grad=True)
        for path, leaf in tt.tree.flatten(state.params).items()
    }
    optimizer, losses = torch.optim.Adam(params.values(), 0.01), []
    for _ in range(20):
        hidden = torch.tanh(torch.tensor(X) @ params["hidden0/kernel"] + params["hidden0/bias"])
        loss = torch.nn.functional.cross_entropy(
            hidden @ params["head/kernel"] + params["head/bias"], torch.tensor(Y)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    state, history = trainer.fit(state, (X, Y), batch_size=1000, epochs=20, progress=False)
    assert_close(tt.tree.flatten(state.params), {path: leaf.detach() for path, leaf in params.items()})
    assert_close([record["loss"] for record in history], losses)


def test_consecutive_fits_equal_single_fit():
    initial_bytes = get_leaf_bytes(STATE)
    expected, _ = run_fit(steps=10)
    with CompilationRecorder() as compiled_names:
        assert get_leaf_bytes(
            run_fit(state=run_fit(steps=3)[0], steps=7, log_every=100)[0]
        ) == get_leaf_bytes(expected)
        host_state = tt.tree.to_host(run_fit(epochs=1)[0])
        assert get_leaf_bytes(run_fit(state=host_state, epochs=2)[0]) == get_leaf_bytes(expected)
    assert not compiled_names
    assert get_leaf_bytes(STATE) == initial_bytes and expected.step == 10
    assert get_leaf_bytes(run_fit(state=TRAINER.init(X[:1], seed=1), steps=10)[0].params) != get_leaf_bytes(
        expected.params
    )


def test_epoch_covers_every_example():
    trainer = tt.Trainer(
        nn.from_function(lambda params, x: params[x], np.zeros(103)),
        lambda outputs, _: -outputs,
        optim.const_step(32),
    )
    state, _ = trainer.fit(trainer.init(np.arange(1)), (np.arange(103), None), epochs=1, progress=False)
    assert set(state.params.tolist()) == {1, 2} and state.params.sum() == 4 * 32


def test_history_has_one_record_per_epoch():
    state, history = run_fit(epochs=3, validation=(X[:40], Y[:40]))
    assert [(record["step"], int(record["epoch"])) for record in history] == [(4, 1), (7, 2), (10, 3)]
    assert history[-1]["validation"] == pytest.approx(TRAINER.evaluate(state, (X[:40], Y[:40])))
    assert history[-1]["loss"] < history[0]["loss"]


def test_streamed_arrays_match_resident_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 3000)
    np.save(tmp_path / "x.npy", X)
    memmap_data = (np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    assert_close(run_fit(memmap_data, epochs=4, validation=memmap_data), run_fit(epochs=4, validation=(X, Y)))


def test_fit_on_iterable_matches_manual_loop():
    state, losses = STATE, []
    for batch in BATCHES * 2:
        state, scores = TRAINER.step(state, batch)
        losses.append(scores["loss"] * len(batch[0]) / 103)

    class BufferReusingLoader:
        def __iter__(self):
            buffer = np.empty_like(X[:16])
            for x, y in BATCHES:
                buffer[: len(x)] = x
                yield [buffer[: len(x)], torch.tensor(y)]

    for loader in [BATCHES, BufferReusingLoader()]:
        trained_state, history = run_fit(loader, epochs=2)
        assert_close(trained_state, state, 1e-4)
        assert_close([record["loss"] for record in history], [sum(losses[:7]), sum(losses[7:])])
    assert_close(run_fit(BATCHES, steps=14)[0], state, 1e-4)


def test_fit_consumes_only_required_batches():
    counter = itertools.count()
    assert run_fit((BATCHES[0] for _ in counter), steps=5)[0].step == 5 == next(counter)
    with pytest.raises(TensortreeError, match="was exhausted after 7 batches"):
        run_fit(iter(BATCHES), steps=9)
    assert TRAINER.latest_state.step == 7
    with pytest.raises(TensortreeError, match="only once"):
        run_fit(iter(BATCHES), epochs=2)


def test_grad_and_update_match_step():
    loss, grads, model_state = TRAINER.grad(STATE, BATCHES[0])
    params, opt_state = optim.update(TRAINER.optimizer, STATE.params, grads, STATE.opt_state)
    next_state, scores = TRAINER.step(STATE, BATCHES[0])
    assert_close(
        STATE.replace(step=1, params=params, opt_state=opt_state, model_state=model_state), next_state
    )
    assert loss == pytest.approx(scores["loss"])


def test_callbacks_run_at_interval_and_can_retain_state_or_stop():
    snapshots, records = [], []
    snapshot_callback = tt.Callback(lambda state, _: snapshots.append(state), every=3)
    stop_callback = tt.Callback(lambda _, record: np.int32(record["step"]) >= 10, every=5)
    state, history = run_fit(
        epochs=9, callbacks=[snapshot_callback, stop_callback, lambda _, record: records.append(record)]
    )
    assert [int(state.step) for state in snapshots] == [3, 6, 9] and state.step == 10 and records == history
    assert get_leaf_bytes(snapshots[0]) == get_leaf_bytes(run_fit(steps=3)[0])


def test_frozen_and_integer_leaves_are_not_differentiated():
    @jax.custom_vjp
    def apply_backbone(kernel, x):
        return x @ kernel

    apply_backbone.defvjp(
        lambda kernel, x: (x @ kernel, None),
        lambda *_: pytest.fail("the frozen parameter was differentiated"),
    )
    shared_kernel = jnp.asarray(sample_normal(5, 5))
    params = {"body": shared_kernel, "head": shared_kernel, "order": np.array([2, 0, 1]), "unused": None}
    model = nn.from_function(
        lambda params, x: (apply_backbone(params["body"], x) @ params["head"])[:, params["order"]], params
    )
    optimizer = optim.per_path({"body": optim.frozen(), "head": optim.adam(0.1, weight_decay=0.1)})
    trainer = tt.Trainer(model, "cross_entropy", optim.clip(optimizer, norm=1.0))
    state, history = trainer.fit(trainer.init(X[:1]), (X, Y), epochs=5, progress=False)
    assert get_leaf_bytes(state.params["body"]) == get_leaf_bytes(shared_kernel)
    assert state.params["order"].tolist() == [2, 0, 1]
    assert history[-1]["loss"] < history[0]["loss"]
    assert [
        path for path, leaf in tt.tree.flatten(trainer.grad(state, (X, Y))[1]).items() if leaf is not None
    ] == ["head"]


def test_fit_supports_custom_pytree_loss_and_optax_optimizer():
    x = {"a": sample_normal(200, 2), "b": (sample_normal(200),)}
    y = {"sum": x["a"] @ [1, -2] + 3 * x["b"][0]}
    model = nn.from_function(
        lambda params, x: [x["a"] @ params[0] + params[1] * x["b"][0]], (jnp.zeros(2, jnp.bfloat16), 0.0)
    )
    trainer = tt.Trainer(model, lambda outputs, y: (outputs[0] - y["sum"]) ** 2, optax.sgd(0.1))
    state, _ = trainer.fit(trainer.init(x), (x, y), steps=200, progress=False)
    assert_close(state.params, (np.array([1, -2]), 3), 1e-4)
    assert_close(trainer.predict(state, x, batch_size=64), [y["sum"]], 1e-3)


def test_autodiff_convolution_gradients_run_outside_compiled_loop():
    def convolve(kernel, x):
        return jax.lax.conv(x[:, None], kernel, (1,), "VALID")[..., 0]

    trainer = tt.Trainer(nn.from_function(convolve, sample_normal(3, 1, 5)), "cross_entropy")
    state = trainer.init(X[:1])
    trained_state, _ = trainer.fit(state, BATCHES[:3], epochs=1, progress=False)
    for batch in BATCHES[:3]:
        state, _ = trainer.step(state, batch)
    assert_close(trained_state, state)
    is_slow = functools.partial(is_slow_in_loop, backend=tt.backend.get_backend())
    assert is_slow(jax.make_jaxpr(trainer.grad)(state, BATCHES[0])) == (jax.default_backend() == "cpu")
    assert not is_slow(jax.make_jaxpr(TRAINER.grad)(STATE, BATCHES[0]))


def test_progress_prints_plain_lines_without_tty(capsys):
    TRAINER.fit(STATE, (X, Y), steps=20)
    line = capsys.readouterr().err.splitlines()[-1]
    assert (
        line.startswith("step 20/20  loss ") and "steps/s" in line and "left" in line and line.isprintable()
    )
