"""The JSON of fitted preprocessing is a stored format: these keys and values must not change."""

import json

import numpy as np
import pytest
from helpers import assert_close
from PIL import Image

from tensortree import TensortreeError, data

TABLE_CSV = """\
id;size;member;day;city;constant;label;price
1;0,5;yes;13/01/1970;Oslo;7;a;1,5
2;4,5;no;14/01/1970;Rome;7;A;5,5
3;;yes;13/01/1970;;7;a;1,5
4;;no;14/01/1970;OSLO;7;A;5,5
"""
TABLE_JSON = """{
  "target": {"name": "label", "kind": "category", "labels": ["A", "a"], "mean": 0.0, "deviation": 1.0,
             "is_exact": true},
  "columns": [
    {"name": "city", "kind": "category", "values": ["", "oslo", "rome"]},
    {"name": "day", "kind": "date", "median": 1080000.0, "mean": 1080000.0, "deviation": 43200.0,
     "low": 1036800.0, "high": 1123200.0, "flags_blanks": false, "cycles": []},
    {"name": "member", "kind": "boolean", "median": 0.5, "mean": 0.5, "deviation": 0.5,
     "low": 0.0, "high": 1.0, "flags_blanks": false, "cycles": []},
    {"name": "size", "kind": "number", "median": 2.5, "mean": 2.5, "deviation": 2.0,
     "low": 0.5, "high": 4.5, "flags_blanks": true, "cycles": []}
  ],
  "left_out": {"constant": "it is the same in every training row",
               "id": "it looks like an identifier or free text"},
  "habits": ["day_first", "decimal , between semicolons"]
}"""
# Every number is distinct, so that swapped keys change the result. `is_exact` is optional.
REGRESSION_JSON = """{
  "target": {"name": "y", "kind": "number", "labels": null, "mean": 10.0, "deviation": 4.0},
  "columns": [
    {"name": "x", "kind": "number", "median": 3.0, "mean": 5.0, "deviation": 2.0,
     "low": 1.0, "high": 9.0, "flags_blanks": true, "cycles": [12.0]}
  ],
  "left_out": {},
  "habits": ["decimal , between semicolons"]
}"""
IMAGE_JSON = '{"labels": ["cat", "dog"], "shape": [2, 3, 1]}'


@pytest.fixture
def table_file(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE_CSV)
    return tmp_path / "table.csv"


@pytest.fixture
def image_directory(tmp_path):
    for label in ("cat", "dog"):
        (tmp_path / label).mkdir()
        Image.new("L", (3, 2)).save(tmp_path / label / "0.png")
    return tmp_path


def assert_json_equal(actual, expected_text):
    """Compare the serialized text, which includes the key order and the number types."""
    assert json.dumps(actual) == json.dumps(json.loads(expected_text))


def test_table_writes_and_reads_pinned_json(table_file):
    dataset = data.table(table_file, "label", drop="price", validation=0, exact_labels=True)
    with_formats = json.loads(TABLE_JSON) | {"formats": {"day": {"last_year": 2019}}}
    assert_json_equal(dataset.fitted, json.dumps(with_formats))
    reloaded = data.table(table_file, "label", validation=0, fitted=json.loads(TABLE_JSON))
    assert_json_equal(reloaded.fitted, TABLE_JSON)
    assert_close(reloaded.train, dataset.train, 0)


def test_table_writes_pinned_json_for_regression_target(table_file):
    assert_json_equal(
        data.table(table_file, "price", drop="label", validation=0).fitted["target"],
        '{"name": "price", "kind": "number", "labels": null, "mean": 3.5, "deviation": 2.0, '
        '"is_exact": false}',
    )


def test_table_applies_each_stored_value(tmp_path):
    (tmp_path / "table.csv").write_text("x;y\n6,000;18\n;6\n")  # only the stored format resolves 6,000
    fitted = json.loads(REGRESSION_JSON)
    dataset = data.table(tmp_path / "table.csv", "y", validation=0, fitted=fitted)
    # The features are (x - mean) / deviation, sin and cos of 2πx / 12, and the missing-value indicator.
    assert_close(dataset.train[0]["numbers"], np.array([[0.5, 0, -1, 0], [-1, 1, 0, 1]]))
    assert dataset.train[1].tolist() == [2, -1] and dataset.columns["x"] == "number, 1 to 9"
    assert dataset.fitted == fitted | {"target": fitted["target"] | {"is_exact": False}}


def build_fitted(kind, **entries):
    """Return preprocessing that passes the column x through unscaled."""
    fitted = json.loads(REGRESSION_JSON) | {"habits": [], **entries}
    fitted["columns"][0] |= {"kind": kind, "mean": 0.0, "deviation": 1.0, "low": -1e10, "high": 1e10}
    return fitted


@pytest.mark.parametrize(
    ("kind", "cells", "column_format", "expected"),
    [
        ("date", ["1970-01-01T02:00:00+02:00", "13/01/45"], None, [7200, 2367878400]),
        ("date", ["1970-01-01T02:00:00+02:00", "13/01/45"], {"last_year": 2010}, [0, -787881600]),
        ("date", ["03:10", "04:00"], None, [-2208977400, -2208974400]),
        ("number", ["$5", "€6", "7%"], None, [5, 6, 7]),
        ("number", ["5 kg", "6"], {"unit": "kg"}, [5, 6]),
        ("number", [str(2**64 + 1), str(2**64 - 2)], {"origin": 2**64}, [1, -2]),
        ("duration", ["3:10", "1:00:00"], {"leading_unit": 60}, [190, 3600]),
    ],
)
def test_table_applies_stored_column_format(tmp_path, kind, cells, column_format, expected):
    (tmp_path / "table.csv").write_text("\n".join(["x", *cells]))
    fitted = build_fitted(kind, **({"formats": {"x": column_format}} if column_format else {}))
    features = data.table(tmp_path / "table.csv", None, fitted=fitted).train[0]["numbers"]
    np.testing.assert_allclose(features[:, 0], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"habits"', '"renamed"', "habits: Field required"),
        ('"deviation": 1.0', '"renamed": 1.0', "target: deviation: Field required"),
        ('"median": 2.5', '"median": "text"', "columns.3: median: .*valid number.*found 'text'"),
        ('"kind": "boolean"', '"kind": "unknown"', "columns.2: kind: .*found 'unknown'"),
        ('["", "oslo", "rome"]', "[1]", "columns.0: values.0: .*valid string"),
        ('"columns": [', '"columns": [null,', "columns.0: .*valid dictionary"),
    ],
)
def test_table_rejects_corrupt_json(table_file, original, replacement, message):
    with pytest.raises(TensortreeError, match=f"saved preprocessing .* is corrupt.*{message}"):
        data.table(table_file, "label", fitted=json.loads(TABLE_JSON.replace(original, replacement)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "price"}, "target='price', but it has target='label'"),
        ({"target": "label", "task": "regression"}, "but it has task='classification'"),
        ({"target": "label", "drop": "CITY"}, r"drop lists its inputs \['city'\]"),
    ],
)
def test_table_rejects_options_that_contradict_fitted(table_file, options, message):
    with pytest.raises(TensortreeError, match=message):
        data.table(table_file, fitted=json.loads(TABLE_JSON), **options)


def test_images_writes_and_reads_pinned_json(image_directory):
    assert_json_equal(data.images(image_directory, validation=0).fitted, IMAGE_JSON)
    fitted = {"labels": ["bird", "cat", "dog"], "shape": [5, 4, 3]}
    dataset = data.images(image_directory, validation=0, fitted=fitted)
    assert dataset.train[0].shape == (2, 5, 4, 3) and dataset.train[1].tolist() == [1, 2]
    assert dataset.fitted == fitted


@pytest.mark.parametrize(
    ("content", "message"),
    [(IMAGE_JSON.replace("1]", "2]"), "shape.2: .*1 or 3"), (TABLE_JSON, "labels: Field required")],
    ids=["invalid channels", "table preprocessing"],
)
def test_images_rejects_corrupt_json(image_directory, content, message):
    with pytest.raises(TensortreeError, match=f"saved preprocessing .* is corrupt.*{message}"):
        data.images(image_directory, fitted=json.loads(content))
