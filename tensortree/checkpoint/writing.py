"""Atomic checkpoint saving: after a crash, a reader finds either the old or the new checkpoint, complete."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from isal.isal_zlib import crc32

from tensortree import distributed
from tensortree.checkpoint import manifest, structure
from tensortree.checkpoint.background import PendingSave
from tensortree.errors import TensortreeError
from tensortree.filesystem import (
    STAGING_PREFIX,
    fsync_path,
    lock_for_writing,
    parse_local_path,
    set_file_mode,
)
from tensortree.tree import flatten
from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, is_prng_key
from tensortree.validation import validate_arguments

SHARD_BYTES = 32 * 2**20
_TENSOR_FILE_PATTERN = re.compile(r"tensors-([0-9]+)\.safetensors")


@validate_arguments
def save(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    metadata: dict[str, Any] | None = None,
    background: bool = False,
) -> PendingSave | None:
    """Save a tree or training state to the directory `path`, atomically. `metadata` is a JSON object.

    An existing checkpoint at `path` is replaced; any other content raises an error and is not modified. With
    `background`, this returns after taking a snapshot, and the result's `wait()` raises any failure.
    """
    directory, metadata = parse_local_path(path).resolve(), json.loads(json.dumps(metadata or {}))
    tree = convert_tensors(tree)
    pending_save = run_save(
        lambda snapshot: write_checkpoint(directory, snapshot, metadata), tree, background
    )
    if any(map(distributed.is_global, jax.tree.leaves(tree))):
        if pending_save:
            pending_save.wait()
        distributed.wait_at_barrier()
    # With `background`, always return a handle, even if the save was synchronous.
    return (pending_save or PendingSave(lambda _: None, None)) if background else None


def run_save(write_tree: Callable[[PyTree], None], tree: PyTree, background: bool) -> PendingSave | None:
    """Call `write_tree(tree)`. For a multi-process tree, only the primary process calls it."""
    leaves = jax.tree.leaves(tree)
    if not distributed.is_primary_process() and any(map(distributed.is_global, leaves)):
        for leaf in filter(distributed.is_sharded, leaves):
            distributed.gather_to_host(leaf)  # participates in the primary process's allgather
    elif background and not any(map(distributed.is_sharded, leaves)):  # it may exceed host memory
        return PendingSave(write_tree, tree)
    else:
        PendingSave.wait_for_latest()
        write_tree(tree)
    return None


def write_checkpoint(directory: Path, tree: PyTree, metadata: dict[str, Any] | None) -> None:
    """Write `tree` to a staging directory, and commit it to `directory` with one rename."""
    contents: dict[str, Any] = {"metadata": metadata, "tree": structure.encode_tree(tree)}
    staging_name = f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    if directory.exists():
        _require_replaceable(directory)
        with lock_for_writing(directory), _stage_tensors(directory / staging_name, tree) as files:
            _replace_checkpoint(directory, directory / staging_name, contents, files)
        return
    staging_directory = directory.parent / staging_name
    with _stage_tensors(staging_directory, tree) as files:
        _write_manifest(staging_directory, contents | {"files": files})
        try:
            staging_directory.rename(directory)
        except OSError:
            if not directory.exists():
                raise
            _require_replaceable(directory)  # a concurrent writer has created it
            with lock_for_writing(directory):
                _replace_checkpoint(directory, staging_directory, contents, files)
        fsync_path(directory.parent)


@contextmanager
def _stage_tensors(staging_directory: Path, tree: PyTree) -> Iterator[dict[str, Any]]:
    """Write the tensor files of `tree`, yield their manifest entries, and delete `staging_directory`."""
    staging_directory.mkdir(parents=True)
    try:
        files = {}
        for index, shard in enumerate(group_arrays(flatten(tree), SHARD_BYTES)):
            name = _format_file_name(index)
            files[name] = _write_shard(staging_directory / name, shard)
        for name in files:
            fsync_path(staging_directory / name)
        yield files
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_checkpoint(
    directory: Path, staging_directory: Path, contents: dict[str, Any], files: dict[str, Any]
) -> None:
    """Move the staged `files` into the locked `directory`, commit them, and delete the previous ones."""
    old_indices = {
        file: int(match[1])
        for file in directory.iterdir()
        if (match := _TENSOR_FILE_PATTERN.fullmatch(file.name))
    }
    # Indices only increase, so that a reader of an old manifest never opens a new file.
    first_index = max(old_indices.values(), default=-1) + 1
    new_names = {name: _format_file_name(index) for index, name in enumerate(files, first_index)}
    _write_manifest(staging_directory, contents | {"files": {new_names[name]: files[name] for name in files}})
    staged_manifest = staging_directory / manifest.FILE_NAME
    try:
        for name, new_name in new_names.items():
            (staging_directory / name).replace(directory / new_name)
        fsync_path(directory)
        # A rename cannot replace a non-empty directory, so the manifest's rename is the commit.
        staged_manifest.replace(directory / manifest.FILE_NAME)
    except BaseException:
        if staged_manifest.exists():
            for new_name in new_names.values():
                (directory / new_name).unlink(missing_ok=True)
        raise
    fsync_path(directory)
    for file in old_indices:
        with suppress(OSError):  # some file systems cannot delete an open file; the next save retries
            file.unlink()
    for staging_path in filter(Path.is_dir, list(directory.glob(f"{STAGING_PREFIX}*"))):
        shutil.rmtree(staging_path, ignore_errors=True)


def _format_file_name(index: int) -> str:
    return f"tensors-{index}.safetensors"


def _write_manifest(staging_directory: Path, contents: dict[str, Any]) -> None:
    (staging_directory / manifest.FILE_NAME).write_bytes(manifest.encode_manifest(contents))
    fsync_path(staging_directory / manifest.FILE_NAME)
    fsync_path(staging_directory)


def _require_replaceable(directory: Path) -> None:
    """Raise unless `directory` is empty or holds a save: complete, interrupted or in progress."""
    if directory.is_dir():
        names = {entry.name for entry in directory.iterdir() if not entry.name.startswith(STAGING_PREFIX)}
        manifest_file = directory / manifest.FILE_NAME
        # A staged manifest becomes the committed one, so it must be checked first.
        is_committing = any(directory.glob(f"{STAGING_PREFIX}*/{manifest.FILE_NAME}"))
        if not names or (is_committing and all(map(_TENSOR_FILE_PATTERN.fullmatch, names))):
            return
        if manifest_file.is_file() and manifest.FORMAT.encode() in manifest_file.read_bytes():
            return
    raise TensortreeError(
        f"{directory} exists and is not a checkpoint, so it is not overwritten. Choose another path."
    )


def group_arrays(leaves: dict[str, Any], max_bytes: int) -> Iterator[dict[str, Any]]:
    """Yield the arrays in groups of at most `max_bytes`. A larger array forms a group by itself."""
    group: dict[str, Any] = {}
    group_bytes = 0
    for path, leaf in leaves.items():
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            if group and group_bytes + leaf.size * leaf.dtype.itemsize > max_bytes:
                yield group
                group, group_bytes = {}, 0
            group[path] = leaf
            group_bytes += leaf.size * leaf.dtype.itemsize
    if group:
        yield group


def make_contiguous(leaf: jax.typing.ArrayLike) -> np.ndarray:
    """Return `leaf` in C order and native byte order, because safetensors writes the raw buffer."""
    array = np.asarray(distributed.gather_to_host(leaf), order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _write_shard(file: Path, leaves: dict[str, Any]) -> dict[str, Any]:
    tensors, entries = {}, {}
    for path, leaf in leaves.items():
        # safetensors reserves the name "__metadata__".
        name = path if path != "__metadata__" else "__metadata__/"
        tensors[name], entry = _encode_array(path, leaf)
        entries[path] = {
            **entry,
            "name": name,
            "crc32": crc32(tensors[name].reshape(-1).view(np.uint8).data),
        }
    try:
        safetensors.numpy.save_file(tensors, file)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    set_file_mode(file, file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    return {"header_crc32": manifest.compute_header_checksum(file), "arrays": entries}


def _encode_array(path: str, leaf: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Return an array that safetensors stores losslessly, and the manifest entry that restores `leaf`."""
    entry: dict[str, Any] = {}
    if is_prng_key(leaf):
        entry["prng"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
    if leaf.dtype != bool and not jnp.issubdtype(leaf.dtype, jnp.number):
        raise TensortreeError(f"{path}: cannot save an array of {leaf.dtype}, only numbers and booleans")
    if isinstance(leaf, jax.Array) and leaf.is_fully_replicated and jax.default_backend() != "cpu":
        # Otherwise `leaf` would cache its host copy.
        leaf = distributed.fetch_without_caching(leaf.addressable_data(0))
    array = make_contiguous(leaf)
    entry |= {"dtype": array.dtype.name, "shape": list(array.shape)}
    is_portable = array.dtype.name == "bfloat16" or (array.dtype.isbuiltin < 2 and array.dtype.kind in "biuf")
    return (array if is_portable and array.itemsize <= 8 else array.reshape(-1).view(np.uint8)), entry
