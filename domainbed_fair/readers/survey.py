"""The columns that say how much each row counts, and whose row it is."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.cells import MISSING, Cells
from domainbed_fair.readers.numbers import NumberFormat, read_numbers


def weights_of(cells: Cells, name: str, decimal: str = ".") -> np.ndarray:
    weights = read_numbers(cells, name, NumberFormat(decimal)).values
    for fault, rows in {
        "missing or no number": np.isnan(weights),
        "negative": weights < 0,
        "infinite": np.isinf(weights),
    }.items():
        if rows.any():
            example = cells.values[int(rows.argmax())].as_py()
            such_as = "" if example is None else f", such as {example!r}"
            raise UserError(
                f"the weight {name!r} is {fault} in {rows.sum():,} rows{such_as}; mend them, or give them "
                "the weight 0 to leave them out"
            )
    return np.array(weights)


def units_of(cells: Cells, name: str) -> np.ndarray:
    """A hash of each row's unit, which no other row has a say in. Spaces and letter case do not count."""
    texts, positions = cells.spellings
    keys = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), r"^(\d+)[.,]0$", r"\1")
    is_missing = pc.is_in(keys, pa.array(MISSING)).to_numpy(zero_copy_only=False)
    if lacking := is_missing[positions].sum():
        raise UserError(f"the unit {name!r} is missing in {lacking:,} rows; give each of them an id")
    hashes = np.fromiter(
        map(xxhash.xxh3_64_intdigest, keys.cast(pa.binary()).to_pylist()), np.uint64, len(keys)
    )
    return hashes.view(np.int64)[positions]
