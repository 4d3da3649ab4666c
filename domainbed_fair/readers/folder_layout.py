"""The FEDORA authors' layout: ROOT/DOMAIN/CLASS/IMAGE, and ROOT/data.json for the groups."""

from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import images
from domainbed_fair.readers.table_files import Table
from domainbed_fair.readers.tables import table_samples


def has_layout(folder: Path) -> bool:
    return (folder / "data.json").is_file()


def read_layout(folder: Path) -> Samples:
    """`x` holds each row's path for now; `tables.with_images` decodes them."""
    try:
        groups = {
            name: str(fields[2]) for name, fields in orjson.loads((folder / "data.json").read_bytes()).items()
        }
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise UserError(
            f"{folder / 'data.json'} must map file names to lists whose third item is z"
        ) from error
    paths = sorted(path for path in folder.glob("*/*/*") if path.suffix.lower() in images.SUFFIXES)
    columns = {
        "path": [path.relative_to(folder).as_posix() for path in paths],
        "class": [path.parent.name for path in paths],
        "group": [groups.get(path.name) for path in paths],
        "domain": [path.parent.parent.name for path in paths],
    }
    table = Table(
        {name: pa.chunked_array([np.array(values, object)], pa.string()) for name, values in columns.items()}
    )
    return table_samples(table, "class", ["group"], "domain", image="path")
