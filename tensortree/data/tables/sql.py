"""DuckDB connections and SQL fragments."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

WHITESPACE = " \t\n\u00a0\u202f"


def connect_database() -> "DuckDBPyConnection":
    """Open an in-memory database that downloads no extensions and writes no spill files."""
    import duckdb

    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
        }
    )
    database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    return database


def quote_string(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''").replace("\0", "") + "'"


def build_trim_sql(expression: str) -> str:
    """Return SQL that casts `expression` to text and strips the surrounding whitespace."""
    return f"trim({expression}::VARCHAR, {quote_string(WHITESPACE)})"
