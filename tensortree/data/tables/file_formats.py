"""Selection of the reader for a table file, and translation of the readers' errors."""

import lzma
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from tensortree.data.tables.cells import CellMetadata
from tensortree.data.tables.delimited_files import load_delimited_file
from tensortree.data.tables.json_files import load_json_file
from tensortree.data.tables.layout import ReadOptions
from tensortree.data.tables.parquet_files import PARQUET_SUFFIXES, list_parquet_parts, load_parquet
from tensortree.data.tables.workbooks import load_workbook
from tensortree.data.text_files import ENCODING_HINT
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), load_delimited_file),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), load_json_file),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), load_workbook),
    **dict.fromkeys(PARQUET_SUFFIXES, load_parquet),
}


def is_table_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a table format, or is a directory of Parquet parts."""
    if not path.is_dir():
        return _get_format_suffix(path) in _READERS
    part_count = len(list_parquet_parts(path))  # A directory of images may contain one as metadata.
    return part_count > 0 and 2 * part_count >= sum(file.is_file() for file in path.rglob("[!._]*"))


def is_delimited_file(path: Path) -> bool:
    """Return whether `load_cells` reads `path` as delimited text."""
    return path.is_file() and _READERS.get(_get_format_suffix(path)) in (None, load_delimited_file)


def load_cells(database: "DuckDBPyConnection", path: Path, options: ReadOptions) -> CellMetadata:
    """Create the table `cells` in `database`. A file with an unknown suffix is read as delimited text."""
    import duckdb

    if not (path.is_file() or path.is_dir()):
        raise TensortreeError("expected a regular file on disk" if path.exists() else "no such file")
    suffix = _get_format_suffix(path)
    if suffix in (".zip", ".zst", ".7z", ".tar", ".numbers"):
        raise TensortreeError(f"a {suffix} archive cannot be read; extract or export its table as CSV")
    read = load_parquet if path.is_dir() else _READERS.get(suffix, load_delimited_file)
    try:
        return read(database, path, options)
    except (UnicodeError, LookupError) as error:
        hint = "The file is corrupt." if read is load_parquet else ENCODING_HINT
        raise TensortreeError(f"{error}. {hint}") from None
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise TensortreeError(f"the compressed file is truncated or corrupt: {error}") from None
    except (duckdb.Error, OSError, RecursionError) as error:
        raise TensortreeError(f"cannot read the file as a table: {str(error).splitlines()[0]}") from None


def _get_format_suffix(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSION_SUFFIXES else file).suffix.lower()
