"""Unvalidated config values with their source locations: a file, a dict or an override."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensortree.errors import TensortreeError, prefix_errors
from tensortree.experiment.config.origins import KeyPath, Origin, format_key_path, record_origin
from tensortree.experiment.config.yaml_format import YamlParser

MAX_BYTES = 2**18

type JsonObject = dict[str, Any]
type PathLike = str | os.PathLike[str]
type ConfigSource = PathLike | Mapping[str, object]
type Overrides = Sequence[str] | Mapping[str, object]


class Document:
    """A tree of JSON-compatible values and their origins. No public method modifies it."""

    def __init__(self, source: ConfigSource, overrides: Overrides = ()) -> None:
        self._origins: dict[KeyPath, Origin] = {}
        self.overridden_keys: tuple[KeyPath, ...] = ()
        if isinstance(source, Mapping):
            values = self._convert_value(source, (), Origin("config", Path.cwd()))
        else:
            origin = Origin(str(source), Path(source).absolute().parent.resolve())
            values = self._parse_yaml(_read_config_file(Path(source)), (), origin)
        if not isinstance(values, dict):
            raise TensortreeError(
                f"{source}: expected sections such as data: and model:, found {values!r:.60}"
            )
        self.values: JsonObject = values
        original_strings = _collect_strings(values)
        self._apply_overrides(overrides)
        self._override_strings = _collect_strings(values) - original_strings

    def replace_entries(self, section: str, entries: Mapping[str, object]) -> Self:
        """Return a copy with `entries` set in the mapping `section`. Dots do not split their keys."""
        document = self._copy_values(self.values | {section: self.values.get(section) or {}})
        for key, value in entries.items():
            origin = Origin("override", Path.cwd(), is_override=True)
            document.values[section][key] = document._convert_value(value, (section, key), origin)
        return document

    def replace_section(self, section: str, overrides: Mapping[str, object]) -> Self:
        """Return a copy with `overrides` and without `section`, whose keys provide their origins."""
        document = self._copy_values({name: value for name, value in self.values.items() if name != section})
        document.overridden_keys = ()
        for name in sorted(overrides, key=lambda name: name.count(".")):  # Parents precede their children.
            keys, container = document._prepare_override(name)
            container[keys[-1]] = document._convert_value(
                overrides[name], keys, self.get_origin((section, name))
            )
        return document

    def get_section_overrides(self, section: str) -> JsonObject:
        """Return `{section: value}` if an override changed `section`, or else an empty dict."""
        is_overridden = any(keys[0] == section for keys in self.overridden_keys)
        return {section: self.values[section]} if is_overridden else {}

    def is_from_override(self, text: str) -> bool:
        """Return whether an override provides `text`, and the config itself does not."""
        return text in self._override_strings

    def get_origin(self, keys: KeyPath) -> Origin:
        """Return the origin of the value at `keys`, or of its nearest ancestor."""
        return self._origins[keys] if keys in self._origins else self.get_origin(keys[:-1])

    def locate_errors(self, keys: KeyPath) -> AbstractContextManager[None]:
        """Return a context manager that prefixes errors with the file, the line and `keys`."""
        label = self.get_origin(keys).label
        return prefix_errors(f"{label}: {format_key_path(keys)}" if keys else label)

    def _copy_values(self, values: JsonObject) -> Self:
        document = copy.copy(self)
        document.values, document._origins = copy.deepcopy(values), dict(self._origins)
        return document

    def _apply_overrides(self, overrides: Overrides) -> None:
        readers: list[tuple[str, Callable[[KeyPath, Origin], object]]] = []
        if isinstance(overrides, Mapping):
            readers += [(name, functools.partial(self._convert_value, v)) for name, v in overrides.items()]
        else:
            for argument in [overrides] if isinstance(overrides, str) else overrides:
                name, separator, text = argument.partition("=")
                if not separator:
                    raise TensortreeError(
                        f"unexpected argument {argument!r}. An override has the form key.sub=value, "
                        "and an option such as --out or --target takes one value."
                    )
                readers.append((name, functools.partial(self._parse_yaml, text)))
        for name, read_value in readers:
            keys, container = self._prepare_override(name)
            container[keys[-1]] = read_value(keys, Origin("override", Path.cwd(), is_override=True))

    def _prepare_override(self, name: str) -> tuple[KeyPath, Any]:
        """Mark the dotted key `name` as overridden, and return its key path and its parent dict or list."""
        node: Any = self.values
        keys: KeyPath = ()
        remainder = name.strip()
        while True:
            # An existing key, such as a glob pattern, can contain dots.
            existing_keys = [str(key) for key in (range(len(node)) if isinstance(node, list) else node)]
            matches = (key for key in existing_keys if f"{remainder}.".startswith(f"{key}."))
            segment = max(matches, key=len, default=remainder.split(".")[0])
            remainder = remainder[len(segment) + 1 :]
            if isinstance(node, list) and segment not in existing_keys:
                raise TensortreeError(f"override: {name}: {format_key_path(keys)} has only {len(node)} items")
            key = int(segment) if isinstance(node, list) else segment
            keys = (*keys, key)
            if not remainder:
                self.overridden_keys += (keys,)
                return keys, node
            if isinstance(node, dict) and not isinstance(node.get(key), dict | list):
                # `model: mlp` is shorthand for `model: {type: mlp}`.
                node[key] = {"type": node[key]} if isinstance(node.get(key), str) else {}
                self._origins.setdefault(keys, Origin("override", Path.cwd(), is_override=True))
            node = node[key]
            if not isinstance(node, dict | list):
                raise TensortreeError(
                    f"override: {name}: {format_key_path(keys)} is a scalar and has no keys"
                )

    def _convert_value(self, value: object, keys: KeyPath, origin: Origin) -> object:
        """Return a JSON-compatible copy of a Python value, and record its origin."""
        record_origin(self._origins, keys, origin)
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {
                str(key): self._convert_value(item, (*keys, str(key)), origin) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._convert_value(item, (*keys, index), origin) for index, item in enumerate(value)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not isinstance(value, str | int | float | None):
            with self.locate_errors(keys):
                raise TensortreeError(
                    f"expected a JSON-compatible value, found {value!r}. Refer to code as module:callable."
                )
        return value

    def _parse_yaml(self, text: str, keys: KeyPath, origin: Origin) -> object:
        return YamlParser(self._origins, keys, origin).parse_text(text)


def flatten_config(values: object, prefix: str = "") -> JsonObject:
    """Return the leaves of a config by their dotted keys. A list without mappings is one leaf."""
    if isinstance(values, list) and any(isinstance(item, dict) for item in values):
        values = dict(enumerate(values))
    if not isinstance(values, dict) or not values:
        return {prefix[:-1]: values}
    return {
        key: leaf
        for name, item in values.items()
        for key, leaf in flatten_config(item, f"{prefix}{name}.").items()
    }


def _collect_strings(value: object) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(_collect_strings, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) else set()


def _read_config_file(file: Path) -> str:
    if not file.is_file():
        hint = f". To resume that run: tensortree resume {file}" * (file / "config.yaml").is_file()
        raise TensortreeError(f"{file}: no such config file{hint}")
    if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".npz", ".txt"):
        raise TensortreeError(f"{file} is a data file. To generate a config for it: tensortree init {file}")
    if (size := file.stat().st_size) > MAX_BYTES:
        raise TensortreeError(f"{file}: a config is limited to {MAX_BYTES:,} bytes, found {size:,}")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TensortreeError(f"{file}: a config must be encoded as UTF-8 ({error})") from None
