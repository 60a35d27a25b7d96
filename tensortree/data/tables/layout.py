"""Detection of a table's separator and header row, which may follow title lines."""

import re
import statistics
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tensortree.data.tables.records import Record, is_blank, split_records
from tensortree.errors import TensortreeError

SEPARATORS = ",;\t| "
HEADER_SEARCH_LINES = 200
MAX_COLUMNS = 10_000
_NUMERIC_PATTERN = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_HEADER_HINT = (
    "If the file has no header, add a header row or set data.header=false, which names the columns "
    "column_1, column_2 and so on. If this row is the header, set data.header=true."
)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `table` that locate a file's cells, and what the caller expects of the file."""

    expected_names: Sequence[str] = ()
    separator: str | None = None
    encoding: str = "utf-8-sig"
    header: bool | Sequence[str] | None = None
    sheet: str | None = None
    keep_blank_rows: bool = False
    optional_name: str | None = None  # a name in `header` whose column the file may omit


@dataclass(frozen=True)
class Layout:
    """The separator and the header of a table."""

    separator: str
    column_names: list[str]
    header_end_line: int  # 1-based, or 0 without a header


def normalize_text(text: str, keep_case: bool = False) -> str:
    """Normalize the Unicode form, whitespace and, unless `keep_case`, the letter case of `text`."""
    text = unicodedata.normalize("NFKC", text)
    return " ".join((text if keep_case else text.casefold()).split())


def normalize_column_name(name: str) -> str:
    """Normalize a column name for comparison. An underscore is equivalent to a space."""
    return normalize_text(name.replace("_", " "))


def count_matches(cells: Iterable[str], expected_names: Collection[str]) -> int:
    """Return the number of `expected_names` that occur in `cells`."""
    return len(set(map(normalize_column_name, expected_names)) & set(map(normalize_column_name, cells)))


def validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise TensortreeError(
            f"a table may have at most {MAX_COLUMNS:,} columns, found {column_count:,}. Use npz."
        )


def detect_layout(text: str, options: ReadOptions) -> Layout:
    """Return the layout that best matches `text`, preferring a header with `options.expected_names`."""
    candidates: list[tuple[tuple[int, ...], str, Record, list[Record]]] = []
    for separator in dict.fromkeys((options.separator or "") + SEPARATORS):
        if separator == " " != options.separator and any(score[0] and score[2] for score, *_ in candidates):
            continue
        if not (rows := strip_records(split_records(text, separator, strict=False))):
            continue
        if _has_row_names(rows, options, separator, is_quoted=text.lstrip().startswith('"')):
            rows[0][1].insert(0, "")
            header_line, names = rows[0]
        else:
            header_line, names = find_header(rows, options.expected_names)
        is_consistent = [len(cells) == len(names) for line, cells in rows if line > header_line]
        if separator == " " != options.separator and (header_line != rows[0][0] or not all(is_consistent)):
            continue  # the spaces are part of the cells
        # The matches outrank the option, which describes the training file and is inherited by other files.
        score = (
            count_matches(names, options.expected_names),
            separator == options.separator,
            len(names) > 1,
            sum(is_consistent),
            separator != " ",
            len(names),
        )
        candidates.append((score, separator, (header_line, names), rows))
    if not candidates:
        raise TensortreeError("the file is empty")
    _, separator, header, rows = max(candidates, key=lambda candidate: candidate[0])
    return build_layout(rows, header, options, separator)


def strip_records(records: Iterable[Record]) -> list[Record]:
    """Return the non-blank records without the whitespace around their cells."""
    return [(line, [cell.strip() for cell in cells]) for line, cells in records if not is_blank(cells)]


def find_header(rows: list[Record], expected_names: Collection[str]) -> Record:
    """Return the first row with the most expected names, preferring one as wide as the table."""
    expected_keys = set(map(normalize_column_name, expected_names))
    median_width = statistics.median_low(_get_row_width(cells) for _, cells in rows)
    median_nonempty_count = statistics.median_low(_count_nonempty_cells(cells) for _, cells in rows)

    def score_row(row: Record) -> tuple[int, bool]:
        _, cells = row
        # Title lines are narrower than the table.
        is_wide = (
            _get_row_width(cells) >= median_width and 2 * _count_nonempty_cells(cells) > median_nonempty_count
        )
        if any(map(_NUMERIC_PATTERN.fullmatch, cells)):
            return 0, is_wide
        return len(expected_keys.intersection(map(normalize_column_name, cells))), is_wide

    return max(rows, key=score_row)


def build_layout(rows: list[Record], header: Record, options: ReadOptions, separator: str = ",") -> Layout:
    """Return the layout with the detected `header`, or with the names that `options.header` sets."""
    header_line, names = header[0], header[1][: _get_row_width(header[1])]
    validate_column_count(len(names))
    match_count = count_matches(names, options.expected_names)
    if options.header is None:
        is_numeric = all(map(_NUMERIC_PATTERN.fullmatch, names)) and not match_count
        if is_numeric or _is_data_row(names, [cells for _, cells in rows]):
            raise TensortreeError(f"row {header_line}, {names!r:.80}, appears to be data. {_HEADER_HINT}")
    elif options.header is not True and not 0 < match_count == len(set(options.expected_names)):
        width = max(_get_row_width(cells) for _, cells in rows)
        names = list(options.header or [f"column_{index + 1}" for index in range(width)])
        if max(len(cells) for _, cells in rows) == len(names) - 1 and options.optional_name:
            names = [name for name in names if not count_matches([name], [options.optional_name])]
        if max(len(cells) for _, cells in rows) < len(names):
            raise TensortreeError(f"header: expected {len(names)} columns, {names!r:.200}, found {width}")
        validate_column_count(len(names))
        header_line = 0
    return Layout(separator, names, header_line)


def _has_row_names(rows: list[Record], options: ReadOptions, separator: str, is_quoted: bool) -> bool:
    """Return whether each row starts with a unique name that has no header cell, as R writes them."""
    (_, names), *body = rows
    row_names = [cells[0] for _, cells in body]
    # Without quotes, an additional cell may instead be a decimal comma, or a header below a title line.
    is_numbered = row_names == [str(index + 1) for index in range(max(len(body), 3))]
    is_named = not any(map(_NUMERIC_PATTERN.fullmatch, [*names, *row_names])) and any(
        _NUMERIC_PATTERN.fullmatch(cell) for _, cells in body[:1] for cell in cells
    )
    return (
        options.header in (None, True)
        and len(names) > 1
        and all(len(cells) == len(names) + 1 for _, cells in body[:-1] or body)  # the last may be truncated
        and any(cells[-1] for _, cells in body)
        and len(set(row_names)) == len(body)
        and (is_quoted or (separator != "," and (is_numbered or is_named)))
        and count_matches(names, options.expected_names) >= count_matches(body[0][1], options.expected_names)
    )


def _is_data_row(names: list[str], rows: list[list[str]]) -> bool:
    """Return whether the non-numeric `names` recur in their columns: all, or any if some are numeric."""
    keys = list(map(normalize_column_name, names))
    other_rows = [row for row in rows if list(map(normalize_column_name, row[: len(names)])) != keys]
    words = [
        (index, name) for index, name in enumerate(names) if name and not _NUMERIC_PATTERN.fullmatch(name)
    ]
    is_repeated = [any(row[index : index + 1] == [name] for row in other_rows) for index, name in words]
    return any(is_repeated) and (all(is_repeated) or len(words) < _count_nonempty_cells(names))


def _get_row_width(cells: list[str]) -> int:
    """Return the number of cells up to the last non-empty one."""
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _count_nonempty_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))
