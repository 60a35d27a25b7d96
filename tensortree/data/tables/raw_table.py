"""A table file's unparsed cells in DuckDB."""

import functools
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from tensortree.data.tables.file_formats import load_cells
from tensortree.data.tables.layout import ReadOptions, normalize_column_name, normalize_text
from tensortree.data.tables.sql import build_trim_sql, connect_database, quote_string
from tensortree.errors import TensortreeError, format_suggestion

SAMPLE_CELL_COUNT = 200_000
BLOCK_COLUMN_COUNT = 200
DEFAULT_MISSING_MARKERS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?")
# These mark a missing value only in numeric and date columns; in a text column they may be categories.
NUMERIC_MISSING_MARKERS = {"na", "n/a", "null", "none", "missing", "nat", "-", "--", "–", "—", "."}
_ESCAPED_FORMULA_PATTERN = r"^'(\s*[=+@-]|[\t\r])"


class RawTable:
    """A file loaded as the DuckDB table `cells`.

    Its SQL columns are named `c0`, `c1` and so on, so that the file's column names never appear in queries.
    """

    def __init__(
        self, file: Path, options: ReadOptions, missing_markers: Collection[str] = DEFAULT_MISSING_MARKERS
    ) -> None:
        self.file = file
        self.missing_markers = {"", *map(normalize_text, missing_markers)}
        self.has_default_markers = tuple(missing_markers) == DEFAULT_MISSING_MARKERS
        self.database = connect_database()
        self.block_indices: set[int] = set()  # see `RawColumn.source`
        self.metadata = load_cells(self.database, file, options)
        names = self.metadata.column_names
        self.is_prediction_output = "prediction" in names
        sql_types = [row[1] for row in self.database.execute("DESCRIBE cells").fetchall()]
        self.columns: dict[str, RawColumn] = {}
        for index, name in enumerate(names):
            name = re.sub(_ESCAPED_FORMULA_PATTERN, r"\1", name) if self.is_prediction_output else name
            column = RawColumn(self, name or f"unnamed {index + 1}", index, sql_types[index])
            existing_column = self.columns.setdefault(normalize_column_name(column.name), column)
            if existing_column is not column:
                existing_column.has_duplicate_name = column.has_duplicate_name = True
                self.columns[f"{normalize_column_name(name)}\n{index}"] = column
        self.row_count: int = self.database.execute("SELECT count(*) FROM cells").fetchall()[0][0]
        if not self.row_count:
            raise TensortreeError(f"the table has no rows below its header {names!r:.200}")

    def get_column(self, name: str) -> "RawColumn":
        if normalize_column_name(name) not in self.columns:
            names = [column.name for column in self.columns.values() if column.name.isprintable()]
            hint = " If these are several columns, set the option separator." * (len(self.columns) == 1)
            hint += " If the file has no header row, set data.header=false." * (
                self.metadata.is_header_inferred and not hint
            )
            raise TensortreeError(f"there is no column {name!r}. {format_suggestion(name, names)}{hint}")
        return self.columns[normalize_column_name(name)]

    def build_is_missing_sql(self, text: str) -> str:
        """Return SQL that tests whether the trimmed `text` is a missing number or date."""
        markers = sorted(self.missing_markers | NUMERIC_MISSING_MARKERS)
        return f"lower({text}) IN ({', '.join(map(quote_string, markers))})"

    def get_row_number(self, row_index: int) -> int:
        """Return the 1-based line number of a row in a text file, or its row number in a Parquet file."""
        if not self._line_numbers:
            return row_index + 1
        return self._line_numbers[min(row_index, len(self._line_numbers) - 1)]

    @functools.cached_property
    def sampled_cells(self) -> dict[str, tuple[str | None, ...]]:
        """The cells of evenly distributed rows, by SQL column name."""
        stride = -(-self.row_count // max(SAMPLE_CELL_COUNT // len(self.columns), 100))
        query = f"SELECT COLUMNS(*)::VARCHAR FROM cells WHERE (rowid * 1000003) % {stride} = 0"
        columns = zip(*self.database.execute(query).fetchall(), strict=True)
        return {f"c{index}": column for index, column in enumerate(columns)}

    @functools.cached_property
    def _line_numbers(self) -> list[int]:
        return self.metadata.list_line_numbers()

    def drop_total_row(self, label_columns: Collection["RawColumn"] | None = None) -> None:
        """Delete the last row, with a warning, if it aggregates the other rows.

        With `label_columns`, the row is deleted only if one of these columns labels it as an aggregate.
        """
        last_row = self.database.execute(f"FROM cells WHERE rowid = {self.row_count - 1}").fetchall()[0]
        cells = [
            (f"c{index}", str(cell).strip()) for index, cell in enumerate(last_row) if str(cell or "").strip()
        ]
        if self.row_count < 2 or not cells:
            return
        if label_columns is None:
            is_total = self._is_total_label(*cells[0]) or self._is_sum_row(cells)
        else:
            sql_names = {column.sql_name for column in label_columns}
            is_total = cells[0][0] in sql_names and self._is_total_label(*cells[0])
        if is_total:
            warnings.warn(f"{self.file}: the last row, {cells[0][1]!r}, is dropped as a total", stacklevel=1)
            self.row_count -= 1
            self.database.execute(f"DELETE FROM cells WHERE rowid = {self.row_count}")

    def _is_total_label(self, sql_name: str, label: str) -> bool:
        """Return whether `label` names an aggregate and occurs only once in its column."""
        if not re.fullmatch(r"((grand )?totals?|sum|average|mean):?", normalize_text(label)):
            return False
        query = f"SELECT count(*) FROM cells WHERE {build_trim_sql(sql_name)} = ?"
        return bool(self.database.execute(query, [label]).fetchall()[0][0] == 1)

    def _is_sum_row(self, cells: list[tuple[str, str]]) -> bool:
        """Return whether the first non-empty `cells` of the last row are the sums of their columns."""

        def is_column_sum(sql_name: str) -> bool:
            value = f"try_cast(replace({sql_name}::VARCHAR, ',', '.') AS DOUBLE)"
            query = (
                f"SELECT sum({value}) FILTER (rowid < $last), max({value}) FILTER (rowid = $last) FROM cells"
            )
            total, last_value = self.database.execute(query, {"last": self.row_count - 1}).fetchall()[0]
            return bool(total and last_value) and math.isclose(total, last_value, rel_tol=1e-6)

        return self.row_count > 10 and len(cells) > 1 and all(is_column_sum(name) for name, _ in cells[:4])


class RawColumn:
    """One unparsed column of a `RawTable`."""

    def __init__(self, table: RawTable, name: str, index: int, sql_type: str) -> None:
        self.table, self.name, self.sql_name, self.sql_type = table, name, f"c{index}", sql_type
        self.index, self.header_text = index, table.metadata.column_names[index]
        self.has_typed_numbers = index in table.metadata.number_column_indices
        self.has_lists = index in table.metadata.list_column_indices
        self.has_duplicate_name = False
        self.is_numeric = bool(re.fullmatch(r"U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)", sql_type))

    @functools.cached_property
    def source(self) -> str:
        """The SQL table to query. Planning is linear in its width, so a wide table is copied in blocks."""
        column_count, block_index = len(self.table.columns), self.index // BLOCK_COLUMN_COUNT
        if column_count <= max(2 * BLOCK_COLUMN_COUNT, self.table.row_count / 4):
            return "cells"
        if block_index not in self.table.block_indices:
            indices = range(block_index * BLOCK_COLUMN_COUNT, column_count)[:BLOCK_COLUMN_COUNT]
            sql_names = ", ".join(f"c{index}" for index in indices)
            self.table.database.execute(f"CREATE TABLE block{block_index} AS SELECT {sql_names} FROM cells")
            self.table.block_indices.add(block_index)
        return f"block{block_index} AS cells"

    @functools.cached_property
    def sample_counts(self) -> Counter[str]:
        """The frequency of each normalized, non-missing text in the sampled rows."""

        def count_texts(texts: Iterable[str | None]) -> Counter[str]:
            counts: Counter[str] = Counter()
            for text, count in Counter(texts).items():
                if (key := normalize_text(text or "")) not in self.table.missing_markers:
                    counts[key] += count
            return counts

        # A sparse column may have no value in the sampled rows.
        return count_texts(self.table.sampled_cells[self.sql_name]) or count_texts(self.factorize_texts()[0])

    def count_values(self, minimum_frequency: int) -> tuple[int, int, int]:
        """Return the number of distinct values, of non-missing rows, and of rows with a frequent value."""
        is_missing = self.table.build_is_missing_sql(f"{self.sql_name}::VARCHAR")
        counts = (
            f"SELECT count(*) AS frequency FROM {self.source} WHERE NOT {is_missing} GROUP BY {self.sql_name}"
        )
        query = f"SELECT count(*), sum(frequency), sum(frequency) FILTER (frequency >= ?) FROM ({counts})"
        distinct_count, row_count, frequent_count = self.table.database.execute(
            query, [minimum_frequency]
        ).fetchall()[0]
        return distinct_count, row_count or 0, frequent_count or 0

    def require_unique_name(self) -> None:
        if self.has_duplicate_name:
            raise TensortreeError(f"two columns are named {self.name!r}; rename one, or drop both")

    def evaluate_sql(self, expression: str) -> np.ndarray:
        """Return the value of the SQL `expression` for each row."""
        query = f"SELECT {expression} AS value FROM {self.source}"
        return np.asarray(self.table.database.execute(query).fetchnumpy()["value"])

    def factorize_texts(self) -> tuple[list[str], np.ndarray]:
        """Return the sorted unique texts and each row's index into them; store them as the table `texts`."""
        execute, text = self.table.database.execute, f"coalesce({self.sql_name}::VARCHAR, '')"
        if self.table.is_prediction_output:
            text = rf"regexp_replace({text}, {quote_string(_ESCAPED_FORMULA_PATTERN)}, '\1')"
        execute(
            f"CREATE OR REPLACE TABLE texts AS SELECT DISTINCT {text} AS text FROM {self.source} ORDER BY 1"
        )
        pairs = execute(
            "SELECT cells.rowid AS row_index, texts.rowid AS text_index "
            f"FROM {self.source} JOIN texts ON {text} = texts.text"
        ).fetchnumpy()
        text_indices = np.empty(self.table.row_count, np.int32)
        text_indices[pairs["row_index"]] = pairs["text_index"]
        return execute("FROM texts").fetchnumpy()["text"].tolist(), text_indices

    def describe_cell(self, row_index: int) -> str:
        """Return a cell's location and text for messages, such as `row 5, column 'age': '3O'`."""
        query = f"SELECT {build_trim_sql(self.sql_name)} FROM {self.source} WHERE rowid = {int(row_index)}"
        text = self.table.database.execute(query).fetchall()[0][0] or ""
        return f"row {self.table.get_row_number(row_index)}, column {self.name!r}: {text[:60]!r}"
