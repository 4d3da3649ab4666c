"""Adult, CensusKDD and the ACS Data Excerpts: does a person earn more than $50,000?"""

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
KDD_COLUMNS = [
    *("age", "class of worker", "detailed industry", "detailed occupation", "education", "wage per hour"),
    *("enrolled", "marital status", "industry", "occupation", "race", "hispanic origin", "sex", "union"),
    *("unemployment reason", "employment", "capital gains", "capital losses", "dividends", "tax filer"),
    *("previous region", "previous state", "detailed household", "household", "survey weight", "msa change"),
    *("region change", "move within region", "same house", "sunbelt", "employer size", "parents present"),
    *("father's country", "mother's country", "own country", "citizenship", "self-employed"),
    *("veteran's questionnaire", "veteran's benefits", "weeks worked", "year", "income"),
]
KDD_NUMBERS = [
    *("age", "wage per hour", "capital gains", "capital losses", "dividends", "employer size"),
    "weeks worked",
]
# Those with 100 rows and 10 high earners of each sex in the test half.
INDUSTRIES = [
    *("Agriculture", "Business and repair services", "Communications", "Education"),
    *("Finance insurance and real estate", "Hospital services", "Manufacturing-durable goods"),
    *("Manufacturing-nondurable goods", "Medical except hospital", "Other professional services"),
    *("Personal services except private HH", "Public administration", "Retail trade", "Social services"),
    *("Transportation", "Utilities and sanitary services", "Wholesale trade"),
]
SMALL_INDUSTRIES = [
    *("Armed Forces", "Construction", "Entertainment", "Forestry and fisheries", "Mining"),
    "Private household services",
]
NO_INDUSTRY = "Not in universe or children"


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


def read_kdd(folder: Path) -> Samples:
    """The test half, after the training half if that is there too."""
    halves = [half for half in ("data", "test") if any(folder.rglob(f"census-income.{half}*"))] or ["test"]
    files = [
        require(folder, f"census-income.{half}.gz", "CensusKDD", f"census-income.{half}*") for half in halves
    ]
    numbers = [*KDD_NUMBERS, "detailed occupation", "self-employed", "veteran's benefits", "year"]
    codes = [name for name in KDD_COLUMNS if name not in (*numbers, "detailed industry", "survey weight")]
    people = pd.concat(read_published(file, numbers, codes, columns=KDD_COLUMNS) for file in files)
    known = {name.upper(): name for name in (*INDUSTRIES, *SMALL_INDUSTRIES, NO_INDUSTRY)}
    if unknown := set(people["industry"]) - set(known):
        raise UserError(f"CensusKDD has no industry {min(unknown)!r}; restore UCI's files in {folder}")
    people["industry"], people["sex"] = people["industry"].map(known), people["sex"].str.title()
    table = Table.from_frame(people[people["industry"].isin(INDUSTRIES)])
    table.notes.append(
        f"Read {' and '.join(file.name for file in files)}, less the people with no industry and the "
        f"{people['industry'].isin(SMALL_INDUSTRIES).sum():,} in industries with too few women or high "
        f"earners to measure: {', '.join(SMALL_INDUSTRIES)}"
    )
    categorical = tuple(name for name in table.columns if name not in KDD_NUMBERS)
    flags = DataArgs(
        label="income=50000+.", sensitive=("sex",), domain=("industry",), categorical=categorical
    )
    return table_samples(table, flags, INDUSTRIES)


def _inverted(members: dict[str, list[str]]) -> dict[str, str]:
    return {member: name for name, values in members.items() for member in values}
