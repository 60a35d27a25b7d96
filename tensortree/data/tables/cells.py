"""Creation of the DuckDB table `cells` from text, which the readers of all formats but Parquet share."""

import bz2
import csv
import glob
import gzip
import lzma
import tempfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tensortree.data.tables.records import MAX_ROW_BYTES, Record
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_OPENERS_BY_MAGIC: dict[bytes, Callable[..., IO[Any] | gzip.GzipFile]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@dataclass(frozen=True)
class CellMetadata:
    """What a reader knows about a file in addition to its cells."""

    column_names: list[str]
    list_line_numbers: Callable[[], list[int]] = list  # of each row; empty if the format has no lines
    separator: str = ","
    is_header_inferred: bool = False
    number_column_indices: Collection[int] = ()  # columns with typed numbers, written with a decimal point
    list_column_indices: Collection[int] = ()


def open_text(file: Path, encoding: str) -> IO[str]:
    """Open a text file, which may be compressed. A UTF-8 BOM overrides `encoding`."""
    with file.open("rb") as stream:
        magic = stream.read(8)
    opener: Any = next((value for key, value in _OPENERS_BY_MAGIC.items() if magic.startswith(key)), open)
    text: IO[str] = opener(
        file, "rt", encoding="utf-8-sig" if magic.startswith(b"\xef\xbb\xbf") else encoding
    )
    return text


def read_utf8_text(file: Path) -> str | None:
    """Return the text of `file`, or None if it is not valid UTF-8 or has NUL bytes, as UTF-16 does."""
    try:
        with open_text(file, "utf-8") as stream:
            text = stream.read()
    except UnicodeError:
        return None
    return None if "\0" in text else text


def list_sql_names(column_count: int) -> list[str]:
    return [f"c{index}" for index in range(column_count)]


def load_csv_body(
    database: "DuckDBPyConnection", file: Path, column_count: int, separator: str, condition: str = "true"
) -> int | None:
    """Load the rows of a headerless UTF-8 file that meet `condition`; return the first rejected line."""
    database.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
    database.execute(
        "CREATE OR REPLACE TABLE cells AS FROM read_csv($file, columns = $columns, delim = $separator, "
        "quote = '\"', escape = '\"', header = false, auto_detect = false, store_rejects = true, "
        f"rejects_limit = 1, max_line_size = {MAX_ROW_BYTES}) WHERE {condition}",
        {
            "file": glob.escape(str(file)),
            "columns": dict.fromkeys(list_sql_names(column_count), "VARCHAR"),
            "separator": separator,
        },
    )
    line: int | None = database.execute("SELECT min(line) FROM reject_errors").fetchall()[0][0]
    return line


def load_records(database: "DuckDBPyConnection", records: Iterable[Record], column_count: int) -> list[int]:
    """Load `records`, padded or truncated to `column_count` cells, and return their line numbers."""
    line_numbers = []
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "rows.csv")
        with file.open("w", encoding="utf-8", newline="") as stream:
            writer = csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n")
            for line_number, cells in records:
                writer.writerow(cells[:column_count] + [""] * (column_count - len(cells)))
                line_numbers.append(line_number)
        if line := load_csv_body(database, file, column_count, ","):
            line_number = line_numbers[min(line, len(line_numbers)) - 1]
            raise TensortreeError(f"row {line_number} has more than {MAX_ROW_BYTES:,} bytes")
    return line_numbers
