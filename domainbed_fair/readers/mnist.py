"""ccMNIST: digits whose colour is the domain and whose background is the group."""

import gzip
import itertools
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.locations import require

FLIP_CHANCES = {"R": 0.1, "G": 0.3, "B": 0.465}  # z is y, flipped this often
GZIP_START = b"\x1f\x8b"
IDX_OF_BYTES = b"\0\0\x08"  # then the number of dimensions


def read_ccmnist(folder: Path, size: int) -> Samples:
    if not folder.exists() and any(folder.parent.glob("*")):  # MNIST/ without its raw/
        folder = folder.parent
    parts = [_read_part(folder, part) for part in ("train", "t10k")]
    ink, digits = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    order = np.random.RandomState(0).permutation(len(digits))  # NumPy promises never to change this stream
    ink, y = ink[order], (digits[order] >= 5).astype(np.int64)
    domain = np.arange(len(y)) * 3 // len(y)
    z = y.copy()
    for (env, chance), label in itertools.product(enumerate(FLIP_CHANCES.values()), (0, 1)):
        rows = np.flatnonzero((domain == env) & (y == label))  # in random order, so the share is exact
        z[rows[: round(chance * len(rows))]] = 1 - label

    if size != ink.shape[1]:
        resized = (Image.fromarray(digit).resize((size, size), Image.Resampling.BILINEAR) for digit in ink)
        ink = np.stack([np.asarray(digit) for digit in resized])
    white = (255 * z).astype(np.uint8)[:, None, None]
    x = np.empty((*ink.shape, 3), np.uint8)
    for channel in range(3):  # ink fills the domain's own channel, and empties the others
        x[..., channel] = np.where((domain == channel)[:, None, None], white | ink, white & ~ink)
    return Samples(x, y, z, domain, ("0-4", "5-9"), ("black", "white"), tuple(FLIP_CHANCES))


def _read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    ink, digits = _read_idx(folder, f"{part}-images", 3), _read_idx(folder, f"{part}-labels", 1)
    if len(ink) != len(digits):
        raise UserError(f"MNIST's {part} files hold {len(ink):,} images but {len(digits):,} labels")
    return ink, digits


def _read_idx(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    """Browsers unpack a file and keep its name, and some programs turn the second hyphen into a dot."""
    kind = f"idx{dimensions}-ubyte"
    path = require(folder, f"{stem}-{kind}.gz", "ccMNIST", f"{stem}[-.]{kind}", f"{stem}.{kind}.gz")
    try:
        content = path.read_bytes()
        while content.startswith(GZIP_START):
            content = gzip.decompress(content)
        if content[:4] != IDX_OF_BYTES + bytes([dimensions]):
            raise ValueError("not an IDX file of this kind")
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is damaged or only partly downloaded") from error
