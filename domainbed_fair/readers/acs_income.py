"""folktables' ACSIncome task, from the Census Bureau's files or from an extract of them."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import stamp
from domainbed_fair.lib.hashing import digest
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.lib.progress import progress
from domainbed_fair.readers.images import is_hidden
from domainbed_fair.readers.locations import missing, require
from domainbed_fair.readers.published import read_published
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.tables import table_samples

# In the order of the Bureau's numbers, from 1. A dash is a number that no state has.
_NUMBERED = (
    "AL AK - AZ AR CA - CO CT DE DC FL GA - HI ID IL IN IA KS KY LA ME MD MA MI MN MS MO MT NE NV NH NJ NM "
    "NY NC ND OH OK OR PA - RI SC SD TN TX UT VT VA - WA WV WI WY"
)
STATE_OF_NUMBER = {number: code for number, code in enumerate(_NUMBERED.split(), 1) if code != "-"} | {
    72: "PR"
}
STATES = sorted({*STATE_OF_NUMBER.values()} - {"DC", "PR"})
EXTRACT_STATES = sorted({*STATES} - {"AR", "CA", "DE", "FL", "LA", "MS", "NY", "OH", "OR", "TX", "WV"})
EXTRACT = "acs_income_2018.csv.xz"
SAMPLE = Path(__file__).with_name("embedded") / EXTRACT
FEATURES = ["AGEP", "COW", "SCHL", "MAR", "OCCP", "POBP", "RELP", "WKHP", "SEX", "RAC1P"]
CATEGORIES = ("COW", "MAR", "RELP", "SEX", "RAC1P")  # OCCP and POBP are ordered, by field and by region
GROUPS = {"sex": "SEX", "race": "RAC1P=1"}
GROUP_NAMES = {"sex": {"1": "Male", "2": "Female"}, "race": {"1": "White alone"}}
_BUREAU_NAME = re.compile(r"csv_p[a-z]{2}\.zip|psam_p(\d\d|us[a-d])\..+", re.IGNORECASE)


def files_in(folder: Path) -> list[Path]:
    """The Bureau's, or else the extract. They are never mixed, as the extract has merged some codes."""
    found = (path for path in folder.rglob("*") if _BUREAU_NAME.fullmatch(path.name))
    if files := sorted(path for path in found if not is_hidden(path.relative_to(folder))):
        return files
    if not any(folder.rglob("acs_income_2018.*")):
        raise missing(f"the Census Bureau's files, or {EXTRACT}, in {folder}", "ACSIncome")
    return [require(folder, EXTRACT, "ACSIncome", "acs_income_2018.*")]


def states_in(files: Sequence[Path]) -> list[str]:
    return list(_people(*map(stamp, files))["ST"].cat.categories)


def read_acs_income(files: Sequence[Path], group: str) -> Samples:
    table = Table.from_frame(_people(*map(stamp, files)))
    flags = DataArgs(label="OVER_50K", sensitive=(GROUPS[group],), domain=("ST",), categorical=CATEGORIES)
    if _BUREAU_NAME.fullmatch(files[0].name):
        table.notes.append(f"Read from {len(files)} of the Census Bureau's files, and from no extract")
    return table_samples(table, flags, states_in(files))


@functools.lru_cache(maxsize=1)
def _people(*stamps: tuple[str, int, int]) -> pd.DataFrame:
    states: dict[str, tuple[Path, pd.DataFrame]] = {}
    for file_stamp in progress(stamps, "Reading states") if len(stamps) > 1 else stamps:
        path = Path(file_stamp[0])
        for state, rows in _task_rows(path).groupby("ST", observed=True):
            rows = rows.drop(columns="ST").reset_index(drop=True)
            first, known = states.setdefault(str(state), (path, rows))
            if not known.equals(rows):  # a zip file and what was unpacked from it count once
                raise UserError(f"{first} and {path} hold different people of {state}; keep one of them")
    if len(states) < 2:
        raise missing(f"two states or more, and {path.parent} has {len(states)}", "ACSIncome")
    names = sorted(states)
    parts = [states[name][1] for name in names]
    codes = np.repeat(np.arange(len(names)), [len(part) for part in parts])
    return pd.concat(parts, ignore_index=True).assign(ST=pd.Categorical.from_codes(codes, pd.Index(names)))


def _task_rows(path: Path) -> pd.DataFrame:
    """Kept on disk, since the Bureau's files hold gigabytes of other columns."""

    def build(folder: Path) -> None:
        people = _from_bureau(path) if _BUREAU_NAME.fullmatch(path.name) else _from_extract(path)
        for name, known in ("ST", list(STATE_OF_NUMBER.values())), ("SEX", [1, 2]), ("OVER_50K", [0, 1]):
            if len(unknown := people.loc[~people[name].isin(known), name]):
                raise UserError(f"{path}: column {name} cannot hold {unknown.tolist()[0]!r}")
        people = people[[*FEATURES, "OVER_50K", "ST"]].astype(dict.fromkeys(FEATURES, np.float32))
        people.astype({"OVER_50K": np.int8, "ST": "category"}).to_parquet(folder / "people.parquet")

    return pd.read_parquet(cached("acs", digest(stamp(path)), build) / "people.parquet")


def _from_extract(path: Path) -> pd.DataFrame:
    return read_published(path, [*FEATURES, "OVER_50K"], ["ST"])


def _from_bureau(path: Path) -> pd.DataFrame:
    rows = read_published(path, [*FEATURES, "PINCP", "PWGTP", "ST"], [])
    rows = rows[(rows["AGEP"] > 16) & (rows["PINCP"] > 100) & (rows["WKHP"] > 0) & (rows["PWGTP"] >= 1)]
    states = rows["ST"].map(STATE_OF_NUMBER).fillna(rows["ST"])
    return rows.assign(OVER_50K=(rows["PINCP"] > 50_000).astype(int), ST=states)
