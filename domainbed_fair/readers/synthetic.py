"""Made-up data with a planted bias, for the conformance checks and the benchmark."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from domainbed_fair.lib.hashing import seed_from

TABLE_FLAGS: dict[str, Any] = {"label": "label", "sensitive": ("group",), "domain": "site"}


def biased_frame(
    rows: int, numeric: int = 4, categorical: int = 2, domains: int = 4, seed: int = 0
) -> pd.DataFrame:
    """The label follows `x0` and the group. `x1` is a proxy of the group, and `x2` moves with the site."""
    rng = np.random.default_rng(seed)
    site, group = np.arange(rows) % domains, rng.integers(2, size=rows)
    x = rng.standard_normal((rows, numeric), np.float32)
    label = 2 * x[:, 0] + 2 * (group - 0.5) + rng.logistic(size=rows) > 0
    x[:, 1] += 3 * group
    x[:, 2] += site
    columns: dict[str, Any] = {f"x{index}": x[:, index].astype(float).round(3) for index in range(numeric)}
    for index in range(categorical):
        columns[f"kind{index}"] = pd.Categorical.from_codes(rng.integers(5, size=rows), list("abcde"))
    roles = {
        "label": label.astype(int),
        "group": np.array(["f", "m"])[group],
        "site": [f"s{index}" for index in site],
    }
    return pd.DataFrame(columns | roles)


def write_images(frame: pd.DataFrame, folder: Path, size: int = 16) -> Path:
    """Draw each row of a `biased_frame`, and return the table of image paths.

    A bar is upright if `x0` is positive; the background shows the group, and the bar's colour the site.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for index, row in enumerate(frame.itertuples()):
        rng = np.random.default_rng(seed_from(row.x0, row.x1))  # so that no row's picture depends on another
        pixels = rng.integers(40, size=(size, size, 3)) + 120 * (row.group == "m")
        start = rng.integers(size - size // 4)
        pixels[start : start + size // 4, :, int(row.site[1:]) % 3] = 255
        Image.fromarray((pixels.swapaxes(0, 1) if row.x0 > 0 else pixels).astype(np.uint8)).save(
            folder / f"{index}.bmp"
        )
    table = frame[["label", "group", "site"]].assign(image=[f"{index}.bmp" for index in range(len(frame))])
    table.to_csv(folder / "images.csv", index=False)
    return folder / "images.csv"
