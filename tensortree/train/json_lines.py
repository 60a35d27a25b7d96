"""JSON Lines files, whose last line a kill may truncate."""

import json
import warnings
from pathlib import Path
from typing import Any

from tensortree import distributed
from tensortree.filesystem import write_file_atomically
from tensortree.train.loop_state import Record


def format_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, with null for NaN and infinity, and a final newline."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent) + "\n"


def append_json_line(file: Path, value: Any) -> None:
    with file.open("ab+") as stream:
        stream.seek(max(stream.tell() - 1, 0))
        is_truncated = stream.read(1) not in (b"", b"\n")
        stream.write(b"\n" * is_truncated + format_json(value).encode())


def truncate_records(file: Path, last_step: int) -> list[Record]:
    """Drop the records after `last_step` and any truncated line from `file`. Return the remaining records."""
    records = {}
    for line_number, line in enumerate(
        file.read_bytes().splitlines(keepends=True) if file.exists() else [], 1
    ):
        try:
            record = json.loads(line)
            if record["step"] <= last_step:
                records[record["step"]] = record
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n") and line.strip():
                warnings.warn(
                    f"{file}:{line_number} is not a record, and is dropped: {line[:200]!r}", stacklevel=1
                )
    if distributed.is_primary_process():
        write_file_atomically(file, "".join(map(format_json, records.values())).encode())
    return list(records.values())
