"""The record of the configs and sources that this user has trained with.

It has one empty file for each SHA-256 digest, outside any run directory. A run therefore stays trusted when
it moves, and nothing inside a run can make it trusted.
"""

import hashlib
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.config.user_modules import SourceFiles


@dataclass(frozen=True)
class ImportPolicy:
    """What a config may import. The references in overrides are always allowed.

    `untrusted_path` is the stored run or sweep whose references are rejected. `searches_config_directory` is
    False for a stored config, because its digest does not cover the files beside it.
    """

    untrusted_path: Path | None = None
    searches_config_directory: bool = True


def select_import_policy(
    path: Path, config: JsonObject, files: SourceFiles, trust_code: bool
) -> ImportPolicy:
    """Return the policy for a `config` and its source `files`, which are stored in the directory `path`."""
    if trust_code:
        return ImportPolicy()
    is_trusted = all(map(os.path.isfile, _list_record_files(config, files)))
    return ImportPolicy(None if is_trusted else path, searches_config_directory=False)


def record_trust(config: JsonObject, files: SourceFiles) -> None:
    """Record that this user trains `config` with the source `files`."""
    try:
        for file in _list_record_files(config, files):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch()
    except OSError as error:
        warnings.warn(
            f"cannot record this run as trusted, so later commands on it need --trust-code: {error}. "
            "Set XDG_STATE_HOME to a writable directory.",
            stacklevel=1,
        )


def compute_digest(value: object) -> str:
    """Return the SHA-256 digest of a JSON-compatible value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _list_record_files(config: JsonObject, files: SourceFiles) -> list[Path]:
    state_directory = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state_directory.is_absolute():
        state_directory = Path.home() / ".local/state"
    sources = sorted((name, file.source.hex()) for name, file in files.items())
    values = [config, sources] if sources else [config]
    return [state_directory / "tensortree/trusted" / compute_digest(value) for value in values]
