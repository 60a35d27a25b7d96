"""Readers and writers for flat files of named arrays: safetensors, sharded safetensors and npz."""

import json
import re
import uuid
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tensortree.checkpoint.writing import group_arrays
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.filesystem import lock_for_writing, replace_atomically, write_file_atomically

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_BYTES = 2 * 10**9
type Arrays = dict[str, np.ndarray]
_NUMPY_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_FLOAT8_DTYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Alias(np.ndarray):
    """A view of a tied tensor under a second name, which a file records only in its metadata."""


def read_safetensors(file: Path) -> Arrays:
    try:
        with safetensors.safe_open(file, framework="numpy", backend="pread") as tensors:
            names = tensors.keys()
            if all(tensors.get_slice(name).get_dtype() in _NUMPY_DTYPES for name in names):
                return _add_aliases({name: tensors.get_tensor(name) for name in names}, tensors.metadata())
        return _decode_safetensors(file.read_bytes())
    except safetensors.SafetensorError as error:
        raise TensortreeError(f"it cannot be read as safetensors: {error}") from None


def _decode_safetensors(content: bytes) -> Arrays:
    """Decode a file with float8 tensors, which the NumPy reader of safetensors does not support."""
    dtypes, arrays = _NUMPY_DTYPES | _FLOAT8_DTYPES, {}
    for name, tensor in sorted(safetensors.deserialize(content)):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in dtypes:
            raise TensortreeError(
                f"{name}: the packed dtype {tensor['dtype']} is not supported; save it with at least 8 bits"
            )
        arrays[name] = np.frombuffer(tensor["data"], jnp.dtype(dtypes[tensor["dtype"]])).reshape(
            tensor["shape"]
        )
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return _add_aliases(arrays, header.get("__metadata__"))


def _add_aliases(arrays: Arrays, metadata: object) -> Arrays:
    """Add each tensor that `safetensors.torch.save_model` omitted and recorded as `{alias: stored name}`."""
    entries = metadata.items() if isinstance(metadata, Mapping) else ()
    return arrays | {
        alias: arrays[name].view(Alias)
        for alias, name in sorted(entries)
        if isinstance(name, str) and name in arrays and alias not in arrays and alias != "format"
    }


def write_safetensors(file: Path, arrays: Arrays) -> None:
    try:
        # transformers requires this metadata entry.
        safetensors.numpy.save_file(arrays, file, metadata={"format": "pt"})
    except (safetensors.SafetensorError, KeyError) as error:
        raise TensortreeError(f"cannot write safetensors: {error}") from None


def read_shards(index_file: Path) -> Arrays:
    try:
        index = json.loads(index_file.read_bytes())
        weight_map: dict[str, str] = dict(index["weight_map"])
        files = {name: index_file.with_name(name) for name in weight_map.values()}  # rejects path separators
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise TensortreeError(
            f"expected a weight_map of tensors to files in the same directory ({error!r})"
        ) from None
    arrays: Arrays = {}
    for name, file in files.items():
        with prefix_errors(name):
            if not file.is_file():
                raise TensortreeError("this shard is missing")
            shard = read_safetensors(file)
            expected_names = {tensor for tensor, shard_name in weight_map.items() if shard_name == name}
            stored_names = {tensor for tensor, array in shard.items() if not isinstance(array, Alias)}
            if mismatched_names := sorted((stored_names - expected_names) | (expected_names - set(shard))):
                raise TensortreeError(
                    f"the index and the shard disagree about {', '.join(mismatched_names[:5])}"
                )
        arrays |= {
            tensor: shard[tensor] for tensor in shard if tensor in stored_names or tensor not in arrays
        }
    return _add_aliases(arrays, index.get("metadata"))


def write_shards(index_file: Path, arrays: Arrays) -> None:
    """Write the shards under unused names, commit them by replacing the index, and delete the old ones."""
    directory, stem = index_file.parent, index_file.name[: -len(INDEX_SUFFIX)]
    groups = list(group_arrays(arrays, SHARD_BYTES))
    shard_pattern = re.compile(rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}(\.[0-9a-f]{{12}})?\.safetensors")
    directory.mkdir(parents=True, exist_ok=True)
    with lock_for_writing(directory):
        old_files = [file for file in directory.iterdir() if shard_pattern.fullmatch(file.name)]
        version = f".{uuid.uuid4().hex[:12]}" if old_files else ""
        shards = {
            f"{stem}-{number:05d}-of-{len(groups):05d}{version}.safetensors": group
            for number, group in enumerate(groups, 1)
        }
        index = {
            "metadata": {"total_size": sum(array.nbytes for array in arrays.values())},
            "weight_map": {tensor: name for name, group in shards.items() for tensor in group},
        }
        try:
            for name, group in shards.items():
                with replace_atomically(directory / name) as temporary_file:
                    write_safetensors(temporary_file, group)
        except BaseException:
            for name in shards:
                (directory / name).unlink(missing_ok=True)
            raise
        write_file_atomically(index_file, json.dumps(index, indent=2).encode())
        if stem == "model" and (single_file := directory / "model.safetensors").is_file():
            backup_file = single_file.replace(directory / f"model.safetensors.{uuid.uuid4().hex[:6]}.bak")
            warnings.warn(
                f"{single_file} would override the new index, so it is renamed to {backup_file.name}",
                stacklevel=4,
            )
        for file in old_files:
            with suppress(OSError):
                file.unlink()


def write_npz(file: Path, arrays: Arrays) -> None:
    # numpy.savez takes names as keywords, so it cannot store one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            is_native = array.dtype.isbuiltin < 2  # NumPy would store bfloat16 as opaque bytes
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array if is_native else array.astype(np.float32), allow_pickle=False)
