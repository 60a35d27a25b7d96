"""The copy of the user modules in a run directory."""

import shutil
import uuid
from pathlib import Path

from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.config.trust import record_trust
from tensortree.experiment.config.user_modules import (
    SourceFile,
    SourceFiles,
    list_python_files,
    write_sources,
)
from tensortree.filesystem import STAGING_PREFIX, fsync_path


def read_snapshot(directory: Path, config: JsonObject) -> SourceFiles:
    """Read the copy. A module keeps the `__file__` that it had under `code`, to find the data beside it."""
    entries = config.get("code")
    code_directories = [Path(str(entry)) for entry in entries] if isinstance(entries, list) else []
    files = {}
    for path in list_python_files(directory):
        name = path.relative_to(directory).as_posix()
        candidates = [*(d for d in code_directories if (d / name).is_file()), *code_directories, directory]
        files[name] = SourceFile(candidates[0], path.read_bytes())
    return files


def write_snapshot(directory: Path, config: JsonObject, files: SourceFiles) -> None:
    """Replace the copy with `files` if they differ, and record them as trusted."""
    stored_sources = {name: file.source for name, file in read_snapshot(directory, {}).items()}
    if stored_sources == {name: file.source for name, file in files.items()}:
        return
    record_trust(config, files)
    new_directory, old_directory = (directory.with_name(STAGING_PREFIX + uuid.uuid4().hex) for _ in range(2))
    new_directory.mkdir()
    write_sources(new_directory, files)
    for name in files:
        fsync_path(new_directory / name)
    if directory.exists():
        directory.rename(old_directory)
    new_directory.rename(directory)
    shutil.rmtree(old_directory, ignore_errors=True)
