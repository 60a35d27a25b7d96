import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_close, get_leaf_bytes, sample_normal
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensortree as tt
from tensortree import TensortreeError, nn
from tensortree.checkpoint import tensor_files

TREE = {
    "a": {"0": sample_normal(3, 4).T, "file": sample_normal(2, 3, 4)},
    "b": sample_normal(5),
    "count": np.array([2**60 + 1]),
}


@pytest.mark.parametrize("name", ["w.safetensors", "w.safetensors.index.json", "w.npz", "W.JSON"])
def test_round_trip_is_bit_exact(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 60)
    tt.export_weights(tmp_path / name, TREE)
    assert get_leaf_bytes(tt.load_weights(tmp_path / name, like=TREE)) == get_leaf_bytes(TREE)
    assert_close(tt.load_weights(tmp_path / name), TREE, 0)
    assert len(list(tmp_path.iterdir())) == (4 if "index" in name else 1)
    bfloat16_tree = {"w": jnp.array([1.5, -3e38], jnp.bfloat16)}
    tt.export_weights(tmp_path / name, bfloat16_tree)
    assert get_leaf_bytes(tt.load_weights(tmp_path / name, like=bfloat16_tree)) == get_leaf_bytes(
        bfloat16_tree
    )


def test_import_and_export_match_pytorch(tmp_path):
    def build_torch_model():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.Flatten(), torch.nn.Linear(3, 4))

    torch_model, x, file = build_torch_model(), sample_normal(5, 3, 3, 2), tmp_path / "model.safetensors"
    safetensors.torch.save_file(torch_model.state_dict() | {"extra.mask": torch.ones(1)}, file)
    trainer = tt.Trainer(nn.Sequential(nn.Conv(3, 3, padding="valid"), nn.Flatten(), nn.Dense(4)), "mse")
    state = trainer.init(x)
    options = {
        "transpose": {"0.weight": (2, 3, 1, 0), "*.weight": (1, 0)},
        "rename": {"*.weight": "*/kernel"},
    }
    with pytest.raises(TensortreeError, match="extra/mask: missing in the template"):
        tt.load_weights(file, like=state.params, **options)
    with pytest.warns(UserWarning, match="(?s)0/kernel.*0/weight.*2/kernel"):
        tt.load_weights(file, like=state.params, partial=True)
    state = state.replace(params=tt.load_weights(tmp_path, like=state.params, drop="extra.*", **options))
    inputs = torch.tensor(x).permute(0, 3, 1, 2)
    assert_close(trainer.predict(state, x), torch_model(inputs).detach())

    axes_by_path = {"0/kernel": (3, 2, 0, 1), "2/kernel": (1, 0)}
    tt.export_weights(file, state.params, transpose=axes_by_path, rename={"*/kernel": "*.weight"})
    reloaded_model = build_torch_model()
    reloaded_model.load_state_dict(safetensors.torch.load_file(file))
    assert torch.equal(reloaded_model(inputs), torch_model(inputs))


def test_json_supports_both_size_key_pairs_and_other_values(tmp_path):
    model = {"W": {"n": 2, "d": 6, "w": {str(index): index / 10 for index in sorted(range(12), key=str)}}}
    other_values = {"letters": ["a", "é"], "size": 5, "rate": 0.1, "none": None, "a.b": {}}
    content = {"model": model, "layers": [{"rows": 2, "cols": 1, "w": [1, 2]}], **other_values}
    (tmp_path / "in.json").write_text(json.dumps(content))
    tree = tt.load_weights(tmp_path / "in.json")
    assert np.array_equal(tree["model"]["W"], np.arange(12).reshape(2, 6) / 10)
    assert (
        tree["layers"][0].tolist() == [[1], [2]] and {key: tree[key] for key in other_values} == other_values
    )
    tt.export_weights(tmp_path / "out.json", tree)
    written = json.loads((tmp_path / "out.json").read_text())
    assert written["layers"] == [{"rows": 2, "cols": 1, "n": 2, "d": 1, "w": [1, 2]}]
    assert list(written) == list(content) and {key: written[key] for key in other_values} == other_values


@given(
    arrays.arrays(
        st.sampled_from(["f4", "f8"]),
        arrays.array_shapes(min_side=0),
        elements={"allow_nan": False, "allow_infinity": False},
    )
)
def test_json_round_trip_preserves_precision(tmp_path_factory, array):
    file = tmp_path_factory.mktemp("weights") / "w.json"
    tt.export_weights(file, {"w": array})
    assert get_leaf_bytes(tt.load_weights(file)) == get_leaf_bytes({"w": array.astype("f8")})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.json", '{"m": [{"n": 2, "d": 2, "w": [1, 2, 3]}]}', "m/0: 2 x 2 needs 4 values, found 3"),
        ("w.json", '{"m": {"n": 1, "d": 2, "w": [1, null]}}', "m: value 1 is null"),
        ("w.json", '{"m": {"n": 1, "d": 2, "w": {"0": 1, "2": 1}}}', "value 1"),
        ("w.json", '{"m": {"n": 1, "d": 2, "rows": 2, "cols": 1, "w": [1, 2]}}', "one number of rows"),
        ("w.json", '{"m": 1, "m": 2}', "twice"),
        ("w.json", "[" * 500 + "]" * 500, "100 levels"),
        ("w.json", "{", "JSON"),
        ("w.safetensors", "nonsense", "cannot be read as safetensors"),
        (
            "w.safetensors.index.json",
            '{"weight_map": {"a": "../w.safetensors"}}',
            "files in the same directory",
        ),
        ("w.safetensors.index.json", '{"weight_map": {"a": "1.safetensors"}}', "1.safetensors: .* missing"),
        ("w.pt", "", "pickle"),
    ],
    ids=lambda value: value[:20],
)
def test_load_weights_names_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(TensortreeError, match=f"{name}: .*{message}"):
        tt.load_weights(tmp_path / name)


def test_failed_export_preserves_existing_file(tmp_path):
    file = tmp_path / "w.json"
    tt.export_weights(file, TREE)
    for tree, options, message in [
        ({"w": np.array([np.nan])}, {}, "w: JSON holds only"),
        (TREE, {"drop": "c"}, "matches no leaf"),
        (TREE, {"rename": {"b": "count"}}, "would both be renamed"),
        (TREE, {"transpose": "b"}, "b: cannot transpose"),
    ]:
        with pytest.raises(TensortreeError, match=message):
            tt.export_weights(file, tree, **options)
    assert list(tmp_path.iterdir()) == [file] and get_leaf_bytes(
        tt.load_weights(file, like=TREE)
    ) == get_leaf_bytes(TREE)
    np.savez(tmp_path / "pickled.npz", w=np.array([{}]))
    with pytest.raises(TensortreeError, match="pickle"):
        tt.load_weights(tmp_path / "pickled.npz")


def test_model_directory_loads_latest_export(tmp_path):
    single_file, index_file = tmp_path / "model.safetensors", tmp_path / "model.safetensors.index.json"
    tt.export_weights(index_file, {"w": np.array(1)})
    tt.export_weights(single_file, {"w": np.array(2)})
    assert tt.load_weights(tmp_path) == {"w": 2}
    with pytest.warns(UserWarning, match="renamed to model.safetensors.*bak"):
        tt.export_weights(index_file, {"w": np.array(3)})
    assert tt.load_weights(tmp_path) == {"w": 3}
    assert safetensors.torch.load_file(next(tmp_path.glob("*.bak"))) == {"w": 2}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_load_weights_restores_tied_tensors(tmp_path, is_sharded):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 3, bias=False) for name in ("embedding", "head")})
    model["head"].weight = model["embedding"].weight
    weight = model["head"].weight.detach().numpy()
    if is_sharded:
        safetensors.torch.save_file({"embedding.weight": model["head"].weight}, tmp_path / "1.safetensors")
        index = {
            "metadata": {"total_size": 24, "head.weight": "embedding.weight"},
            "weight_map": {"embedding.weight": "1.safetensors"},
        }
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")

    loaded = tt.load_weights(tmp_path, transpose="head.*")
    assert_close(loaded, {"embedding": {"weight": weight}, "head": {"weight": weight.T}}, 0)
    assert type(loaded["head"]["weight"]) is np.ndarray
    assert not np.shares_memory(loaded["head"]["weight"], loaded["embedding"]["weight"])
    assert_close(tt.load_weights(tmp_path, like=model.state_dict())["head.weight"], weight, 0)
    for name, rename in [("embedding", {}), ("head", {"embedding.*": "head.*"})]:
        like = {name: {"weight": np.zeros_like(weight)}}
        assert_close(tt.load_weights(tmp_path, like=like, rename=rename), {name: {"weight": weight}}, 0)


@pytest.mark.parametrize(
    "dtype_name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
)
def test_narrow_pytorch_dtypes_round_trip(tmp_path, dtype_name):
    values = np.float32([[0.5, 2, 4], [1, 8, 0.25]])
    tensor = torch.tensor(values.T.copy(), requires_grad=True).to(getattr(torch, dtype_name)).T
    tensors = {"step": torch.tensor(3), "w": tensor}
    expected = get_leaf_bytes({"step": np.array(3), "w": values.astype(jnp.dtype(dtype_name))})
    for background in (False, True):
        tt.save(tmp_path / "c", tensors, background=background)
        assert get_leaf_bytes(tt.load(tmp_path / "c", like=tensors)) == expected
    for name in ["w.safetensors", "w.safetensors.index.json", "w.npz", "w.json"]:
        tt.export_weights(tmp_path / name, tensors)
        loaded = tt.load_weights(tmp_path / name, like={"w": np.zeros_like(values)}, drop="step")
        assert get_leaf_bytes(loaded) == get_leaf_bytes({"w": values})
    loaded = tt.load_weights(tmp_path / "w.safetensors")
    assert get_leaf_bytes(loaded) == expected and loaded["w"].flags.writeable
    assert safetensors.torch.load_file(tmp_path / "w.safetensors")["w"].float().tolist() == values.tolist()


def test_export_weights_names_sparse_tensor(tmp_path):
    with pytest.raises(TensortreeError, match="a/w: cannot convert"):
        tt.export_weights(tmp_path / "w.npz", {"a": {"w": torch.eye(2).to_sparse()}})
