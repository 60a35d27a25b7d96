"""Inference of a column's type, and of whether it only identifies rows."""

import math
import re
from collections.abc import Mapping
from typing import Literal, get_args

from tensortree.data.tables.amounts import is_currency_or_percent
from tensortree.data.tables.dates import DateOrder, match_sampled_dates
from tensortree.data.tables.durations import is_clock_time, parse_duration
from tensortree.data.tables.number_parsing import BOOLEAN_VALUES, match_number
from tensortree.data.tables.raw_table import NUMERIC_MISSING_MARKERS, RawColumn
from tensortree.errors import TensortreeError

ColumnType = Literal["number", "boolean", "date", "duration", "category"]

_DISTINCT_VALUE_THRESHOLD = 20
_FREQUENT_VALUE_ROWS = 5
# Bounds, estimates and unknown currencies make a column numeric, so that they are reported as invalid.
_QUALIFIER_PATTERN = re.compile(
    r"^([<>≤≥~≈±]=?|about|approx\.?|ca\.?|under|over|less than|more than"
    r"|[a-z]{3}(?= [0-9,.]+[.,][0-9])) ?|[+*]$"
)
_NUMBER_PAIR_PATTERN = re.compile(
    r"\$?\d{1,3}(\.\d+)? ?([-–:/x×'’]|to|ft|lbs?|st) ?\$?\d{1,3}(\.\d+)? ?[a-z\"”%]{0,4}"
)
_MEASUREMENT_PATTERN = re.compile(
    r"\D{0,3}\d+[.,]\d+[^\d@]{1,6}|\D{0,2}\d[\d.]* ?°.{0,16}|\d+ \D{1,4}"
    r"|(fy ?)?(19|20)\d\d[- ]?([qhs]\d|[wm]\d\d?)|[qhw]\d\d?[- /](19|20)\d\d"
)
_AMBIGUOUS_NAME_PATTERN = re.compile(r"(?i)num|number|index|idx")
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|(row[ _.]?)?(index|idx)|row[ _.]?(names?)?|#"
    r"|unnamed\W+\d+|__index_level_\d+__"
    r"|(row|line|record|serial|sample|case|s|sl|sr)?[ _.]*(no|nr|num|number)\.?)|.*[a-z](Id|ID)"
)


def infer_type(column: RawColumn) -> ColumnType:
    """Infer the type from the majority of the sampled cells, so that invalid cells are reported."""
    if column.has_lists or re.search(r"\]$|^(STRUCT|MAP|UNION|BLOB)", column.sql_type):
        type_name = "list" if column.has_lists else column.sql_type
        raise TensortreeError(
            f"column {column.name!r} has the unsupported type {type_name}; list it under drop"
        )
    counts = {text: n for text, n in column.sample_counts.items() if text not in NUMERIC_MISSING_MARKERS}
    if counts and set(counts) <= {*BOOLEAN_VALUES, "0", "1"}:
        return "boolean"
    if counts and all(text.isdigit() and len(text) >= 5 for text in counts):
        is_padded = any(text[0] == "0" for text in counts) and len(set(map(len, counts))) == 1
        if is_padded or (len(counts) <= _DISTINCT_VALUE_THRESHOLD and min(map(len, counts)) > 15):
            return "category"  # codes, such as postal codes or hashes
    if column.is_numeric:
        return "number"
    units = {text: match[1] for text in counts if (match := match_number(text))}
    numbers = {text for text, unit in units.items() if not unit or is_currency_or_percent(unit)}
    if _is_majority(numbers, counts):
        return "number"
    if _is_duration(counts):
        return "duration"
    if sum(bool(re.fullmatch(r"\d+ ?: ?\d+", text)) for text in counts) > len(counts) / 2:
        return "category"  # scores or ratios
    if _is_majority(
        {text for order in get_args(DateOrder) for text in match_sampled_dates(column, order)}, counts
    ):
        return "date"
    if len(set(units.values())) <= 5 and len(units) > _DISTINCT_VALUE_THRESHOLD / 2:
        numbers |= units.keys()
    if len(counts) > _DISTINCT_VALUE_THRESHOLD:
        numbers |= {text for text in counts.keys() - units if match_number(_QUALIFIER_PATTERN.sub("", text))}
    return "number" if _is_majority(numbers, counts) else "category"


def is_identifier(column: RawColumn, column_type: ColumnType) -> bool:
    """Return whether the column identifies rows, which would let a model memorize them or their order."""
    texts = column.sample_counts
    if column_type == "category":
        has_row_names = column.sql_name == "c0" and not column.header_text
        unique_fraction, is_candidate = 0.5, has_row_names or len(texts) > _DISTINCT_VALUE_THRESHOLD
    else:
        unique_fraction = 0.9
        is_candidate = (
            column_type == "number"
            and bool(_IDENTIFIER_NAME_PATTERN.fullmatch(column.name))
            and all(re.fullmatch(r"[0-9]+([.,]0)?", text) for text in texts)
            and (not _AMBIGUOUS_NAME_PATTERN.fullmatch(column.name) or _is_row_counter(column))
        )
    if not is_candidate or len(texts) <= unique_fraction * texts.total():
        return False
    # A sample overstates uniqueness, so the entire column must confirm it.
    distinct_count, row_count, frequent_count = column.count_values(_FREQUENT_VALUE_ROWS)
    return distinct_count > unique_fraction * row_count and frequent_count < 0.2 * row_count


def _is_row_counter(column: RawColumn) -> bool:
    """Return whether the integers are consecutive in any order, or increase as in a filtered file."""
    values = [int(re.split("[.,]", text)[0]) for text in column.sample_counts]
    if not values:
        return False
    density = column.table.row_count / (max(values) - min(values) + 1)
    return density >= 0.95 or (density >= 0.1 and values == sorted(values))


def reject_measurements(column: RawColumn) -> None:
    """Raise an error if the cells are values such as 120/80 or 1998Q2, which must not be excluded as text."""
    pairs = list(filter(_NUMBER_PAIR_PATTERN.fullmatch, column.sample_counts))
    if len(pairs) > 0.9 * len(column.sample_counts):
        raise TensortreeError(
            f"column {column.name!r} has two numbers in each cell, such as {pairs[0]!r}. Split it into two "
            f"columns, list it under drop, or set types: {{{column.name!r}: category}}."
        )
    measurements = list(filter(_MEASUREMENT_PATTERN.fullmatch, column.sample_counts))
    if len(measurements) > 0.9 * len(column.sample_counts):
        raise TensortreeError(
            f"column {column.name!r} has numbers with varying text, such as {measurements[0]!r}. Convert "
            f"it to numbers, list it under drop, or set types: {{{column.name!r}: category}}."
        )


def _is_majority(matches: set[str], counts: Mapping[str, int]) -> bool:
    match_count, cell_count = sum(counts.get(text, 0) for text in matches), sum(counts.values())
    # Many distinct mismatches indicate alphanumeric codes, such as ticket numbers.
    if len(counts) - len(matches) > _DISTINCT_VALUE_THRESHOLD and match_count < 0.9 * cell_count:
        return False
    return bool(matches) and (2 * len(matches) >= len(counts) or 2 * match_count >= cell_count)


def _is_duration(counts: Mapping[str, int]) -> bool:
    durations = {text for text in counts if math.isfinite(parse_duration(text, 60))}
    if sum(bool(re.fullmatch(r"\d+:\d+", text)) for text in counts.keys() - durations) > 1:
        return False  # 3:10 is a score if 2:1 is in the same column
    has_evidence = any(map(is_clock_time, durations)) or len(durations) > _DISTINCT_VALUE_THRESHOLD / 2
    return has_evidence and _is_majority(durations, counts)
