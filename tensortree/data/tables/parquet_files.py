"""Reading of a Parquet file, or of a directory of Parquet parts."""

import glob
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tensortree.data.tables.cells import CellMetadata, list_sql_names
from tensortree.data.tables.layout import ReadOptions, validate_column_count
from tensortree.data.tables.sql import quote_string
from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PARQUET_SUFFIXES = (".parquet", ".pq")


def list_parquet_parts(directory: Path) -> list[Path]:
    """Return the Parquet files below `directory` in natural order, without hidden and temporary ones."""
    parts = [
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES
        and file.is_file()
        and not any(name[0] in "._" and "=" not in name for name in file.relative_to(directory).parts)
    ]
    return sorted(parts, key=lambda file: re.sub("[0-9]+", lambda match: match[0].zfill(20), str(file)))


def load_parquet(database: "DuckDBPyConnection", path: Path, options: ReadOptions) -> CellMetadata:
    """Load all parts, matching their columns by name. A subdirectory `key=value` adds the column `key`."""
    path = path.resolve()
    files = list_parquet_parts(path) if path.is_dir() else [path]
    if not files:
        raise TensortreeError("expected a table file, found a directory without .parquet files")
    is_partitioned = any("=" in str(file.relative_to(path).parent) for file in files)
    source = (
        f"read_parquet([{', '.join(quote_string(glob.escape(str(file))) for file in files)}], "
        f"union_by_name = {len(files) > 1}, hive_partitioning = {is_partitioned}, "
        "hive_types_autocast = false)"
    )
    names = [row[0] for row in database.execute(f"DESCRIBE FROM {source}").fetchall()]
    validate_column_count(len(names))
    database.execute(f"CREATE TABLE cells AS FROM {source} AS file({', '.join(list_sql_names(len(names)))})")
    return CellMetadata(names)
