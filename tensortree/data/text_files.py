"""Plain text files as data sets for next-character prediction."""

import sys
import unicodedata
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensortree.data.dataset import Dataset
from tensortree.data.file_errors import convert_os_errors
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.validation import Fraction, PositiveInt, validate_arguments

MAX_CONTEXT = 2**24
ENCODING_HINT = "Set the option encoding, such as data.encoding=cp1252 or utf-16."


@validate_arguments
def text(
    path: Path,
    context: PositiveInt = 64,
    validation: Fraction = 0.1,
    stride: PositiveInt | None = None,
    encoding: str = "utf-8-sig",
    vocabulary: str | None = None,
) -> Dataset:
    """Load a text file as windows of `context` characters, with the next character as each one's target.

    The final fraction `validation` of the text is held out, and each of its characters is evaluated once.
    Training windows start every `stride` characters, by default `context`, so that an epoch is one pass.
    `vocabulary` lists the characters in token id order; the default is the file's characters, sorted.
    """
    if context > MAX_CONTEXT:
        raise TensortreeError(f"text: context must be at most {MAX_CONTEXT:,}, found {context:,}")
    with prefix_errors(path), convert_os_errors():
        content = _read_text(Path(path), encoding, vocabulary or "")
        vocabulary = vocabulary or "".join(sorted(set(content)))
        token_ids = encode_text(content, vocabulary)
        train_length = len(token_ids) - round(validation * len(token_ids))
        if train_length < 2 or (validation and train_length == len(token_ids)) or len(vocabulary) < 2:
            raise TensortreeError(
                f"{len(token_ids)} characters ({len(vocabulary)} distinct) are too few to train on "
                f"with validation={validation}"
            )
    train_split: tuple[np.ndarray, ...]
    if stride and train_length > context:
        windows = sliding_window_view(token_ids[:train_length], context + 1)[::stride]
        train_split = windows[:, :-1], windows[:, 1:]
    else:
        train_split = _split_into_windows(token_ids[:train_length], context)
    validation_split = _split_into_windows(token_ids[train_length - 1 :], context) if validation else None
    return Dataset(train_split, validation_split, classes=len(vocabulary), vocabulary=vocabulary)


def encode_text(content: str, vocabulary: str) -> np.ndarray:
    """Return each character's index in `vocabulary`, in the smallest sufficient integer dtype."""
    lookup_table = np.full(sys.maxunicode + 1, len(vocabulary), np.min_scalar_type(len(vocabulary)))
    lookup_table[list(map(ord, vocabulary))] = range(len(vocabulary))
    token_ids: np.ndarray = lookup_table[np.frombuffer(content.encode("utf-32-le", "surrogatepass"), "<u4")]
    if len(unknown_indices := np.flatnonzero(token_ids == len(vocabulary))):
        line_number = content.count("\n", 0, unknown_indices[0]) + 1
        raise TensortreeError(
            f"line {line_number} has the character {content[unknown_indices[0]]!r}, which is not in the "
            "vocabulary. A model supports only the characters of its training text, so replace this one."
        )
    return token_ids


def _read_text(file: Path, encoding: str, vocabulary: str) -> str:
    """Return the NFC-normalized text. A byte order mark or NUL is text only if `vocabulary` contains it."""
    hint = f"{ENCODING_HINT} If the file is compressed or not plain text, extract or convert it."
    try:
        content = unicodedata.normalize("NFC", file.read_text(encoding=encoding))
    except FileNotFoundError:
        raise TensortreeError("no such file") from None
    except (ValueError, LookupError) as error:
        raise TensortreeError(f"{error}. {hint}") from None
    if "\0" in content and "\0" not in vocabulary:  # UTF-16 without a byte order mark is often valid UTF-8
        line_number = content.count("\n", 0, content.index("\0")) + 1
        raise TensortreeError(
            f"line {line_number} has a NUL character. Remove it, or for UTF-16 without a byte order mark, "
            "set the option encoding to utf-16-le or utf-16-be."
        )
    return content if "\ufeff" in vocabulary else content.removeprefix("\ufeff")


def _split_into_windows(token_ids: np.ndarray, context: int) -> tuple[np.ndarray, ...]:
    """Return `(x, y, mask)` of non-overlapping windows. `mask` is False at the last window's padding."""
    pad_width = (0, -(len(token_ids) - 1) % context)
    arrays = token_ids[:-1], token_ids[1:], np.ones(len(token_ids) - 1, bool)
    return tuple(np.pad(array, pad_width).reshape(-1, context) for array in arrays)
