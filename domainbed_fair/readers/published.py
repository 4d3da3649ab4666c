"""The files of built-in datasets. People save them again in as many ways as their own tables."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.cells import MISSING, Cells, tidy
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.numbers import NumberFormat, read_numbers
from domainbed_fair.readers.table_files import read_table


def read_published(
    path: Path,
    numbers: Sequence[str],
    codes: Sequence[str],
    na_values: Sequence[str] = (),
    clocks: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> pd.DataFrame:
    """The named columns: `numbers` as floats, and `codes` as text in upper case, empty where missing.

    In the `clocks` among the numbers, 9:30 is 930. `columns` are the names for a file with no header.
    """
    table = read_table(path, [*codes, *numbers], columns, only_expected=True)
    if absent := [name for name in (*numbers, *codes) if not table.has(name)]:
        raise UserError(f"{path} lacks the columns {', '.join(absent)}")
    if not len(table):
        raise UserError(f"{path} has no rows")
    numeric = {name: table[name].without(na_values) for name in numbers}
    for name in clocks:
        digits = pc.replace_substring_regex(numeric[name].values, r"^\s*(\d+):(\d\d)(:\d\d)?\s*$", r"\1\2")
        numeric[name] = Cells(digits)
    every_row = np.arange(len(table))
    decimal = Evidence(numeric, every_row, np.zeros_like(every_row)).decimal_mark(numbers, table.delimiter)
    frame = {}
    for name, cells in numeric.items():
        frame[name], words, misfits = read_numbers(cells, name, NumberFormat(decimal))
        if len(unread := np.concatenate([words, misfits])):
            raise UserError(f"{path}: {cells.values[int(unread[0])].as_py()!r} in column {name} is no number")
    for name in codes:
        texts, positions = table[name].spellings
        tidied = [tidy(text).upper() for text in texts.to_pylist()]
        frame[name] = np.array(["" if text.lower() in MISSING else text for text in tidied], object)[
            positions
        ]
    return pd.DataFrame(frame)
