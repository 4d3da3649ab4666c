"""Stable digests, for identities, fingerprints and seeds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
import xxhash


def digest(*parts: Any) -> str:
    """A hex digest of JSON values and contiguous arrays that is the same on every machine."""
    state = xxhash.xxh3_128()
    for part in parts:
        if hasattr(part, "shape"):
            state.update(f"{part.shape}{part.dtype}".encode())
            state.update(part)
        else:
            state.update(orjson.dumps(part, option=orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE))
    return state.hexdigest()


def seed_from(*parts: Any) -> int:
    return int(digest(*parts)[:8], 16) >> 1


def without_paths(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A file of backbone weights counts by what it holds. A scorer's file counts in the version."""
    if ".py:" in str(hparams.get("scorer")):
        hparams = {**hparams, "scorer": hparams["scorer"].rpartition(":")[2]}
    weights = Path(hparams.get("backbone_weights", ""))
    return {**hparams, "backbone_weights": file_digest(weights)} if weights.is_file() else dict(hparams)


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()
