"""Writes that a kill cannot tear, and paths that tell nothing of a machine."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any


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


def names_only(value: Any) -> Any:
    """A JSON value with each absolute path, of any system, cut to its name. `FILE.py:name` keeps its end."""
    if isinstance(value, dict):
        return {key: names_only(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [names_only(entry) for entry in value]
    if isinstance(value, str) and PureWindowsPath(value).root:
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return value


def without_folders(message: str) -> str:
    """The same for the paths within a sentence."""
    return re.sub(
        r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\]+(?=\S)(?:[^/\\:;\n]*[^/\\:;\s][/\\]+)+""", "", message
    )
