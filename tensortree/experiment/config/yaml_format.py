"""YAML parsing that records line numbers, and YAML serialization."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import StreamMark, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from tensortree.errors import TensortreeError
from tensortree.experiment.config.origins import MAX_DEPTH, KeyPath, Origin, format_key_path, record_origin

type MappingEntries = dict[str, tuple[Node, Node]]  # The key node and the value node of each key.


class YamlParser:
    """A parser for the value at `root_keys` that adds the location of each nested value to `origins`.

    It traverses the node graph, because ruamel's loaders discard line numbers or accept duplicate keys.
    """

    def __init__(self, origins: dict[KeyPath, Origin], root_keys: KeyPath, root_origin: Origin) -> None:
        self._origins, self._root_keys, self._root_origin = origins, root_keys, root_origin
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        # The key is a node's id. None marks a mapping whose merge is in progress, which detects cycles.
        self._merged_entries: dict[int, MappingEntries | None] = {}

    def parse_text(self, text: str) -> Any:
        """Return the JSON-compatible value that `text` encodes."""
        try:
            record_origin(self._origins, self._root_keys, self._root_origin)
            root = self._yaml.compose(text)
            return None if root is None else self._convert_node(root, self._root_keys, root)
        except (YAMLError, AssertionError) as error:  # ruamel asserts that a %YAML version is supported.
            raise self._create_syntax_error(error, text) from None

    def _convert_node(self, node: Node, keys: KeyPath, location_node: Node) -> object:
        record_origin(self._origins, keys, self._get_origin(location_node.start_mark))
        tag = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if isinstance(node, SequenceNode) and tag == "seq":
            return [self._convert_node(item, (*keys, index), item) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode) and tag == "map":
            return {
                name: self._convert_node(value_node, (*keys, name), key_node)
                for name, (key_node, value_node) in self._merge_entries(node, keys).items()
            }
        if tag in ("str", "timestamp", "value") and isinstance(node.value, str):
            return node.value
        if tag not in ("int", "float", "bool", "null"):
            raise self._create_error(node, f"{format_key_path(keys)}: the tag {node.tag} is not supported")
        try:
            return self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            message = f"{format_key_path(keys)}: {node.value!r} is not a valid {tag}"
            raise self._create_error(node, message) from None

    def _merge_entries(self, node: Node, keys: KeyPath) -> MappingEntries:
        """Return the entries of a mapping node, including those of its `<<` merge key."""
        cached = self._merged_entries.get(id(node), {})
        if not isinstance(node, MappingNode) or cached is None:
            raise self._create_error(node, "the merge key << requires other mappings as its value")
        if id(node) in self._merged_entries:
            return cached
        self._merged_entries[id(node)] = None
        entries: MappingEntries = {}
        for key_node, value_node in node.value:
            name = key_node.value
            if not isinstance(name, str):
                raise self._create_error(key_node, "a mapping key must be a string")
            if name in entries:
                first_line = entries[name][0].start_mark.line + 1
                message = f"{format_key_path((*keys, name))}: duplicate key, first given on line {first_line}"
                raise self._create_error(key_node, message)
            entries[name] = key_node, value_node
        if "<<" in entries:
            _, merge_node = entries.pop("<<")
            for base_node in merge_node.value if isinstance(merge_node, SequenceNode) else [merge_node]:
                for name, entry in self._merge_entries(base_node, keys).items():
                    entries.setdefault(name, entry)
        self._merged_entries[id(node)] = entries
        return entries

    def _get_origin(self, mark: StreamMark) -> Origin:
        origin = self._root_origin
        if self._root_keys:  # An override has no line numbers.
            return origin
        return Origin(f"{origin.label}:{mark.line + 1}", origin.base_directory)

    def _create_error(self, node: Node, message: str) -> TensortreeError:
        return TensortreeError(f"{self._get_origin(node.start_mark).label}: {message}")

    def _create_syntax_error(self, error: Exception, text: str) -> TensortreeError:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(
            filter(None, [getattr(error, "context", ""), getattr(error, "problem", str(error))])
        )
        lines = text.splitlines()[mark.line : mark.line + 1] if mark else []
        # repr makes tabs and non-breaking spaces visible.
        hint = "".join(f" The line is {line[:100]!r}." for line in lines if line)
        hint += " Quote a pattern that starts with *." if "alias" in problem else ""
        label = (self._get_origin(mark) if mark else self._root_origin).label
        subject = format_key_path(self._root_keys) or "the file"
        return TensortreeError(f"{label}: {subject} is not valid YAML: {problem}.{hint}")


def format_yaml(values: Mapping[str, object]) -> str:
    """Serialize `values` as block-style YAML without aliases."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False  # The order of glob patterns is significant.
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(values, stream)
    return stream.getvalue()
