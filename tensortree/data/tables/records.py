"""A tokenizer for delimited text.

The `csv` module has a process-wide cell size limit, and cannot mix quoted cells with literal quotes.
"""

import re
from collections.abc import Iterator

from tensortree.errors import TensortreeError

type Record = tuple[int, list[str]]  # the 1-based number of the record's last line, and its cells

MAX_ROW_BYTES = 2_000_000


def split_records(text: str, separator: str, *, first_line: int = 1, strict: bool = True) -> Iterator[Record]:
    """Yield each record of `text`, which has LF line endings. An empty line has one empty cell.

    A run of spaces is one separator. A quote that does not enclose its cell is an error if `strict` is
    true, except between tabs, which many programs write without quoting.
    """
    boundary = f"(?=[{re.escape(separator)}\n]|\\Z)"
    doubled, escaped = r'(?P<doubled>(?:[^"]++|"")*+)', r'(?P<escaped>(?:[^"\\]++|\\.)*+)'
    # R separates cells with spaces, and escapes quotes with backslashes.
    quoted = f'"(?:{escaped}|{doubled})"' if separator == " " else f'"(?:{doubled}|{escaped})" *+'
    cell_pattern = re.compile(f" *+{quoted}{boundary}")
    start, line_number = 0, first_line
    while start < len(text):
        end = _find_line_end(text, start)
        if '"' not in (line := text[start:end]):
            cells = line.split(separator) if separator != " " else line.split() or [""]
        else:
            cells, position = [], start
            while position <= end:
                match = cell_pattern.match(text, position)
                if match and not (separator == "\t" and "\t" in match[0] and "\n" in match[0]):
                    escape = '""' if match["escaped"] is None else '\\"'
                    cells.append((match["escaped"] or match["doubled"] or "").replace(escape, '"'))
                    position = match.end() + 1
                    end = end if match.end() <= end else _find_line_end(text, match.end())
                    continue
                cell_end = text.find(separator, position, end)
                cell = text[position : end if cell_end < 0 else cell_end]
                if strict and separator != "\t" and cell.lstrip(" ").startswith('"'):
                    raise TensortreeError(
                        f"row {line_number}, {line[:80]!r}, has a quote that is not closed at the end of "
                        'its cell. Enclose the cell in quotes, and write each quote in it as "".'
                    )
                cells += [cell] if cell or separator != " " else []
                position += len(cell) + 1
            line_number += text.count("\n", start, end)
        if end - start > MAX_ROW_BYTES:
            raise TensortreeError(f"row {line_number} has more than {MAX_ROW_BYTES:,} bytes")
        yield line_number, cells
        start, line_number = end + 1, line_number + 1


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _find_line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end
