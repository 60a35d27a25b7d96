"""Data parallelism and sharding, on four virtual CPU devices."""

import tracemalloc

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    CompilationRecorder,
    assert_close,
    get_leaf_bytes,
    make_blobs,
    mark_slow_except,
    sample_normal,
)

import tensortree as tt
from tensortree import TensortreeError, experiment, nn, optim
from tensortree.checkpoint import writing
from tensortree.experiment.config.devices import use_device

DEVICES = jax.devices("cpu")
IDS = np.random.default_rng(0).integers(9, size=(45, 6))
CASES = {
    "mlp": (nn.mlp(3, [64, 32], dropout=0.2, norm="batch"), make_blobs(45)),
    "cnn": (
        nn.cnn(3, [8], [64], dropout=0.2, norm="batch", crop=1),
        (sample_normal(45, 6, 6, 2), make_blobs(45)[1]),
    ),
    "lstm": (nn.lstm(9, 9, 8, 16, 1, dropout=0.2), (IDS, IDS[:, ::-1], IDS > 1)),
    "transformer": (nn.transformer(9, 9, 16, 2, 2, dropout=0.2), (IDS, IDS[:, ::-1])),
}


@pytest.fixture(autouse=True)
def use_cpu_device():
    with use_device("cpu"):
        yield


def train_and_evaluate(name, **options):
    model, data = CASES[name]
    optimizer = optim.clip(optim.momentum(0.05), norm=1.0)
    trainer = tt.Trainer(model, "cross_entropy", optimizer, ["accuracy"], average=0.9, **options)
    state, history = trainer.fit(trainer.init(data[0][:1]), data, batch_size=16, steps=6, validation=data)
    scores = trainer.evaluate(state, data, batch_size=7)
    return state, history, scores, trainer.predict(state, data[0][:11], batch_size=5)


def compute_per_device_fraction(state):
    leaves = jax.tree.leaves(state)
    return sum(leaf.addressable_data(0).nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)


@pytest.mark.parametrize("name", mark_slow_except(CASES, "mlp"))
def test_multiple_devices_match_one_device(name):
    expected = train_and_evaluate(name, devices=1)
    for shard in (False, True):
        actual = train_and_evaluate(name, devices=DEVICES, shard=shard)
        assert_close(actual, expected, 1e-4)
        assert len(actual[0].step.devices()) == 4 and (compute_per_device_fraction(actual[0]) < 0.9) == shard


@pytest.mark.slow
def test_loader_accumulation_and_step_match_one_device():
    model, (x, y) = nn.mlp(3, [256]), make_blobs(45)
    batches = [
        (x[offset : offset + 16], y[offset : offset + 16]) for offset in (0, 16, 32)
    ]  # the last batch has 13 rows

    def compute_results(**options):
        trainer = tt.Trainer(model, "cross_entropy", accumulate=2, **options)
        state, history = trainer.fit(trainer.init(x), batches, epochs=2, validation=batches, patience=5)
        state = state.replace(params=tt.tree.to_host(state.params))
        return (
            history,
            trainer.step(state, batches[0]),
            trainer.grad(state, batches[2]),
            trainer.forward(state, x),
        )

    assert_close(compute_results(devices=DEVICES, shard=True), compute_results(devices=1), 1e-4)


def test_indivisible_batch_error_names_nearest_sizes():
    trainer = tt.Trainer(nn.mlp(3), "cross_entropy", devices=DEVICES)
    x, y = make_blobs()
    with pytest.raises(
        TensortreeError, match=r"batch_size=31 must be divisible by devices=4 .* use 28 or 32"
    ):
        trainer.fit(trainer.init(x), (x, y), batch_size=31, steps=1)
    with pytest.raises(TensortreeError, match="use 8 or 12"):
        trainer.fit(trainer.init(x), [(x[:9], y[:9])], steps=1)
    with pytest.raises(TensortreeError, match="devices=99 exceeds"):
        tt.Trainer(nn.mlp(3), "mse", devices=99)


def test_shard_rules_apply_to_matching_leaves_and_moments():
    def init_sharded_state(shard):
        return tt.Trainer(nn.mlp(3, [8, 8]), "mse", devices=DEVICES, shard=shard).init(sample_normal(1, 4))

    shapes = {
        path: leaf.addressable_data(0).shape
        for path, leaf in tt.tree.flatten(init_sharded_state({"hidden0/*": -1})).items()
    }
    assert shapes["params/hidden0/kernel"] == shapes["opt_state/0/mu/hidden0/kernel"] == (4, 2)
    assert shapes["params/hidden0/bias"] == (2,) and shapes["params/hidden1/kernel"] == (8, 8)
    with pytest.raises(TensortreeError, match="axis 1 of head/kernel"):
        init_sharded_state({"head/kernel": 1})
    with pytest.raises(TensortreeError, match="matches no leaf"):
        init_sharded_state({"haed/*": True})


@pytest.mark.slow
def test_sharded_state_is_never_gathered_and_loads_on_any_mesh(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 2**20)
    model, (x, y) = nn.mlp(3, [512] * 4), make_blobs(32)
    trainer = tt.Trainer(model, "cross_entropy", devices=DEVICES, shard=True)
    trainer.init(x)
    tracemalloc.start()  # traces NumPy allocations, but not device buffers
    state = trainer.init(x)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))

    assert tracemalloc.get_traced_memory()[1] < state_bytes / 2 and compute_per_device_fraction(state) <= 0.3
    tracemalloc.stop()
    state, _ = trainer.fit(state, (x, y), steps=1)
    tracemalloc.start()
    with CompilationRecorder() as compiled_names:
        state, _ = trainer.fit(state, (x, y), steps=2, checkpoint=tmp_path / "run")
    tt.save(tmp_path / "saved", state, background=True).wait()
    assert tracemalloc.get_traced_memory()[1] < state_bytes / 2 and compute_per_device_fraction(state) <= 0.3
    assert not compiled_names
    tracemalloc.stop()
    for options in ({"devices": 1}, {"devices": DEVICES[:2], "shard": True}, {"devices": DEVICES}):
        like = tt.Trainer(model, "cross_entropy", **options).init(x)
        loaded = tt.load(tmp_path / "run", like=like)
        assert get_leaf_bytes(loaded) == get_leaf_bytes(state)
        assert compute_per_device_fraction(loaded) == compute_per_device_fraction(like)


@pytest.mark.slow
def test_run_resumes_on_different_devices(tmp_path, capsys):
    config = ROOT / "configs/digits.yaml"
    overrides = ["optimizer={type: momentum, learning_rate: 0.1}", "device=cpu"]
    expected = tt.run(config, tmp_path / "a", [*overrides, "train.epochs=2"])
    tt.run(config, tmp_path / "b", [*overrides, "train.epochs=1", "devices=4", "shard=true"])
    assert "training on 4 x cpu" in capsys.readouterr().out
    assert_close(
        experiment.resume(tmp_path / "b", ["train.epochs=2", "devices=2", "shard=false"])["validation"],
        expected["validation"],
        1e-3,
    )
    assert_close(experiment.evaluate(tmp_path / "b")["validation"], expected["validation"], 1e-3)
    with pytest.raises(TensortreeError, match="sees no TPU"):
        tt.run(config, tmp_path / "c", ["device=tpu"])
    with pytest.raises(TensortreeError, match="top level"):
        tt.run(config, tmp_path / "c", ["train.precision=bfloat16"])


def test_out_of_memory_error_lists_options():
    def apply_oversized_model(params, x):
        return (
            x * jax.numpy.sort(params * jax.numpy.arange(2.0**23)[:, None] * jax.numpy.arange(2.0**23))[1, 1]
        )

    trainer = tt.Trainer(nn.from_function(apply_oversized_model, 1.0), "mse", devices=1)
    with pytest.raises(TensortreeError, match=r"out of memory.*smaller batch_size.*accumulate.*remat"):
        trainer.predict(trainer.init(sample_normal(1, 1)), sample_normal(1, 1))


@pytest.mark.parametrize("name", mark_slow_except(CASES, "mlp"))
@pytest.mark.parametrize("options", [{"precision": "float16"}, {"precision": "bfloat16", "shard": True}])
def test_step_lowers_for_cuda(name, options):
    model, data = CASES[name]
    trainer = tt.Trainer(model, "cross_entropy", devices=DEVICES, kernels="cuda", **options)
    state, batch = trainer.init(data[0][:1]), [array[:8] for array in data]
    hlo_text = jax.jit(trainer.step).trace(state, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert (
        "dot_general" in hlo_text and ("bf16" if options["precision"] == "bfloat16" else "xf16") in hlo_text
    )
