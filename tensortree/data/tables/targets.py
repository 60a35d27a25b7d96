"""The encoder for the target column: class indices, or standardized regression targets."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NotRequired, Self, TypedDict

import jax
import numpy as np

from tensortree.data.dataset import Task
from tensortree.data.serialization import JsonObject, validate_json
from tensortree.data.tables import letter_case
from tensortree.data.tables.columns import (
    count_rows_by_text,
    lookup_category_indices,
    normalize_category,
    read_categories,
)
from tensortree.data.tables.layout import normalize_text
from tensortree.data.tables.number_parsing import BOOLEAN_VALUES
from tensortree.data.tables.raw_table import RawColumn
from tensortree.data.tables.type_inference import ColumnType, infer_type
from tensortree.data.tables.value_formats import ValueParser
from tensortree.errors import TensortreeError

MAX_INFERRED_CLASSES = 20
MAX_CLASSES = 10_000


class _TargetEncoderJson(TypedDict):
    name: str
    kind: ColumnType
    labels: list[str] | None
    mean: float
    deviation: float
    is_exact: NotRequired[bool]  # absent from runs that predate `exact_labels`
    case_sensitive: NotRequired[bool]


@dataclass
class TargetEncoder:
    """Maps labels to class indices, or standardizes regression targets."""

    name: str
    column_type: ColumnType
    labels: list[str] | None  # None for regression
    mean: float = 0.0
    standard_deviation: float = 1.0
    exact_labels: bool = False  # whether labels are compared without normalization
    is_case_sensitive: bool = False

    @classmethod
    def fit(
        cls,
        column: RawColumn,
        parser: ValueParser,
        column_type: ColumnType | None,
        task: Task | None,
        exact_labels: bool,
        ignore_case: bool | None,
    ) -> Self:
        """Infer the task and, for classification, the labels. The caller fits the standardization."""
        column_type = "category" if exact_labels else column_type or infer_type(column)
        if column_type == "duration":
            if task != "classification":
                return cls(column.name, column_type, None)
            column_type = "category"
        if column_type == "number" and task != "regression" and _has_colliding_numbers(column, task):
            column_type = "category"
        if column_type == "date":
            if not task or task == "regression":
                raise TensortreeError(
                    f"the target {column.name!r} contains dates; convert it to a number of days"
                )
            column_type = "category"
        if task == "regression":
            return cls(column.name, "boolean" if column_type == "boolean" else "number", None)
        if column_type == "number" and not task:
            values = parser.parse_column(column, column_type)
            observed = values[~np.isnan(values)]
            unique_values = np.unique(observed)
            has_few_values = len(unique_values) <= max(2, min(MAX_INFERRED_CLASSES, len(observed) / 5))
            if not has_few_values or (unique_values % 1).any():
                return cls(column.name, column_type, None)
        is_case_sensitive = (
            column_type == "category" and not exact_labels and _is_case_sensitive(column, ignore_case)
        )
        encoder = cls(
            column.name, column_type, [], exact_labels=exact_labels, is_case_sensitive=is_case_sensitive
        )
        encoder.labels = encoder._find_labels(column, parser, warn_on_merge=ignore_case is None)
        if column_type == "category" and column.table.has_default_markers:
            _reject_ambiguous_markers(column, encoder.labels)
        class_count, row_count = len(encoder.labels), column.table.row_count
        if not 2 <= class_count <= MAX_CLASSES or (class_count > max(20, row_count / 2) and not task):
            raise TensortreeError(
                f"the target {column.name!r} has {class_count:,} distinct labels in {row_count:,} rows. "
                f"Classification needs from 2 to {MAX_CLASSES:,}, each in several rows."
            )
        return encoder

    def to_json(self) -> JsonObject:
        return {
            "name": self.name,
            "kind": self.column_type,
            "labels": None if self.labels is None else list(self.labels),
            "mean": self.mean,
            "deviation": self.standard_deviation,
            "is_exact": self.exact_labels,
            **({"case_sensitive": True} if self.is_case_sensitive else {}),
        }

    @classmethod
    def from_json(cls, value: JsonObject) -> Self:
        stored = validate_json(_TargetEncoderJson, value)
        return cls(
            name=stored["name"],
            column_type=stored["kind"],
            labels=stored["labels"],
            mean=stored["mean"],
            standard_deviation=stored["deviation"],
            exact_labels=stored.get("is_exact", False),
            is_case_sensitive=stored.get("case_sensitive", False),
        )

    @property
    def task(self) -> Task:
        return "classification" if self.labels else "regression"

    def read_values(self, column: RawColumn, parser: ValueParser) -> np.ndarray:
        """Return class indices or regression targets as floats, with NaN for a missing value."""
        if self.labels is None:
            return parser.parse_column(column, self.column_type)
        keys, _, text_indices = self._read_labels(column, parser)
        class_keys = [*map(self._normalize_label, self.labels), ""]
        class_indices = lookup_category_indices(class_keys, keys, text_indices)
        if (class_indices < 0).any():
            location = column.describe_cell(int(class_indices.argmin()))
            raise TensortreeError(f"{location} is not a label of the training data")
        return np.where(class_indices < len(self.labels), class_indices, np.nan)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Convert the result of `read_values` to int32 labels or standardized floats."""
        if self.labels:
            return values.astype(np.int32)
        return np.asarray(
            (values - self.mean) / self.standard_deviation, jax.dtypes.canonicalize_dtype(float)
        )

    def _find_labels(self, column: RawColumn, parser: ValueParser, warn_on_merge: bool) -> list[str]:
        """Return the most frequent display text of each class, in class order."""
        keys, display_texts, text_indices = self._read_labels(column, parser)
        counts = count_rows_by_text(display_texts, text_indices)
        by_frequency = sorted(
            zip(keys, display_texts, strict=True), key=lambda pair: (counts[pair[1]], pair[1])
        )
        label_by_key = {key: text for key, text in by_frequency if key}
        if self.column_type != "category":
            return [label_by_key[key] for key in sorted(label_by_key, key=float)]
        for key, text in by_frequency if warn_on_merge and not letter_case.has_common_labels(counts) else ():
            if key and text != label_by_key[key] and 3 * counts[text] > counts[label_by_key[key]]:
                warnings.warn(
                    f"the labels {text!r} and {label_by_key[key]!r} count as one class; "
                    "set exact_labels=True to distinguish them",
                    stacklevel=1,
                )
                break
        return [label_by_key[key] for key in sorted(label_by_key)]

    def _normalize_label(self, label: str) -> str:
        if self.exact_labels:
            return label
        key = normalize_category(label, set(), self.is_case_sensitive)
        return key if self.column_type == "category" else _format_number(float(BOOLEAN_VALUES.get(key, key)))

    def _read_labels(self, column: RawColumn, parser: ValueParser) -> tuple[list[str], list[str], np.ndarray]:
        """Return each unique text's key ("" if missing) and display text, and each row's index into them."""
        texts, text_indices = column.factorize_texts()
        display_texts, missing_markers = (
            [" ".join(text.split()) for text in texts],
            column.table.missing_markers,
        )
        if self.exact_labels:
            keys = ["" if normalize_text(text) in missing_markers else text for text in display_texts]
        elif self.column_type == "category":
            keys = [normalize_category(text, missing_markers, self.is_case_sensitive) for text in texts]
        else:
            values = np.empty(len(texts))
            values[text_indices] = parser.parse_column(column, self.column_type)
            keys = list(map(_format_number, values.tolist()))
            display_texts = [
                text if key and (text.isdigit() or text.lower() in BOOLEAN_VALUES) else key
                for text, key in zip(display_texts, keys, strict=True)
            ]
        return keys, display_texts, text_indices


def _reject_ambiguous_markers(column: RawColumn, labels: list[str]) -> None:
    """Raise if a default missing-value marker may be a class: it is frequent, or is NA among codes."""
    texts, text_indices = column.factorize_texts()
    counts = count_rows_by_text([text.strip() for text in texts], text_indices)
    has_codes = 2 * sum(bool(re.fullmatch("[A-Z][A-Za-z]|[A-Z]{3,5}", label)) for label in labels) > len(
        labels
    )
    has_codes = has_codes and not letter_case.has_common_labels(Counter(labels))
    for text, count in counts.items():
        is_frequent = count >= max(5, 0.2 * min(1, 4 / max(len(labels), 1)) * counts.total())
        key = normalize_text(text)
        if (key in ("na", "n/a", "null", "nan") and is_frequent) or (key == "na" and has_codes):
            raise TensortreeError(
                f"the target {column.name!r} is {text!r} in {count:,} of {counts.total():,} rows, which "
                f"may be a class or a missing value. Set blanks: [] if it is a class, or blanks: [{text!r}] "
                "to drop these rows."
            )


def _is_case_sensitive(column: RawColumn, ignore_case: bool | None) -> bool:
    """Return whether labels that differ only in letter case are different classes."""
    if ignore_case is not None:
        return not ignore_case
    counts = count_rows_by_text(*read_categories(column))
    if not (groups := letter_case.group_case_variants(counts)):
        return False
    if len(groups[0]) == len(counts.keys() - {""}) or letter_case.has_case_sensitive_codes(counts, groups):
        return True
    # Inconsistent case affects several labels or few rows; a real distinction (Polish, polish) does not.
    (first, first_count), (second, second_count), *_ = groups[0]
    if (
        len(groups) == 1
        and second_count >= 5
        and 3 * second_count > first_count
        and not letter_case.has_common_labels(counts)
    ):
        raise TensortreeError(
            f"the target {column.name!r} has the labels {first!r} ({first_count:,} rows) and {second!r} "
            f"({second_count:,} rows). Set data.ignore_case=true if they are one class, "
            "or false if they are two."
        )
    return False


def _has_colliding_numbers(column: RawColumn, task: Task | None) -> bool:
    """Return whether the labels are codes that parsing would merge: 1.1 and 1.10, or long integers."""
    texts = column.sample_counts
    if len(texts) > (MAX_CLASSES if task else 2 * MAX_INFERRED_CLASSES):
        return False
    if any(text.isdigit() and len(text) > 15 for text in texts):
        return bool(task) or len(texts) <= MAX_INFERRED_CLASSES
    # The texts of each fraction. If there are several fractions with two each, the file mixes number formats.
    counts = Counter(text.rstrip("0") for text in texts if re.fullmatch(r"[0-9]+\.[0-9]*[1-9]0*", text))
    repeated_counts = Counter(
        text.rstrip("0") for text in texts if texts[text] > 1 and text.rstrip("0") in counts
    )
    is_mixed_format = len(counts) > 1 and min(counts.values()) > 1
    if task:
        return max(counts.values(), default=0) > 1
    return (
        max(repeated_counts.values(), default=0) > 1
        and not is_mixed_format
        and len(texts) <= texts.total() / 5
    )


def _format_number(number: float) -> str:
    return "" if np.isnan(number) else repr(number + 0.0).removesuffix(".0")
