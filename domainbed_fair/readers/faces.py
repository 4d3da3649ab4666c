"""FairFace, and FCR's task from UTKFace to FairFace."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.readers import images
from domainbed_fair.readers.locations import missing, require
from domainbed_fair.readers.table_files import read_table

RACES = ("Black", "East-Asian", "Indian", "Latino", "Middle-Eastern", "Southeast-Asian", "White")
GENDERS = ("Female", "Male")
AGES = {"0-2": 0, "3-9": 3, **{f"{age}-{age + 9}": age for age in range(10, 70, 10)}, "more than 70": 70}
OLD_FROM = 50
TRANSFER_AGES = range(10, 70)  # as in the lists of FCR's authors
# Spreadsheets take 3-9 and 10-19 for dates. No other band can be one.
_DATE = re.compile(r"\d+-(mar|sep|oct)\w*|(mar|sep|oct)\w*[- ]\d+|\d+[-/.]\d+[-/.]\d+.*", re.IGNORECASE)
_IN_OCTOBER = re.compile(r"oct|\b10\b", re.IGNORECASE)
_UTK_NAME = re.compile(r"(\d+)_([01])_([0-4])_\d+")


def fairface_labels(folder: Path, dataset: str = "FairFace") -> pd.DataFrame:
    """Columns: file, the lowest age of the band, and the codes gender and race."""
    parts = []
    for name in "fairface_label_train.csv", "fairface_label_val.csv":
        table = read_table(require(folder, name, dataset), ["file", "age", "gender", "race"])
        age, gender, race = (table[column].categories() for column in ("age", "gender", "race"))
        races = [name.replace(" ", "-").replace("_", "-") for name in race.names]
        part = {
            "file": [(file or "").strip().replace("\\", "/") for file in table["file"].values.to_pylist()],
            "age": np.array([*map(_lowest_age, age.names), -1])[age.codes],
            "gender": np.array([*(_position("gender", name, GENDERS) for name in gender.names), -1])[
                gender.codes
            ],
            "race": np.array([*(_position("race", name, RACES) for name in races), -1])[race.codes],
        }
        parts.append(pd.DataFrame(part))
    labels = pd.concat(parts, ignore_index=True)
    if (gaps := (labels[["age", "gender", "race"]] < 0).any(axis=1)).any():
        raise UserError(f"FairFace's labels lack an age, gender or race for {labels['file'][gaps].iloc[0]!r}")
    return labels


def read_fairface(folder: Path, size: int) -> Samples:
    labels = fairface_labels(folder)
    age, z, domain = (labels[name].to_numpy(np.int64) for name in ("age", "gender", "race"))
    y = (age >= OLD_FROM).astype(np.int64)
    samples = Samples(np.empty(0), y, z, domain, ("under 50", "50 or more"), GENDERS, RACES)
    return images.attach(samples, _fairface_sources(folder, labels, "FairFace"), size)


def read_utk_fairface(utk_folder: Path, fairface_folder: Path, size: int) -> Samples:
    found = images.find_images(utk_folder)
    by_name = {s.parts[-1]: s for s in found if "crop_part1" not in s.parts}  # Kaggle's copy repeats a part
    if not by_name:
        raise missing(utk_folder / "UTKFace.tar.gz", "UTKFairFace")
    fields = {name: match for name in sorted(by_name) if (match := _UTK_NAME.match(name))}
    utk = {
        name: (1 - int(match[2]), int(match[3]))
        for name, match in fields.items()
        if int(match[1]) in TRANSFER_AGES and match[3] in "01"
    }
    labels = fairface_labels(fairface_folder, "UTKFairFace")
    labels = labels[labels["race"].isin([RACES.index("White"), RACES.index("Black")])]
    labels = labels[labels["age"].isin(TRANSFER_AGES)]
    samples = Samples(
        np.empty(0),
        y=np.array([*(gender for gender, _ in utk.values()), *labels["gender"]]),
        z=np.array(
            [*(race for _, race in utk.values()), *(labels["race"] == RACES.index("Black")).astype(int)]
        ),
        domain=np.repeat([0, 1], [len(utk), len(labels)]),
        classes=GENDERS,
        groups=("White", "Black"),
        domains=("UTKFace", "FairFace"),
        understood=(f"Dropped {len(by_name) - len(fields)} UTKFace images whose names lack a field",),
    )
    sources = [*(by_name[name] for name in utk), *_fairface_sources(fairface_folder, labels, "UTKFairFace")]
    return images.attach(samples, sources, size)


def _fairface_sources(folder: Path, labels: pd.DataFrame, dataset: str) -> list[images.Source | None]:
    """The publisher also ships the same names with a wider margin; those are passed over."""
    found = {"/".join(s.parts[-2:]): s for s in images.find_images(folder) if "margin125" not in str(s)}
    if not found:
        raise missing(folder / "fairface-img-margin025-trainval.zip", dataset)
    return [found.get(file) for file in labels["file"]]


def _lowest_age(band: str) -> int:
    if _DATE.fullmatch(band):
        band = "10-19" if _IN_OCTOBER.search(band) else "3-9"
    if band.casefold() not in AGES:
        raise unknown("FairFace age", band, AGES)
    return AGES[band.casefold()]


def _position(what: str, name: str, names: tuple[str, ...]) -> int:
    folded = [known.casefold() for known in names]
    if (key := name.casefold().removesuffix("-hispanic")) not in folded:
        raise unknown(f"FairFace {what}", name, names)
    return folded.index(key)
