"""Detection of a UTF-8 file that a run would decode with the encoding of its training file."""

import codecs
import contextlib
import lzma
import zlib
from pathlib import Path

from tensortree.data.serialization import JsonObject
from tensortree.data.tables.cells import read_utf8_text
from tensortree.data.tables.columns import CategoricalEncoder
from tensortree.data.tables.file_formats import is_delimited_file
from tensortree.data.tables.layout import normalize_text
from tensortree.data.tables.preprocessing import TablePreprocessing
from tensortree.errors import TensortreeError


def validate_inherited_encoding(file: Path, encoding: str, fitted: JsonObject) -> None:
    """Raise if `file` is valid UTF-8 and `encoding` decodes it to other text that is not in `fitted`."""
    if codecs.lookup(encoding).name.startswith("utf-8") or not is_delimited_file(file):
        return
    text = None
    with contextlib.suppress(OSError, EOFError, zlib.error, lzma.LZMAError):  # The reader reports these.
        with file.open("rb") as stream:
            has_bom = stream.read(3) == codecs.BOM_UTF8
        text = None if has_bom else read_utf8_text(file)
    if text is None or (decoded_text := text.encode().decode(encoding, "replace")) == text:
        return
    preprocessing = TablePreprocessing.from_json(fitted)
    known_texts = [*preprocessing.input_names, *(preprocessing.target_encoder.labels or ())]
    for encoder in preprocessing.column_encoders:
        known_texts += encoder.categories if isinstance(encoder, CategoricalEncoder) else []
    # A non-ASCII text from training confirms `encoding`. One Latin character also occurs in garbled text.
    decoded_text = normalize_text(decoded_text)
    if not any(
        normalize_text(known_text) in decoded_text
        for known_text in known_texts
        if not known_text.isascii() and (len(known_text) > 1 or known_text > "\u2e80")
    ):
        raise TensortreeError(
            f"{file} is valid UTF-8, but the run was trained with encoding={encoding!r}. Add the override "
            f"data.encoding=utf-8, or data.encoding={encoding} to confirm that encoding."
        )
