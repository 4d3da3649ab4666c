"""Scoring new rows or images with an exported model."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import safetensors

from domainbed_fair.data.samples import Column
from domainbed_fair.decisions import Rule
from domainbed_fair.deploy.measuring import Figures, measure
from domainbed_fair.deploy.tree_models import TreeModel
from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import DataArgs, several
from domainbed_fair.readers import images, tables
from domainbed_fair.readers.new_rows import NewRows, schema_from_rows
from domainbed_fair.readers.schema import Schema
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.table_folders import read_tables

if TYPE_CHECKING:
    from domainbed_fair.deploy.models import Model

log = logging.getLogger(__name__)

IMAGES_AT_ONCE = 512
type Rows = pd.DataFrame | str | Path | Sequence[str | Path]
type Scoring = Callable[[np.ndarray, tuple[Column, ...]], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class PredictArgs(DataArgs):
    threshold: float | None = None  # either takes the place of the model's own rule
    top: float | None = None


@dataclass
class Scored:
    probabilities: np.ndarray  # NaN for a row whose image is unreadable
    decisions: np.ndarray  # -1 for such a row
    class_values: Sequence[Any]
    copied: dict[str, Any]
    pooled: Figures = field(default_factory=dict)
    by_domain: dict[str, Figures] = field(default_factory=dict)


@dataclass
class Predictor:
    """An exported model. Each method takes a DataFrame, a table's path, or image files and folders.

    `flags` are those of the `predict` command, such as `top` or `decimal`.
    """

    model: "Model | TreeModel"

    @classmethod
    def load(cls, path: str | Path, algorithm: str | None = None) -> Self:
        with contextlib.suppress(
            OSError, safetensors.SafetensorError
        ):  # `Model.load` then says what is wrong
            if TreeModel.suits(info := outputs.model_info(Path(path))):
                return cls(TreeModel.load(path, info))
        from domainbed_fair.deploy.models import Model

        return cls(Model.load(path, algorithm))

    @property
    def info(self) -> dict[str, Any]:
        return self.model.info

    def save(self, path: str | Path) -> None:
        """Write the model's file: ONNX if its name ends in `.onnx`, and otherwise safetensors."""
        self.model.save(path)

    def predict(self, rows: Rows, keep: str | Sequence[str] = (), **flags: Any) -> pd.DataFrame:
        """A prediction and the class probabilities for each row, in order. `keep` copies columns over."""
        scored = self.score(rows, keep, PredictArgs.checked(flags))
        scores = self.as_frame(scored, scored.class_values)
        return scores.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else scores

    def evaluate(self, rows: Rows, **flags: Any) -> Figures:
        """The metrics that the rows' label and sensitive columns allow, over all rows."""
        return self.score(rows, (), PredictArgs.checked(flags)).pooled

    def evaluate_by_domain(self, rows: Rows, **flags: Any) -> dict[str, Figures]:
        """The same for each domain. A gap in one can vanish among all."""
        return self.score(rows, (), PredictArgs.checked(flags)).by_domain

    def calibrate(self, rows: Rows, **flags: Any) -> Predictor:
        """A copy of a FEDORAPlus that is fitted to these rows of one new domain. `save` writes it."""
        from domainbed_fair.deploy.calibrating import CalibrateArgs, calibrate

        return calibrate(self, rows, CalibrateArgs.checked(flags))

    def score(self, rows: Rows, keep: str | Sequence[str], flags: PredictArgs) -> Scored:
        rule = Rule.checked(flags.threshold, flags.top, len(self.info["classes"]))
        if rule == Rule():
            rule = Rule(self.info.get("threshold"))
        probabilities, new_rows = self.read(rows, flags, self.model.probabilities)
        decisions, readable = np.full(len(probabilities), -1), ~np.isnan(probabilities[:, 0])
        weights = new_rows.weights() if new_rows else None
        decisions[readable] = rule.decide(
            probabilities[readable], None if weights is None else weights[readable]
        )
        if new_rows is None:
            values = self.info["schema"].get("class_values", self.info["classes"])
            return Scored(probabilities, decisions, values, {"image": list(map(str, _image_sources(rows)))})
        table = new_rows.table
        copied = {name: _copy(name, table, rows) for name in map(table.find, map(str, several(keep)))}
        pooled, by_domain = measure(probabilities, decisions, new_rows, self.info)
        return Scored(probabilities, decisions, new_rows.schema.class_values, copied, pooled, by_domain)

    def read(self, rows: Rows, flags: DataArgs, function: Scoring) -> tuple[np.ndarray, NewRows | None]:
        """`function` of each row's inputs, and the rows' table if they have one."""
        table, folder = self._table(rows, flags)
        if table is None:
            return self._of_images(_image_sources(rows), function), None
        if not len(table):
            raise UserError("the input has no rows")
        if "inputs" in self.info["schema"]:
            schema = Schema.from_json(self.info["schema"])
        else:
            schema = schema_from_rows(self.info, self.model.encoding, table, flags.decimal)
        new_rows = NewRows(table, schema, flags)
        if not self.model.image_size:
            return function(*new_rows.inputs(self.model.encoding)), new_rows
        paths = table[self._image_column].values.to_pylist()
        sources = [images.Source(tables.image_path(folder, path or "")) for path in paths]
        return self._of_images(sources, function), new_rows

    def as_frame(self, scored: Scored, class_values: Sequence[Any]) -> pd.DataFrame:
        probabilities = scored.probabilities
        predictions = np.array([*class_values, None], object)[scored.decisions]
        scores = {"prediction": pd.Series(predictions, dtype=object)}
        if scores["prediction"].notna().all():
            scores["prediction"] = scores["prediction"].infer_objects()
        for name, column in zip(self.info["classes"], probabilities.T, strict=True):
            scores[f"probability_{name}"] = column
        copied = {f"input_{name}" if name in scores else name: kept for name, kept in scored.copied.items()}
        return pd.DataFrame(copied | scores)

    def _table(self, rows: Any, flags: DataArgs) -> tuple[Table | None, Path]:
        """The table, if `rows` is one, and the folder that its image paths start from."""
        if isinstance(rows, pd.DataFrame):
            return Table.from_frame(rows), Path()
        first, *others = _paths(rows)
        if self.model.image_size and (others or first.is_dir() or first.suffix.lower() in images.SUFFIXES):
            return None, Path()
        if others:
            raise UserError("give one table, a folder of them, or a pattern in quotes")
        inputs = [self._image_column] if self.model.image_size else self.model.encoding.names
        table = read_tables(first, inputs, flags.columns, every_row=True)
        for note in table.notes:
            log.info("%s", note)
        return table, first.parent

    @property
    def _image_column(self) -> str:
        return self.info["schema"].get("image") or "image"

    def _of_images(self, sources: Sequence[images.Source], function: Scoring) -> np.ndarray:
        """An unreadable image keeps its place, with no scores."""
        size = self.model.image_size or 0
        width = function(np.zeros((1, size, size, 3), np.uint8), ()).shape[1]
        results = np.full((len(sources), width), np.nan)
        for start in range(0, len(sources), IMAGES_AT_ONCE):
            decoded = dict(enumerate(images.decode(sources[start : start + IMAGES_AT_ONCE], size), start))
            for row in (row for row, pixels in decoded.items() if pixels is None):
                log.warning("The image %s is missing or corrupt, and gets no prediction", sources[row])
            if readable := {row: pixels for row, pixels in decoded.items() if pixels is not None}:
                results[list(readable)] = function(np.stack(list(readable.values())), ())
        return results


def _copy(name: str, table: Table, rows: Rows) -> pd.Series:
    """Exactly: an id stays a whole number beside a gap."""
    if isinstance(rows, pd.DataFrame):
        for column, values in rows.items():
            if str(column) == name:
                return values.reset_index(drop=True)
    values = table.columns[name].values
    return pd.Series(values.to_pylist(), dtype=object if values.null_count else None)


def _paths(rows: Any) -> list[Path]:
    paths = several(rows)
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UserError("give the rows as a DataFrame, whose columns have names, or as paths")
    return list(map(Path, paths))


def _image_sources(rows: Any) -> list[images.Source]:
    sources = [
        source
        for path in _paths(rows)
        for source in (images.find_images(path) if path.is_dir() else [images.Source(path)])
    ]
    if not sources:
        raise UserError("there is no image in the input")
    return sources
