"""The inferred type and format of a column preserve its values."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

from tensortree import TensortreeError, data
from tensortree.data.tables import raw_table

CURRENT_YEAR = datetime.date.today().year


@pytest.fixture
def load_columns(tmp_path):
    def load_dataset(columns, target="y", **options):
        frame = pd.DataFrame(columns)
        if target and target not in frame:
            frame[target] = np.random.default_rng(0).normal(size=len(frame))
        frame.to_csv(tmp_path / "table.csv", index=False)
        return data.table(tmp_path / "table.csv", target, **({"validation": 0} | options))

    return load_dataset


def unscale_first_feature(dataset):
    encoder = dataset.fitted["columns"][0]
    return dataset.train[0]["numbers"][:, 0].astype(float) * encoder["deviation"] + encoder["mean"]


@pytest.mark.parametrize(
    ("template", "factor", "offset"),
    [
        ("R$ {}.50", 1, 0.5),
        ("USD {}", 1, 0),
        ("Rs.{}", 1, 0),
        ("-{},50 zł", -1, -0.5),
        ("(${}K)", -1000, 0),
        ("{}.5M", 1e6, 5e5),
        ("{} kg", 1, 0),
        ("{}%", 1, 0),
        ("{}:10", 60, 10),
        ("{}:00:10.5", 3600, 10.5),
        ("{}h 30m", 3600, 1800),
        ("PT{}M5S", 60, 5),
        ("{} days 01:00:00", 86_400, 3600),
    ],
)
def test_amounts_and_durations_are_numbers(load_columns, template, factor, offset):
    values = np.arange(1, 41)
    dataset = load_columns({"x": list(map(template.format, values))})
    np.testing.assert_allclose(unscale_first_feature(dataset), values * factor + offset, rtol=1e-5)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "$6", "€7"], "row 4, column 'x': '€7' is not a number with the unit '\\$'"),
        (["12%", "40%", "0.25"], "'0.25' is ambiguous in a column of percentages"),
        ([*range(20), "5 kg"], "'5 kg' is not a number with no unit"),
        ([f"<{n}" if n < 30 else n for n in range(100)], "'<0' is not a number"),
        ([f"{100 + n}/80" for n in range(40)], "two numbers in each cell, such as '100/80'"),
        (["1e200", "2"], "too large to standardize"),
    ],
)
def test_incomparable_amounts_are_rejected(load_columns, cells, message):
    with pytest.raises(TensortreeError, match=message):
        load_columns({"x": cells})


def test_prediction_rejects_currency_other_than_in_training(load_columns):
    fitted = load_columns({"x": ["$5", "$7"]}).fitted
    assert unscale_first_feature(load_columns({"x": ["6 USD", "5"]}, None, fitted=fitted)).tolist() == [6, 5]
    with pytest.raises(TensortreeError, match="'€6' is not a number with the unit"):
        load_columns({"x": ["€6"]}, None, fitted=fitted)


def test_times_of_day_are_periodic_and_scores_are_categories(load_columns):
    dataset = load_columns({"x": ["0:30", "8:15 AM", "11:00 pm", "13:00:30"]})
    np.testing.assert_allclose(unscale_first_feature(dataset), [1800, 29_700, 82_800, 46_830], rtol=1e-5)
    assert dataset.fitted["columns"][0]["cycles"] == [86_400]
    assert (
        load_columns({"x": ["3:10", "2:1", "0:0", "11:10", "4:12"]}).columns["x"].startswith("5 categories")
    )


def test_utc_offsets_are_applied(load_columns):
    cells = ["1970-01-13T02:00:00+02:00", "1970-01-13 00:00-0130", "13/01/1970 03:00 GMT+1", "1970-01-13"]
    seconds = unscale_first_feature(load_columns({"x": cells})) - 12 * 86_400
    np.testing.assert_allclose(seconds, [0, 5400, 7200, 0], atol=0.01)


@pytest.mark.parametrize(
    ("name", "first_offset", "last_offset"),
    [("x", -97, -29), ("x", -95, -80), ("x", -8, 12), ("born", -99, 0), ("expiry", 3, 20)],
)
def test_two_digit_years_get_plausible_century(load_columns, name, first_offset, last_offset):
    years = range(CURRENT_YEAR + first_offset, CURRENT_YEAR + last_offset + 1)
    dataset = load_columns({name: [f"1/1/{year % 100:02}" for year in years]}, dates="day_first")
    assert dataset.columns[name] == f"date, {years[0]}-01-01 00:00 to {years[-1]}-01-01 00:00"
    new = load_columns(
        {name: [f"1/1/{year % 100:02}" for year in years]}, None, fitted=dataset.fitted, dates="day_first"
    )
    np.testing.assert_array_equal(new.train[0]["numbers"], dataset.train[0]["numbers"])


def test_integers_above_int64_stay_distinct(load_columns):
    dataset = load_columns({"x": [str(2**64 + n) for n in range(40)], "y": [str(2**64), str(2**64 + 1)] * 20})
    np.testing.assert_allclose(unscale_first_feature(dataset), range(40), atol=1e-4)
    assert dataset.labels == [str(2**64), str(2**64 + 1)]


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AaBb", "aaBB", "AABB"], 3),
        (["a", "a", "a", "a", "A", "b"], 3),
        (["Y", "y", "N", "n"], 2),
        (["Oslo"] * 8 + ["OSLO", "Rome"], 2),
        (["iPhone"] * 8 + ["IPHONE", "NY"] + ["NY"] * 8 + ["ny"], 2),
        (["1.1", "1.10", "1.2"], 3),
    ],
)
def test_case_and_trailing_zeros_distinguish_codes_but_not_words(load_columns, values, count):
    columns = {"x": values * 10, "y": np.random.default_rng(0).permutation(values * 10)}
    dataset = load_columns(columns, types={"x": "category"})
    assert len(dataset.labels) == len(np.unique(dataset.train[0]["categories"])) == count
    reloaded = load_columns(columns, fitted=json.loads(json.dumps(dataset.fitted)))
    np.testing.assert_array_equal(reloaded.train[0]["categories"], dataset.train[0]["categories"])
    np.testing.assert_array_equal(reloaded.train[1], dataset.train[1])


def test_case_of_words_is_kept_if_it_predicts_target(load_columns):
    dataset = load_columns({"x": ["Polish", "polish", "Rome"] * 30, "y": [1.5, 7.5, 3.5] * 30})
    assert dataset.fitted["columns"][0]["values"] == ["Polish", "Rome", "polish"]
    new = load_columns({"x": ["polish", "ROME"]}, None, fitted=dataset.fitted)
    assert new.train[0]["categories"][:, 0].tolist() == [2, 1]


def test_ambiguous_label_case_requires_ignore_case(load_columns):
    columns = {"x": range(30), "y": ["Polish", "polish", "German"] * 10}
    with pytest.raises(TensortreeError, match="ignore_case=true"):
        load_columns(columns)
    assert load_columns(columns, ignore_case=False).classes == 3
    assert load_columns(columns, ignore_case=True).classes == 2


def test_informative_columns_are_not_identifiers(load_columns, monkeypatch):
    monkeypatch.setattr(raw_table, "SAMPLE_CELL_COUNT", 500)  # as few sampled rows as in a wide table
    rows = np.arange(6000)
    dataset = load_columns(
        {
            "dose": rows,
            "heat index": rows[::-1],
            "store": [f"s{n // 20}" for n in rows],
            "referrer": [f"u{n}" if n % 7 > 1 else "direct" for n in rows],
            "No.": rows,
        }
    )
    assert list(dataset.fitted["left_out"]) == ["No."]
    assert dataset.columns["store"].startswith("300 categories")


def test_wide_table_is_read_in_blocks(load_columns, monkeypatch):
    monkeypatch.setattr(raw_table, "BLOCK_COLUMN_COUNT", 2)
    columns = {
        "a": ["$1", "$3"],
        "b": ["p", "q"],
        "c": [3, 1],
        "d": ["2:00", "1:00"],
        "e": [5, 9],
        "y": [1, 2],
    }
    x, _ = load_columns(columns).train
    assert x["numbers"].tolist() == [[-1, 1, 1, -1], [1, -1, -1, 1]] and x["categories"].tolist() == [
        [0],
        [1],
    ]


def test_target_copies_are_reported(load_columns):
    y = np.arange(60) % 3
    columns = {"name": np.array(["p", "q", "r"])[y], "coarse": y > 0, "fine": np.arange(60) % 6, "y": y}
    with pytest.warns(UserWarning, match=r"\['name'\] repeat the target"):
        load_columns(columns)
    with pytest.warns(UserWarning, match=r"\['cents'\] repeat the target"):
        load_columns({"cents": np.arange(60) * 100, "square": np.arange(60) ** 2, "y": np.arange(60)})


def test_headerless_error_does_not_suggest_a_column_order(load_columns):
    fitted = load_columns({"width": range(30), "height": range(30, 0, -1)}).fitted
    with pytest.raises(TensortreeError, match=r"data.header=\[FIRST.*not in file order, are: height; width"):
        load_columns({"3": [4], "5": [6]}, None, fitted=fitted, header=False)


def test_na_among_region_labels_requires_blanks(load_columns):
    columns = {"x": ["NA", *range(29)], "y": ["NA", "EU", "APAC"] * 10}
    with pytest.raises(TensortreeError, match=r"'NA' in 10 of 30 rows.*blanks: \[\]"):
        load_columns(columns)
    assert load_columns(columns, blanks=[]).labels == ["APAC", "EU", "NA"]
    with pytest.warns(UserWarning, match="10 rows without a target.*blanks"):
        assert load_columns(columns, blanks=["NA"]).labels == ["APAC", "EU"]


def test_two_digit_birth_dates_are_not_after_today(load_columns):
    today = datetime.date.today()
    dates = [today + datetime.timedelta(days) for days in (2, -2, -9000, -20_000)]
    columns = {"birth_date": [date.strftime("%d/%m/%y") for date in dates]}
    dataset = load_columns(columns, dates="day_first")
    for result in (dataset, load_columns(columns, None, fitted=dataset.fitted, dates="day_first")):
        days = unscale_first_feature(result) / 86_400 - (today - datetime.date(1970, 1, 1)).days
        np.testing.assert_allclose(days, [2 - 36_525, -2, -9000, -20_000], atol=1.1)


def test_two_part_and_three_part_times_have_one_scale(load_columns):
    times = ["08:13", "10:51", "11:58"]
    fitted = load_columns({"start_time": times}).fitted
    dataset = load_columns({"start_time": ["10:51:00", "10:51"]}, None, fitted=fitted)
    np.testing.assert_allclose(unscale_first_feature(dataset), 10 * 3600 + 51 * 60, rtol=1e-5)
    fitted = load_columns({"x": times}).fitted
    with pytest.raises(TensortreeError, match=r"'10:51:00' may not have the scale.*MM:SS"):
        load_columns({"x": ["10:51:00"]}, None, fitted=fitted)


@pytest.mark.parametrize(
    "template",
    [
        "{} sq ft",
        "${}/mo",
        "{} € per month",
        "{} m²",
        "{} m2",
        "{} fl oz",
        "{},- €",
        "{},-",
        '{}"',
        "{} L/100km",
        "Area: {}",
    ],
)
def test_amounts_with_compound_units_are_numbers(load_columns, template):
    dataset = load_columns({"x": list(map(template.format, range(100, 140)))})
    np.testing.assert_allclose(unscale_first_feature(dataset), range(100, 140), rtol=1e-5)


@pytest.mark.parametrize("template", ["{0}.87°{1}", "19{0}Q2"])
def test_numbers_with_varying_text_are_rejected(load_columns, template):
    with pytest.raises(TensortreeError, match="numbers with varying text"):
        load_columns({"x": [template.format(value, "NS"[value % 2]) for value in range(10, 50)]})


def test_column_named_index_is_excluded_only_if_it_counts_rows(load_columns):
    values = np.random.default_rng(0).permutation(1000)[:40]
    assert list(load_columns({"num": values, "index": range(40)}).fitted["left_out"]) == ["index"]
