"""Key paths and source locations of config values."""

from dataclasses import dataclass
from pathlib import Path

from tensortree.errors import TensortreeError

MAX_DEPTH = 32
MAX_VALUES = 20_000

type KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Origin:
    """The source location of a config value."""

    label: str  # For example "configs/digits.yaml:3".
    base_directory: Path  # Relative paths in the value are resolved against this directory.
    is_override: bool = False


def record_origin(origins: dict[KeyPath, Origin], keys: KeyPath, origin: Origin) -> None:
    """Set `origins[keys]`, and raise if the config exceeds `MAX_DEPTH` or `MAX_VALUES`."""
    origins[keys] = origin
    if len(keys) > MAX_DEPTH or len(origins) > MAX_VALUES:
        raise TensortreeError(
            f"{origin.label}: a config is limited to {MAX_VALUES:,} values and a nesting depth of "
            f"{MAX_DEPTH}, after alias expansion"
        )


def format_key_path(keys: KeyPath) -> str:
    """Return `keys` in the dotted notation of overrides."""
    return ".".join(map(str, keys))
