import csv
import datetime
import io
import json

import duckdb
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

from tensortree import TensortreeError, data

RNG = np.random.default_rng(0)
HEADER = ["city", "price", "share", "day", "member", "label"]
ROWS = [
    [
        ["Oslo", "New York", "Zürich, CH"][index % 3],
        None if index % 7 == 3 else round(RNG.uniform(-2000, 9000), 2),
        round(RNG.uniform(1, 9), 3),  # ambiguous in isolation: 1,234 could be a grouped integer
        datetime.date(2023, 1, 1) + datetime.timedelta(int(RNG.integers(700))),
        bool(index % 4),
        ["cat", "dog"][index // 25],
    ]
    for index in range(40)
]


def format_csv(
    separator=",",
    format_number="{}".format,
    date_format="%Y-%m-%d",
    missing_marker="",
    booleans=("false", "true"),
):
    def format_cell(cell):
        if cell is None or isinstance(cell, bool):
            return missing_marker if cell is None else booleans[cell]
        if isinstance(cell, float):
            return format_number(cell)
        return cell.strftime(date_format) if isinstance(cell, datetime.date) else cell

    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(
        [HEADER, *(map(format_cell, row) for row in ROWS)]
    )
    return stream.getvalue()


def load_table(directory, content, target="label", name="table.csv", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return data.table(directory / name, target, **options)


def parse_cells(directory, cells, separator=",", **options):
    """Load `cells` as a table's only input column, and return the unscaled values."""
    rows = "".join(f'"{cell}"{separator}{index + 0.5}\n' for index, cell in enumerate(cells))
    dataset = load_table(
        directory, f"x{separator}y\n{rows}".replace(".5\n", "\n"), "y", validation=0, **options
    )
    (encoder,) = dataset.fitted["columns"]
    return dataset.train[0]["numbers"][:, 0].astype(float) * encoder["deviation"] + encoder["mean"]


CANONICAL_CSV = format_csv()
VARIANTS = {
    "decimal commas": format_csv(";", lambda value: f"{value:.3f}".rstrip("0").replace(".", ",")),
    "grouped, European": format_csv(
        ";", lambda value: f"{value:,}".translate({44: ".", 46: ","}), "%d.%m.%Y"
    ),
    "grouped": format_csv(format_number="{:,}".format, date_format="%m/%d/%y"),
    "currency": format_csv(
        format_number=lambda value: f"${value}" if value > 0 else f"(${-value})", date_format="%b %d, %Y"
    ),
    "tabs": format_csv("\t", date_format="%d-%b-%Y", booleans=("No", "YES")),
    "pipes": format_csv("|", date_format="%Y-%m-%dT00:00:00Z", booleans="01"),
    "BOM and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "mixed line endings": CANONICAL_CSV.replace("\n", "\r", 9),
    "spaces": format_csv(";").replace(";", " ;   "),
    "spaces before quotes": CANONICAL_CSV.replace('\n"', '\n    "'),
    "empty rows": "\n" + CANONICAL_CSV.replace("\n", "\n\n   \n,,,,,\n , ,\n"),
    "trailing separators": CANONICAL_CSV.replace("\n", ",,\n"),
    "trailing separator in header only": CANONICAL_CSV.replace("\n", ",\n", 1),
    "title": "Shop report,,,,,\nExported:,2024\n\n" + CANONICAL_CSV,
    "sep line": "sep=;\n" + format_csv(";"),
    "letter case": CANONICAL_CSV.replace("Oslo", "OSLO", 4)
    .replace("dog", "Dog", 2)
    .replace("price", " Price "),
    "decomposed accents": CANONICAL_CSV.replace("ü", "u\u0308", 3),
    "concatenated files": CANONICAL_CSV.replace("\nOslo", f"\n{','.join(HEADER)}\nOslo", 3),
    "fractions of seconds": format_csv(date_format="%d/%m/%Y 00:00:00.000"),
    "12-hour clock": format_csv(date_format="%m/%d/%Y 12:00AM"),
    "row numbers": "".join(f"{n or ''},{line}" for n, line in enumerate(CANONICAL_CSV.splitlines(True))),
    **{
        f"missing as {marker}": format_csv(missing_marker=marker)
        for marker in ["NA", "n/a", "?", "NaN", "-", "#N/A"]
    },
}


FAST_VARIANTS = {"grouped, European", "currency", "BOM and CRLF", "empty rows", "title", "missing as NA"}


@pytest.mark.parametrize(
    "name",
    [name if name in FAST_VARIANTS else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS],
)
def test_format_variant_matches_canonical_csv(tmp_path, name):
    expected, dataset = load_table(tmp_path, CANONICAL_CSV), load_table(tmp_path, VARIANTS[name])
    assert_close((dataset.train, dataset.validation), (expected.train, expected.validation), 1e-6)
    assert dataset.labels == ["cat", "dog"]


def test_parquet_matches_csv_with_special_characters_in_path(tmp_path):
    expected = load_table(tmp_path, CANONICAL_CSV)
    duckdb.sql(f"COPY (FROM '{tmp_path}/table.csv') TO '{tmp_path}/table.parquet'")
    (tmp_path / "a=1").mkdir()
    dataset = data.table((tmp_path / "table.parquet").rename(tmp_path / "a=1/it's [1].parquet"), "label")
    assert_close(dataset.train, expected.train)


def test_scaling_and_imputation_use_only_training_rows(tmp_path):
    x = [np.nan if index % 5 == 0 else float(index**2) for index in range(50)]
    dataset = load_table(
        tmp_path, "x,y\n" + "".join(f"{value},{index + 0.5}\n" for index, value in enumerate(x)), "y"
    )
    rows = [
        np.round(dataset.postprocess(split[1]) - 0.5).astype(int)
        for split in (dataset.train, dataset.validation)
    ]
    assert sorted(np.concatenate(rows)) == list(range(50)) and len(rows[1]) == 10
    train_x, validation_x = np.take(x, rows[0]), np.take(x, rows[1])
    expected = (np.nan_to_num(validation_x, nan=np.nanmedian(train_x)) - np.nanmean(train_x)) / np.nanstd(
        train_x
    )
    assert_close(dataset.validation[0]["numbers"], np.stack([expected, np.isnan(validation_x)], 1))
    assert_close([dataset.train[1].mean(), dataset.train[1].std()], [0, 1])


def test_split_is_stratified_and_fitted_round_trips_through_json(tmp_path):
    dataset = load_table(tmp_path, CANONICAL_CSV)
    assert np.bincount(dataset.validation[1]).tolist() == [5, 3]
    reloaded = load_table(tmp_path, CANONICAL_CSV, fitted=json.loads(json.dumps(dataset.fitted)))
    assert_close(reloaded.train, dataset.train, 0)
    one_hot = dataset.preprocess(dataset.train[0])[:, -3:]
    assert_close(one_hot, np.eye(3)[dataset.train[0]["categories"][:, 0]])


@given(st.lists(st.integers(-(10**8), 10**8), min_size=3, max_size=8, unique=True), st.sampled_from(",. '"))
def test_table_parses_any_digit_grouping(tmp_path_factory, cents, group):
    marks = {44: group, 46: "," if group == "." else "."}
    cells = [f"{cent / 100:,.2f}".translate(marks) for cent in cents]
    actual = parse_cells(tmp_path_factory.mktemp("table"), cells, ";")
    np.testing.assert_allclose(actual, np.divide(cents, 100), atol=1e-6 * np.ptp(cents))


def test_table_parses_signs_and_currencies(tmp_path):
    cells = ["−2.5", "3.5-", "12 $", "USD 4", "-$5", "1e-2", "+.5", "1,00,000", "-999", "2"]
    expected = [-2.5, -3.5, 12, 4, -5, 0.01, 0.5, 100_000, 0.5, 2]
    np.testing.assert_allclose(parse_cells(tmp_path, cells, blanks=[-999]), expected, atol=0.01)


@pytest.mark.parametrize("cell", ["3O", "12..5", "about 7", "inf", "#DIV/0!", "1_0", "no", "<5"])
def test_invalid_numeric_cell_raises_instead_of_becoming_category(tmp_path, cell):
    lines = CANONICAL_CSV.splitlines(True)
    lines[5] = f"Oslo,{cell},1.5,2024-01-01,true,cat\n"
    with pytest.raises(TensortreeError, match=f"row 9, column 'price': '{cell}' is not a number"):
        load_table(tmp_path, "Title\n\n" + "".join(lines[:2]) + "\n" + "".join(lines[2:]))
    assert (
        "categories"
        in load_table(tmp_path, "".join(lines[:15] + lines[-4:]), types={"price": "category"}).columns[
            "price"
        ]
    )


def test_invalid_cell_outside_sample_is_reported(tmp_path):
    rows = [f"{index % 977},{index % 2}\n" for index in range(250_000)]
    rows[100_001] = "x,1\n"
    with pytest.raises(TensortreeError, match="row 100003, column 'a'"):
        load_table(tmp_path, "a,label\n" + "".join(rows))


def test_ambiguous_value_requires_format_option(tmp_path):
    with pytest.raises(TensortreeError, match=r"row 2, column 'x': '1\.234' is ambiguous.*decimal"):
        parse_cells(tmp_path, ["1.234", "2.500", "7"], ";")
    assert_close(
        parse_cells(tmp_path, ["1.234", "2.500", "7"], ";", decimal=","), np.array([1234, 2500, 7]), 1e-4
    )
    days = ["01/02/2024", "03/04/2024"]
    with pytest.raises(TensortreeError, match=r"ambiguous.*day_first"):
        parse_cells(tmp_path, days)
    assert np.diff(parse_cells(tmp_path, days, dates="day_first")) / 86_400 == pytest.approx(62)
    assert np.diff(parse_cells(tmp_path, days, dates="month_first")) / 86_400 == pytest.approx(62)
    assert parse_cells(tmp_path, days, dates="day_first")[0] == pytest.approx(1706745600, abs=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,label\n1,x\n2,y,3\n", "row 3, '2,y,3', has more cells"),
        ("a,b,label\n1,2,x\n3,2,x\n\n2,y\n", "row 5, '2,y', has fewer cells.*truncated"),
        ('a,label\n1,x\n"2,y\n3,x\n', "row 3.*quote"),
        ("a,A,label\n1,2,x\n", "two columns are named"),
        ("a,lable\n1,x\n2,y\n", "no column 'label'. Did you mean 'lable'"),
        ("a,label\n", "no rows"),
        ("1,2\n3,4\n", "add a header row"),
        ("a,label\n24-01-15,x\n24-02-20,y\n23-12-31,y\n", "day_first or year_first"),
        ("", "empty"),
        ("a,label\n1,x\n2,x\n", "1 distinct labels"),
        (
            "a,label\n2024-01-01,x\n2024-02-30,y\n2024-03-01,y\n",
            "row 3, column 'a': '2024-02-30' is not a date",
        ),
        (
            "a,label\n" + "".join(f"{n} {'lb' if n == 3 else 'kg'},{n % 2}\n" for n in range(15)),
            "'3 lb' is not a number",
        ),
        ("a,label\ncafé,x\n".encode("cp1252"), "option encoding"),
        ("a,label\n1,x\n".encode("utf-16"), "option encoding"),
        ("," * 10_001 + "label\n1\n", "10,000 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_table_rejects_malformed_file(tmp_path, content, message):
    with pytest.raises(TensortreeError, match=message):
        load_table(tmp_path, content)


def test_table_uses_encoding_option(tmp_path):
    assert_close(
        load_table(tmp_path, CANONICAL_CSV.encode("utf-16"), encoding="utf-16").train,
        load_table(tmp_path, CANONICAL_CSV).train,
    )


def test_table_excludes_identifiers_and_caps_categories(tmp_path):
    rows = (f"{n},user{n},z{n % 400},{n},7,{n % 2}\n" for n in range(2000))
    dataset = load_table(tmp_path, "OrderId,who,zone,year,fixed,label\n" + "".join(rows))
    assert sorted(dataset.fitted["left_out"]) == ["OrderId", "fixed", "who"]
    assert dataset.preprocess(dataset.train[0]).shape == (1600, 256 + 1)


@pytest.mark.parametrize(
    ("values", "task", "labels"),
    [
        ([10, 2, 1], None, ["1", "2", "10"]),
        (["1.0", "0", "1"], None, ["0", "1"]),
        (["Yes", "No"], None, ["No", "Yes"]),
        ([0.5, 1.5], None, None),
        (range(30), None, None),
        ([1, 2, 3], "regression", None),
        ([0.5, 1.5], "classification", ["0.5", "1.5"]),
    ],
)
def test_task_is_inferred_from_target(tmp_path, values, task, labels):
    rows = "".join(f"{n},{values[n % len(values)]}\n" for n in range(60))
    assert load_table(tmp_path, "a,label\n" + rows, task=task).labels == labels


def test_total_and_unlabeled_rows_are_dropped_with_warning(tmp_path):
    with pytest.warns(UserWarning) as warning_records:
        dataset = load_table(tmp_path, CANONICAL_CSV + "Oslo,1,1.5,2024-01-01,true,NA\nTotal,99999,,,,dog\n")
    assert "'Total', is dropped" in str(warning_records[0].message) and "row 42" in str(
        warning_records[1].message
    )
    assert_close(dataset.train, load_table(tmp_path, CANONICAL_CSV).train)


def test_dropped_column_does_not_affect_format_inference(tmp_path):
    rows = "".join(f'1.{n}00,"0,{n}",x,x,{n % 2}\n' for n in range(10))
    dataset = load_table(
        tmp_path, "a,note,duplicate,Duplicate,label\n" + rows, drop=["note", "duplicate"], validation=0
    )
    assert dataset.columns["a"] == "number, 1 to 1.9"


def test_header_may_contain_empty_and_numeric_names(tmp_path):
    rows = "".join(f"{n + 18},{n % 3},{n}.5,{'ab'[n % 2]}\n" for n in range(20))
    assert list(load_table(tmp_path, "age,,2020,label\n" + rows).columns) == [
        "label",
        "2020",
        "age",
        "unnamed 2",
    ]


def test_table_preserves_zero_padded_codes_and_extreme_dates(tmp_path):
    rows = "02134,13/01/55,9999-12-31 23:59:59.999999,01\n94105,14/02/12,2020-01-01,10\n"
    dataset = load_table(tmp_path, "zip,born,until,label\n" + rows, validation=0)
    assert dataset.labels == ["01", "10"] and "2 categories" in dataset.columns["zip"]
    assert dataset.columns["born"] == "date, 1955-01-13 00:00 to 2012-02-14 00:00"


def test_exact_labels_disables_label_normalization(tmp_path):
    labels = ["1.1", "1.10", "A", "a"]
    (tmp_path / "t.csv").write_text("size,label\n" + "".join(f"{n},{labels[n % 4]}\n" for n in range(40)))
    dataset = data.table(tmp_path / "t.csv", "label", validation=0, exact_labels=True)
    reloaded = data.table(
        tmp_path / "t.csv", "label", validation=0, fitted=json.loads(json.dumps(dataset.fitted))
    )
    assert (
        dataset.labels == labels
        and dataset.train[1].tolist() == reloaded.train[1].tolist() == [0, 1, 2, 3] * 10
    )


def test_sparse_column_does_not_affect_date_parsing(tmp_path):
    # An empty column is factorized while the date order is inferred, which overwrites the table `texts`.
    content = "a,b,label\n13/01/2024,,x\n14/02/2024,,y\n"
    dataset = load_table(tmp_path, content, validation=0, types={"a": "date", "label": "category"})
    assert dataset.columns["a"] == "date, 2024-01-13 00:00 to 2024-02-14 00:00"
