"""NYPD Stop, Question and Frisk records, in the form used up to 2016: was the person frisked?"""

from pathlib import Path

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers.locations import require
from domainbed_fair.readers.published import read_published
from domainbed_fair.readers.table import Table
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
# July to September 2014 is written with 1 and a blank.
FLAG_SPELLINGS = {"1": "Y", "YES": "Y", "TRUE": "Y", "": "N", "0": "N", "NO": "N", "FALSE": "N"}


def read_nysf(folder: Path, year: int, dataset: str) -> Samples:
    path = require(folder, f"sqf-{year}-csv.zip", dataset, f"sqf-{year}.csv", f"{year}.csv")
    stops = read_published(path, NUMBERS, FLAGS + CODES, na_values=["**"], clocks=["timestop"])
    stops[FLAGS] = stops[FLAGS].replace(FLAG_SPELLINGS)
    stops["haircolr"] = stops["haircolr"].replace("RA", "RD")
    stops["eyecolor"] = stops["eyecolor"].replace({"MC": "MA", "P": "PK"})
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
    stops["race"] = stops["race"].where(stops["race"].isin(["B", ""]), "not B")
    flags = DataArgs(label="frisked=Y", sensitive=("race=B",), domain=("borough",), categorical=tuple(CODES))
    return table_samples(Table.from_frame(stops[kept]), flags, list(PRECINCTS))
