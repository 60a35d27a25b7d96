import json
import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import get_leaf_bytes, sample_normal
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensortree as tt
from tensortree import TensortreeError
from tensortree.checkpoint import manifest, writing


class Moments(NamedTuple):
    mean: object
    count: object


def make_edge_case_tree():
    matrix = sample_normal(4, 6)
    return {
        "layouts": [
            matrix.T,
            matrix[::2, ::-3],
            np.asfortranarray(matrix),
            np.broadcast_to(matrix[0], (3, 6)),
        ],
        "sizes": (np.array(1.5), np.float32(2), np.zeros((0, 3)), jnp.zeros((2, 0), jnp.bfloat16)),
        "dtypes": [
            np.array([True, False]),
            np.array([2**62 + 1]),
            np.array([0.1]),
            np.array([1 + 2j]),
            *(
                jnp.asarray(matrix, dtype)
                for dtype in [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.int4]
            ),
        ],
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))],
        "plain": [1, 2**70, -0.0, float("nan"), True, "text", None],
        "empty": [{}, [], ()],
        "names": {
            "a/b": np.ones(1),
            "a.b": np.ones(2),
            "слой": np.ones(3),
            "": np.ones(4),
            "../up": np.ones(5),
        },
        "numbered": {2: np.ones(1), 10: np.zeros(1)},
        "__metadata__": np.ones(2),
    }


@pytest.mark.parametrize("with_template", [False, True])
def test_round_trip_preserves_edge_case_leaves(tmp_path, with_template):
    tt.save(tmp_path / "c", make_edge_case_tree())
    loaded = tt.load(tmp_path / "c", like=make_edge_case_tree() if with_template else None)
    assert get_leaf_bytes(loaded) == get_leaf_bytes(make_edge_case_tree())
    assert jax.tree.structure(loaded) == jax.tree.structure(make_edge_case_tree())


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | arrays.arrays(
        arrays.boolean_dtypes()
        | arrays.integer_dtypes(endianness="=")
        | arrays.floating_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, min_side=0),
    ).map(np.transpose)
)
KEYS = st.text(st.characters(exclude_characters="/", codec="utf-8"))
TREES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)
)


@given(TREES)
def test_round_trip_preserves_generated_trees(tmp_path, tree):
    tt.save(tmp_path / "c", tree)
    for loaded in [tt.load(tmp_path / "c"), tt.load(tmp_path / "c", like=tree)]:
        assert get_leaf_bytes(loaded) == get_leaf_bytes(tree) and jax.tree.structure(
            loaded
        ) == jax.tree.structure(tree)


def test_round_trip_preserves_big_endian_values(tmp_path):
    tt.save(tmp_path / "c", np.array([1, 2], ">i4"))
    assert tt.load(tmp_path / "c").tolist() == [1, 2]


def test_load_uses_template_containers_and_placement(tmp_path):
    tree = OrderedDict(z=Moments(jnp.ones(2), np.int64(2**40)), a=1)
    tt.save(tmp_path / "c", tree)
    assert tt.load(tmp_path / "c")["z"].keys() == {"mean", "count"}
    loaded = tt.load(tmp_path / "c", like=tree)["z"]
    assert isinstance(loaded.mean, jax.Array) and loaded.count == 2**40
    assert tt.load(tmp_path / "c", select="z/mean", like=jax.ShapeDtypeStruct((2,), "float32")).tolist() == [
        1,
        1,
    ]


def test_load_lists_every_mismatched_path(tmp_path):
    tt.save(tmp_path / "c", {"a": np.ones(2), "b": np.ones(2), "c": np.ones(2)})
    with pytest.raises(TensortreeError) as error_info:
        tt.load(tmp_path / "c", like={"a": np.ones(3), "b": np.ones(2, "f4"), "d": np.ones(2)})
    assert [line.split(":")[0].strip() for line in str(error_info.value).splitlines()[1:]] == [
        "a",
        "b",
        "c",
        "d",
    ]


def test_select_reads_only_its_subtree(tmp_path):
    tt.save(tmp_path / "c", {"moments": np.full(99, 7, "u1"), "params": {"w": np.ones(3)}})
    (file,) = (tmp_path / "c").glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(bytes([7] * 99), bytes(99)))
    assert tt.load(tmp_path / "c", select="params")["w"].tolist() == [1, 1, 1]
    with pytest.raises(TensortreeError, match=f"{file.name} is corrupt"):
        tt.load(tmp_path / "c")
    with pytest.raises(TensortreeError, match="Did you mean 'params'"):
        tt.load(tmp_path / "c", select="parms")


def test_safetensors_reads_tensor_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30)
    tree = {"a": {"w": sample_normal(2, 3).T}, "b": sample_normal(5)}
    tt.save(tmp_path / "c", tree)
    files = list((tmp_path / "c").glob("*.safetensors"))
    assert len(files) == 2 and files[0].stat().st_mode == (tmp_path / "c/manifest.json").stat().st_mode
    assert get_leaf_bytes(
        {name: value for file in files for name, value in safetensors.numpy.load_file(file).items()}
    ) == get_leaf_bytes(tree)


@pytest.mark.parametrize("has_previous", [False, True])
def test_save_is_atomic_when_any_fsync_fails(tmp_path, monkeypatch, has_previous):
    old, new = {"w": np.zeros(3)}, {"w": np.ones(3)}
    real_fsync, loaded_sums = os.fsync, set()
    for successful_call_count in range(7):
        directory, calls = tmp_path / str(successful_call_count), iter(range(successful_call_count))
        if has_previous:
            tt.save(directory, old)

        def inject_fsync_error(descriptor, calls=calls):
            if next(calls, None) is None:
                raise OSError("No space left on device")
            real_fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", inject_fsync_error)
            try:
                tt.save(directory, new)
            except OSError:
                loaded_sums.add(tt.load(directory)["w"].sum() if directory.exists() else None)
        tt.save(directory, new)
        assert len(list(directory.iterdir())) == 2
    assert loaded_sums == {0 if has_previous else None, 3}


def test_save_rejects_existing_non_checkpoint_path(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for path in [tmp_path, tmp_path / "manifest.json"]:
        with pytest.raises(TensortreeError, match="is not a checkpoint"):
            tt.save(path, {"w": 1})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("leaf", [len, np.array(["a"]), np.array([{}]), Path()])
def test_save_rejects_unsupported_leaf_by_path(tmp_path, leaf):
    with pytest.raises(TensortreeError, match="a/b: cannot save"):
        tt.save(tmp_path / "c", {"a": {"b": leaf}})
    assert not list(tmp_path.iterdir())


def rewrite_manifest(directory, transform):
    contents = json.loads((directory / "manifest.json").read_text())
    del contents["crc32"]
    (directory / "manifest.json").write_bytes(manifest.encode_manifest(transform(contents)))


def test_load_rejects_newer_format_version(tmp_path):
    tt.save(tmp_path, np.ones(1))
    rewrite_manifest(tmp_path, lambda contents: contents | {"version": 2})
    with pytest.raises(TensortreeError, match=r"format version 2.*Upgrade"):
        tt.load(tmp_path)


def test_load_rejects_tensor_file_outside_directory(tmp_path):
    for name in "ab":
        tt.save(tmp_path / name, np.ones(1))
    rewrite_manifest(
        tmp_path / "a",
        lambda old: old | {"files": {f"../b/{name}": value for name, value in old["files"].items()}},
    )
    with pytest.raises(TensortreeError, match="not a tensor file in the checkpoint directory"):
        tt.load(tmp_path / "a")


def test_background_save_writes_snapshot(tmp_path):
    tree = make_edge_case_tree() | {"host": np.zeros(2**20), "device": jnp.zeros(2**20)}
    expected = get_leaf_bytes(tree)
    pending = tt.save(tmp_path / "c", tree, background=True)
    tree["host"] += 1
    tree["device"].delete()
    pending.wait()
    assert get_leaf_bytes(tt.load(tmp_path / "c")) == expected


def test_wait_raises_background_save_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TensortreeError, match="is not a checkpoint"):
        tt.save(tmp_path / "file", 1, background=True).wait()


@pytest.mark.slow
def test_unawaited_background_save_error_is_printed(tmp_path):
    (tmp_path / "file").touch()
    for assignment in ["", "pending_save = "]:
        code = f"import tensortree as tt; {assignment}tt.save('file', 1, background=True)"
        assert (
            "is not a checkpoint"
            in subprocess.run(
                [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
            ).stderr
        )


def test_partial_load_warns_about_skipped_leaves(tmp_path):
    tt.save(tmp_path, {"body": np.ones(2), "head": np.ones(2), "old": 1})
    with pytest.warns(UserWarning, match=r"(?s)head: float64\[3\].*new: .*old: missing in the template"):
        loaded = tt.load(tmp_path, like={"body": np.zeros(2), "head": np.zeros(3), "new": 0}, partial=True)
    assert get_leaf_bytes(loaded) == get_leaf_bytes({"body": np.ones(2), "head": np.zeros(3), "new": 0})
    with pytest.raises(TensortreeError, match="does not match"):
        tt.load(tmp_path, like={"other": 0}, partial=True)


def test_load_rejects_oversized_header_length(tmp_path):
    tt.save(tmp_path, np.ones(1))
    (tmp_path / "tensors-0.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(TensortreeError, match="exceeds the file size"):
        tt.load(tmp_path)


@pytest.mark.slow
def test_background_save_completes_before_process_exit(tmp_path):
    code = "import numpy, tensortree; tensortree.save('c', [numpy.ones(2**22)] * 4, background=True)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert sum(leaf.sum() for leaf in tt.load(tmp_path / "c")) == 2**24


@pytest.mark.parametrize("background", [False, True])
def test_round_trip_needs_no_cpu_backend(tmp_path, monkeypatch, background):
    sharding = jax.NamedSharding(jax.make_mesh((len(jax.devices()),), ("rows",)), jax.P("rows"))
    sharded = jax.device_put(np.arange(8 * len(jax.devices()), dtype="f4"), sharding)
    get_local_devices = jax.local_devices

    def get_accelerators(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return get_local_devices()

    monkeypatch.setattr(jax, "local_devices", get_accelerators)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for tree in [{"key": jax.random.key(1), "w": jnp.arange(3.0)}, {"w": sharded}]:
        tt.save(tmp_path, tree, background=background)
        assert get_leaf_bytes(tt.load(tmp_path, like=tree)) == get_leaf_bytes(tree)
        assert get_leaf_bytes(tt.tree.to_host(tree)) == get_leaf_bytes(tree)
