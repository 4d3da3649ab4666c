"""The one place that decides whether a file may be replaced or removed.

It may if it is empty, or if its content shows that the suite wrote it, as the same kind of file. Commands
call `check` before their work, so that a refusal costs nothing.
"""

import contextlib
import csv
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from domainbed_fair.lib.cache import cache_root
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.lib.hashing import digest, file_digest

MAKER = "domainbed_fair"
OTHER_FORMATS = re.compile(
    r"\.(ort|pth?|pt2|ckpt|torchscript|pkl|pickle|joblib|skops|h5|hdf5|keras|pb|tflite|mlmodel|pmml|gguf"
    r"|ubj|np[yz]|json|xml|ya?ml|txt|[ct]sv|parquet|xlsx|html|py|zip|tar|gz|xz)",
    re.IGNORECASE,
)
HEAD_BYTES = 1 << 16
# A grid of sample pictures is known by its layout, in pixels, and its colour.
GRID_STEP, GRID_GAP, GRID_HEADING, GRID_GROUND = 88, 4, 18, (200, 200, 200)


@dataclass(frozen=True)
class Kind:
    """A kind of file that the suite writes. `recognises` may raise on a file of any other kind."""

    name: str
    recognises: Callable[[Path], object]

    def wrote(self, path: Path) -> bool:
        try:
            return path.is_file() and bool(self.recognises(path))
        except OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration, csv.Error:
            return False


def is_empty(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return path.is_file() and not path.stat().st_size
    return False


def is_among(path: Path, others: Iterable[str | Path]) -> bool:
    """Under any name, and through any link."""
    for other in others if path.exists() else ():
        with contextlib.suppress(OSError):
            if path.samefile(other):
                return True
    return False


def may_replace(path: Path, kind: Kind) -> bool:
    return is_empty(path) or kind.wrote(path) or not path.exists()


def check(path: str | Path, kind: Kind, inputs: Iterable[str | Path] = ()) -> None:
    """Raise unless a file of this kind can be written there without loss."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file for the {kind.name}")
    if is_among(path, inputs):
        raise UserError(f"writing {path} would overwrite an input; choose another name")
    if not may_replace(path, kind):
        raise UserError(
            f"writing {path} would overwrite a file that is not the suite's own {kind.name}, or that has "
            "been edited; move it away, or write elsewhere"
        )
    check_folder(path.resolve().parent)


def is_graph(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def check_model(path: str | Path, inputs: Iterable[str | Path] = ()) -> None:
    check(path, GRAPH if is_graph(path) else MODEL, inputs)
    if OTHER_FORMATS.fullmatch(suffix := Path(path).suffix):
        raise UserError(f"a model is not written as {suffix}; name it .safetensors or .onnx")


def check_folder(folder: Path) -> None:
    """Raise unless files can be made in the folder, which need not exist yet."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is not a folder; write elsewhere")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"you may not write in {nearest}; write elsewhere")


def remove(path: Path, kind: Kind) -> None:
    """Any other file stays."""
    if kind.wrote(path):
        path.unlink(missing_ok=True)


def head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def starting_with(name: str, pattern: bytes) -> Kind:
    return Kind(name, lambda path: re.match(pattern, head(path), re.DOTALL))


def csv_kind(name: str, fits: Callable[[list[str], bool], object]) -> Kind:
    """People edit CSV files, so a header alone does not prove much.

    `fits` is given the header, and whether a receipt shows that the file is just as the suite left it.
    """

    def recognises(path: Path) -> object:
        with path.open(encoding="utf-8", newline="") as file:
            return fits(next(csv.reader(file)), _receipt(path).exists()) and not _is_edited(path)

    return Kind(name, recognises)


def keep_receipt(path: Path) -> None:
    with contextlib.suppress(OSError):  # without one, the header decides
        write_atomically(_receipt(path), file_digest(path))


def scores(kept: Iterable[object] = ()) -> Kind:
    """The CSV of `predict`. Without a receipt, a column that is not among `kept` is taken for the user's."""
    copied = {"image", *(f"{prefix}{name}".casefold() for name in kept for prefix in ("", "input_", "'"))}

    def fits(header: list[str], untouched: bool) -> bool:
        at = header.index("prediction")
        before, after = {name.casefold() for name in header[:at]}, header[at + 1 :]
        only_scores = len(after) >= 2 and all(name.startswith("probability_") for name in after)
        return only_scores and (untouched or before <= copied)

    return csv_kind("predictions", fits)


def results(columns: Iterable[str]) -> Kind:
    """The CSV of `collect_results`. Those of earlier releases have fewer of today's `columns`."""
    least = {"dataset", "selection", "criterion", "algorithm", "test_env", "metric", "mean", "stderr"}
    most = set(columns)
    return csv_kind("table of results", lambda header, _: least <= set(header) <= most)


def is_as_written(path: Path) -> bool:
    """Whether it is a CSV file that the suite wrote on this machine, and that nobody has edited."""
    return _receipt(path).exists() and not _is_edited(path)


def audit(columns: Iterable[str]) -> Kind:
    return csv_kind("audit", lambda header, _: header == list(columns))


def sealed(text: str, opening: str = "<!--", closing: str = " -->") -> str:
    """The text with its own checksum in a last comment, by which an edit shows."""
    return f"{text}\n\n{opening} {MAKER} {digest(text)}{closing}\n"


def _is_sealed(path: Path, start: str, *comment: str) -> bool:
    text = path.read_text(encoding="utf-8")
    return text.startswith(start) and sealed(text.rpartition("\n\n")[0], *comment) == text


def _is_report(path: Path) -> bool:
    """Those of the first release have no checksum, and name no generator."""
    first_release = rb"\s*<!doctype html>.{0,600}<title>Fairness and accuracy on unseen domains<"
    if b'name="generator"' not in head(path):
        return bool(re.match(first_release, head(path), re.DOTALL))
    return _is_sealed(path, "<!doctype html>") and not _is_audit_page(path)


def _is_audit_page(path: Path) -> bool:
    return b"<title>Fairness audit of " in head(path) and _is_sealed(path, "<!doctype html>")


def card_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.md")


def _receipt(path: Path) -> Path:
    return cache_root() / "receipts" / digest(os.fsencode(path.resolve()).hex())


def _is_edited(path: Path) -> bool:
    return _receipt(path).exists() and _receipt(path).read_text() != file_digest(path)


def model_info(path: Path) -> dict[str, Any]:
    """What a model of ours says of itself, or nothing. The file starts with its header's length."""
    with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        length = int.from_bytes(file.read(8), "little")
        if length < path.stat().st_size:
            return orjson.loads(orjson.loads(file.read(length))["__metadata__"][MAKER])
    return {}


def _is_figure(path: Path) -> bool:
    """Ours name their maker. Those of earlier releases are known by the report beside their folder."""
    content, page = path.read_bytes(), path.parent.with_name(path.parent.name.removesuffix("_figures"))
    if re.search(rb"(Software\0|/Creator \()" + MAKER.encode(), content):
        return True
    earlier_reports = (
        file for file in page.parent.iterdir() if file.stem == page.name and REPORT.wrote(file)
    )
    return b"Matplotlib" in content and any(b'name="generator"' not in head(file) for file in earlier_reports)


def _is_sample_rows(path: Path) -> bool:
    return bool(re.match(rb"row,version,group,.*?\n1,original,", head(path), re.DOTALL)) and not _is_edited(
        path
    )


def _is_sample_grid(path: Path) -> bool:
    from PIL import Image

    with Image.open(path) as page:
        whole_cells = page.width % GRID_STEP == GRID_GAP and page.height % GRID_STEP == GRID_HEADING
        return whole_cells and page.getpixel((0, 0)) == GRID_GROUND


SAMPLE_ROWS = Kind("sample rows", _is_sample_rows)
SAMPLE_PICTURES = Kind("sample pictures", _is_sample_grid)
MODEL = Kind("model", model_info)
FIGURE = Kind("figure", _is_figure)
REPORT = Kind("report", _is_report)
AUDIT_PAGE = Kind("audit page", _is_audit_page)
CARD = Kind("model card", lambda path: _is_sealed(path, "## Model card"))
LATEX_TABLE = Kind("table", lambda path: _is_sealed(path, "%", "%", ""))
# Its second field, after the version, is the producer's name.
GRAPH = starting_with("model", rb"\x08.\x12." + MAKER.encode())
