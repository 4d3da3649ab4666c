"""Adult and the ACS Data Excerpts: does a person earn more than $50,000?"""

from importlib import resources
from pathlib import Path

import pandas as pd

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers.locations import require
from domainbed_fair.readers.published import read_published
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.tables import table_samples

ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country"),
    "income",
]
EMPLOYERS = {
    "private": ["Private"],
    "self-employed": ["Self-emp-not-inc", "Self-emp-inc"],
    "state-local": ["State-gov", "Local-gov"],
    "federal": ["Federal-gov"],
}
REGIONS = {
    "Midwest": ["17", "19", "26", "29", "38"],
    "Northeast": ["25", "36"],
    "South": ["01", "13", "24", "28", "40", "48", "51"],
    "West": ["06", "08", "30", "32"],
}
ACS_FILES = [f"{area}{year}.csv" for area in ("ma", "national", "tx") for year in (2018, 2019)]
ACS_NUMBERS = ["AGEP", "NOC", "NPF", "EDU"]
ACS_CATEGORIES = (
    *("MSP", "HISP", "RAC1P", "HOUSING_TYPE", "OWN_RENT", "INDP", "INDP_CAT"),
    *("DVET", "DREM", "DPHY", "DEYE", "DEAR"),
)


def read_adult() -> Samples:
    parts = []
    for name in "adult.data.xz", "adult.test.xz":
        with (resources.files(__package__) / "embedded" / name).open("rb") as file:
            parts.append(
                pd.read_csv(file, names=ADULT_COLUMNS, skipinitialspace=True, comment="|", compression="xz")
            )
    people = pd.concat(parts).drop(columns=["fnlwgt", "education"])
    people["workclass"] = people["workclass"].map(_inverted(EMPLOYERS))
    flags = DataArgs(label="income=>50K", sensitive=("sex",), domain=("workclass",))
    return table_samples(Table.from_frame(people), flags, list(EMPLOYERS))


def read_acs(folder: Path) -> Samples:
    numbers = [*ACS_NUMBERS, *ACS_CATEGORIES, "PINCP", "SEX"]
    files = [require(folder, name, "ACSExcerpts") for name in ACS_FILES]
    people = pd.concat(read_published(file, numbers, ["PUMA"], na_values=["N"]) for file in files)
    people = people[(people["AGEP"] > 16) & (people["PINCP"] > 100) & people["INDP_CAT"].notna()]
    areas = people.pop("PUMA")
    people["SEX"] = people["SEX"].map({1: "Male", 2: "Female"})
    people["region"] = areas.str[:2].map(_inverted(REGIONS))
    if len(unknown := areas[people["region"].isna().to_numpy()]):
        raise UserError(f"ACSExcerpts has no area {unknown.iloc[0]!r}; a spreadsheet may have changed PUMA")
    flags = DataArgs(label="PINCP>50000", sensitive=("SEX",), domain=("region",), categorical=ACS_CATEGORIES)
    return table_samples(Table.from_frame(people), flags, list(REGIONS))


def _inverted(members: dict[str, list[str]]) -> dict[str, str]:
    return {member: name for name, values in members.items() for member in values}
