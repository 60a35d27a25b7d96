"""Selection of the formats in which a table's numbers, dates and durations are written.

A parsed column is a float array with NaN for a missing value.
"""

import datetime
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypedDict, get_args

import numpy as np

from tensortree.data.tables import dates, durations, number_parsing
from tensortree.data.tables.amounts import is_currency_or_percent
from tensortree.data.tables.dates import DateOrder
from tensortree.data.tables.layout import normalize_column_name, normalize_text
from tensortree.data.tables.number_parsing import DIGITS_PATTERNS
from tensortree.data.tables.raw_table import NUMERIC_MISSING_MARKERS, RawColumn, RawTable
from tensortree.data.tables.type_inference import ColumnType
from tensortree.errors import TensortreeError

DecimalMark = Literal[".", ","]


class ColumnFormat(TypedDict, total=False):
    """What the training file determines about one column's values. It is stored with the run."""

    unit: str  # a currency, "%" or a unit of measurement
    origin: int  # subtracted from integers that float64 cannot distinguish
    last_year: int  # the last year that two digits denote
    is_past: bool  # whether a date with a two-digit year is never after `latest_time`
    latest_time: int  # in seconds since 1970; the default is the end of the current date
    leading_unit: int  # the seconds that the 3 of 3:10 counts
    guessed_range: list[float]  # the training range in seconds, if no cell determined `leading_unit`


type ColumnFormats = dict[str, ColumnFormat]  # by normalized column name


class ValueParser:
    """Parses the values of one table's columns.

    A value format is a decimal mark or a date order. The options `decimal` and `dates` fix it. Otherwise
    the other `columns` resolve an ambiguous column, and then `training_formats`, the training file's formats.

    `column_formats` are inferred if `training_formats` is None. Stored preprocessing that has none
    ignores currencies and UTC offsets, as it did in training.
    """

    def __init__(
        self,
        table: RawTable,
        columns: list[RawColumn],
        decimal: DecimalMark | None = None,
        dates: DateOrder | None = None,
        training_formats: Iterable[str] | None = None,
        column_formats: ColumnFormats | None = None,
    ) -> None:
        for column in columns:
            column.require_unique_name()
        self.table, self.columns, self.decimal, self.dates = table, columns, decimal, dates
        self.is_fitting = training_formats is None
        self.is_legacy = not self.is_fitting and column_formats is None
        self.training_formats = list(training_formats or ())
        self.column_formats = column_formats or {}
        self.separator = table.metadata.separator
        #: The formats selected so far, which become the `training_formats` for other files.
        self.selected_formats: set[str] = set()

    def parse_column(
        self, column: RawColumn, column_type: ColumnType, *, is_input: bool = False
    ) -> np.ndarray:
        """Return the column's values, with dates and durations in seconds. An input may get an origin."""
        key = normalize_column_name(column.name)
        column_format = self.column_formats.get(key, {})
        if column_type == "date":
            values = self._parse_dates(column, column_format)
        elif column_type == "duration":
            values = self._parse_durations(column, column_format)
        else:
            values = self._parse_numbers(column, column_type, column_format)
            if self.is_fitting and is_input and (origin := number_parsing.find_origin(column, values)):
                column_format["origin"] = origin
            if "origin" in column_format:
                values = number_parsing.subtract_origin(column, values, column_format["origin"])
        if self.is_fitting and column_format:
            self.column_formats[key] = column_format
        return values

    def _parse_numbers(
        self, column: RawColumn, column_type: ColumnType, column_format: ColumnFormat
    ) -> np.ndarray:
        units_by_mark = {}

        def parse_with_mark(mark: str) -> np.ndarray:
            values, units_by_mark[mark] = number_parsing.parse_numbers(column, mark, column_type == "boolean")
            return values

        marks = (
            ["."] if column.has_typed_numbers else [self.decimal] if self.decimal else get_args(DecimalMark)
        )
        mark, values = self._parse_with_best_format(
            column, column_type, marks, parse_with_mark, self._default_decimal_mark
        )
        units, unit = units_by_mark[mark], column_format.get("unit", "")
        if self.is_legacy:
            units = {name: indices for name, indices in units.items() if not is_currency_or_percent(name)}
        elif units and not unit:
            selected_unit = number_parsing.select_unit(values, units)
            if self.is_fitting and selected_unit:
                unit = column_format["unit"] = selected_unit
            elif is_currency_or_percent(selected_unit):
                unit = selected_unit  # the training file had no symbols
        number_parsing.validate_units(column, values, units, unit)
        return values

    def _parse_dates(self, column: RawColumn, column_format: ColumnFormat) -> np.ndarray:
        default_order = self._default_date_order  # first, because it may overwrite the table `texts`
        _, text_indices = column.factorize_texts()
        last_years = {}

        def parse_in_order(order: str) -> np.ndarray:
            parse_texts = functools.partial(
                dates.parse_dates, column, order, apply_offsets=not self.is_legacy
            )
            if self.is_fitting:
                values, last_years[order] = dates.infer_century(column, parse_texts)
            else:
                values = parse_texts(column_format.get("last_year", dates.LEGACY_LAST_YEAR))
                if column_format.get("is_past"):
                    latest_time = column_format.get("latest_time", dates.get_end_of_today())
                    values = dates.move_to_past(values, parse_texts, latest_time)
            return np.asarray(values[text_indices])

        orders = [self.dates] if self.dates else get_args(DateOrder)
        order, values = self._parse_with_best_format(column, "date", orders, parse_in_order, default_order)
        if self.is_fitting:
            column_format["last_year"] = last_years[order]
            if dates.is_birth_date(column):
                column_format["is_past"] = True
                if last_years[order] <= datetime.date.today().year:  # Training rows must keep their century.
                    column_format["latest_time"] = dates.get_end_of_today()
        return values

    def _parse_durations(self, column: RawColumn, column_format: ColumnFormat) -> np.ndarray:
        raw_texts, text_indices = column.factorize_texts()
        texts = list(map(normalize_text, raw_texts))
        if self.is_fitting:
            column_format["leading_unit"] = durations.infer_leading_unit(texts, column.name)
        markers, unit = (
            self.table.missing_markers | NUMERIC_MISSING_MARKERS,
            column_format.get("leading_unit", 60),
        )
        seconds = [np.nan if text in markers else durations.parse_duration(text, unit) for text in texts]
        values: np.ndarray = np.array(seconds)[text_indices]
        if np.isinf(values).any():
            raise _build_invalid_cell_error(column, "duration", values)
        is_explicit = ~np.array(list(map(durations.is_ambiguous_time, texts)))[text_indices] & (values > 0)
        if self.is_fitting and not is_explicit.any() and not np.isnan(values).all():
            column_format["guessed_range"] = [float(np.nanmin(values)), float(np.nanmax(values))]
        elif "guessed_range" in column_format:
            minimum, maximum = column_format["guessed_range"]
            is_two_part = np.array([bool(re.fullmatch(r"\d+:[\d.,]+", text)) for text in texts])[text_indices]
            is_distant = values > 2 * maximum if unit == 60 else values < minimum / 2
            if (is_conflict := is_explicit & ~is_two_part & is_distant).any():
                raise TensortreeError(
                    f"{column.describe_cell(int(is_conflict.argmax()))} may not have the scale of the "
                    f"training file, whose times were read as {'MM:SS' if unit == 60 else 'HH:MM'}. Write it "
                    "with two parts as in the training file, or train on times written as HH:MM:SS."
                )
        return values

    def _parse_with_best_format(
        self,
        column: RawColumn,
        column_type: ColumnType,
        formats: Sequence[str],
        parse: Callable[[str], np.ndarray],
        default_format: str | None,
    ) -> tuple[str, np.ndarray]:
        """Return the format that is valid for every cell and its values; raise if there is none, or a tie."""
        results = {}
        for value_format in sorted(formats, key=lambda value_format: value_format != default_format):
            results[value_format] = parse(value_format)
            if value_format == default_format and not np.isinf(results[value_format]).any():
                break
        valid_results = {key: values for key, values in results.items() if not np.isinf(values).any()}
        if not valid_results:
            values = min(results.values(), key=lambda values: np.isinf(values).sum())
            raise _build_invalid_cell_error(column, column_type, values)
        if len(valid_results) > 1:
            first, *others = valid_results.values()
            if not (is_ambiguous := (first != np.array(others)).any(0) & ~np.isnan(first)).any():
                return next(iter(valid_results)), first
            valid_formats = " or ".join(valid_results)
            valid_results = {
                key: values
                for key, values in valid_results.items()
                if self._serialize_format(key) in self.training_formats
            }
            if len(valid_results) != 1:
                fix = f"dates to {valid_formats}" if column_type == "date" else "decimal to '.' or ','"
                raise TensortreeError(
                    f"{column.describe_cell(int(is_ambiguous.argmax()))} is ambiguous. Set the option {fix}, "
                    f"or types: {{{column.name!r}: category}}."
                )
        ((value_format, values),) = valid_results.items()
        self.selected_formats.add(self._serialize_format(value_format))
        return value_format, values

    def _serialize_format(self, value_format: str) -> str:
        """Return the name of `value_format` in `preprocessing.json`. These strings must not change."""
        if value_format not in DIGITS_PATTERNS:
            return value_format
        return f"decimal {value_format}" + " between semicolons" * (self.separator == ";")

    @functools.cached_property
    def _default_decimal_mark(self) -> str | None:
        def list_valid_marks(column: RawColumn) -> list[str]:
            texts = () if column.has_typed_numbers else column.sample_counts.keys() - NUMERIC_MISSING_MARKERS
            return number_parsing.list_valid_marks(texts)

        if mark := self._find_common_format(list_valid_marks):
            return mark
        # A predictions file is comma-separated, whichever separator and decimal mark its input had.
        if self.table.is_prediction_output and any("decimal ," in name for name in self.training_formats):
            has_commas = any(
                "," in text and number_parsing.match_number(text)
                for column in self.columns
                for text in column.sample_counts
            )
            return "," if has_commas else None
        return "." if self.separator == "," else None

    @functools.cached_property
    def _default_date_order(self) -> str | None:
        def list_valid_orders(column: RawColumn) -> list[str]:
            texts = column.sample_counts.keys() - NUMERIC_MISSING_MARKERS
            return [
                order for order in get_args(DateOrder) if dates.match_sampled_dates(column, order) >= texts
            ]

        return self._find_common_format(list_valid_orders)

    def _find_common_format(self, list_valid_formats: Callable[[RawColumn], list[str]]) -> str | None:
        """Return the format on which all unambiguous text columns agree, or None."""
        text_columns = [column for column in self.columns if column.sql_type == "VARCHAR"]
        formats = {valid[0] for valid in map(list_valid_formats, text_columns) if len(valid) == 1}
        return formats.pop() if len(formats) == 1 else None


def _build_invalid_cell_error(
    column: RawColumn, column_type: ColumnType, values: np.ndarray
) -> TensortreeError:
    is_invalid = np.isinf(values)
    return TensortreeError(
        f"{column.describe_cell(int(is_invalid.argmax()))} is not a {column_type}, in a column of "
        f"type {column_type} ({is_invalid.sum():,} of {len(is_invalid):,} cells are invalid). "
        "Fix it, or list its text under blanks. "
        f"To train on the column as text, set types: {{{column.name!r}: category}}."
    )
