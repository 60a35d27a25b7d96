"""Storage for decoded images: the on-disk cache, temporary files, or memory if no directory has space."""

import contextlib
import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np

from tensortree.errors import TensortreeError
from tensortree.settings import get_cache_directory

MAX_IN_MEMORY_BYTES = 2**29
MAX_RESERVED_BYTES = 2**30  # disk space that is left for checkpoints
TIMESTAMP_RESOLUTION_NS = 3 * 10**9  # an upper bound: FAT rounds to 2 seconds
_CHUNK_ROWS = 64


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows are computed on a thread pool, by `compute_row(index)`, when it is stored."""

    shape: tuple[int, ...]
    dtype: type[np.generic]
    compute_row: Callable[[int], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def materialize(self) -> np.ndarray:
        """Return the array in memory or, above `MAX_IN_MEMORY_BYTES`, in an unlinked temporary file."""
        if self.nbytes > MAX_IN_MEMORY_BYTES:
            for get_directory in (_ensure_cache_directory, tempfile.gettempdir):
                with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=get_directory()) as file:
                    self.write_rows(file, Path(get_directory()))
                    return np.memmap(file, self.dtype, "r+", shape=self.shape)
        try:
            array = np.empty(self.shape, self.dtype)
        except (MemoryError, ValueError):
            raise TensortreeError(
                f"images of shape {list(self.shape)} need {self.nbytes:,} bytes, which fit neither on disk "
                "nor in memory. Reduce size, or set XDG_CACHE_HOME to a directory on a larger disk."
            ) from None
        for index, chunk in enumerate(self._generate_chunks()):
            array[index * _CHUNK_ROWS :][:_CHUNK_ROWS] = chunk
        return array

    def write_rows(self, file: IO[bytes], directory: Path) -> None:
        """Append the rows to `file`, which is in `directory`. A full disk raises `OSError`."""
        if shutil.disk_usage(directory).free < self.nbytes + min(self.nbytes, MAX_RESERVED_BYTES):
            raise OSError(f"{directory} has no space for {self.nbytes:,} bytes")
        for chunk in self._generate_chunks():  # writing through a memory map would raise SIGBUS instead
            file.write(chunk.data)
        file.flush()

    def _generate_chunks(self) -> Iterator[np.ndarray]:
        def compute_chunk(start: int) -> np.ndarray:
            indices = range(self.shape[0])[start : start + _CHUNK_ROWS]
            return np.array([self.compute_row(index) for index in indices], self.dtype)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield from pool.map(compute_chunk, range(0, self.shape[0], _CHUNK_ROWS))


class _FileVersion(NamedTuple):
    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def from_path(cls, file: Path) -> Self:
        stat = file.stat()
        return cls(str(file.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class ImageCache:
    """Arrays with one row for each of a split's `files`, cached on disk by the contents of the files."""

    def __init__(self, files: list[Path], split_name: str) -> None:
        self.files = files
        self._source = os.path.commonpath([files[0].absolute(), files[-1].absolute()]), split_name
        threshold_ns = time.time_ns() - TIMESTAMP_RESOLUTION_NS
        self._versions = list(map(_FileVersion.from_path, files))
        hashes = LazyArray((len(files), 32), np.uint8, lambda index: _hash_file(files[index]))
        # A recent file can change again without a new timestamp, so its metadata does not identify it.
        if any(max(version.modified_ns, version.changed_ns) > threshold_ns for version in self._versions):
            file_hashes = hashes.materialize()
        else:
            file_hashes = self._load_entry("hashes", self._versions, hashes)
        self._content_digest = hashlib.sha256(file_hashes.data).hexdigest()

    def load_array(self, name: str, settings: object, array: LazyArray) -> np.ndarray:
        """Return `array`, which is computed again only if a file or `settings` has changed."""
        return self._load_entry(name, (self._content_digest, settings), array)

    def _load_entry(self, name: str, version: object, array: LazyArray) -> np.ndarray:
        prefix = _compute_digest((self._source, name, array.shape[1:]))
        with contextlib.suppress(OSError):  # the cache is full or read-only
            entry = _ensure_cache_directory() / f"{prefix}-{_compute_digest(version)}.bin"
            if not entry.exists() or entry.stat().st_size != array.nbytes:
                for stale_entry in set(entry.parent.glob(f"{prefix}-*")) - {entry}:
                    stale_entry.unlink(missing_ok=True)
                self._write_entry(entry, array)
            return np.memmap(entry, array.dtype, "r", shape=array.shape)
        return array.materialize()

    def _write_entry(self, entry: Path, array: LazyArray) -> None:
        with tempfile.TemporaryDirectory(dir=entry.parent) as directory:
            staging_file = Path(directory, entry.name)
            with staging_file.open("wb") as file:
                array.write_rows(file, entry.parent)
                os.fsync(file.fileno())
            # If a file changed after it was hashed, the rows do not belong to the entry's name.
            if list(map(_FileVersion.from_path, self.files)) == self._versions:
                staging_file.replace(entry)


def gather_images(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `pixels[indices]` for increasing `indices`, as a memory map if it is large."""
    if len(indices) == len(pixels) and pixels.nbytes > MAX_IN_MEMORY_BYTES:
        return pixels
    rows = np.asarray(pixels)  # indexing a `memmap` is slower
    subset = LazyArray((len(indices), *rows.shape[1:]), np.uint8, lambda index: rows[indices[index]])
    return subset.materialize() if subset.nbytes > MAX_IN_MEMORY_BYTES else rows[indices]


def _hash_file(file: Path) -> np.ndarray:
    with file.open("rb") as stream:
        return np.frombuffer(hashlib.file_digest(stream, "sha256").digest(), np.uint8)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def _ensure_cache_directory() -> Path:
    try:
        directory = get_cache_directory() / "images"
    except RuntimeError as error:  # the user has no home directory
        raise OSError(str(error)) from None
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
