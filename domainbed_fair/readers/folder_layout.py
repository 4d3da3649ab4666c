"""The FEDORA authors' layout: ROOT/DOMAIN/CLASS/IMAGE, and ROOT/data.json for the groups."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs
from domainbed_fair.readers import images
from domainbed_fair.readers.cells import Cells
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.tables import table_samples


def has_layout(folder: Path) -> bool:
    return (folder / "data.json").is_file()


def read_layout(folder: Path, args: DataArgs | None = None) -> Samples:
    """`x` holds each row's path for now; `tables.with_images` decodes them.

    A built-in dataset takes no flags, and passes none. Its class that sorts last is the positive one.
    """
    try:
        groups = {
            name: str(fields[2]) for name, fields in json.loads((folder / "data.json").read_bytes()).items()
        }
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise UserError(
            f"{folder / 'data.json'} must map file names to lists whose third item is z"
        ) from error
    found = (path.relative_to(folder) for path in folder.glob("*/*/*"))
    paths = sorted(
        path for path in found if path.suffix.lower() in images.SUFFIXES and not images.is_hidden(path)
    )
    columns: dict[str, list[Any]] = {
        "path": [path.as_posix() for path in paths],
        "class": [path.parent.name for path in paths],
        "group": [groups.get(path.name) for path in paths],
        "domain": [path.parent.parent.name for path in paths],
    }
    table = Table({name: Cells(pa.chunked_array([values], pa.string())) for name, values in columns.items()})
    flags = {"label": "class", "sensitive": "group", "domain": "domain", "image": "path"}
    if args:
        flags |= {name: getattr(args, name) for name in args.table_flags}
    else:
        table.columns["class"] = Cells(table["class"].values, order=tuple(sorted(set(columns["class"]))))
    return table_samples(table, DataArgs.of(flags))
