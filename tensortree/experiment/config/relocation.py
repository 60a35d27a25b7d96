"""Matching of the absolute paths in a sweep's plan to those of the same project at another location."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensortree.experiment.config.document import JsonObject


def find_moved_paths(stored_configs: Iterable[JsonObject], configs: Iterable[JsonObject]) -> dict[str, str]:
    """Return the new path for each stored one that `configs` replace with exactly one counterpart."""
    old_groups, new_groups = _group_paths(stored_configs), _group_paths(configs)
    moves = {}
    for key, old_paths in old_groups.items():
        removed, added = old_paths - new_groups[key], new_groups[key] - old_paths
        if len(removed) == len(added) == 1:
            moves[removed.pop()] = added.pop()
    return moves


def replace_paths(config: JsonObject, moves: Mapping[str, str]) -> JsonObject:
    """Return a copy of `config` with `moves` applied to `data.path`, `init.path` and `code`."""
    config = dict(config)
    for section in ("data", "init"):
        if (path := _get_section_path(config, section)) in moves:
            config[section] = {**config[section], "path": moves[path]}
    if isinstance(config.get("code"), list):
        config["code"] = [moves.get(str(directory), directory) for directory in config["code"]]
    return config


def _get_section_path(config: JsonObject, section: str) -> str:
    return str(config[section].get("path") or "") if isinstance(config.get(section), dict) else ""


def _group_paths(configs: Iterable[JsonObject]) -> defaultdict[tuple[str, object], set[str]]:
    """Group files by section and name, and `code` directories, which a move can rename, by index."""
    groups: defaultdict[tuple[str, object], set[str]] = defaultdict(set)
    for config in configs:
        for section in ("data", "init"):
            if path := _get_section_path(config, section):
                groups[section, Path(path).name].add(path)
        for index, directory in enumerate(config["code"] if isinstance(config.get("code"), list) else ()):
            groups["code", index].add(str(directory))
    return groups
