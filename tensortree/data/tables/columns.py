"""Encoders for input columns, fitted on the training rows."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NotRequired, Self, TypedDict

import jax
import numpy as np

from tensortree.data.serialization import JsonObject, validate_json
from tensortree.data.tables import letter_case
from tensortree.data.tables.layout import normalize_text
from tensortree.data.tables.raw_table import RawColumn
from tensortree.errors import TensortreeError

type ColumnEncoder = NumericEncoder | CategoricalEncoder
type NumericType = Literal["number", "boolean", "date", "duration"]

# The most frequent categories are all encoded. Further ones need enough rows to learn from.
BASE_CATEGORIES, MAX_CATEGORIES, MIN_CATEGORY_ROWS = 256, 4096, 10
_SECONDS_PER_DAY = 86_400.0
_DATE_PERIODS = [_SECONDS_PER_DAY, 7 * _SECONDS_PER_DAY, 365.2425 * _SECONDS_PER_DAY]


class _NumericEncoderJson(TypedDict):
    name: str
    kind: NumericType
    median: float
    mean: float
    deviation: float
    low: float
    high: float
    flags_blanks: bool
    cycles: list[float]


@dataclass(frozen=True)
class NumericEncoder:
    """Standardizes values, with median imputation, a missing-value indicator and periodic date features."""

    name: str
    column_type: NumericType
    median: float
    mean: float
    standard_deviation: float
    minimum: float
    maximum: float
    has_missing_indicator: bool
    periods: list[float]  # in seconds

    @classmethod
    def fit(cls, name: str, column_type: NumericType, values: np.ndarray) -> Self | None:
        """Fit an encoder to `values`; return None if they are constant."""
        observed = values[~np.isnan(values)]
        has_missing = len(observed) < len(values)
        if not len(observed) or (observed.min() == observed.max() and not has_missing):
            return None
        minimum, maximum = float(observed.min()), float(observed.max())
        if max(-minimum, maximum) > 1e150:  # the variance would overflow
            raise TensortreeError(
                f"column {name!r} ranges from {minimum:g} to {maximum:g}, which is too large to standardize. "
                "If such a value marks missing data, replace it with an empty cell."
            )
        periods = []
        if column_type == "date":
            periods = [
                period
                for period in _DATE_PERIODS
                if maximum - minimum > period / 2 and np.ptp(observed % period)
            ]
        elif column_type == "duration":
            is_time_of_day = (
                minimum >= 0 and maximum - minimum > _SECONDS_PER_DAY / 2 and maximum <= _SECONDS_PER_DAY
            )
            periods = [_SECONDS_PER_DAY] if is_time_of_day else []
        else:
            is_boolean = minimum >= 0 and maximum <= 1 and np.isin(observed, (0, 1)).all()
            column_type = "boolean" if is_boolean else "number"
        return cls(
            name=name,
            column_type=column_type,
            median=float(np.median(observed)),
            mean=float(observed.mean()),
            standard_deviation=(float(observed.std()) if minimum < maximum else 0) or 1.0,
            minimum=minimum,
            maximum=maximum,
            has_missing_indicator=has_missing,
            periods=periods,
        )

    def to_json(self) -> JsonObject:
        return {
            "name": self.name,
            "kind": self.column_type,
            "median": self.median,
            "mean": self.mean,
            "deviation": self.standard_deviation,
            "low": self.minimum,
            "high": self.maximum,
            "flags_blanks": self.has_missing_indicator,
            "cycles": list(self.periods),
        }

    @classmethod
    def from_json(cls, value: JsonObject) -> Self:
        stored = validate_json(_NumericEncoderJson, value)
        return cls(
            name=stored["name"],
            column_type=stored["kind"],
            median=stored["median"],
            mean=stored["mean"],
            standard_deviation=stored["deviation"],
            minimum=stored["low"],
            maximum=stored["high"],
            has_missing_indicator=stored["flags_blanks"],
            periods=stored["cycles"],
        )

    def encode_values(self, values: np.ndarray) -> list[np.ndarray]:
        """Return one array per feature: the standardized value, sines and cosines, and the indicator."""
        is_missing = np.isnan(values)
        values = np.where(is_missing, self.median, values) if is_missing.any() else values
        features = [(values - self.mean) / self.standard_deviation]
        for period in self.periods:
            angles = values * (2 * np.pi / period)
            features += [np.sin(angles), np.cos(angles)]
        if self.has_missing_indicator:
            features.append(is_missing)
        return [feature.astype(jax.dtypes.canonicalize_dtype(float)) for feature in features]

    def warn_on_outliers(self, column: RawColumn, values: np.ndarray) -> None:
        """Warn about `values` that are more than half the training range outside that range."""
        margin = (self.maximum - self.minimum) / 2
        is_outlier = (values < self.minimum - margin) | (values > self.maximum + margin)
        _warn_on_rows(column, is_outlier, f"is far outside the training range, {self._format_range()}")

    def describe_encoding(self) -> str:
        return "boolean" if self.column_type == "boolean" else f"{self.column_type}, {self._format_range()}"

    def _format_range(self) -> str:
        bounds = self.minimum, self.maximum
        if self.column_type == "date":
            return " to ".join(
                str(np.datetime64(int(bound // 60), "m")).replace("T", " ") for bound in bounds
            )
        return " to ".join(f"{bound:.6g}" for bound in bounds) + " seconds" * (self.column_type == "duration")


class _CategoricalEncoderJson(TypedDict):
    name: str
    kind: Literal["category"]
    values: list[str]
    case_sensitive: NotRequired[bool]


@dataclass(frozen=True)
class CategoricalEncoder:
    """Maps the most frequent categories to indices, and all others to -1. "" is the missing value."""

    name: str
    categories: list[str]
    is_case_sensitive: bool = False

    @classmethod
    def fit(
        cls, name: str, texts: list[str], text_indices: np.ndarray, y: np.ndarray, ignore_case: bool | None
    ) -> Self | None:
        """Fit an encoder to the result of `read_categories` and the targets; return None if constant."""
        counts = count_rows_by_text(texts, text_indices)
        if ignore_case is None:
            groups = letter_case.group_case_variants(counts)
            ignore_case = not groups or not (
                letter_case.has_case_sensitive_codes(counts, groups)
                or letter_case.is_case_predictive(groups, texts, text_indices, y)
            )
        if ignore_case:
            counts = count_rows_by_text([text.casefold() for text in texts], text_indices)
        by_frequency = sorted(counts, key=lambda text: (-counts[text], text))
        categories = by_frequency[:BASE_CATEGORIES] + [
            text for text in by_frequency[BASE_CATEGORIES:MAX_CATEGORIES] if counts[text] >= MIN_CATEGORY_ROWS
        ]
        return cls(name, sorted(categories), not ignore_case) if len(counts) > 1 else None

    def to_json(self) -> JsonObject:
        case_entry = {"case_sensitive": True} if self.is_case_sensitive else {}
        return {"name": self.name, "kind": "category", "values": list(self.categories), **case_entry}

    @classmethod
    def from_json(cls, value: JsonObject) -> Self:
        stored = validate_json(_CategoricalEncoderJson, value)
        return cls(stored["name"], stored["values"], stored.get("case_sensitive", False))

    def _resolve_case(self, texts: list[str]) -> list[str]:
        """Return `texts` in the case of the categories, wherever only one category matches."""
        if not self.is_case_sensitive:
            return [text.casefold() for text in texts]
        counts = Counter(map(str.casefold, self.categories))
        category_by_casefold = {
            text.casefold(): text for text in self.categories if counts[text.casefold()] == 1
        }
        return [category_by_casefold.get(text.casefold(), text) for text in texts]

    def encode_values(self, texts: list[str], text_indices: np.ndarray) -> list[np.ndarray]:
        return [
            lookup_category_indices(self.categories, self._resolve_case(texts), text_indices).astype(np.int16)
        ]

    def warn_on_unknown_categories(
        self, column: RawColumn, texts: list[str], text_indices: np.ndarray
    ) -> None:
        is_unknown = (
            lookup_category_indices([*self.categories, ""], self._resolve_case(texts), text_indices) < 0
        )
        adjective = "seen" if len(self.categories) < BASE_CATEGORIES else "common"
        _warn_on_rows(
            column, is_unknown, f"is a category not {adjective} in training, and is encoded as zeros"
        )

    def describe_encoding(self) -> str:
        preview = ", ".join(category[:20] or "(blank)" for category in self.categories[:4])
        return f"{len(self.categories)} categories: {preview}{', ...' * (len(self.categories) > 4)}"


def normalize_category(text: str, missing_markers: set[str], keep_case: bool = False) -> str:
    """Return the canonical form of a category, or "" if it is missing.

    The codes 01, 1 and 1.0 are equal, because spreadsheets convert between them.
    """
    key = normalize_text(text, keep_case)
    return (
        ""
        if key.casefold() in missing_markers
        else re.sub(r"^0*([0-9]+)([.,]0)?$", r"\1", key.rstrip(".") or key)
    )


def read_categories(column: RawColumn) -> tuple[list[str], np.ndarray]:
    """Return the canonical form of each unique text in its original case, and each row's index into them."""
    texts, text_indices = column.factorize_texts()
    return [
        normalize_category(text, column.table.missing_markers, keep_case=True) for text in texts
    ], text_indices


def count_rows_by_text(texts: list[str], text_indices: np.ndarray) -> Counter[str]:
    """Count the rows of each text that occurs. `texts` may contain duplicates."""
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(text_indices, minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    return +counts


def lookup_category_indices(categories: list[str], texts: list[str], text_indices: np.ndarray) -> np.ndarray:
    """Return each row's index in `categories`, or -1 if it is absent."""
    index_by_category = {category: index for index, category in enumerate(categories)}
    index_by_text = np.array([index_by_category.get(text, -1) for text in texts], np.int32)
    return np.asarray(index_by_text[text_indices])


def _warn_on_rows(column: RawColumn, row_mask: np.ndarray, message: str) -> None:
    """Warn about the first row in `row_mask`, if there is one."""
    if row_count := int(row_mask.sum()):
        suffix = f" ({row_count:,} rows are affected)" * (row_count > 1)
        location = column.describe_cell(int(row_mask.argmax()))
        warnings.warn(f"{column.table.file}: {location} {message}{suffix}", stacklevel=1)
