"""Parsing of a column of numbers. The result has NaN for a missing value and inf for an invalid cell."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tensortree.data.tables.amounts import (
    MULTIPLIER_UNIT,
    PARTS_PATTERN,
    build_digits_pattern,
    is_currency_or_percent,
    parse_affixes,
)
from tensortree.data.tables.raw_table import RawColumn
from tensortree.data.tables.sql import build_trim_sql
from tensortree.errors import TensortreeError

type Units = dict[str, np.ndarray]  # the row indices of each unit

BOOLEAN_VALUES = {"false": 0, "no": 0, "true": 1, "yes": 1}
DIGITS_PATTERNS = {mark: re.compile(build_digits_pattern(mark)) for mark in ".,"}
MAX_EXACT_INTEGER = 2**53  # in float64
_PARTS_PATTERN = re.compile(PARTS_PATTERN)
_PLAIN_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def match_number(text: str) -> tuple[str, str] | None:
    """Return the digits and the unit of `text`, or None if it is not a number."""
    if _PLAIN_NUMBER_PATTERN.fullmatch(text):
        return text.removeprefix("-"), ""
    if not (match := _PARTS_PATTERN.match(text)) or not (affixes := parse_affixes(match[1], match[3])):
        return None
    is_valid = DIGITS_PATTERNS["."].fullmatch(match[2]) or DIGITS_PATTERNS[","].fullmatch(match[2])
    return (match[2], affixes.unit) if is_valid else None


def list_valid_marks(texts: Iterable[str]) -> list[str]:
    """Return the decimal marks with which all `texts` are numbers."""
    marks = list(DIGITS_PATTERNS)
    for text in texts:
        if not (match := match_number(text)):
            return []
        marks = [mark for mark in marks if DIGITS_PATTERNS[mark].fullmatch(match[0])]
    return marks


def parse_numbers(column: RawColumn, decimal: str, allow_booleans: bool) -> tuple[np.ndarray, Units]:
    """Return the value of each row, and the rows that have each unit."""
    raw, text = column.sql_name, build_trim_sql(column.sql_name)
    units: Units = {}
    if column.sql_type != "VARCHAR":
        values = column.evaluate_sql(f"if({raw} IS NULL, 'nan', coalesce(try_cast({raw} AS DOUBLE), 'inf'))")
    else:
        castable = raw if decimal == "." else f"replace(replace({raw}, '.', 'x'), ',', '.')"
        boolean_cases = "".join(
            f"WHEN lower({text}) = '{word}' THEN {value} "
            for word, value in BOOLEAN_VALUES.items()
            if allow_booleans
        )
        values = column.evaluate_sql(
            f"coalesce(if(contains({raw}, '_'), NULL, try_cast({castable} AS DOUBLE)), "
            f"CASE WHEN {raw} IS NULL OR {column.table.build_is_missing_sql(text)} "
            f"THEN 'nan'::DOUBLE {boolean_cases}END, 'inf')"
        )
        if np.isinf(values).any():
            values, units = _parse_amounts(column, decimal, values)
    sentinels = list(map(float, filter(_PLAIN_NUMBER_PATTERN.fullmatch, column.table.missing_markers)))
    return np.where(np.isin(values, sentinels), np.nan, values) if sentinels else values, units


def _parse_amounts(column: RawColumn, decimal: str, values: np.ndarray) -> tuple[np.ndarray, Units]:
    """Parse the cells whose `values` are invalid, by splitting them into digits and affixes."""
    database, values = column.table.database, values.copy()
    parts = f"regexp_extract({build_trim_sql(column.sql_name)}, $parts, ['prefix', 'digits', 'suffix'])"
    digits = f"regexp_replace(part.digits, '[^-0-9eE{decimal}]|-+$', '', 'g')"
    number = f"try_cast(replace({digits}, ',', '.') AS DOUBLE)"
    database.register("unparsed", {"row_index": np.flatnonzero(np.isinf(values))})
    groups = database.execute(
        f"SELECT part.prefix, part.suffix, list(row_index) AS indices, "
        f"list(coalesce({number}, 'inf')) AS numbers "
        f"FROM (SELECT row_index, {parts} AS part FROM {column.source} "
        "JOIN unparsed ON cells.rowid = row_index) "
        "WHERE regexp_full_match(part.digits, $digits) GROUP BY ALL",
        {"parts": PARTS_PATTERN, "digits": DIGITS_PATTERNS[decimal].pattern},
    ).fetchnumpy()
    indices_by_unit: dict[str, list[np.ndarray]] = {}
    for prefix, suffix, indices, numbers in zip(*groups.values(), strict=True):
        if affixes := parse_affixes(prefix, suffix):
            values[indices] = affixes.factor * np.asarray(numbers)
            indices_by_unit.setdefault(affixes.unit, []).append(np.asarray(indices))
    return values, {unit: np.concatenate(arrays) for unit, arrays in indices_by_unit.items() if unit}


def select_unit(values: np.ndarray, units: Units) -> str:
    """Return the most frequent unit, or "" if it is so rare that it is probably a typing error."""
    counts = Counter({unit: len(units[unit]) for unit in sorted(units)})
    unit, count = counts.most_common(1)[0] if counts else ("", 0)
    minimum_fraction = 0.1 if unit == MULTIPLIER_UNIT else 0.5
    return (
        unit if is_currency_or_percent(unit) or count >= minimum_fraction * np.isfinite(values).sum() else ""
    )


def validate_units(column: RawColumn, values: np.ndarray, units: Units, expected_unit: str) -> None:
    """Raise an error for the first cell whose unit is not `expected_unit`."""
    for unit, indices in sorted(units.items()):
        if unit != expected_unit and not (unit == MULTIPLIER_UNIT and is_currency_or_percent(expected_unit)):
            expected = f"the unit {expected_unit!r}" if expected_unit else "no unit"
            raise TensortreeError(
                f"{column.describe_cell(indices.min())} is not a number with {expected}, "
                "like the rest of the column's training data. "
                f"Convert it, or train with types: {{{column.name!r}: category}}."
            )
    if expected_unit == "%":
        bare_values = values.copy()
        bare_values[units.get("%", [])] = np.nan
        is_fraction = np.nan_to_num(bare_values) % 1 != 0
        if is_fraction.any() and np.nanmax(abs(bare_values)) <= 1:
            raise TensortreeError(
                f"{column.describe_cell(int(is_fraction.argmax()))} is ambiguous in a column of percentages: "
                "it may be a fraction. Write each value with a percent sign."
            )


def find_origin(column: RawColumn, values: np.ndarray) -> int | None:
    """Return the smallest integer of a column whose differences float64 would lose, or else None."""
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    if not (abs(minimum) >= MAX_EXACT_INTEGER and maximum - minimum < 1e-6 * abs(minimum)):
        return None
    query = f"SELECT min(try_cast({column.sql_name} AS HUGEINT)) FROM {column.source}"
    origin: int | None = column.table.database.execute(query).fetchall()[0][0]
    return origin


def subtract_origin(column: RawColumn, values: np.ndarray, origin: int) -> np.ndarray:
    """Return `values - origin`, computed from the column's exact integers."""
    difference = f"try(try_cast({column.sql_name} AS HUGEINT) - '{origin}'::HUGEINT)::DOUBLE"
    differences = column.evaluate_sql(f"coalesce({difference}, 'nan')")
    return np.where(np.isnan(differences + values), values - float(origin), differences)
