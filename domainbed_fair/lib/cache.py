"""A folder of things that are slow to make, shared between processes."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from domainbed_fair.lib import locks
from domainbed_fair.lib.files import remove_scratch_files, stamp, write_atomically
from domainbed_fair.lib.hashing import digest, file_digest

CHECKSUM, STAMPS = ".checksum", ".stamps"


def cache_root() -> Path:
    return Path(os.environ.get("DOMAINBED_FAIR_CACHE") or platformdirs.user_cache_dir("domainbed_fair"))


def cached(section: str, key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder, filled by `build` unless it is whole already.

    One process builds while the others wait. `build` finds whatever an interrupted build left in the
    folder, so it can resume.
    """
    entry = cache_root() / section / key
    entry.mkdir(parents=True, exist_ok=True)
    with locks.holding(entry / ".lock"):
        if not _is_whole(entry):
            (entry / CHECKSUM).unlink(missing_ok=True)
            remove_scratch_files(entry)
            build(entry)
            write_atomically(entry / CHECKSUM, _summary(entry, file_digest))
            write_atomically(entry / STAMPS, _summary(entry, stamp))
    return entry


def _is_whole(entry: Path) -> bool:
    """Its files are read only if they were touched or moved since they were last found whole."""
    if not (entry / CHECKSUM).exists():
        return False
    if (entry / STAMPS).exists() and (entry / STAMPS).read_bytes() == _summary(entry, stamp):
        return True
    if whole := (entry / CHECKSUM).read_bytes() == _summary(entry, file_digest):
        write_atomically(entry / STAMPS, _summary(entry, stamp))
    return whole


def _summary(entry: Path, describe: Callable[[Path], object]) -> bytes:
    return digest(
        {path.name: describe(path) for path in entry.iterdir() if not path.name.startswith(".")}
    ).encode()
