"""A DataFrame on its way to the copy that a sweep's jobs read."""

import dataclasses
from pathlib import Path
from typing import Any

import pyarrow as pa

from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers.cells import Cells
from domainbed_fair.readers.roles import Role
from domainbed_fair.readers.table import Table


def without_unused(frame: Any, args: DataArgs) -> tuple[Table, DataArgs]:
    """The table without the columns that no job may read, and flags that no longer name them."""
    table = Table.from_frame(frame)
    needed = {Role.parse(spec, table).column for spec in (args.label or "", *args.sensitive, *args.domain)}
    needed |= {table.find(name) for name in (args.weight, args.unit) if name}
    unused = set(map(table.find, args.drop))
    if args.image:
        paths = [path and str(Path(path).resolve()) for path in table[args.image].values.to_pylist()]
        table.columns[table.find(args.image)] = Cells(pa.chunked_array([paths], pa.string()))
        unused = table.columns.keys() - {table.find(args.image)}
    unused -= needed

    def kept(specs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(spec for spec in specs if table.find(spec) not in unused)

    codes = [spec for spec in args.na_values if "=" not in spec or kept((spec.partition("=")[0],))]
    args = dataclasses.replace(
        args, drop=(), categorical=kept(args.categorical), numeric=kept(args.numeric), na_values=tuple(codes)
    )
    for name in unused:
        del table.columns[name]
    return table, args
