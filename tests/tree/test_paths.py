from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensortree import TensortreeError, tree


class Pair(NamedTuple):
    left: object
    right: object


def test_flatten_formats_paths_for_every_container():
    nested = {"a": [1, (2, None)], "b": Pair(3, {7: 4})}
    assert tree.flatten(nested) == {"a/0": 1, "a/1/0": 2, "a/1/1": None, "b/left": 3, "b/right/7": 4}
    assert tree.unflatten(dict(reversed(tree.flatten(nested).items())), like=nested) == nested


@given(
    st.recursive(
        st.integers() | st.none(),
        lambda inner: st.dictionaries(st.text("ab.é1", min_size=1), inner, min_size=1),
    )
)
def test_unflatten_inverts_flatten(nested):
    assert tree.unflatten(tree.flatten(nested)) == nested


def test_conflicting_paths_are_rejected():
    with pytest.raises(TensortreeError, match="two leaves have the path 'a/b'"):
        tree.flatten({"a/b": 1, "a": {"b": 2}})
    for flat in [{"a": 1, "a/b": 2}, {"a/b": 2, "a": None}]:
        with pytest.raises(TensortreeError, match="'a' is a leaf"):
            tree.unflatten(flat)


def test_select_matches_slashes_and_suggests_paths():
    params = {"body": {"0": {"kernel": 1, "bias": 2}}, "head": {"kernel": 3}}
    assert tree.select(params, "*kernel") == {
        "body": {"0": {"kernel": 1, "bias": None}},
        "head": {"kernel": 3},
    }
    with pytest.raises(TensortreeError, match="Did you mean 'head/kernel'"):
        tree.select(params, "haed/kernel")


def test_axpy_lists_every_mismatch():
    with pytest.raises(TensortreeError) as error_info:
        tree.axpy(
            {"a": np.ones(2), "b": np.ones(3), "n": None}, 1, {"a": np.ones(1), "c": np.ones(3), "n": 1.0}
        )
    assert str(error_info.value).splitlines()[1:] == [
        "  a: float64[2] in y, float64[1] in x",
        "  b: float64[3] is only in y",
        "  c: float64[3] is only in x",
        "  n: None in y, float64[] in x",
    ]


def test_pair_aligns_leaves_by_path():
    list_tree = [np.float32(index) for index in range(12)]
    dict_tree = {str(index): leaf for index, leaf in enumerate(list_tree)}  # flattens as 0, 1, 10, 11, 2, ...
    assert tree.axpy(list_tree, -1, dict_tree) == [0] * 12
    assert tree.pair({"a": {"b": 1, "c": 2}, "d": 3}, {"a": None, "d": 4}) == {
        "a": {"b": None, "c": None},
        "d": 4,
    }
