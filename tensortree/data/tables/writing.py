"""CSV output of predictions, escaped against spreadsheet formula injection."""

import csv
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensortree.data.tables.amounts import CURRENCY_PATTERN
from tensortree.data.tables.layout import normalize_column_name
from tensortree.data.tables.raw_table import RawTable
from tensortree.data.tables.sql import connect_database, quote_string
from tensortree.errors import TensortreeError

_FORMULA_PATTERN = r"^(\s*[=+@-]|[\t\r])"
# Dashes, signed amounts and signed durations cannot call a function or reference a cell.
_LITERAL_PATTERN = (
    rf" *(-+|[-+] ?({CURRENCY_PATTERN})? ?[.,]?[0-9][0-9.,: '’\x{{a0}}\x{{202f}}]*([eE][-+]?[0-9]+)?"
    r"[\pL\p{Sc}%°]{0,6}) *"
)


def write_csv(
    file: Path,
    predictions: Mapping[str, np.ndarray],
    input_table: RawTable | None = None,
    *,
    with_bom: bool = False,
) -> None:
    """Write the original columns of `input_table`, followed by the columns in `predictions`."""
    import duckdb

    database = input_table.database if input_table else connect_database()
    prediction_keys = set(map(normalize_column_name, predictions))
    names = [
        f"input_{column.name}" if re.sub("^(input )+", "", key) in prediction_keys else column.header_text
        for key, column in (input_table.columns if input_table else {}).items()
    ]
    expressions = _list_input_expressions(input_table) if input_table else []
    arrays = {}
    for index, values in enumerate(predictions.values()):
        sql_name = f"p{index}"
        if values.dtype.kind == "U":
            texts, values = np.unique(values, return_inverse=True)
            database.execute(f"SET VARIABLE texts{index} = ?", [texts.tolist()])
            expressions.append(_build_escape_sql(f"getvariable('texts{index}')[{sql_name} + 1]"))
        else:
            expressions.append(sql_name)
        arrays[sql_name] = np.ascontiguousarray(values)
    database.register("predictions", arrays)
    header_query = f"SELECT {_build_escape_sql('name')} FROM unnest(?) AS names(name)"
    header = [name for (name,) in database.execute(header_query, [[*names, *predictions]]).fetchall()]
    source = "cells POSITIONAL JOIN predictions" if input_table else "predictions"
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as directory:
            body_file = Path(directory, "rows.csv")
            database.execute(
                f"COPY (SELECT {', '.join(expressions)} FROM {source}) "
                f"TO {quote_string(str(body_file.absolute()))} (FORMAT csv, HEADER false)"
            )
            with file.open("w", encoding="utf-8-sig" if with_bom else "utf-8", newline="") as output:
                csv.writer(output, lineterminator="\n").writerow(header)
                output.flush()
                with body_file.open("rb") as body:
                    shutil.copyfileobj(body, output.buffer)
    except duckdb.Error as error:
        raise TensortreeError(f"cannot write {file}: {error}") from None


def _list_input_expressions(table: RawTable) -> list[str]:
    """Return the SQL of each column. Few are escaped, since planning many such expressions is quadratic."""
    query = (
        "SELECT DISTINCT name FROM (UNPIVOT (SELECT COLUMNS(*)::VARCHAR FROM cells) ON COLUMNS(*)) "
        f"WHERE {_build_is_formula_sql('value')}"
    )
    formula_columns = {sql_name for (sql_name,) in table.database.execute(query).fetchall()}
    return [
        _build_escape_sql(f"{column.sql_name}::VARCHAR")
        if column.sql_name in formula_columns and not column.is_numeric
        else column.sql_name
        for column in table.columns.values()
    ]


def _build_is_formula_sql(text: str) -> str:
    return (
        f"regexp_matches({text}, {quote_string(_FORMULA_PATTERN)}) "
        f"AND NOT regexp_full_match({text}, {quote_string(_LITERAL_PATTERN)})"
    )


def _build_escape_sql(text: str) -> str:
    """Return SQL that prefixes `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"if({_build_is_formula_sql(text)}, '''' || {text}, {text})"
