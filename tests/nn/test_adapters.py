import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, get_leaf_bytes, make_blobs

import tensortree as tt
from tensortree import TensortreeError, nn, optim

X, Y = make_blobs(64)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.5)(linen.Dense(8, name="hidden")(x))
        return linen.Dense(3, name="head")(linen.Dropout(0.2, deterministic=not train)(linen.relu(x)))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(5, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Sequential(*(nnx.Linear(8, 3 if n == 10 else 8, rngs=rngs) for n in range(11)))

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))


class EquinoxNet(eqx.Module):
    hidden: eqx.nn.Linear
    rest: eqx.nn.Sequential

    def __init__(self, key):
        self.hidden, norm = (
            eqx.nn.Linear(5, 8, key=key),
            eqx.nn.BatchNorm(8, "rows", momentum=0.5, mode="batch"),
        )
        layers = [norm, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.2), eqx.nn.Linear(8, 3, key=key)]
        self.rest = eqx.nn.Sequential(layers)

    def __call__(self, x, state, key):
        return self.rest(self.hidden(x), state, key=key)


def call_equinox(restored):
    module, state = restored
    return jax.vmap(eqx.nn.inference_mode(module), (0, None, None), (0, None))(X, state, None)[0]


MODELS = {
    "linen": (lambda: nn.from_flax(LinenNet()), lambda variables: LinenNet().apply(variables, X, False)),
    "nnx": (lambda: nn.from_flax(NnxNet(nnx.Rngs(0))), lambda module: module(X)),
    "equinox": (
        lambda: nn.from_equinox(*eqx.nn.make_with_state(EquinoxNet)(jax.random.key(0))),
        call_equinox,
    ),
    "equinox, state inside": (lambda: nn.from_equinox(EquinoxNet(jax.random.key(0))), call_equinox),
}


@pytest.mark.parametrize(
    "name", ["linen", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])]
)
def test_adapter_trains_by_path_and_resumes_exactly(tmp_path, name):
    make_model, call_natively = MODELS[name]

    def init_trainer():
        optimizer = optim.per_path({"hidden/*": optim.frozen(), "*": optim.adam(0.02)})
        trainer = tt.Trainer(make_model(), "cross_entropy", optimizer, ["accuracy"], average=0.5)
        return trainer, trainer.init(X[:1])

    trainer, initial = init_trainer()
    state, _ = trainer.fit(initial, (X, Y), steps=60, batch_size=16)
    assert trainer.evaluate(state, (X, Y))["accuracy"] > 0.9
    before, after = get_leaf_bytes(initial), get_leaf_bytes(state)
    changed_paths = {path for path in before if before[path] != after[path]}
    assert not any(path.startswith("params/hidden") for path in changed_paths)
    assert any(path.startswith("model_state") for path in changed_paths)
    averaged = state.averaged()
    assert_close(
        trainer.predict(state, X),
        call_natively(trainer.model.restore(averaged.params, averaged.model_state)),
        1e-4,
    )
    # The dropout mask depends only on the step.
    losses = [float(trainer.grad(state.replace(step=np.int32(step)), (X, Y))[0]) for step in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]

    tt.save(tmp_path, trainer.fit(initial, (X, Y), steps=25, batch_size=16)[0])
    trainer, template = init_trainer()
    assert (
        get_leaf_bytes(trainer.fit(tt.load(tmp_path, like=template), (X, Y), steps=35, batch_size=16)[0])
        == after
    )


def test_initial_outputs_match_module():
    module = NnxNet(nnx.Rngs(3))
    trainer = tt.Trainer(nn.from_flax(module), "mse")
    assert not module.drop.deterministic
    module.eval()
    assert_close(trainer.predict(trainer.init(X), X), module(X))
    plain = eqx.nn.MLP(5, 3, 4, 1, key=jax.random.key(0))
    trainer = tt.Trainer(nn.from_equinox(plain), "mse")
    assert_close(trainer.predict(trainer.init(X), X), jax.vmap(plain)(X))


def test_unwrapped_module_is_rejected():
    with pytest.raises(TensortreeError, match="from_flax"):
        tt.Trainer(LinenNet(), "mse")
    with pytest.raises(TensortreeError, match="an instance"):
        nn.from_flax(LinenNet)


def fit_two_epochs(loader, **options):
    trainer = tt.Trainer(nn.mlp(3, [4]), "cross_entropy")
    return get_leaf_bytes(
        trainer.fit(trainer.init(X), loader, **(options or {"epochs": 2, "validation": loader}))[0]
    )


BATCHES = [(X[n : n + 24], Y[n : n + 24]) for n in (0, 24, 48)]


def test_pytorch_loader_matches_batch_list():
    import torch

    loader = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 24)
    assert fit_two_epochs(loader) == fit_two_epochs(BATCHES)


@pytest.mark.slow
def test_grain_loaders_match_batch_list():
    grain = pytest.importorskip("grain")
    batched, expected = (
        grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(24),
        fit_two_epochs(BATCHES),
    )
    assert fit_two_epochs(batched) == fit_two_epochs(batched.to_iter_dataset()) == expected
    assert fit_two_epochs(batched.repeat(), steps=6) == expected


def test_linen_module_with_sow_and_mask_trains_on_buckets():
    class Pooled(linen.Module):
        @linen.compact
        def __call__(self, x, mask):
            self.sow("intermediates", "size", x.size)
            self.sow("losses", "size", x.size)
            return linen.Dense(2)(
                (linen.Embed(9, 4)(x) * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
            )

    buckets = tt.data.Buckets([np.arange(1 + n % 9) for n in range(33)], np.arange(33) % 2, 8, buckets=1)
    trainer = tt.Trainer(nn.from_flax(Pooled()), "cross_entropy")
    _, (record,) = trainer.fit(trainer.init(next(iter(buckets))[0]), buckets, epochs=1, validation=buckets)
    assert "skipped" not in record and np.isfinite(record["validation"]["loss"])


def test_nnx_norm_in_evaluation_mode_keeps_statistics():
    module = NnxNet(nnx.Rngs(0))
    module.norm.eval()
    trainer = tt.Trainer(nn.from_flax(module), "cross_entropy")
    initial = trainer.init(X)
    assert get_leaf_bytes(trainer.step(initial, (X, Y))[0].model_state) == get_leaf_bytes(initial.model_state)


@pytest.mark.slow
def test_config_accepts_module_class(tmp_path):
    np.savez(tmp_path / "blobs.npz", x=X, y=Y)
    for model in [
        {"type": "flax.nnx:Linear", "in_features": 5, "out_features": 3},
        {"type": "equinox.nn:Linear", "in_features": 5, "out_features": 3},
        {"type": "flax.linen:Dense", "features": 3},
    ]:
        config = {
            "data": {"type": "npz", "path": tmp_path / "blobs.npz"},
            "model": model,
            "train": {"steps": 50},
        }
        summary = tt.run(config, tmp_path / model["type"], ["optimizer.learning_rate=0.1"])
        assert (
            summary["validation"]["accuracy"] > 0.9
            and tt.experiment.evaluate(tmp_path / model["type"]) == summary
        )


@pytest.mark.parametrize(
    ("stream", "split_stream"), [("dropout", "dropout"), ("noise", "noise"), ("dropout", "params")]
)
def test_linen_lifted_transform_splits_random_stream(stream, split_stream):
    class RowDropout(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=False, rng_collection=stream)(x)

    class VmappedDropout(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.vmap(RowDropout, split_rngs={"params": False} | {split_stream: True})()(x)

    model, x, key = nn.from_flax(VmappedDropout()), np.ones((8, 32)), jax.random.key(0)
    y, _ = model.apply(*model.init(key, x), x, key=key, train=True)
    assert len(np.unique(y, axis=0)) == 8


@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_unknown_mode_flag_never_leaves_dropout_on_in_evaluation(library, default):
    class LinenDropout(linen.Module):
        @linen.compact
        def __call__(self, x, use_dropout=default, negate=False):
            return linen.Dropout(0.5, deterministic=not use_dropout)(-x if negate else x)

    class NnxDropout(nnx.Dropout):
        def __call__(self, x, use_dropout=default):
            return super().__call__(x, deterministic=not use_dropout)

    class EquinoxDropout(eqx.nn.Dropout):
        def __call__(self, x, key, use_dropout=default):
            return super().__call__(x, key=key, inference=not use_dropout)

    model = {
        "linen": lambda: nn.from_flax(LinenDropout()),
        "nnx": lambda: nn.from_flax(NnxDropout(0.5, rngs=nnx.Rngs(0))),
        "equinox": lambda: nn.from_equinox(EquinoxDropout()),
    }[library]()
    key = jax.random.key(0)
    with contextlib.nullcontext() if default else pytest.warns(match="use_dropout controls dropout"):
        variables = model.init(key, X)
    assert_close(model.apply(*variables, X, key=key, train=False)[0], X)
    assert (model.apply(*variables, X, key=key, train=True)[0] == 0).any() == default


def test_unknown_linen_field_is_inverted_in_evaluation():
    class Net(linen.Module):
        is_noisy: bool = True

        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.5, deterministic=not self.is_noisy)(x)

    trainer = tt.Trainer(nn.from_flax(Net()), "mse")
    assert_close(trainer.predict(trainer.init(X), X), X)


def test_linen_has_dropout_stream_only_in_training():
    class Probe(linen.Module):
        def __call__(self, x):
            return self.has_rng("dropout")

    for train in (True, False):
        assert nn.from_flax(Probe()).apply({}, {}, X, key=jax.random.key(0), train=train)[0] is train


def test_equinox_ema_batch_norm_supports_bfloat16():
    model, key = nn.from_equinox(eqx.nn.BatchNorm(5, "batch", mode="ema")), jax.random.key(0)
    params, model_state = model.init(key, X)
    params, x = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (params, X))
    y, model_state = model.apply(params, model_state, x, key=key, train=True)
    assert y.dtype == jnp.bfloat16 and model_state["ema_state_index"][0].dtype == np.float32
    assert_close(y, (X - X.mean(0)) / X.std(0), 0.03)
