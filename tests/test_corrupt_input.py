"""For arbitrary file contents, each reader returns a result or raises an error that names the file."""

import contextlib
import gzip
import io
import json

import jax
import numpy as np
import pytest
from helpers import ROOT, encode_idx, get_leaf_bytes, write_idx_directory
from hypothesis import given, settings
from hypothesis import strategies as st

import tensortree as tt
from tensortree.checkpoint import manifest
from tensortree.experiment.config.config import load_config
from tensortree.experiment.config.document import Document, flatten_config

FUZZ_SETTINGS = settings(max_examples=200)
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
FRAGMENTS = st.sampled_from(
    [*(bytes([byte]) for byte in b":-[]{},&*!?|>'\"#\n\t 0e."), b"<<: ", b"!!int ", b"null", b"%YAML 1.1\n"]
)
ARBITRARY_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(["dense", "../x", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "array", "dict", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def mutate_bytes(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(content) + 1)))
        content = (
            content[:start]
            + draw(FRAGMENTS | st.binary(max_size=3))
            + content[start + draw(st.sampled_from([0, 1, 1, 4, 9999])) :]
        )
    return content


def replace_random_subtree(draw, value):
    """Return a copy of `value` in which a random subtree is replaced with an arbitrary value."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(ARBITRARY_VALUES)
    key, value = (
        draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
        value.copy(),
    )
    value[key] = replace_random_subtree(draw, value[key])
    return value


@contextlib.contextmanager
def allow_error_at(location):
    try:
        yield
    except tt.TensortreeError as error:
        assert str(location) in str(error)


@FUZZ_SETTINGS
@given(st.sampled_from(CONFIGS).flatmap(lambda file: mutate_bytes(file.read_bytes().partition(b"\n")[2])))
def test_mutated_config_text_loads_or_raises_located_error(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    with allow_error_at("c.yaml"):
        assert load_config(tmp_path / "c.yaml").to_json()["train"]["batch_size"] > 0


@FUZZ_SETTINGS
@given(
    st.sampled_from(
        [load_config(file).to_json() for file in CONFIGS] + [Document(file).values for file in CONFIGS]
    ),
    st.data(),
)
@pytest.mark.slow
def test_invalid_config_values_load_or_raise_located_error(values, data):
    name = data.draw(st.sampled_from(list(values)))
    with allow_error_at("config"):
        assert (
            load_config(values | {name: replace_random_subtree(data.draw, values[name])}).to_json()["train"][
                "batch_size"
            ]
            > 0
        )


CONFIG_KEYS = [
    *flatten_config(load_config(ROOT / "configs/digits.yaml").to_json()),
    *("", "data", "model", "optimizer", "train", "checkpoint", "init.path", "code.0", "train.callbacks.0"),
]
OVERRIDE_VALUES = ARBITRARY_VALUES | st.sampled_from(
    [
        *(
            ":",
            "a:",
            ":a",
            ".:a",
            "a.:b",
            "a:b:c",
            "math:pi",
            "builtins:dict",
            "optax:",
            "optax:scale",
            "optax:adam",
        ),
        *(
            "optax.contrib:absent",
            "~absent_user/x",
            "x" * 300,
            "x" * 300 + ":y",
            "\ud800",
            "roc_auc",
            "top_0_accuracy",
        ),
    ]
)


@FUZZ_SETTINGS
@given(st.sampled_from(CONFIG_KEYS), OVERRIDE_VALUES, st.booleans())
def test_arbitrary_override_loads_or_raises_tensortree_error(key, value, is_list):
    with contextlib.suppress(tt.TensortreeError):
        config = load_config(ROOT / "configs/digits.yaml", {key: [value] if is_list else value})
        assert config.to_json()["train"]["batch_size"] > 0


@FUZZ_SETTINGS
@given(st.data())
def test_mutated_manifest_loads_or_raises_located_error(tmp_path, data):
    tree, directory = {"a": [np.arange(3), 1.5], "b": (jax.random.key(0),)}, tmp_path / "c"
    if not directory.exists():
        tt.save(directory, tree)
    file = directory / "manifest.json"
    original_bytes = file.read_bytes()
    try:
        file.write_bytes(data.draw(mutate_bytes(original_bytes)))
        with allow_error_at(file):
            assert get_leaf_bytes(tt.load(directory)) == get_leaf_bytes(tree)
        # This manifest has invalid contents but a valid checksum, as another program could write.
        contents = {name: json.loads(original_bytes)[name] for name in ("metadata", "tree", "files")}
        name = data.draw(st.sampled_from(["tree", "files"]))
        file.write_bytes(
            manifest.encode_manifest(contents | {name: replace_random_subtree(data.draw, contents[name])})
        )
        with allow_error_at(directory):
            tt.load(directory, like=data.draw(st.sampled_from([None, tree])))
    finally:
        file.write_bytes(original_bytes)


@FUZZ_SETTINGS
@given(
    st.sampled_from([bytes, gzip.compress]).flatmap(
        lambda compress: mutate_bytes(compress(encode_idx(np.arange(24).reshape(6, 2, 2))))
    )
)
def test_mutated_idx_file_loads_or_raises_located_error(tmp_path, content):
    write_idx_directory(tmp_path, size=6, side=4)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with allow_error_at("train-images"):
        assert len(tt.data.idx(tmp_path, validation=0).train[0]) == 6


def create_npz_bytes():
    np.savez(stream := io.BytesIO(), x=np.ones((4, 2)), y=np.arange(4) % 2)
    return stream.getvalue()


@FUZZ_SETTINGS
@given(mutate_bytes(create_npz_bytes()))
def test_mutated_npz_file_loads_or_raises_located_error(tmp_path, content):
    (tmp_path / "d.npz").write_bytes(content)
    with allow_error_at("d.npz"):
        assert tt.data.npz(tmp_path / "d.npz", validation=0).train[1].tolist() == [0, 1, 0, 1]
