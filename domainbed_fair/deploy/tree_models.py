"""A stored FEDORAPlus of trees. It predicts without torch, which takes seconds to import."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from domainbed_fair.adapters import ensembles
from domainbed_fair.adapters.forest import Columns, Forest
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Frontier
from domainbed_fair.correction.notions import PARITY
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.samples import Column
from domainbed_fair.records.runs import FORMAT_VERSION

ROWS_AT_ONCE = 1 << 16


@dataclass
class TreeModel:
    """It has the methods of `Model` that a `Predictor` calls."""

    info: dict[str, Any]
    encoding: TableEncoding
    labels: list[Forest]
    groups: list[Forest]
    image_size: None = None

    @staticmethod
    def suits(info: dict[str, Any]) -> bool:
        if info.get("format") != FORMAT_VERSION or info.get("architecture") != "FEDORAPlus":
            return False
        return info["hparams"]["scorer"] in ("auto", "trees") and "backbone" not in info["hparams"]

    @classmethod
    def load(cls, path: str | Path, info: dict[str, Any]) -> Self:
        arrays = safetensors.numpy.load_file(path)
        forests = (ensembles.forests_in(f"classifier.{target}", arrays) for target in ("label", "group"))
        return cls(info, TableEncoding.from_json(info["data"]["encoding"]), next(forests), next(forests))

    def scorer_outputs(self, x: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
        conditions = 1 if self.info["frontier"]["notion"] == PARITY else len(self.info["classes"])
        parts = []
        for start in range(0, len(x), ROWS_AT_ONCE):
            coded = self.encoding.coded(*self.encoding.encode(x[start : start + ROWS_AT_ONCE], columns))
            table = Columns.of(coded, self.encoding)
            logits = [forest.logits(table) for forest in self.labels]
            parts.append(ensembles.mean_outputs(logits, self.groups, table, conditions))
        return np.concatenate(parts)

    def probabilities(self, x: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
        correction = Frontier.from_json(self.info["frontier"]).at(self.info["hparams"]["fairness_level"])
        _, classes, groups = np.shape(self.info["data"]["cell_counts"])
        chances = Chances.of(self.scorer_outputs(x, columns), classes, groups)
        return chances.probabilities(np.array(correction.prices))

    def corrected_by(self, info: dict[str, Any]) -> Self:
        return dataclasses.replace(self, info=info)

    def save(self, path: str | Path) -> None:
        import torch

        from domainbed_fair.deploy.models import Model

        arrays = ensembles.as_arrays("classifier.label", self.labels)
        arrays |= ensembles.as_arrays("classifier.group", self.groups)
        Model.built(
            self.info, {name: torch.tensor(values) for name, values in arrays.items()}, None, path
        ).save(path)
