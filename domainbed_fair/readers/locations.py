"""Finding a dataset's files, and saying what to do when they are not there."""

import itertools
from pathlib import Path

from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.images import is_hidden


def require(folder: Path, name: str, dataset: str, *other_names: str) -> Path:
    """The file, in the folder or beneath it, under its name or one that it has once unpacked."""
    for candidate in name, *other_names:
        for path in itertools.chain(folder.glob(candidate), folder.rglob(candidate)):
            if path.is_file() and not is_hidden(path.relative_to(folder)):
                return path
    raise missing(folder / name, dataset)


def missing(what: Path | str, dataset: str) -> UserError:
    return UserError(
        f"{dataset} needs {what}; give the right --data_dir, "
        f"or run `domainbed-fair download --datasets {dataset}`"
    )
