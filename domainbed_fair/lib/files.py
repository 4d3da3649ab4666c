"""Writes that a kill cannot tear."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has ended well."""
    path = path.resolve() if path.is_symlink() else path  # the link is the user's
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_scratch_files(folder: Path) -> None:
    """Remove what killed writers left. Only the holder of the folder's lock may call this."""
    for scratch in folder.glob(".partial-*"):
        if re.match(r"\.partial-\d+-.", scratch.name):
            scratch.unlink()


def stamp(path: Path) -> tuple[str, int, int]:
    """Changes whenever the file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns
