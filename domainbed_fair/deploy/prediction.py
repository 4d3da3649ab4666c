"""Scoring new rows or images with an exported model."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from domainbed_fair import metrics
from domainbed_fair.data.samples import Column, category_key
from domainbed_fair.deploy.models import Model
from domainbed_fair.lib.errors import UserError, unknown
from domainbed_fair.readers import cells, images, tables
from domainbed_fair.readers.roles import Role, intersections
from domainbed_fair.readers.table_files import Table, read_table

log = logging.getLogger(__name__)

IMAGES_AT_ONCE = 512
NEED_NO_LABEL = ("dp", "dp_diff", "auc_fair")
Rows: TypeAlias = pd.DataFrame | str | Path | Sequence[str | Path]


class Predictor(Model):
    def predict(self, rows: Rows, keep: Sequence[str] = ()) -> pd.DataFrame:
        """A prediction and the probabilities for each row, in order.

        `rows` is a DataFrame, a table's path, or image files and folders. `keep` copies columns over.
        """
        return self.score(rows, keep)[0]

    def evaluate(self, rows: Rows) -> dict[str, float | None]:
        """The metrics that the rows' label and sensitive columns allow."""
        return self.score(rows)[1]

    def score(
        self, rows: Rows, keep: Sequence[str] = (), decimal: str | None = None
    ) -> tuple[pd.DataFrame, dict[str, float | None]]:
        table, folder = self._table(rows, decimal)
        if table is None:
            sources = _image_sources(rows)
            probabilities, copied, measured = self._of_images(sources), {"image": list(map(str, sources))}, {}
        else:
            if not len(table):
                raise UserError("the input has no rows")
            copied = {name: table.columns[name].to_pylist() for name in map(table.find, keep)}
            probabilities = self._of_table(table, folder)
            measured = self._measure(table, probabilities)
        classes, readable = self.info["classes"], ~np.isnan(probabilities[:, 0])
        scores = {
            "prediction": np.where(readable, np.array(classes, object)[probabilities.argmax(1)], None),
            **{f"probability_{name}": probabilities[:, index] for index, name in enumerate(classes)},
        }
        copied = {f"input_{name}" if name in scores else name: values for name, values in copied.items()}
        return pd.DataFrame(
            copied | scores, index=rows.index if isinstance(rows, pd.DataFrame) else None
        ), measured

    def _table(self, rows: Any, decimal: str | None) -> tuple[Table | None, Path]:
        """The table, if `rows` is one, and the folder that its image paths start from."""
        if isinstance(rows, pd.DataFrame):
            return Table.from_frame(rows), Path()
        first, *others = _paths(rows)
        if self.image_size and (others or first.is_dir() or first.suffix.lower() in images.SUFFIXES):
            return None, Path()
        if others:
            raise UserError("give one table at a time")
        inputs = [self._image_column] if self.image_size else self.data.encoding.names
        table = read_table(first, inputs, decimal)
        for note in table.notes:
            log.info("%s", note)
        return table, first.parent

    @property
    def _image_column(self) -> str:
        return self.info["schema"].get("image") or "image"

    def _of_table(self, table: Table, folder: Path) -> np.ndarray:
        if self.image_size:
            paths = table.columns[table.find(self._image_column)].to_pylist()
            return self._of_images([images.Source(tables.image_path(folder, path or "")) for path in paths])
        encoding, values, columns = self.data.encoding, [], []
        table.repeated -= {
            name for name in table.repeated if f"{name} (2)" in encoding.names
        }  # as in training
        needed = [name for name in encoding.names if name != tables.SENSITIVE_INPUT]
        if absent := [name for name in needed if not table.has(name)]:
            raise UserError(f"the input lacks the model's columns {', '.join(map(repr, absent))}")
        for numeric in encoding.numeric:
            values.append(
                cells.as_numbers(
                    table.columns[table.find(numeric.name)], numeric.name, table.decimal, required=True
                )
            )
            columns.append(Column(numeric.name))
            if missing := np.isnan(np.asarray(values[-1])).sum():
                log.info("%r lacks a number in %d rows, which get the training median", numeric.name, missing)
        for categorical in encoding.categorical:
            found = (
                self._groups(table)
                if categorical.sensitive
                else cells.as_categories(table.columns[table.find(categorical.name)])
            )
            if unseen := {*map(category_key, found.names)} - {*map(category_key, categorical.categories)}:
                log.info(
                    "%r has %d categories that the model never saw, such as %r",
                    categorical.name,
                    len(unseen),
                    min(unseen),
                )
            codes, column = tables.category_column(categorical.name, found)
            values.append(codes)
            columns.append(column)
        return self.probabilities(np.array(values, np.float32).T, tuple(columns))

    def _of_images(self, sources: Sequence[images.Source]) -> np.ndarray:
        """An unreadable image keeps its place, with no scores."""
        probabilities = np.full((len(sources), len(self.info["classes"])), np.nan)
        for start in range(0, len(sources), IMAGES_AT_ONCE):
            decoded = dict(
                enumerate(images.decode(sources[start : start + IMAGES_AT_ONCE], self.image_size or 0), start)
            )
            for row in (row for row, pixels in decoded.items() if pixels is None):
                log.warning("The image %s is missing or corrupt, and gets no prediction", sources[row])
            if readable := {row: pixels for row, pixels in decoded.items() if pixels is not None}:
                probabilities[list(readable)] = self.probabilities(np.stack(list(readable.values())))
        return probabilities

    def _groups(self, table: Table) -> cells.Categories:
        return intersections(
            [Role(spec).read(table, value_must_occur=False) for spec in self.info["schema"]["sensitive"]]
        )

    def _measure(self, table: Table, probabilities: np.ndarray) -> dict[str, float | None]:
        def present(spec: str) -> bool:
            return any(map(table.has, Role(spec).possible_columns))

        schema = self.info["schema"]
        if not schema:
            return {}
        z = self._groups(table).codes if all(map(present, schema["sensitive"])) else np.full(len(table), -1)
        y = np.full(len(table), -1)
        if present(schema["label"]):
            found, known = (
                Role(schema["label"]).read(table, value_must_occur=False),
                [*map(category_key, self.info["classes"])],
            )
            for name in (name for name in found.names if category_key(name) not in known):
                log.warning("Not measured: the rows with an %s", unknown("label", name, self.info["classes"]))
            y = np.array(
                [
                    *(
                        known.index(key) if (key := category_key(name)) in known else -1
                        for name in found.names
                    ),
                    -1,
                ]
            )[found.codes]
        has_y, has_z = (y >= 0).any(), (z >= 0).any()
        rows = ~np.isnan(probabilities[:, 0]) & ((y >= 0) | ~has_y) & ((z >= 0) | ~has_z)
        if not (has_y or has_z) or not rows.any():
            return {}
        if not rows.all():
            log.info("The metrics leave out %d rows that lack a label, a group or an image", (~rows).sum())
        measured = metrics.evaluate(y[rows].clip(0), probabilities[rows], z[rows])
        return {
            name: value
            for name, value in measured.items()
            if (has_y or name in NEED_NO_LABEL) and (has_z or name not in metrics.FAIRNESS_METRICS)
        }


def _paths(rows: Any) -> list[Path]:
    return [Path(path) for path in ([rows] if isinstance(rows, str | os.PathLike) else rows)]


def _image_sources(rows: Any) -> list[images.Source]:
    sources = [
        source
        for path in _paths(rows)
        for source in (images.find_images(path) if path.is_dir() else [images.Source(path)])
    ]
    if not sources:
        raise UserError("there is no image in the input")
    return sources
