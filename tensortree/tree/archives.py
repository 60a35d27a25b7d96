"""A reader for NumPy's npz archives, used for both data sets and weights."""

import zipfile
from pathlib import Path

import numpy as np

from tensortree.errors import TensortreeError


def read_npz(file: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(file):
        raise TensortreeError(
            "expected a complete file written by numpy.savez" if file.exists() else "no such file"
        )
    try:
        with np.load(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise many exception types
        raise TensortreeError(f"cannot read its arrays: {error}") from None
