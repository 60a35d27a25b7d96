"""Reading of Excel and OpenDocument workbooks."""

import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tensortree.data.tables.cells import CellMetadata, load_records
from tensortree.data.tables.delimited_files import select_data_records
from tensortree.data.tables.layout import (
    HEADER_SEARCH_LINES,
    ReadOptions,
    build_layout,
    count_matches,
    find_header,
    strip_records,
)
from tensortree.data.tables.records import Record, is_blank
from tensortree.errors import TensortreeError, lookup_option

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection
    from python_calamine import CalamineSheet

type Worksheet = list[tuple[int, list[object]]]  # the number and the typed cells of each row


def load_workbook(database: "DuckDBPyConnection", file: Path, options: ReadOptions) -> CellMetadata:
    """Load the worksheet `options.sheet`, or the only one that has the expected columns."""
    worksheets = _read_worksheets(file, options.sheet)
    if not worksheets:
        raise TensortreeError("the workbook is empty")
    first_rows = {
        name: strip_records(_format_rows(rows[:HEADER_SEARCH_LINES])) for name, rows in worksheets.items()
    }
    headers = {name: find_header(rows, options.expected_names) for name, rows in first_rows.items()}
    scores = {
        name: (count_matches(names, options.expected_names), len(names) > 1)
        for name, (_, names) in headers.items()
    }
    name, *other_names = [name for name in scores if scores[name] == max(scores.values())]
    if other_names:
        raise TensortreeError(
            f"the workbook has several tables, {[name, *other_names]}; "
            f"choose one, such as data.sheet={name!r}"
        )
    layout = build_layout(first_rows[name], headers[name], options)
    rows = [(line, cells) for line, cells in worksheets[name] if line > layout.header_end_line]
    records = (
        record
        for record in select_data_records(_format_rows(rows), layout)
        if options.keep_blank_rows or not is_blank(record[1])
    )
    line_numbers = load_records(database, records, len(layout.column_names))
    return CellMetadata(
        layout.column_names,
        lambda: line_numbers,
        is_header_inferred=options.header is None,
        number_column_indices={
            index
            for _, cells in rows
            for index, cell in enumerate(cells)
            if isinstance(cell, float) and not cell.is_integer()
        },
    )


def _read_worksheets(file: Path, sheet_name: str | None) -> dict[str, Worksheet]:
    """Return the non-empty worksheets by name: `sheet_name`, or else the visible ones."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise TensortreeError('reading a workbook requires: pip install "tensortree[excel]"') from None
    worksheets: dict[str, Worksheet] = {}
    try:
        has_merged_cells = file.suffix.lower() != ".ods"
        with file.open("rb") as stream, calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            names = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            # A file to predict inherits the option, and its only worksheet may have another name.
            if sheet_name is not None and len(workbook.sheet_names) > 1:
                names = [lookup_option("sheet", sheet_name, {name: name for name in workbook.sheet_names})]
            for name in names:
                worksheets[name] = _read_rows(
                    workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells), has_merged_cells
                )
    except calamine.CalamineError as error:
        raise TensortreeError(f"cannot read the file as a workbook: {error}") from None
    return {
        name: rows
        for name, rows in worksheets.items()
        if strip_records(_format_rows(rows[:HEADER_SEARCH_LINES]))
    }


def _read_rows(sheet: "CalamineSheet", has_merged_cells: bool) -> Worksheet:
    """Return the rows of the used range. A cell that is merged across rows has its value in each."""
    rows: list[list[object]] = [list(row) for row in sheet.to_python(preserve_errors=True)]
    first_row, first_column = sheet.start or (0, 0)
    for (top, left), (bottom, _) in (has_merged_cells and sheet.merged_cell_ranges) or ():
        if 0 <= top - first_row < len(rows) and 0 <= (index := left - first_column) < len(rows[0]):
            for row in rows[top - first_row + 1 : bottom - first_row + 1]:
                row[index] = rows[top - first_row][index]
    return list(enumerate(rows, first_row + 1))


def _format_rows(rows: Worksheet) -> list[Record]:
    return [(line, list(map(_format_cell, cells))) for line, cells in rows]


def _format_cell(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(abs(cell.total_seconds()), 60)
        sign = "-" * (cell.total_seconds() < 0)
        return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
