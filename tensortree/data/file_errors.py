"""Conversion of operating system errors in the readers of data files."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensortree.errors import TensortreeError


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Raise a `TensortreeError` that names the path and the cause for any `OSError` in the context."""
    try:
        yield
    except OSError as error:
        raise TensortreeError(
            f"cannot read {error.filename or 'the file'}: {error.strerror or error}"
        ) from None
