"""A table's fitted preprocessing: the encoders of all columns, and their JSON form."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tensortree.data.dataset import ArraySplit, Dataset, Split, Task
from tensortree.data.serialization import INVALID_PREPROCESSING, JsonObject, validate_json
from tensortree.data.tables.columns import (
    CategoricalEncoder,
    ColumnEncoder,
    NumericEncoder,
    read_categories,
)
from tensortree.data.tables.layout import normalize_column_name
from tensortree.data.tables.leakage import TargetCopyWarning, is_target_copy
from tensortree.data.tables.raw_table import RawColumn
from tensortree.data.tables.targets import TargetEncoder
from tensortree.data.tables.type_inference import ColumnType, infer_type, is_identifier, reject_measurements
from tensortree.data.tables.value_formats import ColumnFormats, ValueParser
from tensortree.errors import TensortreeError, prefix_errors

type Features = dict[str, np.ndarray]  # "numbers" and "categories", each `[rows, features]`
type EncodedColumn = tuple[ColumnEncoder, list[np.ndarray]]


@dataclass(frozen=True)
class FeatureConcatenator:
    """Concatenates numeric and one-hot features. It runs per batch on the device, to save host memory."""

    category_counts: tuple[int, ...]

    def __call__(self, x: dict[str, jax.Array]) -> jax.Array:
        features = [x["numbers"]] if "numbers" in x else []
        if self.category_counts:
            column_indices = np.repeat(np.arange(len(self.category_counts)), self.category_counts)
            category_indices = np.concatenate([np.arange(count) for count in self.category_counts])
            features.append((x["categories"][:, column_indices] == category_indices).astype(float))
        return jnp.concatenate(features, -1)


class _TablePreprocessingJson(TypedDict):
    target: JsonObject
    columns: list[JsonObject]
    left_out: dict[str, str]
    habits: list[str]
    formats: NotRequired[ColumnFormats]
    target_copies: NotRequired[list[str]]


@dataclass(frozen=True)
class TablePreprocessing:
    """The encoders and value formats fitted on the training rows, and stored with a run."""

    target_encoder: TargetEncoder
    column_encoders: list[ColumnEncoder]
    excluded_columns: dict[str, str]  # column name -> reason
    value_formats: list[str]
    column_formats: ColumnFormats | None  # None if the stored preprocessing has none
    target_copies: list[str] = field(default_factory=list)  # the inputs that repeat the target

    def to_json(self) -> JsonObject:
        return {
            "target": self.target_encoder.to_json(),
            "columns": [encoder.to_json() for encoder in self.column_encoders],
            "left_out": dict(self.excluded_columns),
            "habits": list(self.value_formats),
            **({} if self.column_formats is None else {"formats": self.column_formats}),
            **({"target_copies": self.target_copies} if self.target_copies else {}),
        }

    @classmethod
    def from_json(cls, value: JsonObject) -> Self:
        with prefix_errors(INVALID_PREPROCESSING):
            stored = validate_json(_TablePreprocessingJson, value)
            with prefix_errors("target"):
                target_encoder = TargetEncoder.from_json(stored["target"])
            column_encoders: list[ColumnEncoder] = []
            for index, column in enumerate(stored["columns"]):
                encoder_class = CategoricalEncoder if column.get("kind") == "category" else NumericEncoder
                with prefix_errors(f"columns.{index}"):
                    column_encoders.append(encoder_class.from_json(column))
        return cls(
            target_encoder=target_encoder,
            column_encoders=column_encoders,
            excluded_columns=stored["left_out"],
            value_formats=stored["habits"],
            column_formats=stored.get("formats"),
            target_copies=stored.get("target_copies", []),
        )

    @property
    def input_names(self) -> list[str]:
        return [encoder.name for encoder in self.column_encoders]

    def validate_options(self, target: str, drop: Sequence[str], task: Task | None) -> None:
        """Raise an error if the options of `table` contradict this preprocessing."""
        dropped_keys = set(map(normalize_column_name, drop))
        if normalize_column_name(target) != normalize_column_name(self.target_encoder.name):
            conflict = f"target={target!r}, but it has target={self.target_encoder.name!r}"
        elif task not in (None, self.target_encoder.task):
            conflict = f"task={task!r}, but it has task={self.target_encoder.task!r}"
        elif dropped_inputs := [
            name for name in self.input_names if normalize_column_name(name) in dropped_keys
        ]:
            conflict = f"drop lists its inputs {dropped_inputs}"
        else:
            return
        raise TensortreeError(
            f"the saved preprocessing has another target, task or columns: {conflict}. "
            "To initialize from such a run, set partial: true in init."
        )

    def encode_inputs(self, parser: ValueParser, columns: list[RawColumn], warn_on_unseen: bool) -> Features:
        """Encode the input `columns`. `warn_on_unseen` reports outliers and unknown categories."""
        encoded_columns: list[EncodedColumn] = []
        for encoder, column in zip(self.column_encoders, columns, strict=True):
            if isinstance(encoder, CategoricalEncoder):
                texts, text_indices = read_categories(column)
                if warn_on_unseen:
                    encoder.warn_on_unknown_categories(column, texts, text_indices)
                encoded_columns.append((encoder, encoder.encode_values(texts, text_indices)))
            else:
                values = parser.parse_column(column, encoder.column_type)
                if warn_on_unseen:
                    encoder.warn_on_outliers(column, values)
                encoded_columns.append((encoder, encoder.encode_values(values)))
        return _stack_features(encoded_columns)

    def build_dataset(self, train: Split, validation: Split | None = None) -> Dataset:
        target = self.target_encoder
        category_counts = tuple(
            len(encoder.categories)
            for encoder in self.column_encoders
            if isinstance(encoder, CategoricalEncoder)
        )
        statistics = target.mean, target.standard_deviation
        unscale = Partial(_unscale_targets, *statistics)
        return Dataset(
            train,
            validation,
            classes=len(target.labels) if target.labels else None,
            preprocess=FeatureConcatenator(category_counts),
            postprocess=None if target.labels else unscale,
            labels=target.labels,
            fitted=self.to_json(),
            columns={
                target.name: f"target: {target.task}",
                **{encoder.name: encoder.describe_encoding() for encoder in self.column_encoders},
                **{name: f"left out: {reason}" for name, reason in self.excluded_columns.items()},
            },
        )


def fit_preprocessing(
    parser: ValueParser,
    target_encoder: TargetEncoder,
    input_columns: list[RawColumn],
    column_types: Mapping[RawColumn, ColumnType],
    train_rows: ArraySplit,
    ignore_case: bool | None,
) -> tuple[TablePreprocessing, Features]:
    """Fit an encoder for each usable column on `train_rows`, their indices and targets; encode every row."""
    encoded_columns: list[EncodedColumn] = []
    excluded_columns, target_copies = {}, []
    for column in input_columns:
        column_type = column_types.get(column) or infer_type(column)
        if column not in column_types and is_identifier(column, column_type):
            reject_measurements(column)
            excluded_columns[column.name] = "it looks like an identifier or free text"
        elif fitted_column := _fit_column(parser, column, column_type, train_rows, ignore_case):
            encoded_column, train_values = fitted_column
            encoded_columns.append(encoded_column)
            if column not in column_types and is_target_copy(
                train_values, train_rows[1], bool(target_encoder.labels)
            ):
                target_copies.append(column.name)
        else:
            excluded_columns[column.name] = "it is the same in every training row"
    if not encoded_columns:
        reasons = "".join(f" {name!r}: {reason}." for name, reason in excluded_columns.items())
        raise TensortreeError(f"the table has no usable input column.{reasons}")
    if len(target_copies) == len(encoded_columns):
        target_copies = []  # The mapping from these columns is all that there is to learn.
    if target_copies:
        warnings.warn(
            f"{parser.table.file}: the input columns {target_copies} repeat the target "
            f"{target_encoder.name!r}, which inflates the scores. List them under drop, "
            "or under types if they are known at prediction time.",
            TargetCopyWarning,
            stacklevel=1,
        )
    encoders = [encoder for encoder, _ in encoded_columns]
    value_formats = sorted(parser.selected_formats)
    preprocessing = TablePreprocessing(
        target_encoder, encoders, excluded_columns, value_formats, parser.column_formats, target_copies
    )
    return preprocessing, _stack_features(encoded_columns)


def _fit_column(
    parser: ValueParser,
    column: RawColumn,
    column_type: ColumnType,
    train_rows: ArraySplit,
    ignore_case: bool | None,
) -> tuple[EncodedColumn, np.ndarray] | None:
    """Return the encoded column and its training values, or None if those are constant."""
    train_indices, y = train_rows
    if column_type == "category":
        texts, text_indices = read_categories(column)
        categorical = CategoricalEncoder.fit(column.name, texts, text_indices[train_indices], y, ignore_case)
        if not categorical:
            return None
        features = categorical.encode_values(texts, text_indices)
        indices = features[0][train_indices]
        is_missing = (indices == 0) & (categorical.categories[0] == "")
        return (categorical, features), np.where(is_missing, np.nan, indices)
    values = parser.parse_column(column, column_type, is_input=True)
    numeric = NumericEncoder.fit(column.name, column_type, train_values := values[train_indices])
    return ((numeric, numeric.encode_values(values)), train_values) if numeric else None


def _stack_features(encoded_columns: list[EncodedColumn]) -> Features:
    groups: dict[str, list[np.ndarray]] = {}
    for encoder, features in encoded_columns:
        group_name = "categories" if isinstance(encoder, CategoricalEncoder) else "numbers"
        groups.setdefault(group_name, []).extend(features)
    return {name: np.ascontiguousarray(np.stack(features).T) for name, features in groups.items()}


def _unscale_targets(mean: float, standard_deviation: float, scaled: jax.Array) -> jax.Array:
    return scaled * standard_deviation + mean
