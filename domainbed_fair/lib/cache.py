"""A folder of things that are slow to make, shared between processes."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from domainbed_fair.lib import locks
from domainbed_fair.lib.files import remove_scratch_files, write_atomically
from domainbed_fair.lib.hashing import digest, file_digest


def cache_root() -> Path:
    return Path(os.environ.get("DOMAINBED_FAIR_CACHE") or platformdirs.user_cache_dir("domainbed_fair"))


def cached(section: str, key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder, filled by `build` unless it is whole already.

    One process builds while the others wait. `build` finds whatever an interrupted build left in the
    folder, so it can resume.
    """
    entry = cache_root() / section / key
    entry.mkdir(parents=True, exist_ok=True)
    seal = entry / ".checksum"
    with locks.holding(entry / ".lock"):
        if not (seal.exists() and seal.read_bytes() == _checksum(entry)):
            seal.unlink(missing_ok=True)
            remove_scratch_files(entry)
            build(entry)
            write_atomically(seal, _checksum(entry))
    return entry


def _checksum(entry: Path) -> bytes:
    files = {path.name: file_digest(path) for path in entry.iterdir() if not path.name.startswith(".")}
    return digest(files).encode()
