"""Loading of a table file for training or prediction."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tensortree.data.dataset import ArraySplit, Dataset, Task, split_train_validation
from tensortree.data.read_cache import cache_reads
from tensortree.data.serialization import JsonObject
from tensortree.data.tables.columns import NumericEncoder
from tensortree.data.tables.dates import DateOrder
from tensortree.data.tables.layout import ReadOptions, normalize_column_name
from tensortree.data.tables.preprocessing import TablePreprocessing, fit_preprocessing
from tensortree.data.tables.raw_table import DEFAULT_MISSING_MARKERS, RawColumn, RawTable
from tensortree.data.tables.targets import TargetEncoder
from tensortree.data.tables.type_inference import ColumnType
from tensortree.data.tables.value_formats import DecimalMark, ValueParser
from tensortree.errors import TensortreeError, lookup_option, prefix_errors
from tensortree.validation import Fraction, Seed, validate_arguments

_COLUMN_TYPES: dict[str, ColumnType] = {name: name for name in get_args(ColumnType)}


@validate_arguments
def table(
    path: Path,
    target: str | None,
    drop: Sequence[str] | str = (),
    task: Task | None = None,
    validation: Fraction = 0.2,
    types: Mapping[str, ColumnType] | None = None,
    scale_target: bool = True,
    blanks: Sequence[str | int] = DEFAULT_MISSING_MARKERS,
    separator: str | None = None,
    decimal: DecimalMark | None = None,
    dates: DateOrder | None = None,
    encoding: str = "utf-8-sig",
    seed: Seed = 0,
    fitted: JsonObject | None = None,
    exact_labels: bool = False,
    ignore_case: bool | None = None,
    header: bool | Sequence[str] | None = None,
    sheet: str | None = None,
) -> Dataset:
    """Load a table, to predict the column `target` from all others except `drop`.

    `path` is delimited text, JSON Lines, a workbook, a Parquet file or a directory of Parquet parts.
    The task and the column types are inferred unless `task` and `types` set them. Scaling, imputation
    and categories are fitted on the training split, or taken from an earlier result's `fitted`.
    With `fitted` and `target=None`, all rows are returned for prediction, as the training split.
    `separator`, `decimal`, `dates`, `sheet` and `ignore_case` are required only if the file is ambiguous.
    `header` is False for a file without a header row, or lists its column names. With `exact_labels`,
    labels are compared without any normalization.
    """
    if target is None:
        if fitted is None:
            raise TensortreeError("table: target=None requires fitted; to train, name the target column")
        options = {"separator": separator, "encoding": encoding, "header": header, "sheet": sheet}
        value_options = {"blanks": blanks, "decimal": decimal, "dates": dates, "drop": drop}
        return load_prediction_rows(Path(path), fitted, options | value_options)[0]
    preprocessing = None if fitted is None else TablePreprocessing.from_json(fitted)
    drop = [drop] if isinstance(drop, str) else drop
    with prefix_errors(path):
        if preprocessing:
            preprocessing.validate_options(target, drop, task)
        expected_names = [target, *drop, *(preprocessing.input_names if preprocessing else [])]
        read_options = ReadOptions(expected_names, separator, encoding, header, sheet)
        raw_table = _read_examples(Path(path), read_options, list(map(str, blanks)))
        target_column = raw_table.get_column(target)
        if preprocessing:
            input_columns = list(map(raw_table.get_column, preprocessing.input_names))
            parser = ValueParser(
                raw_table,
                [target_column, *input_columns],
                decimal,
                dates,
                preprocessing.value_formats,
                preprocessing.column_formats,
            )
            column_types, target_encoder = {}, preprocessing.target_encoder
        else:
            input_columns = _select_input_columns(raw_table, [target, *drop])
            parser = ValueParser(raw_table, [target_column, *input_columns], decimal, dates)
            column_types = {
                raw_table.get_column(name): lookup_option("type", type_name, _COLUMN_TYPES)
                for name, type_name in (types or {}).items()
            }
            target_encoder = TargetEncoder.fit(
                target_column, parser, column_types.get(target_column), task, exact_labels, ignore_case
            )
        labeled_rows = _select_labeled_rows(target_column, target_encoder.read_values(target_column, parser))
        subsets = split_train_validation(labeled_rows, validation, seed, stratify=bool(target_encoder.labels))
        if preprocessing:
            x = preprocessing.encode_inputs(parser, input_columns, warn_on_unseen=not validation)
        else:
            _, train_targets = subsets[0]
            if not target_encoder.labels and scale_target:
                target_encoder.mean = float(train_targets.mean())
                target_encoder.standard_deviation = float(train_targets.std()) or 1.0
            preprocessing, x = fit_preprocessing(
                parser, target_encoder, input_columns, column_types, subsets[0], ignore_case
            )
    splits = [
        ({name: features[indices] for name, features in x.items()}, target_encoder.encode_values(targets))
        for indices, targets in filter(None, subsets)
    ]
    return preprocessing.build_dataset(*splits)


def load_prediction_rows(
    path: Path, fitted: JsonObject, options: Mapping[str, Any]
) -> tuple[Dataset, RawTable]:
    """Return all rows as the training split, without targets. `options` are the arguments of `table`."""
    preprocessing = TablePreprocessing.from_json(fitted)
    read_options = ReadOptions(
        preprocessing.input_names,
        options["separator"],
        options["encoding"],
        _list_training_names(preprocessing, options["drop"])
        if options["header"] is False
        else options["header"],
        options["sheet"],
        keep_blank_rows=True,
        optional_name=preprocessing.target_encoder.name,
    )
    with prefix_errors(path):
        raw_table = RawTable(path, read_options, list(map(str, options["blanks"])))
        with prefix_errors("the model needs every column that it trained on"):
            input_columns = [_get_input_column(raw_table, name) for name in preprocessing.input_names]
        raw_table.drop_total_row(
            [
                column
                for column, encoder in zip(input_columns, preprocessing.column_encoders, strict=True)
                if isinstance(encoder, NumericEncoder)
            ]
        )
        parser = ValueParser(
            raw_table,
            input_columns,
            options["decimal"],
            options["dates"],
            preprocessing.value_formats,
            preprocessing.column_formats,
        )
        x = preprocessing.encode_inputs(parser, input_columns, warn_on_unseen=True)
    return preprocessing.build_dataset((x, None)), raw_table


def _list_training_names(preprocessing: TablePreprocessing, drop: Sequence[str] | str) -> list[str]:
    """Return the names of a headerless file's columns, which has the columns of the training file."""
    names = [preprocessing.target_encoder.name, *preprocessing.input_names, *preprocessing.excluded_columns]
    keys = set(map(normalize_column_name, [*names, *([drop] if isinstance(drop, str) else drop)]))
    if keys != {f"column {index + 1}" for index in range(len(keys))}:
        raise TensortreeError(
            "header=false requires a run that was trained without a header. Add a header row, or list the "
            "file's columns from left to right as data.header=[FIRST,SECOND,...]. The model's inputs, in "
            f"alphabetical order and not in file order, are: {'; '.join(preprocessing.input_names):.200}"
        )
    return [f"column_{index + 1}" for index in range(len(keys))]


def _get_input_column(raw_table: RawTable, name: str) -> RawColumn:
    """Return the column `name`, which a predictions file renames if it collides with an output column."""
    key = normalize_column_name(name)
    if raw_table.is_prediction_output and (key == "prediction" or key.startswith("probability ")):
        while f"input {key}" in raw_table.columns:
            key = f"input {key}"
        column = copy.copy(raw_table.get_column(key))
        column.name = name
        return column
    return raw_table.get_column(name)


@cache_reads
def _read_examples(file: Path, options: ReadOptions, missing_markers: list[str]) -> RawTable:
    raw_table = RawTable(file, options, missing_markers)
    raw_table.drop_total_row()
    return raw_table


def _select_input_columns(raw_table: RawTable, excluded_names: list[str]) -> list[RawColumn]:
    """Return the other columns sorted by name, so that the file's column order does not affect the model."""
    excluded_keys = {normalize_column_name(raw_table.get_column(name).name) for name in excluded_names}
    return [
        column
        for _, column in sorted(raw_table.columns.items())
        if normalize_column_name(column.name) not in excluded_keys
    ]


def _select_labeled_rows(target_column: RawColumn, y: np.ndarray) -> ArraySplit:
    """Return the indices and targets of the rows whose target is not missing."""
    indices = np.flatnonzero(~np.isnan(y))
    if not len(indices):
        raise TensortreeError(f"the target {target_column.name!r} is missing in every row")
    if len(indices) < len(y):
        location = target_column.describe_cell(int(np.isnan(y).argmax()))
        warnings.warn(
            f"{target_column.table.file}: {len(y) - len(indices):,} rows without a target are dropped; "
            f"the first is {location}. The option blanks lists the texts that count as missing.",
            stacklevel=1,
        )
    return indices, y[indices]
