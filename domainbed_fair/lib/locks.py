"""Locks between processes that end with their holder, however it dies and on whichever machine."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 60.0


class Busy(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def holding(path: Path, wait: bool = True) -> Iterator[None]:
    """Where the file system has no `flock`, the lock is a lease, which ends when it is no longer renewed.

    filelock's own fallback is a marker file, which outlives a holder that dies on another machine.
    """
    import filelock  # slow to import, and reading finished jobs never needs it

    try:
        held = _system_lock(path, wait)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        if not wait and _is_leased(path):
            raise Busy from error
        held = filelock.SoftFileLease(_lease(path), lease_duration=LEASE_SECONDS).acquire()
    with held:
        yield


def is_held(path: Path) -> bool:
    """This takes the lock for an instant, so ask it only of locks whose takers wait."""
    try:
        with _system_lock(path, wait=False) if path.exists() else contextlib.nullcontext():
            return _is_leased(path)
    except Busy:
        return True
    except OSError:  # no flock, or a folder that we may only read
        return _is_leased(path)


def discard(path: Path) -> None:
    """Remove the file of a lock that we hold. Windows refuses, and there filelock removes it on release."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        path.unlink()


def _system_lock(path: Path, wait: bool) -> Any:
    import filelock

    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except filelock.Timeout as error:
        raise Busy from error


def _lease(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _is_leased(path: Path) -> bool:
    try:
        return time.time() - _lease(path).stat().st_mtime < LEASE_SECONDS
    except FileNotFoundError:
        return False
