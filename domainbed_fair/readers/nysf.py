"""NYPD Stop, Question and Frisk records, in the form used up to 2016: was the person frisked?"""

import zipfile
from pathlib import Path

import pandas as pd

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.locations import require
from domainbed_fair.readers.table_files import Table
from domainbed_fair.readers.tables import table_samples

PRECINCTS = {
    "Bronx": (40, 52),
    "Brooklyn": (60, 94),
    "Manhattan": (1, 34),
    "Queens": (100, 115),
    "Staten-Island": (120, 123),
}
FLAGS = [
    *("othpers", "explnstp", "offunif", "ac_rept", "ac_proxm", "ac_evasv", "ac_assoc", "ac_cgdir"),
    *("ac_incid", "ac_time", "ac_stsnd", "frisked"),
]
CODES = ["sex", "inout", "haircolr", "eyecolor", "build", "trhsloc", "typeofid", "race"]
NUMBERS = ["age", "weight", "timestop", "ht_feet", "ht_inch", "pct"]


def read_nysf(folder: Path, year: int, dataset: str) -> Samples:
    path = require(folder, f"sqf-{year}-csv.zip", dataset, f"sqf-{year}.csv", f"{year}.csv")
    wanted = {*FLAGS, *CODES, *NUMBERS}
    try:
        stops = pd.read_csv(
            path,
            usecols=lambda name: name.strip().lower() in wanted,
            dtype=str,
            keep_default_na=False,
            encoding="latin-1",
        )
    except (ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    stops = stops.rename(columns=lambda name: name.strip().lower()).apply(lambda column: column.str.strip())
    if absent := wanted - set(stops.columns):
        raise UserError(f"{path} lacks the columns {', '.join(sorted(absent))}")

    stops[FLAGS] = stops[FLAGS].replace({"1": "Y", "": "N"})  # as July to September 2014 is written
    stops["haircolr"] = stops["haircolr"].replace("RA", "RD")
    stops["eyecolor"] = stops["eyecolor"].replace({"MC": "MA", "P": "PK"})
    stops["timestop"] = stops["timestop"].str.replace(":", "")
    stops[NUMBERS] = stops[NUMBERS].apply(pd.to_numeric, errors="coerce")
    stops["height"] = 12 * stops.pop("ht_feet") + stops.pop("ht_inch")
    precincts = stops.pop("pct")
    stops["borough"] = precincts.map(
        {n: name for name, (low, high) in PRECINCTS.items() for n in range(low, high + 1)}
    )
    kept = (
        ~stops[FLAGS + CODES].isin(["Z", "ZZ", "XX"]).any(axis=1)
        & (stops["typeofid"] != "O")
        & (stops["race"] != "U")
        & stops["age"].between(5, 100)
        & stops["height"].between(40, 90)
        & stops["weight"].between(50, 300)
    )
    return table_samples(Table.from_frame(stops[kept]), "frisked=Y", ["race=B"], "borough", CODES)
