"""Checkpoint loading. Every byte read is checksummed, and nothing is unpickled, imported or executed."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from isal.isal_zlib import crc32

from tensortree.checkpoint import manifest, run_layout, structure
from tensortree.checkpoint.background import PendingSave
from tensortree.checkpoint.manifest import CorruptCheckpointError
from tensortree.distributed import put_on_devices
from tensortree.errors import TensortreeError
from tensortree.tree import flatten, unflatten
from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, describe_leaf
from tensortree.tree.paths import raise_on_differences
from tensortree.tree.placement import canonicalize_array
from tensortree.validation import validate_arguments

MAX_OPEN_FILES = 128


@dataclass(eq=False)
class _StoredArray:
    """A reference to an array in a tensor file, with its manifest entry."""

    file: str
    entry: dict[str, Any]

    def describe_array(self) -> str:
        if "prng" in self.entry:
            data = jax.ShapeDtypeStruct(self.entry["shape"], self.entry["dtype"])
            return describe_leaf(jax.eval_shape(self.restore_prng_key, data))
        return f"{self.entry['dtype']}{self.entry['shape']}"

    def restore_prng_key(self, array: Any) -> jax.Array | np.ndarray:
        """Return `array` as a typed PRNG key if it was saved as one, and otherwise unchanged."""
        return jax.random.wrap_key_data(array, impl=self.entry["prng"]) if "prng" in self.entry else array


@validate_arguments
def load(
    path: str | os.PathLike[str],
    *,
    like: PyTree = None,
    select: str | None = None,
    which: str | None = None,
    partial: bool = False,
) -> PyTree:
    """Load a checkpoint, or one from a run directory. `select` is the path of the only subtree to read.

    Without `like`, arrays are returned as NumPy arrays, and named tuples and custom nodes as dicts. With
    `like`, the result has that template's containers and placement, and every path, shape and dtype must
    match; with `partial`, mismatched leaves keep the template's value, and a warning lists them. For a run
    directory, `which` is "last" or "best"; the default is "best" if the run used early stopping, and
    otherwise "last".
    """
    PendingSave.wait_for_latest()
    return run_layout.read_with_retry(
        path, which, lambda directory: Checkpoint(directory).load(like=like, select=select, partial=partial)
    )


def open_checkpoint(path: str | os.PathLike[str], which: str | None = None) -> "Checkpoint":
    """Open the checkpoint that `load` would read, for several reads that must see the same version."""
    PendingSave.wait_for_latest()
    return run_layout.read_with_retry(path, which, lambda directory: Checkpoint(directory).open_files())


class Checkpoint:
    """One version of a checkpoint. Its open files stay readable after a writer has deleted them."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.manifest = directory, manifest.read_manifest(directory)
        self._open_files: dict[str, Any] = {}

    def open_files(self, names: Iterable[str] | None = None) -> Self:
        """Open the first `MAX_OPEN_FILES` of the tensor files `names`, by default of all."""
        with _translate_manifest_errors(self.directory):
            for name in itertools.islice(self.manifest["files"] if names is None else names, MAX_OPEN_FILES):
                if name not in self._open_files:
                    self._open_files[name] = self._open_file(name)
        return self

    def load(self, *, like: PyTree = None, select: str | None = None, partial: bool = False) -> PyTree:
        """Read the tree, or its subtree at `select`. The arguments are those of `tensortree.load`."""
        like = convert_tensors(like)
        templates, root = flatten(like), self.manifest["tree"]
        with _translate_manifest_errors(self.directory):
            stored = {
                name: _StoredArray(file, entry)
                for file, file_entry in self.manifest["files"].items()
                for name, entry in file_entry["arrays"].items()
            }
            node = structure.select_node(root, select.strip("/")) if select else root
            stored_tree = structure.decode_tree(node, stored.pop)
            leaves = flatten(stored_tree)
            descriptions = (
                {name: _describe_saved_leaf(leaf) for name, leaf in leaves.items()}
                if like is not None
                else {}
            )
        warning = None
        if like is not None:
            leaves, warning = _match_leaves(templates, leaves, descriptions, self.directory, partial)

        paths_by_file: dict[str, list[str]] = {}
        for path, leaf in leaves.items():
            if isinstance(leaf, _StoredArray):
                paths_by_file.setdefault(leaf.file, []).append(path)
        self.open_files(paths_by_file)
        with _translate_manifest_errors(self.directory):
            for name, paths in paths_by_file.items():
                tensors = self._open_files.get(name) or self._open_file(name)
                for path in paths:
                    # Each array is transferred as soon as it is read, so the host never holds a device tree.
                    array = _read_array(self.directory / name, tensors, leaves[path])
                    leaves[path] = _transfer_to_template_devices(templates.get(path), path, array)
        if warning:
            _warn_caller(warning)
        return unflatten(leaves, stored_tree if like is None else like)

    def _open_file(self, name: str) -> Any:
        file = self.directory / name
        if file.parent != self.directory or not name.endswith(".safetensors"):
            raise CorruptCheckpointError(
                self.directory / manifest.FILE_NAME,
                f"{name!r} is not a tensor file in the checkpoint directory",
            )
        try:
            if manifest.compute_header_checksum(file) != self.manifest["files"][name]["header_crc32"]:
                raise CorruptCheckpointError(file, "the checksum of its header does not match")
            # With mmap, a file that another NFS client deletes would raise SIGBUS.
            return safetensors.safe_open(file, framework="numpy", backend="pread")
        except (safetensors.SafetensorError, FileNotFoundError, IsADirectoryError) as error:
            raise CorruptCheckpointError(file, error) from None


@contextmanager
def _translate_manifest_errors(directory: Path) -> Iterator[None]:
    """Raise `CorruptCheckpointError` for a malformed manifest, which can still have a valid checksum."""
    try:
        yield
    except TensortreeError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
        OverflowError,
        SyntaxError,
    ) as error:
        raise CorruptCheckpointError(
            directory / manifest.FILE_NAME, f"it does not describe a tree ({error!r})"
        ) from None


def fill_template(like: PyTree, leaves: dict[str, Any], source: Path, partial: bool) -> PyTree:
    """Match host `leaves` to the template `like`, as `load` does. `source` names them in errors."""
    templates = flatten(like)
    leaves, warning = _match_leaves(
        templates, leaves, {name: describe_leaf(leaf) for name, leaf in leaves.items()}, source, partial
    )
    if warning:
        _warn_caller(warning)
    return unflatten(
        {name: _transfer_to_template_devices(templates[name], name, leaf) for name, leaf in leaves.items()},
        like,
    )


def _match_leaves(
    templates: dict[str, Any],
    leaves: dict[str, Any],
    descriptions: dict[str, str],
    source: Path,
    partial: bool,
) -> tuple[dict[str, Any], str | None]:
    """Return the saved leaf for each of `templates`, and a warning if `partial` kept a template's leaf."""
    differences = {}
    for path in templates | leaves:
        expected, actual = (
            describe_leaf(templates[path]) if path in templates else "missing",
            descriptions.get(path, "missing"),
        )
        if expected != actual:
            differences[path] = f"{path}: {expected} in the template, {actual} in the checkpoint"
    if not partial or templates.keys() <= differences.keys():
        matches_params = all(f"params/{path}" in leaves for path in templates)
        hint = ', which matches select="params"' * matches_params
        raise_on_differences(f"{source} does not match the template{hint}", list(differences.values()))
    warning = "\n  ".join([f"from {source}, these leaves were not loaded:", *sorted(differences.values())])
    matched = {path: templates[path] if path in differences else leaves[path] for path in templates}
    return matched, warning if differences else None


def _warn_caller(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",), stacklevel=2)


def _describe_saved_leaf(leaf: object) -> str:
    return leaf.describe_array() if isinstance(leaf, _StoredArray) else describe_leaf(leaf)


def _transfer_to_template_devices(template: object, path: str, array: object) -> object:
    """Transfer `array` to the devices of `template`, unless `template` is a host value."""
    if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return array
    # Committing an array whose template is uncommitted would recompile every jitted function.
    sharding = template.sharding if getattr(template, "committed", True) else None
    return (
        jax.device_put(array, sharding)
        if isinstance(array, jax.Array)
        else put_on_devices(canonicalize_array(path, array), sharding)
    )


def _read_array(file: Path, tensors: Any, leaf: _StoredArray) -> jax.Array | np.ndarray:
    try:
        raw_bytes = tensors.get_tensor(leaf.entry["name"]).reshape(-1).view(np.uint8)
    except safetensors.SafetensorError as error:
        raise CorruptCheckpointError(file, error) from None
    if crc32(raw_bytes.data) != leaf.entry["crc32"]:
        raise CorruptCheckpointError(file, f"the checksum of {leaf.entry['name']!r} does not match")
    return leaf.restore_prng_key(raw_bytes.view(jnp.dtype(leaf.entry["dtype"])).reshape(leaf.entry["shape"]))
