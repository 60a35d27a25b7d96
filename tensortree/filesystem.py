"""Local paths, atomic file replacement and write locks, also on file systems that lack POSIX features."""

import errno
import glob
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tensortree.errors import TensortreeError

STAGING_PREFIX = ".saving-"
STALE_FILE_SECONDS = 3600  # a temporary file that is unmodified for this long has no live writer
SOFT_LOCK_TIMEOUT_SECONDS = 600
_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def parse_local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded, or raise `TensortreeError` if it is a URL."""
    # One slash suffices, because `Path` collapses "gs://" to "gs:/". A drive letter is no scheme.
    if match := re.match(r"\s*((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+):[/\\]", os.fspath(path)):
        raise TensortreeError(
            f"{os.fspath(path)} is a URL, and {match[1]}:// is not supported. "
            "Pass a path on a local or mounted file system."
        )
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise TensortreeError(f"cannot find the home directory in {os.fspath(path)!r}") from None


def write_file_atomically(file: Path, content: bytes) -> None:
    with replace_atomically(file) as temporary_file:
        temporary_file.write_bytes(content)


@contextmanager
def replace_atomically(file: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a unique temporary path that replaces `file` on exit. With `durable`, also fsync the result."""
    file = parse_local_path(file)
    name = file.name[-50:]  # keeps the suffix, within the limit of 255 bytes
    temporary_file = file.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}-{name}")
    file.parent.mkdir(parents=True, exist_ok=True)
    for staging_path in file.parent.glob(f"{STAGING_PREFIX}{'?' * 32}-{glob.escape(name)}"):
        with suppress(OSError):
            if time.time() - staging_path.stat().st_mtime > STALE_FILE_SECONDS:
                staging_path.unlink()
    try:
        temporary_file.touch()
        mode = temporary_file.stat().st_mode
        yield temporary_file
        set_file_mode(temporary_file, mode)  # safetensors ignores the umask
        if durable:
            fsync_path(temporary_file)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
    if durable:
        fsync_path(file.parent)


def set_file_mode(file: Path, mode: int) -> None:
    """Set the permissions of `file`, if its file system supports that."""
    with suppress(OSError):
        file.chmod(mode)


def fsync_path(path: Path) -> None:
    """Flush a file or directory to disk, if its file system supports that. An I/O error is raised."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin" and path.is_dir():
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # there, fsync does not flush the drive's cache
        finally:
            os.close(descriptor)
    except OSError as error:
        is_directory_refused = error.errno in (errno.EACCES, errno.EPERM, errno.EBADF) and path.is_dir()
        if error.errno not in _UNSUPPORTED_ERRNOS and not is_directory_refused:
            raise


@contextmanager
def lock_for_writing(directory: Path) -> Iterator[None]:
    """Wait until no other process or thread writes to `directory`. No lock file remains afterwards."""
    lock_file = directory / f"{STAGING_PREFIX}lock"
    try:
        lock = _acquire_flock(lock_file)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED_ERRNOS, errno.ENOLCK}:
            raise
        lock_file.unlink(missing_ok=True)
        lock = _acquire_soft_lock(directory / f"{STAGING_PREFIX}soft-lock")
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()  # before the release, so that a waiting writer detects it
        lock.release()


def _acquire_flock(file: Path) -> filelock.BaseFileLock:
    while True:
        descriptors: list[int] = []
        lock = filelock.FileLock(file, poll_interval=0.01, on_acquired=descriptors.append)
        lock.acquire()
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptors[-1]), file.stat()):
                return lock
        lock.release()  # the previous holder has unlinked this file


def _acquire_soft_lock(file: Path) -> filelock.BaseFileLock:
    lock = filelock.SoftFileLock(file, timeout=SOFT_LOCK_TIMEOUT_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise TensortreeError(
            f"{file} has been locked for {SOFT_LOCK_TIMEOUT_SECONDS} seconds. "
            "If no process on any host is writing there, delete that file."
        ) from None
    return lock


def retry_on_change[T](read: Callable[[], T], list_files: Callable[[], Iterable[Path]]) -> T:
    """Return `read()`, and call it again if it fails while a writer changes the result of `list_files()`.

    Readers take no lock, so they need no write permission and never delay a writer.
    """
    while True:
        versions = _get_file_versions(list_files)
        try:
            return read()
        except (TensortreeError, OSError):
            if _get_file_versions(list_files) == versions:
                raise


def _get_file_versions(list_files: Callable[[], Iterable[Path]]) -> dict[Path, int]:
    versions = {}
    for file in list_files():
        with suppress(OSError):
            versions[file] = file.stat().st_mtime_ns
    return versions
