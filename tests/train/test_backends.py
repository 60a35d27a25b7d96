"""Training under each backend. The CUDA kernels and the static GPU loop run on any device."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from helpers import (
    CompilationRecorder,
    assert_close,
    get_leaf_bytes,
    make_blobs,
    mark_slow_except,
    sample_normal,
)

import tensortree as tt
from tensortree import TensortreeError, nn, optim
from tensortree.backend import Backend, get_backend

TOKEN_IDS = np.random.default_rng(0).integers(11, size=(40, 10))
TOKEN_DATA = TOKEN_IDS[:, :-1], TOKEN_IDS[:, 1:], np.tri(40, 9, 2)
CASES = {
    "mlp": (nn.mlp(3, [8], dropout=0.1, norm="batch"), make_blobs(40)),
    "cnn": (nn.cnn(3, [4], [8]), (sample_normal(40, 6, 6, 2), make_blobs(40)[1])),
    "lstm": (nn.lstm(11, 11, 4, 8, dropout=0.1), TOKEN_DATA),
    "transformer": (nn.transformer(11, 11, 16, 2, 2, dropout=0.1), TOKEN_DATA),
}


def create_trainer(model, kernels="cuda", **options):
    return tt.Trainer(model, "cross_entropy", optim.momentum(0.05), ["accuracy"], kernels=kernels, **options)


def run_fit(trainer, data, state=None, **options):
    state = trainer.init(data[0][:1]) if state is None else state
    return trainer.fit(state, data, **{"batch_size": 8, "progress": False} | options)


@pytest.mark.parametrize("name", mark_slow_except(CASES, "mlp"))
def test_cuda_kernels_match_reference_kernels(name):
    model, data = CASES[name]
    actual, expected = (
        run_fit(create_trainer(model, kernels, devices=1), data, steps=19, log_every=19, validation=data)
        for kernels in ("cuda", "reference")
    )
    assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("precision", mark_slow_except(["float32", "float16"], "float32"))
def test_inactive_steps_preserve_state_and_all_lengths_share_one_compilation(precision):
    model, data = CASES["mlp"]
    trainer = create_trainer(model, precision=precision, average=0.9)
    with CompilationRecorder() as compiled_names:
        expected, _ = run_fit(trainer, data, steps=40)
        partial_state, _ = run_fit(trainer, data, steps=3, log_every=1)
        actual, history = run_fit(trainer, data, partial_state, steps=37, log_every=17)
    assert get_leaf_bytes(actual) == get_leaf_bytes(expected)
    assert [record["step"] for record in history] == [17, 34, 40]
    assert sum("run_steps" in name for name in compiled_names) == 1


def test_branchless_finite_check_stops_at_same_step():
    def apply_diverging_model(params, x):
        return x @ params["kernel"] / jax.numpy.sign(jax.numpy.maximum(0.01 - params["kernel"][0, 0] ** 2, 0))

    messages, states = [], []
    for kernels in ("cuda", "reference"):
        trainer = create_trainer(
            nn.from_function(apply_diverging_model, {"kernel": np.zeros((5, 3), "f4")}), kernels
        )
        with pytest.raises(TensortreeError, match="10 consecutive steps") as error_info:
            run_fit(trainer, make_blobs(), steps=500, log_every=500)
        messages.append(str(error_info.value))
        states.append(trainer.latest_state)
    assert messages[0] == messages[1] and 10 < states[0].step < 500
    assert_close(*states)


@pytest.mark.slow
def test_branchless_sparse_updates_match_cpu_kernels():
    model = nn.Sequential(nn.Embedding(500, 4), nn.Dense(3))
    data = np.random.default_rng(0).integers(500, size=40), make_blobs(40)[1]
    actual, expected = (
        run_fit(tt.Trainer(model, "cross_entropy", optim.adagrad(0.1), kernels=kernels), data, steps=7)
        for kernels in ("cuda", "cpu")
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("options", [{}, {"shard": True}])
@pytest.mark.slow
def test_cuda_kernels_on_multiple_devices_match_one_device(options):
    model, data = CASES["lstm"]
    actual = run_fit(create_trainer(model, devices=jax.devices("cpu")[:2], **options), data, steps=5)
    assert_close(actual, run_fit(create_trainer(model, "reference", devices=1), data, steps=5), 1e-4)


def test_backend_follows_trainer_devices():
    backends = []
    model = nn.Sequential(nn.Activation(lambda x: backends.append(get_backend()) or x), nn.Dense(3))
    trainer = create_trainer(model, "auto", devices=jax.devices("cpu")[1:2], deterministic=False)
    state = trainer.init(make_blobs()[0])
    backends.clear()
    trainer.step(state, make_blobs())
    assert set(backends) == {Backend("cpu", "cpu", deterministic=False)}
    with pytest.raises(TensortreeError, match="unknown kernels 'gpu'"):
        create_trainer(model, "gpu")


def test_gpu_compiler_options_default_to_deterministic():
    backend = Backend("cuda", "cuda", 9.0)
    assert backend.get_compiler_options()["xla_gpu_deterministic_ops"]
    assert not dataclasses.replace(backend, deterministic=False).get_compiler_options()[
        "xla_gpu_deterministic_ops"
    ]
    assert jax.jit(abs, compiler_options=backend.get_compiler_options())(-1) == 1  # XLA accepts every option


@pytest.mark.parametrize("name", mark_slow_except(CASES, "mlp"))
def test_cuda_step_has_no_data_dependent_control_flow(name):
    model, data = CASES[name]
    trainer = create_trainer(model, devices=1, precision="float16")
    hlo_text = trainer.lower(trainer.init(data[0][:1]), data).compile().as_text()
    assert " conditional(" not in hlo_text
    assert all("known_trip_count" in line for line in re.findall(r".* while\(.*", hlo_text))


def test_lower_accepts_shapes_and_reports_step_memory():
    trainer, (x, y) = tt.Trainer(nn.mlp(3, [1000]), "cross_entropy"), make_blobs()
    state = trainer.init(x)
    shapes = jax.eval_shape(lambda: (state, (x, y)))
    assert trainer.lower(*shapes).as_text() == trainer.lower(state, (x, y)).as_text()
    large_batch = jax.ShapeDtypeStruct((2**20, 5), "f4"), jax.ShapeDtypeStruct((2**20,), "i4")
    memory = trainer.lower(shapes[0], large_batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes > 2**20 * 1000 * 4
    assert memory.alias_size_in_bytes >= 3 * 4 * 9003 and not state.step.is_deleted()


def test_lower_infers_devices_from_shardings():
    devices, (x, y) = jax.devices("cpu")[2:4], make_blobs(8)
    trainer = tt.Trainer(nn.mlp(3), "cross_entropy", precision="float16")
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "any"), jax.P())
    shapes = jax.eval_shape(lambda: trainer.init(x).replace(extras={}))
    compiled = trainer.lower(
        jax.tree.map(lambda leaf: leaf.update(sharding=sharding), shapes), (x, y)
    ).compile()
    assert compiled.output_shardings[0].step.device_set == set(devices) and "all-reduce" in compiled.as_text()


@pytest.mark.slow
def test_run_resumes_with_different_kernels(tmp_path):
    config = {"data": "digits", "model": "mlp", "train": {"steps": 20}, "kernels": "cuda"}
    initial_summary = tt.run(config, tmp_path / "run", quiet=True)
    overrides = ["kernels=reference", "deterministic=false", "train.steps=60"]
    assert (
        tt.experiment.resume(tmp_path / "run", overrides)["validation"]["loss"]
        < initial_summary["validation"]["loss"]
    )
