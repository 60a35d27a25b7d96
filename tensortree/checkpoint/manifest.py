"""The JSON manifest of a checkpoint directory. docs/checkpoints.md describes the format."""

import json
import zlib
from pathlib import Path
from typing import Any

from tensortree.errors import TensortreeError

FILE_NAME = "manifest.json"
FORMAT = "tensortree checkpoint"
VERSION = 1
MAX_BYTES = 2**28  # about a million leaves


class CorruptCheckpointError(TensortreeError):
    """Raised when a file of a checkpoint is missing, malformed or fails its checksum."""

    def __init__(self, file: Path, cause: object) -> None:
        super().__init__(f"{file} is corrupt: {cause}")


def encode_manifest(contents: dict[str, Any]) -> bytes:
    """Serialize `contents` with the format name, the version and a checksum."""
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    return json.dumps({**manifest, "crc32": _compute_checksum(manifest)}).encode()


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read the manifest in `directory`, and verify its format, checksum and version."""
    file = directory / FILE_NAME
    try:
        if file.stat().st_size > MAX_BYTES:
            raise TensortreeError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        manifest = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise CorruptCheckpointError(file, "it is missing") from None
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(file, f"it cannot be read as JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CorruptCheckpointError(file, "it is not the manifest of a tensortree checkpoint")
    is_supported_version = manifest.get("version") == VERSION
    version_message = f"it has format version {manifest.get('version')}, not {VERSION}. Upgrade tensortree."
    if manifest.pop("crc32", None) != _compute_checksum(manifest):
        raise CorruptCheckpointError(
            file, "its checksum does not match" + ("" if is_supported_version else f", or {version_message}")
        )
    if not is_supported_version:
        raise TensortreeError(f"{file}: {version_message}")
    if not all(isinstance(manifest.get(key), dict) for key in ("metadata", "tree", "files")):
        raise CorruptCheckpointError(file, "expected the objects 'metadata', 'tree' and 'files'")
    return manifest


def compute_header_checksum(file: Path) -> int:
    """Return the CRC-32 of a safetensors header: an 8-byte length, then that many bytes of JSON."""
    with file.open("rb") as stream:
        prefix = stream.read(8)
        if (length := int.from_bytes(prefix, "little")) > min(file.stat().st_size - 8, MAX_BYTES):
            raise CorruptCheckpointError(
                file, f"its header length of {length:,} bytes exceeds the file size or limit"
            )
        return zlib.crc32(prefix + stream.read(length))


def _compute_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())
