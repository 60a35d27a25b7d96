"""Checksums of the files and directories that a config's data source and `init` read."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from tensortree.checkpoint.reading import open_checkpoint
from tensortree.checkpoint.run_layout import CHECKPOINTS_DIRECTORY
from tensortree.checkpoint.weights import is_weight_file
from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import JsonObject

# Configs, code and logs can be in a data directory without being data.
_NON_DATA_SUFFIXES = (".yaml", ".yml", ".py", ".pyc", ".html", ".log", ".out")


def compute_data_checksums(configs: list[JsonObject]) -> dict[str, str]:
    """Return a checksum for each existing path among the arguments of the stored configs' data sources."""
    paths = {
        value
        for config in configs
        for key, value in config["data"].items()
        # A `Path` argument is stored as an absolute path. A single "/" is a separator character.
        if isinstance(value, str) and (key == "path" or Path(value).is_absolute()) and value != os.sep
    }
    return {
        path: _compute_checksum(Path(path))
        for path in sorted(paths)
        if Path(path).is_file() or Path(path).is_dir()
    }


def compute_init_checksums(configs: list[JsonObject]) -> dict[str, str]:
    """Return a checksum for each readable weight file or checkpoint that the configs' `init` selects."""
    checksums = {}
    for path, which in dict.fromkeys((init["path"], init["which"]) for c in configs if (init := c["init"])):
        with contextlib.suppress(TensortreeError, OSError):  # The trial reports an unreadable source.
            source = Path(path) if is_weight_file(Path(path)) else open_checkpoint(path, which).directory
            checksums[f"init: {path}" + (f" ({which})" if which else "")] = _compute_checksum(Path(source))
    return checksums


def _compute_checksum(path: Path) -> str:
    """Return the SHA-256 digest of a file, or of the names and contents of a directory's data files."""
    if path.is_dir():
        entries = sorted(
            (file.relative_to(path).as_posix(), _compute_checksum(file)) for file in _walk_data_files(path)
        )
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _walk_data_files(directory: Path) -> Iterator[Path]:
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        is_output = "sweep.json" in file_names or CHECKPOINTS_DIRECTORY in directory_names
        if is_output and parent != directory:
            directory_names.clear()
            continue
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        names = (
            name for name in file_names if not name.startswith(".") and not name.endswith(_NON_DATA_SUFFIXES)
        )
        yield from filter(Path.is_file, map(parent.joinpath, names))
