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


def read_ccmnist(folder: Path, size: int) -> Samples:
    ink = np.concatenate([_read_idx(folder, f"{part}-images-idx3-ubyte") for part in ("train", "t10k")])
    digits = np.concatenate([_read_idx(folder, f"{part}-labels-idx1-ubyte") for part in ("train", "t10k")])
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


def _read_idx(folder: Path, name: str) -> np.ndarray:
    path = require(folder, f"{name}.gz", "ccMNIST", name)
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UserError(f"{path} is damaged or only partly downloaded") from error
