"""Every file format gives the same table, and a corrupt file gives only `TensortreeError`."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import sys
import warnings

import duckdb
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tensortree import TensortreeError, data
from tensortree.data.tables.records import split_records

FRAME = pd.DataFrame(
    {
        "size": [1.125, 2.5, None, 4.25, -5.5, 6.75],
        "city": ["Oslo", 'The "Hague"', "Zürich, CH", None, "Oslo", "New York"],
        "day": pd.date_range("2024-01-13", periods=6, freq="40D"),
        "label": ["p", "q"] * 3,
    }
)


def write_parquet(frame, file):
    duckdb.from_df(frame.astype({"city": object, "label": object})).write_parquet(str(file))


def write_parquet_parts(frame, directory):
    directory.mkdir()
    (directory / "_SUCCESS").touch()
    write_parquet(frame[:2], directory / "part-9.parquet")
    write_parquet(frame[2:][frame.columns[::-1]], directory / "part-10.parquet")


def write_r_table(frame, file, separator):
    def format_cell(cell):
        if pd.isna(cell):
            return "NA"
        return str(cell) if isinstance(cell, float) else '"' + str(cell).replace('"', '\\"') + '"'

    rows = [frame.columns, *([str(index), *row] for index, row in enumerate(frame.to_numpy(), 1))]
    file.write_text("".join(separator.join(map(format_cell, row)) + "\n" for row in rows))


def write_compressed(module):
    return lambda frame, file: file.write_bytes(module.compress(frame.to_csv(index=False).encode()))


WRITERS = {
    "table.csv": lambda frame, file: frame.to_csv(file, index=False),
    "table.tsv": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "table.csv.gz": write_compressed(gzip),
    "table.csv.bz2": write_compressed(bz2),
    "table.csv.xz": write_compressed(lzma),
    "table.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True, date_format="iso"),
    "table.jsonl.gz": lambda frame, file: frame.to_json(
        file, orient="records", lines=True, date_format="iso"
    ),
    "table.json": lambda frame, file: frame.to_json(file, orient="records", indent=1, date_format="iso"),
    "table.xlsx": lambda frame, file: frame.to_excel(file, index=False, startrow=2, startcol=1),
    "table.parquet": write_parquet,
    "parts": write_parquet_parts,
    "r.txt": lambda frame, file: write_r_table(frame, file, " "),
    "r.tsv": lambda frame, file: write_r_table(frame, file, "\t"),
}


def load_text(directory, text, name="table.csv", target="label", **options):
    (directory / name).write_text(text)
    return data.table(directory / name, target, **({"validation": 0} | options))


def assert_round_trip(directory, name, frame):
    WRITERS[name](frame, directory / name)
    dataset = data.table(directory / name, "label", validation=0)
    city, day, size = dataset.fitted["columns"]
    x, y = dataset.train
    assert [dataset.labels[index] for index in y] == frame["label"].tolist()
    cities = [city["values"][index] for index in x["categories"][:, 0]]
    assert cities == frame["city"].fillna("").str.casefold().tolist()
    seconds = (frame["day"] - pd.Timestamp(0)).dt.total_seconds()
    assert (day["low"], day["high"], day["mean"]) == pytest.approx(
        (seconds.min(), seconds.max(), seconds.mean())
    )
    sizes = frame["size"].fillna(frame["size"].median())
    expected = (sizes - frame["size"].mean()) / frame["size"].std(ddof=0)
    assert_close(x["numbers"][:, -1 - size["flags_blanks"]], expected.to_numpy())
    assert_close(data.table(directory / name, None, fitted=dataset.fitted).train[0], x, 0)


FAST_FORMATS = {"table.csv.gz", "table.jsonl", "table.xlsx", "parts", "r.txt"}


@pytest.mark.parametrize(
    "name", [name if name in FAST_FORMATS else pytest.param(name, marks=pytest.mark.slow) for name in WRITERS]
)
def test_format_round_trips_table(tmp_path, name):
    assert_round_trip(tmp_path, name, FRAME)


@pytest.mark.slow
@settings(max_examples=8, phases=[Phase.generate])  # shrinking across all formats takes minutes
@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(-(10**6), 10**6).map(lambda value: value / 1000),
            st.none() | st.text("abéß,;|'\"#=", max_size=5).map(lambda text: f"x{text} z"),
            st.dates(pd.Timestamp("1950").date(), pd.Timestamp("2090").date()).map(pd.Timestamp),
            st.sampled_from("pq"),
        ),
        min_size=1,
        max_size=10,
    )
)
def test_every_format_round_trips_generated_table(tmp_path_factory, rows):
    frame = pd.DataFrame([*rows, *FRAME[:2].itertuples(index=False)], columns=FRAME.columns)
    directory = tmp_path_factory.mktemp("formats")
    for name in WRITERS:
        assert_round_trip(directory, name, frame)


@given(st.lists(st.lists(st.text('a,"\n\\ ', max_size=4), min_size=2, max_size=3), min_size=1, max_size=4))
def test_split_records_inverts_csv_writer(rows):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(rows)
    assert [cells for _, cells in split_records(stream.getvalue(), ",")] == rows


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["table.csv", "table.csv.gz", "table.jsonl", "table.xlsx", "table.parquet", "r.txt"]
)
def test_corrupt_file_raises_only_tensortree_error(tmp_path, name):
    file, generator = tmp_path / name, random.Random(0)
    WRITERS[name](FRAME, file)
    content, fitted = file.read_bytes(), data.table(file, "label").fitted
    tokens = [*(bytes([byte]) for byte in b'",;\t\n\r \0\xff{[:-$%'), b"", b"1e999", b"9" * 400, b"\\ud800"]
    for _ in range(25):
        mutated = bytearray(content)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(mutated))
            mutated[start : start + generator.choice([0, 1, 1, 1, 9])] = generator.choice(tokens)
        file.write_bytes(mutated)
        for options in ({"target": "label"}, {"target": None, "fitted": fitted}):
            with contextlib.suppress(TensortreeError), warnings.catch_warnings(action="ignore"):
                x, _ = data.table(file, **options).train
                assert all(np.isfinite(features).all() for features in x.values())


def test_partition_directories_become_columns(tmp_path):
    for label, part in FRAME.groupby("label"):
        (tmp_path / f"label={label}").mkdir()
        duckdb.from_df(part[["size"]]).write_parquet(str(tmp_path / f"label={label}/0.parquet"))
    assert data.table(tmp_path, "label", validation=0).train[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_workbook_with_several_tables_requires_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
        pd.DataFrame({"Notes": ["exported"]}).to_excel(writer, sheet_name="notes", index=False)
        FRAME.to_excel(writer, sheet_name="all", index=False)
        FRAME[:4].to_excel(writer, sheet_name="some", index=False)
    with pytest.raises(TensortreeError, match=r"\['all', 'some'\].*data.sheet="):
        data.table(tmp_path / "book.xlsx", "label")
    assert len(data.table(tmp_path / "book.xlsx", "label", validation=0, sheet="some").train[1]) == 4


def test_merged_cell_has_its_value_in_each_row(tmp_path):
    FRAME.sort_values("label").set_index(["label", "day"]).to_excel(
        tmp_path / "book.xlsx", startrow=1, startcol=2
    )
    assert data.table(tmp_path / "book.xlsx", "label", validation=0).train[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_workbook_without_calamine_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(TensortreeError, match=r"pip install .tensortree\[excel\]"):
        load_text(tmp_path, "", "table.xlsx")


def test_json_numbers_ignore_decimal_commas_and_objects_are_flattened(tmp_path):
    records = [{"a": {"b": 1.125}, "c": "1,5", "label": "p"}, {"a": {"b": 2.375}, "c": "2,5", "label": "q"}]
    dataset = load_text(tmp_path, "\n".join(map(json.dumps, records)), "table.jsonl")
    assert (dataset.columns["a.b"], dataset.columns["c"]) == ("number, 1.125 to 2.375", "number, 1.5 to 2.5")
    with pytest.raises(TensortreeError, match="row 3 is not valid JSON"):
        load_text(tmp_path, '{"a": 1}\n\n{"a":', "table.jsonl")


def test_headerless_file_is_read_with_option_that_error_names(tmp_path):
    text = "1.5,p,10\n2.5,q,30\n3.5,p,20\n"
    with pytest.raises(TensortreeError, match="header=false"):
        load_text(tmp_path, text, target="column_2")
    for header, target in [(False, "column_2"), (["a", "label", "b"], "label")]:
        dataset = load_text(tmp_path, text, target=target, header=header)
        assert dataset.train[1].tolist() == [0, 1, 0]
        for new_text in (text, text.replace(",p", "").replace(",q", "")):
            new = load_text(tmp_path, new_text, target=None, header=header, fitted=dataset.fitted)
            assert_close(new.train[0], dataset.train[0], 0)


def test_unquoted_row_names_are_excluded_but_decimal_commas_are_rejected(tmp_path):
    dataset = load_text(tmp_path, "a\tlabel\nFiat\t1\tp\nVolvo\t3\tq\n")
    assert (dataset.columns["a"], list(dataset.fitted["left_out"])) == ("number, 1 to 3", ["unnamed 1"])
    with pytest.raises(TensortreeError, match="row 2, '1,5,p', has more cells"):
        load_text(tmp_path, "a,label\n1,5,p\n2,5,q\n3,7,q\n")


def test_short_rows_have_missing_last_columns(tmp_path):
    expected = load_text(tmp_path, "label,a,b\np,1,\nq,2,5\np,,\nq,4,7\n")
    with pytest.warns(UserWarning, match="row 2, 'p,1', has fewer cells"):
        assert_close(load_text(tmp_path, "label,a,b\np,1\nq,2,5\np\nq,4,7\n").train, expected.train, 0)


@pytest.mark.parametrize("cells", [['"a" b', "c"], ['"a', "b", 'c"'], ['"a', "b"]])
def test_tsv_keeps_quotes_that_enclose_no_cell(tmp_path, cells):
    text = "note\tlabel\n" + "".join(f"{cell}\t{'pq'[index % 2]}\n" for index, cell in enumerate(cells))
    assert load_text(tmp_path, text, "table.tsv").fitted["columns"][0]["values"] == sorted(cells)


def test_row_numbers_are_exact_after_long_cell(tmp_path):
    text = f'note,a,label\n"{"x" * 200_000}\nx",1,p\ny,2,q\nz,3O,p\n'
    with pytest.raises(TensortreeError, match="row 5, column 'a': '3O'"):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("new.csv", "a,b\n1,\n,\n\n3,\n,\n", [1, 2, 3, 2]),
        ("new.csv", "a,b\n1,\n , \n  \n3,\n", [1, 2, 3]),
        ("new.csv", 'a\n1\n\n3\n""\n\n', [1, 2, 3, 2]),
        ("new.jsonl", '{"a": 1}\n{}\n\n{"a": 3}\n{"a": null}\n', [1, 2, 3, 2]),
    ],
)
def test_prediction_keeps_blank_records(tmp_path, name, text, expected):
    fitted = load_text(tmp_path, "a,label\n1,p\n3,q\n").fitted
    assert (
        load_text(tmp_path, text, name, None, fitted=fitted).train[0]["numbers"][:, 0] + 2
    ).tolist() == expected
