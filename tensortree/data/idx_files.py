"""Directories of IDX files, the format of MNIST."""

import io
import math
import re
import warnings
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from tensortree.data.batches import IGNORED_LABEL
from tensortree.data.dataset import ArraySplit, Dataset, scale_pixels, split_train_validation
from tensortree.data.file_errors import convert_os_errors
from tensortree.data.npz_files import MAX_CLASSES
from tensortree.data.read_cache import cache_reads
from tensortree.errors import TensortreeError
from tensortree.validation import Fraction, Seed, validate_arguments

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 2**22


@validate_arguments
def idx(path: Path, validation: Fraction = 0.1, seed: Seed = 0) -> Dataset:
    """Load a directory with `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and optional `t10k` files.

    The files may be gzipped. Images have the shape `[rows, height, width, 1]`.
    """
    directory = Path(path)
    if not directory.is_dir():
        raise TensortreeError(
            f"{directory} is not a directory; set path to the one that contains train-images-idx3-ubyte"
        )
    with convert_os_errors():
        train, test = _read_split(directory, "train"), _read_split(directory, "t10k|test")
    if train is None:
        raise TensortreeError(f"{directory} has no file named like train-images-idx3-ubyte[.gz]")
    if (train[1] == IGNORED_LABEL).all():
        raise TensortreeError(f"{directory}: every training label is {IGNORED_LABEL}, which has weight 0")
    if test and (test[0].dtype == np.uint8) != (train[0].dtype == np.uint8):
        raise TensortreeError(
            f"{directory}: train-images has dtype {train[0].dtype}, the test images have {test[0].dtype}. "
            "Only uint8 is scaled as pixels, so save both with one dtype."
        )
    return Dataset(
        *split_train_validation(train, validation, seed, stratify=True),
        test=test,
        classes=int(train[1].max()) + 1,
        preprocess=scale_pixels if train[0].dtype == np.uint8 else None,
    )


@cache_reads
def read_idx(file: Path) -> np.ndarray:
    """Read the array of an IDX file, which may be gzipped."""
    with convert_os_errors(), file.open("rb") as raw_stream:
        # Browsers decompress these files but keep the .gz suffix, so check the magic number instead.
        stream: io.BufferedIOBase = raw_stream
        if raw_stream.peek(2).startswith(b"\x1f\x8b"):
            stream = igzip.GzipFile(fileobj=raw_stream)
        try:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 0 < magic[3] <= 8:
                raise TensortreeError(f"{file} is not an IDX file: it starts with {magic!r}")
            shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
            dtype = np.dtype(_DTYPES[magic[2]])
            expected_bytes = math.prod(shape) * dtype.itemsize
            # Read in chunks, so that a corrupt header cannot allocate more memory than the file contains.
            content = bytearray()
            while len(content) <= expected_bytes and (chunk := stream.read(_CHUNK_BYTES)):
                content += chunk
        except (igzip.BadGzipFile, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
            raise TensortreeError(f"{file} is corrupt: {error}") from None
    if len(content) != expected_bytes or not expected_bytes:
        actual = "more" if len(content) > expected_bytes else f"{len(content):,}"
        raise TensortreeError(
            f"{file} is corrupt: its shape {shape} needs {expected_bytes:,} bytes, found {actual}"
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_split(directory: Path, split_pattern: str) -> ArraySplit | None:
    image_file = _find_file(directory, split_pattern, "images")
    label_file = _find_file(directory, split_pattern, "labels")
    if image_file is None and label_file is None:
        return None
    if label_file is None and split_pattern != "train":
        warnings.warn(f"ignoring {image_file}, which has no matching labels file", stacklevel=1)
        return None
    if image_file is None or label_file is None:
        missing = "labels" if image_file else "images"
        raise TensortreeError(f"{image_file or label_file} has no matching {missing} file in its directory")
    x, y = read_idx(image_file), read_idx(label_file)
    if x.ndim < 2 or y.shape != x.shape[:1] or y.dtype.kind == "f" or (y[y < 0] != IGNORED_LABEL).any():
        raise TensortreeError(
            f"{label_file} must contain one non-negative integer (or {IGNORED_LABEL}) for each image of "
            f"{image_file.name}, found {y.dtype}{list(y.shape)} for images of shape {list(x.shape)}"
        )
    if int(y.max()) >= MAX_CLASSES:
        raise TensortreeError(f"{label_file} has the label {y.max()}; expected at most {MAX_CLASSES - 1:,}")
    return x[..., None] if x.ndim == 3 else x, y.astype(np.int32)


def _find_file(directory: Path, split_pattern: str, content_type: str) -> Path | None:
    pattern = re.compile(
        rf"(?!\.)(.*[-_.])?(?:{split_pattern})[-_.]{content_type}[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE
    )
    matches = {file: match for file in sorted(directory.iterdir()) if (match := pattern.fullmatch(file.name))}
    files = [file for file in matches if file.is_file()]
    if len({matches[file][1] for file in files}) > 1:
        names = ", ".join(file.name for file in files)
        raise TensortreeError(f"{directory} contains several data sets ({names}); keep one per directory")
    return files[0] if files else None
