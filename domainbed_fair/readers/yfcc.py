"""YFCC100M-FDG: a seeded sample of Yahoo's 100 million photos, drawn in one pass and bounded memory."""

import bz2
import codecs
import gzip
import heapq
import itertools
import urllib.parse
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.progress import progress
from domainbed_fair.readers import images
from domainbed_fair.readers.locations import missing, require

FILES = ("yfcc100m_dataset", "yfcc100m_autotags", "yfcc100m_places")
ENDINGS = [version + kind for version in ("", "-v1") for kind in (".bz2", "", ".gz", ".txt", ".tsv", ".csv")]
FIELDS = 25
PERIODS = {"to-1999": (1826, 1999), "2000-2009": (2000, 2009), "2010-2014": (2010, 2014)}
PHOTOS_A_PERIOD = 30_000
_NORTH_AMERICA = """
United States, Canada, Mexico, Greenland, Bermuda, Saint Pierre and Miquelon, Belize, Costa Rica,
El Salvador, Guatemala, Honduras, Nicaragua, Panama, Anguilla, Antigua and Barbuda, Aruba, Bahamas,
The Bahamas, Barbados, British Virgin Islands, Cayman Islands, Cuba, Curacao, Dominica,
Dominican Republic, Grenada, Guadeloupe, Haiti, Jamaica, Martinique, Montserrat, Netherlands Antilles,
Puerto Rico, Saint Kitts and Nevis, Saint Lucia, Saint Vincent and the Grenadines, Trinidad and Tobago,
Turks and Caicos Islands, US Virgin Islands
"""
NORTH_AMERICA = frozenset(name.strip() for name in _NORTH_AMERICA.split(","))


class Photo(NamedTuple):
    hash: str
    outdoor: int
    north_america: int
    period: int


def sample_photos(folder: Path, per_period: int = PHOTOS_A_PERIOD) -> list[Photo]:
    """Of each period's usable photos, those whose ids hash lowest. The pass takes hours, so it is cached."""
    paths = [
        require(folder, f"{name}.bz2", "YFCC100M_FDG", *(name + end for end in ENDINGS)) for name in FILES
    ]

    def build(entry: Path) -> None:
        (entry / "sample.json").write_bytes(
            orjson.dumps([tuple(photo) for photo in _draw(paths, per_period)])
        )

    entry = cached("yfcc", digest(per_period, [stamp(path) for path in paths]), build)
    return [Photo(*fields) for fields in orjson.loads((entry / "sample.json").read_bytes())]


def read_yfcc(folder: Path, size: int) -> Samples:
    photos = sample_photos(folder)
    found = {Path(source.parts[-1]).stem: source for source in images.find_images(folder)}
    if not found:
        raise missing(f"its photos in {folder / 'images'}", "YFCC100M_FDG")
    y, z, domain = np.array([photo[1:] for photo in photos], np.int64).reshape(-1, 3).T
    samples = Samples(
        np.empty(0),
        y,
        z,
        domain,
        ("indoor", "outdoor"),
        ("elsewhere", "North America"),
        tuple(PERIODS),
        in_order=True,
    )
    return images.attach(samples, [found.get(photo.hash) for photo in photos], size)


def _draw(paths: list[Path], per_period: int) -> list[Photo]:
    period_of = {
        str(year).encode(): i for i, (a, b) in enumerate(PERIODS.values()) for year in range(a, b + 1)
    }
    heaps: list[list[tuple[int, Photo]]] = [[] for _ in PERIODS]
    for fields, tags, places in progress(_lines_in_step(paths), "Sampling YFCC100M", total=100_000_000):
        period = period_of.get(fields[5][:4])
        if period is None or fields[24] == b"1":
            continue
        heap, rank = heaps[period], -xxhash.xxh3_64_intdigest(fields[1])
        if len(heap) == per_period and rank < heap[0][0]:
            continue
        outdoor, country = _is_outdoor(tags), _country(places)
        if outdoor is not None and country:
            photo = Photo(fields[2].decode(), int(outdoor), int(country in NORTH_AMERICA), period)
            (heapq.heappush if len(heap) < per_period else heapq.heappushpop)(heap, (rank, photo))
    if not any(heaps):
        raise UserError(f"no photo in {paths[0].parent} has a year, a country and an indoor or outdoor tag")
    return [photo for heap in heaps for _, photo in sorted(heap)]


def _lines_in_step(paths: list[Path]) -> Iterator[tuple[list[bytes], bytes, bytes]]:
    try:
        for number, lines in enumerate(itertools.zip_longest(*map(_lines, paths), fillvalue=b""), 1):
            fields = lines[0].split(b"\t")
            (tag_id, _, tags), (place_id, _, places) = (line.partition(b"\t") for line in lines[1:])
            if len(fields) != FIELDS:
                raise ValueError(f"line {number} of {paths[0].name} lacks its {FIELDS} fields between tabs")
            if not fields[1] == tag_id == place_id:
                raise ValueError(f"line {number} does not describe the same photo in all three")
            yield fields, tags, places
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"the YFCC100M files in {paths[0].parent} are damaged or out of step: {error}"
        ) from error


def _lines(path: Path) -> Iterator[bytes]:
    """By its first bytes and not its name, as browsers unpack a file and keep the name."""
    with path.open("rb") as stored:
        openers: dict[bytes, Any] = {b"BZ": bz2.open, b"\x1f\x8b": gzip.open}
        opener = openers.get(stored.peek(2)[:2])
        file = opener(stored) if opener else stored
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        for line in file:
            if not line.isspace():
                yield line.rstrip()


def _is_outdoor(tags: bytes) -> bool | None:
    scores = {name: score for name, _, score in (tag.rpartition(b":") for tag in tags.split(b","))}
    outdoor, indoor = (float(scores.get(name, 0)) for name in (b"outdoor", b"indoor"))
    return None if outdoor == indoor else outdoor > indoor


def _country(places: bytes) -> str | None:
    for place in places.split(b","):
        if place.endswith(b":Country"):
            return urllib.parse.unquote_plus(place.split(b":")[1].decode())
    return None
