import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensortree import TensortreeError, data


def decode_tokens(dataset, ids):
    return "".join(dataset.vocabulary[index] for index in np.ravel(ids))


@given(st.text("ab é\n😀", min_size=10), st.integers(1, 9))
def test_text_uses_each_character_after_first_as_target_once(tmp_path, content, context):
    content = f"xy{content}"
    (tmp_path / "t.txt").write_text(content, encoding="utf-8")
    dataset = data.text(tmp_path / "t.txt", context)
    (x, y, mask), (validation_x, validation_y, validation_mask) = dataset.train, dataset.validation
    assert decode_tokens(dataset, [*y[mask], *validation_y[validation_mask]]) == content[1:]
    assert decode_tokens(dataset, [*x[mask], *validation_x[validation_mask]]) == content[:-1]
    assert validation_mask.sum() == round(0.1 * len(content))


def test_overlapping_windows_exclude_validation_split(tmp_path):
    (tmp_path / "t.txt").write_text("abcdefghij")
    dataset = data.text(tmp_path / "t.txt", context=3, validation=0.3, stride=1)
    assert [decode_tokens(dataset, row) for row in dataset.train[1]] == ["bcd", "cde", "def", "efg"]


def test_text_normalizes_encoding_line_endings_and_unicode_form(tmp_path):
    content = "café au lait\n" * 3
    for name, encoded in [
        ("a", content.encode()),
        ("b", content.replace("\n", "\r\n").encode("utf-8-sig")),
        ("c", content.encode("cp1252")),
        ("d", unicodedata.normalize("NFD", content).encode()),
    ]:
        (tmp_path / name).write_bytes(encoded)
    expected = data.text(tmp_path / "a")
    for actual in [
        data.text(tmp_path / "b"),
        data.text(tmp_path / "d"),
        data.text(tmp_path / "c", encoding="cp1252"),
    ]:
        assert actual.vocabulary == expected.vocabulary and (actual.train[0] == expected.train[0]).all()
    with pytest.raises(TensortreeError, match="option encoding"):
        data.text(tmp_path / "c")
    with pytest.raises(TensortreeError, match="line 1 has the character 'é'"):
        data.text(tmp_path / "a", vocabulary="caf")


def test_text_rejects_unreadable_input(tmp_path):
    with pytest.raises(TensortreeError, match="cannot read"):
        data.text(tmp_path)
    (tmp_path / "t.txt").write_text("abc" * 9, encoding="utf-16-le")
    with pytest.raises(TensortreeError, match=r"NUL character.*utf-16-le"):
        data.text(tmp_path / "t.txt")
    assert data.text(tmp_path / "t.txt", encoding="utf-16-le").vocabulary == "abc"


def test_text_drops_byte_order_mark_unless_in_vocabulary(tmp_path):
    (tmp_path / "t.txt").write_text("abc" * 9, encoding="utf-8-sig")
    assert data.text(tmp_path / "t.txt", encoding="utf-8").vocabulary == "abc"
    assert data.text(tmp_path / "t.txt", encoding="utf-8", vocabulary="abc\ufeff").train[0][0, 0] == 3


def test_text_rejects_context_above_limit(tmp_path):
    with pytest.raises(TensortreeError, match="context must be at most"):
        data.text(tmp_path / "t.txt", context=10**13)
