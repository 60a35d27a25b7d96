"""Reading of JSON Lines, and of a JSON array of objects."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tensortree.data.tables.cells import CellMetadata, load_records, open_text, read_utf8_text
from tensortree.data.tables.layout import ReadOptions, validate_column_count
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


class _FloatText(str):
    """The source text of a JSON number that has a fraction or an exponent."""


_DECODER = json.JSONDecoder(parse_float=_FloatText, parse_int=str, parse_constant=str)


def load_json_file(database: "DuckDBPyConnection", file: Path, options: ReadOptions) -> CellMetadata:
    """Load one row for each object. A nested key `b` of `a` is the column `a.b`."""
    if (text := read_utf8_text(file)) is None:
        with open_text(file, options.encoding) as stream:
            text = stream.read()
    index_by_name: dict[str, int] = {}
    records, number_column_indices, list_column_indices = [], set(), set()
    for line, record in _parse_records(text):
        if not isinstance(record, dict):
            raise TensortreeError(f"row {line}: expected a JSON object, found {record!r:.60}")
        cells = {}
        for name, value in _flatten_object(record):
            index = index_by_name.setdefault(name, len(index_by_name))
            cells[index] = "" if value is None else str(value)
            if isinstance(value, _FloatText):
                number_column_indices.add(index)
            elif isinstance(value, list):
                list_column_indices.add(index)
        validate_column_count(len(index_by_name))
        if options.keep_blank_rows or any(cells.values()):
            records.append((line, cells))
    if not index_by_name:
        raise TensortreeError("the file is empty")
    indices = range(len(index_by_name))
    dense_records = ((line, [cells.get(index, "") for index in indices]) for line, cells in records)
    line_numbers = load_records(database, dense_records, len(indices))
    return CellMetadata(
        list(index_by_name),
        lambda: line_numbers,
        number_column_indices=number_column_indices,
        list_column_indices=list_column_indices,
    )


def _parse_records(text: str) -> Iterator[tuple[int, object]]:
    """Yield each record with its line number, or with its 1-based index if `text` is an array."""
    line_number = 1
    try:
        if text.lstrip().startswith("["):
            yield from enumerate(_DECODER.decode(text), 1)
            return
        for line_number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield line_number, _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise TensortreeError(
            f"row {line_number + error.lineno - 1} is not valid JSON: {error.msg} "
            f"at character {error.colno}. Expected one object on each line, or one array of objects."
        ) from None


def _flatten_object(record: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
