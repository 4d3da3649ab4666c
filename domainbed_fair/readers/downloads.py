"""Fetching the datasets' files, and saying which ones a person has to fetch."""

import logging
import os
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pooch
import pooch.hashes

from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.progress import progress
from domainbed_fair.readers import acs_income, yfcc

log = logging.getLogger(__name__)

RETRIES = 2
GZIP_START = b"\x1f\x8b"


@dataclass(frozen=True)
class File:
    path: str  # within the data folder
    source: str  # an address, or for `by_hand` a description
    checksum: str | None = None
    by_hand: bool = False
    other_forms: tuple[str, ...] = ()  # patterns of what the reader takes in its place


_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
_NYPD = "https://www.nyc.gov/assets/nypd/downloads/zip/analysis_and_planning/stop-question-frisk"
_NIST = "https://raw.githubusercontent.com/usnistgov/SDNist/76b74a1ed2725f35980b786b8f00764117cd9bdb/BenchmarkData/ACSDataExcerpts"
_BUREAU = "https://www2.census.gov/programs-surveys/acs/data/pums/2018/1-Year"
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/census-income-mld"
_PHOTOS = "https://multimedia-commons.s3.us-west-2.amazonaws.com/data/images"
_DRIVE = "the Google Drive links at https://github.com/joojs/fairface"
_FAIRFACE = [
    File("FairFace/fairface_label_train.csv", _DRIVE, by_hand=True),
    File("FairFace/fairface_label_val.csv", _DRIVE, by_hand=True),
    File("FairFace/fairface-img-margin025-trainval.zip", _DRIVE, by_hand=True, other_forms=("train/*.jpg",)),
]
FILES: dict[str, list[File]] = {
    "Adult": [],
    "ACSIncomeSample": [],
    "Shapes3D": [],
    "FactorTable": [],
    "ACSIncome": [
        File(
            f"ACSIncome/csv_p{state.lower()}.zip",
            f"{_BUREAU}/csv_p{state.lower()}.zip",
            other_forms=(f"psam_p{number:02}.*",),
        )
        for number, state in acs_income.STATE_OF_NUMBER.items()
        if state in acs_income.STATES
    ],
    "CensusKDD": [
        File(f"CensusKDD/{name}.gz", f"{_UCI}/{name}.gz", other_forms=(name,))
        for name in ("census-income.data", "census-income.test")
    ],
    "ccMNIST": [
        File(f"MNIST/raw/{name}-ubyte.gz", f"{_MNIST}/{name}-ubyte.gz", f"md5:{checksum}")
        for name, checksum in {
            "train-images-idx3": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1": "ec29112dd5afa0611ce80d1b7f02629c",
        }.items()
    ],
    "NYSF": [File("NYSF/sqf-2011-csv.zip", f"{_NYPD}/sqf-2011-csv.zip")],
    "NYSF2014": [File("NYSF/sqf-2014-csv.zip", f"{_NYPD}/sqf-2014-csv.zip")],
    "ACSExcerpts": [
        File(f"ACS/{Path(name).name}", f"{_NIST}/{name}", f"sha256:{checksum}")
        for name, checksum in {
            "massachusetts/ma2018.csv": "067b99e8180a6b8149d03fa31b5a29aa6d9ff66a9173e6425915d46a4bb77cad",
            "massachusetts/ma2019.csv": "5489f7d45bccad8ae591dfe9011638def521b3f8641edf169bb45fea2c62fb44",
            "national/national2018.csv": "d3f9b74f95d4bd55add179957812c3cd46756be1fd58f565a9ef53522cb4ce3a",
            "national/national2019.csv": "9e039c8e47c9e998d60f66fd50ec620fc2d0703decdc21f3069c9844fbef979b",
            "texas/tx2018.csv": "f6a6d7ba4f845b168a6e1d8ee869c11ea156abe4221f2abb1d2bddb50fe7d0fa",
            "texas/tx2019.csv": "0dab7a8b745232c622d7d3bc0b7fdeaf7f8ecdb3a5653a73fd2867f5f116ed96",
        }.items()
    ],
    "FairFace": _FAIRFACE,
    "UTKFairFace": [
        File(
            "UTKFace/UTKFace.tar.gz",
            "the aligned crops at https://susanqq.github.io/UTKFace or, if that link is dead, "
            "the zip file at https://www.kaggle.com/datasets/jangedoo/utkface-new "
            "(non-commercial research only)",
            by_hand=True,
            other_forms=("*.zip", "*.jpg"),
        ),
        *_FAIRFACE,
    ],
    "YFCC100M_FDG": [
        File(
            f"YFCC100M_FDG/{name}.bz2",
            "a copy of Yahoo's YFCC100M release, under its agreement (Yahoo reportedly offers it no more)",
            by_hand=True,
            other_forms=tuple(name + ending for ending in yfcc.ENDINGS),
        )
        for name in yfcc.FILES
    ],
}


def download(dataset: str, data_dir: Path, mirror: str | None = None) -> list[str]:
    """Fetch what is not there yet, and return an instruction for each file that is still missing."""
    pooch.get_logger().setLevel(logging.ERROR)
    instructions = [
        instruction for file in FILES[dataset] if (instruction := _provide(file, data_dir, mirror))
    ]
    if dataset == "YFCC100M_FDG" and not instructions:
        _download_photos(data_dir, mirror)
    return instructions


def _provide(file: File, data_dir: Path, mirror: str | None) -> str | None:
    """What is left for a person to do, if anything. A file that is there may be theirs, and stays."""
    target = data_dir / file.path
    remedy = f"Get {target.name} from {file.source}, and put it in {target.parent}"
    if os.path.lexists(target):
        fault = _fault_of(file, target)
        return fault and f"{target} is in the way: {fault}. Move it, and download again"
    if (file.by_hand or file.other_forms) and any(
        any(target.parent.rglob(name)) for name in (target.name, *file.other_forms)
    ):
        return None
    if file.by_hand and not mirror:
        return remedy
    outputs.check_folder(target.parent)
    if problem := fetch(file, data_dir, mirror, show_progress=sys.stderr.isatty()):
        return f"{problem}. {remedy}"
    log.info("Fetched %s", target)
    return None


def _fault_of(file: File, path: Path) -> str | None:
    if not path.is_file() or not path.stat().st_size:
        return "it is empty, or not a file"
    if not pooch.hashes.hash_matches(path, file.checksum):
        return "its checksum is wrong"
    if file.path.endswith(".zip") and not zipfile.is_zipfile(path):
        return "it is not a zip file"
    if (
        file.path.endswith(".gz")
        and not (file.checksum or file.by_hand)
        and not outputs.head(path).startswith(GZIP_START)
    ):
        return "it is not a gzip file"
    return None


def fetch(
    file: File, data_dir: Path, mirror: str | None, show_progress: bool = False, retries: int = RETRIES
) -> str | None:
    """What went wrong, if anything. A file appears under its name only once it is whole and checked."""
    address = f"{mirror.rstrip('/')}/{file.path}" if mirror else file.source

    def checked_download(url: str, scratch: str, owner: Any) -> None:
        Path(scratch).unlink()  # pooch made it for its owner alone; a new one gets the umask's mode
        pooch.HTTPDownloader(progressbar=show_progress, timeout=60, chunk_size=1 << 16)(url, scratch, owner)
        if fault := _fault_of(file, Path(scratch)):
            raise ValueError(fault)

    # Given no checksum, pooch replaces no file.
    store = pooch.Pooch(data_dir, "", {file.path: None}, {file.path: address}, retry_if_failed=retries)
    try:
        store.fetch(file.path, downloader=checked_download)
    except (OSError, ValueError) as error:
        return f"{address} failed: {error}"
    return None


def _download_photos(data_dir: Path, mirror: str | None) -> None:
    """Some photos have left the collection since 2014; the loader counts those as missing."""
    hashes = [photo.hash for photo in yfcc.sample_photos(data_dir / "YFCC100M_FDG") if photo.hash.isalnum()]
    files = [
        File(f"YFCC100M_FDG/images/{name}.jpg", f"{_PHOTOS}/{name[:3]}/{name[3:6]}/{name}.jpg")
        for name in hashes
    ]
    (data_dir / "YFCC100M_FDG" / "images").mkdir(exist_ok=True)
    with ThreadPoolExecutor(16) as threads:
        outcomes = threads.map(lambda file: fetch(file, data_dir, mirror, retries=1), files)
        problems = [problem for problem in progress(outcomes, "Photos", total=len(files)) if problem]
    if len(problems) == len(files):
        raise UserError(
            f"no YFCC100M photo could be fetched: {problems[0] if problems else 'the sample is empty'}"
        )
    log.info("%s of %s photos are in place", f"{len(files) - len(problems):,}", f"{len(files):,}")
