"""Reading of delimited text: by DuckDB if the file is regular, and otherwise by `split_records`."""

import itertools
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tensortree.data.tables.cells import CellMetadata, list_sql_names, load_csv_body, load_records, open_text
from tensortree.data.tables.layout import HEADER_SEARCH_LINES, Layout, ReadOptions, detect_layout
from tensortree.data.tables.records import MAX_ROW_BYTES, Record, is_blank, split_records
from tensortree.data.tables.sql import build_trim_sql, quote_string
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def load_delimited_file(database: "DuckDBPyConnection", file: Path, options: ReadOptions) -> CellMetadata:
    if options.separator is not None and (
        len(options.separator.encode()) != 1 or options.separator in '"\r\n'
    ):
        raise TensortreeError(
            f"separator: expected one character, not a quote or line break, found {options.separator!r}"
        )
    with open_text(file, options.encoding) as stream:
        first_lines = list(itertools.islice(iter(lambda: _read_line(stream), ""), HEADER_SEARCH_LINES))
        if any("\0" in line for line in first_lines):
            raise UnicodeError(f"the file is not text with encoding={options.encoding!r}")
        layout = detect_layout("".join(first_lines), options)
        body_start = "".join(first_lines[layout.header_end_line :])
        is_loaded = _load_regular_rows(database, body_start, stream, layout, options.keep_blank_rows)

    def read_records() -> Iterator[Record]:
        with open_text(file, options.encoding) as stream:
            text = "".join(itertools.islice(stream, layout.header_end_line, None))
        width = len(layout.column_names)
        records = split_records(text.rstrip("\n"), layout.separator, first_line=layout.header_end_line + 1)
        for line, cells in select_data_records(records, layout):
            # An empty line is a record only in a table of one column.
            if not is_blank(cells) or (options.keep_blank_rows and (len(cells) > 1 or width == 1)):
                yield line, cells

    if not is_loaded:
        load_records(database, _check_short_rows(read_records(), layout, file), len(layout.column_names))
    return CellMetadata(
        layout.column_names,
        lambda: [line for line, _ in read_records()],
        layout.separator,
        is_header_inferred=options.header is None,
    )


def select_data_records(records: Iterable[Record], layout: Layout) -> Iterator[Record]:
    """Skip the repeated headers of concatenated files, and reject cells beyond the last column."""
    names = layout.column_names
    for line, cells in records:
        if not is_blank(cells[len(names) :]):
            raise TensortreeError(
                f"row {line}, {layout.separator.join(cells)[:80]!r}, has more cells than the header's "
                f"{len(names)}. Quote any cell that contains the separator, or name the additional column."
            )
        if cells[: len(names)] != names and ["", *cells] != names:
            yield line, cells


def _read_line(stream: IO[str]) -> str:
    line = stream.readline(MAX_ROW_BYTES + 1)
    if len(line) > MAX_ROW_BYTES:
        raise TensortreeError(f"the row {line[:40]!r}... has more than {MAX_ROW_BYTES:,} bytes")
    return line


def _load_regular_rows(
    database: "DuckDBPyConnection", chunk: str, stream: IO[str], layout: Layout, keep_blank_rows: bool
) -> bool:
    """Load `chunk` and the rest of `stream` with DuckDB, and return whether every row was parsed."""
    import duckdb

    separator, sql_names = layout.separator, list_sql_names(len(layout.column_names))
    if separator == " " or (keep_blank_rows and len(sql_names) == 1):
        return False
    all_cells = build_trim_sql(f"concat({', '.join(sql_names)})")
    is_nonblank = f"CASE WHEN {build_trim_sql('c0')} <> '' THEN true ELSE {all_cells} <> '' END"
    is_header = " AND ".join(
        f"{sql_name} IS NOT DISTINCT FROM {quote_string(name)}"
        for sql_name, name in list(zip(sql_names, layout.column_names, strict=True))[-20:]
        if name
    )
    condition = f"{'true' if keep_blank_rows else is_nonblank} AND NOT ({is_header or 'false'})"
    # DuckDB keeps the quotes of a cell that is indented by several spaces.
    padding_pattern = re.compile(f'[{re.escape(separator)}\n]  +"')
    has_quotes, tab_count, chunk = False, 0, "\n" + chunk
    with tempfile.TemporaryDirectory() as directory:
        body_file = Path(directory, "rows.csv")
        with body_file.open("w", encoding="utf-8", newline="") as output:
            while chunk:
                if '"' in chunk:
                    has_quotes = True
                    if ' "' in chunk and padding_pattern.search("\n" + chunk):
                        return False
                tab_count += chunk.count("\t") if separator == "\t" else 0
                output.write(chunk)
                chunk = stream.read(2**20) + _read_line(stream)
        try:
            if load_csv_body(database, body_file, len(sql_names), separator, condition):
                return False
        except duckdb.InvalidInputException:
            return False
    # Two literal quotes can enclose several rows of a TSV file, which leaves tabs inside a cell.
    row_count: int = database.execute("SELECT count(*) FROM cells").fetchall()[0][0]
    return not has_quotes or tab_count <= row_count * (len(sql_names) - 1)


def _check_short_rows(records: Iterable[Record], layout: Layout, file: Path) -> Iterator[Record]:
    """Yield `records`. Rows may omit trailing empty cells, unless the file appears to be truncated."""
    width, short_count = len(layout.column_names), 0
    first_description = description = ""
    row_count = 0
    for line, cells in records:
        row_count, description = row_count + 1, ""
        if len(cells) < width and not is_blank(cells):
            short_count += 1
            text = layout.separator.join(cells)[:80]
            description = f"row {line}, {text!r}, has fewer cells than the header's {width}"
            first_description = first_description or description
        yield line, cells
    if description and (short_count == 1 < row_count or len(cells) == 1 < width - 1):
        raise TensortreeError(
            f"{description}, and is the last row, so it may be truncated or a footnote. "
            "Add the empty cells, or remove the row."
        )
    if short_count:
        warnings.warn(
            f"{file}: {first_description}. The last columns are read as missing in {short_count:,} rows.",
            stacklevel=1,
        )
