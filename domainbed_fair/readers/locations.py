"""Finding a dataset's files, and saying what to do when they are not there."""

from pathlib import Path

from domainbed_fair.lib.errors import UserError


def require(folder: Path, name: str, dataset: str, *other_names: str) -> Path:
    """The file, in the folder or beneath it, under its name or one that it has once unpacked."""
    for candidate in name, *other_names:
        if found := next(folder.glob(candidate), None) or next(folder.rglob(candidate), None):
            return found
    raise missing(folder / name, dataset)


def missing(what: Path | str, dataset: str) -> UserError:
    return UserError(
        f"{dataset} needs {what}; give the right --data_dir, "
        f"or run `domainbed-fair download --datasets {dataset}`"
    )
