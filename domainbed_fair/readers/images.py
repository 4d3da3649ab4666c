"""Images, decoded once into a memory-mapped cache that all workers share."""

import contextlib
import dataclasses
import io
import itertools
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import orjson
from PIL import ExifTags, Image, ImageOps

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.hashing import digest, file_digest
from domainbed_fair.lib.progress import progress

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DECODING = 2  # raise it whenever a file would give other pixels, so that the cache is not used
NEAR_WHITE, NEAR_BLACK = 224, 16  # of 255


class Source(NamedTuple):
    """A file, or a member of a zip file."""

    path: Path
    member: str = ""

    @property
    def parts(self) -> list[str]:
        return self.member.replace("\\", "/").split("/") if self.member else list(self.path.parts)

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)


def is_hidden(relative: PurePath) -> bool:
    """Whether it is, or lies in, something that programs leave beside a person's files."""
    return any((part.startswith(".") and part != "..") or part == "__MACOSX" for part in relative.parts)


def find_images(folder: Path) -> Iterator[Source]:
    """Every image beneath the folder: loose, zipped, or in a tar file (which is unpacked into the cache)."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_hidden(PurePath(name)))
        for path in (Path(parent, name) for name in sorted(names) if not is_hidden(PurePath(name))):
            if path.suffix.lower() in SUFFIXES:
                yield Source(path)
            elif path.suffix.lower() == ".zip":
                yield from _zipped_images(path)
            elif path.name.lower().endswith(TAR_SUFFIXES):
                yield from _zipped_images(_as_zip(path))


def attach(samples: Samples, sources: Sequence[Source | None], size: int) -> Samples:
    """The rows that have a readable image, with those images as `x`."""
    rows = np.flatnonzero([source is not None for source in sources])
    present = [source for source in sources if source]
    stamps = {path: stamp(path) for path in {source.path for source in present}}
    key = digest(DECODING, size, [(stamps[source.path], source.member) for source in present])
    entry = cached("images", key, lambda folder: _decode_into(folder, present, size))
    account = orjson.loads((entry / "account.json").read_bytes())
    rows = np.delete(rows, account["corrupt"])
    counts = np.bincount(samples.domain[rows], minlength=len(samples.domains))
    notes = [f"Skipped the corrupt image {present[position]}" for position in account["corrupt"]]
    if not counts.all():
        example = f"; {present[account['corrupt'][0]]} is corrupt or of an unknown kind" if notes else ""
        raise UserError(
            f"no readable image was found for domain {samples.domains[counts.argmin()]!r}{example}"
        )
    caveats = samples.caveats
    if len(rows) < len(sources):
        corrupt = f"; {len(notes):,} corrupt" if notes else ""
        caveats = (*caveats, f"{len(rows):,} of {len(sources):,} rows had images{corrupt}")
    pixels = np.memmap(entry / "pixels.u8", np.uint8, "r", shape=(len(rows), size, size, 3))
    return dataclasses.replace(
        samples.with_rows(rows, pixels),
        x_digest=account["digest"],
        understood=(*samples.understood, *notes),
        caveats=caveats,
    )


def decode(sources: Sequence[Source], size: int) -> Iterator[np.ndarray | None]:
    """Each image as size × size × 3 bytes, or None if it is corrupt."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        archives = {
            path: stack.enter_context(zipfile.ZipFile(path)) for path in {s.path for s in sources if s.member}
        }

        def decode_one(source: Source) -> np.ndarray | None:
            try:
                file = io.BytesIO(archives[source.path].read(source.member)) if source.member else source.path
                with Image.open(file) as image:
                    image.draft("RGB", (size, size))
                    ImageOps.exif_transpose(image, in_place=True)
                    return np.asarray(_as_rgb(image).resize((size, size), Image.Resampling.BILINEAR))
            except UserError as error:
                raise UserError(f"{source} {error}; save it with 8 bits, or as floats from 0 to 1") from error
            except (
                OSError,
                ValueError,
                SyntaxError,
                zipfile.BadZipFile,
                zlib.error,
                Image.DecompressionBombError,
            ):
                return None

        chunks = (
            threads.map(decode_one, sources[start : start + 256]) for start in range(0, len(sources), 256)
        )
        yield from progress(itertools.chain.from_iterable(chunks), "Decoding images", total=len(sources))


def _as_rgb(image: Image.Image) -> Image.Image:
    """What a viewer shows. `convert` alone clips deep images, and shows what transparency hides."""
    if image.mode.startswith(("I", "F")):
        image = _as_bytes(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if np.asarray(shown).min() >= NEAR_WHITE and layer.getbbox():  # white ink would vanish
        shown = Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)
    return shown.convert("RGB")


def _as_bytes(image: Image.Image) -> Image.Image:
    """Grey of over 8 bits. No image is stretched to its own range, as brightness may tell images apart."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16"):
        (bits,) = tags.get(ExifTags.Base.BitsPerSample, (16,))
        grey = values >> (bits - 8)
        if high and not grey.any():
            raise UserError(f"has {bits} bits but no value above {high}, so it would be all black")
    elif low >= 0 and high <= 1:
        grey = np.rint(255 * values)
    elif low >= 0 and high <= 255 and (high >= NEAR_BLACK or not (values % 1).any()):
        grey = np.rint(values)
    else:
        raise UserError(f"has values from {low:g} to {high:g}, which do not say what is black and what white")
    zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray((255 - grey if zero_is_white else grey).astype(np.uint8))


def _decode_into(folder: Path, sources: Sequence[Source], size: int) -> None:
    corrupt = []
    with (folder / "pixels.u8").open("wb") as file:
        for position, pixels in enumerate(decode(sources, size)):
            if pixels is None:
                corrupt.append(position)
            else:
                file.write(pixels.tobytes())
    account = {"corrupt": corrupt, "digest": file_digest(folder / "pixels.u8")}
    (folder / "account.json").write_bytes(orjson.dumps(account))


def _zipped_images(path: Path) -> list[Source]:
    try:
        with zipfile.ZipFile(path) as archive:
            sources = [Source(path, name) for name in sorted(archive.namelist())]
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged or only partly downloaded") from error
    return [
        source
        for source in sources
        if source.member.lower().endswith(SUFFIXES) and not is_hidden(PurePath(*source.parts))
    ]


def _as_zip(tar_path: Path) -> Path:
    """A compressed tar file cannot be read out of order, and a zip file can."""

    def repack(folder: Path) -> None:
        try:
            with tarfile.open(tar_path) as tar, zipfile.ZipFile(folder / "images.zip", "w") as archive:
                for member in tar:
                    if member.isfile() and (file := tar.extractfile(member)):
                        archive.writestr(member.name, file.read())
        except (tarfile.TarError, EOFError) as error:
            raise UserError(f"{tar_path} is damaged or only partly downloaded") from error

    return cached("archives", digest(stamp(tar_path)), repack) / "images.zip"
