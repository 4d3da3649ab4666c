"""What `describe` prints: a dataset's dependence and shifts, and the terms of Theorem 2 for a run."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import torch

from domainbed_fair import datasets, metrics
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.diagnostics import shift
from domainbed_fair.lib import devices
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import FEW_DOMAINS, JobArgs
from domainbed_fair.records.job_folders import RESULTS, JobFolder
from domainbed_fair.records.runs import IN, METRIC_INDEX, OUT, Run, read_records
from domainbed_fair.reporting.tables import Cell, Grid, formatted
from domainbed_fair.training.jobs import Pairing, refuse_unused_hparams

FROM_BELOW = "Distances of inputs come from a domain classifier, so they are estimates from below."


def finished_run(folder: Path) -> Run:
    if not JobFolder(folder).is_done:
        raise UserError(f"{folder} is not the folder of a finished job")
    run = Run.from_records(read_records(folder / RESULTS), folder)
    if run.counts is None:
        raise UserError("these records were written by DomainBed, and hold no fairness gap")
    return run


class Description:
    """It reads every domain, as a diagnostic. No model that is reported is trained on what it finds."""

    def __init__(self, args: JobArgs) -> None:
        pairing = Pairing(dataclasses.replace(args, algorithm="ERM"))
        self.name, self.overrides = pairing.dataset_class.__name__, pairing.overrides
        if args.algorithm == "ERM":
            refuse_unused_hparams(args, [pairing])
        self.dataset = datasets.dataset_class_for(args)(args.data_dir, [], pairing.overrides)
        every_row = np.arange(len(self.dataset.samples.y))
        self.fingerprint = self.dataset.samples.fingerprint
        self.samples = self.dataset.settle(every_row, devices.resolve_device(args.device))
        self.counts = self.samples.cell_counts(weighted=True)
        self.sizes = np.bincount(self.samples.domain)

    def dependence(self) -> Grid:
        """The paper's Table 3."""
        samples, binary = self.samples, len(self.samples.classes) == 2
        classes = range(1, 2) if binary else range(len(samples.classes))
        columns = list(itertools.product(classes, range(len(samples.groups))))
        names = [
            samples.groups[z] if binary else f"{samples.classes[y]} | {samples.groups[z]}" for y, z in columns
        ]
        title = (
            f"Share of {samples.classes[1]!r} in each group"
            if binary
            else "Share of each class in each group"
        )
        grid = Grid(title, ["Domain", "rows", *names, "ratio", "difference", "majority"])
        for name, size, counts in zip(samples.domains, self.sizes, self.counts, strict=True):
            truth = metrics.from_counts(counts.T[..., None] * np.eye(len(counts)))
            rates = (counts[y, z] / counts[:, z].sum() if counts[:, z].any() else np.nan for y, z in columns)
            figures = (*rates, truth["dp"], truth["dp_diff"], counts.sum(1).max() / counts.sum())
            texts = name, f"{size:,}", *(formatted(float(figure), "dp") for figure in figures)
            grid.rows.append([Cell.of(text) for text in texts])
        grid.notes = [
            "ratio (lowest over highest share) and difference are the labels' own DP and DP gap; majority is "
            "the share of the commonest class."
        ]
        return grid

    def shifts(self) -> Grid:
        covariate, labels = self._distances(with_labels=False), shift.label_distances(self.counts)
        rates = self.counts / np.where(totals := self.counts.sum(1, keepdims=True), totals, 1)
        gaps = rates[..., None] - rates[..., None, :]  # domain × class × group × group
        dependence = np.array([np.abs(gaps - own).max((1, 2, 3)) for own in gaps])
        shifts, names = np.stack([covariate, labels, dependence], 2), self.samples.domains
        if len(names) > FEW_DOMAINS:
            title, first = "Median shift from each domain to the others", "Domain"
            found = {name: np.median(np.delete(shifts[a], a, 0), 0) for a, name in enumerate(names)}
        else:
            title, first = "Shift between domains", "Pair"
            pairs = itertools.combinations(range(len(names)), 2)
            found = {f"{names[a]} - {names[b]}": shifts[a, b] for a, b in pairs}
        grid = Grid(title, [first, "covariate", "(y, z) shares", "dependence"])
        for name, figures in found.items():
            grid.rows.append([Cell.of(name), *(Cell.of(f"{figure:.2f}") for figure in figures)])
        grid.notes = [
            "covariate and (y, z) shares are Jensen-Shannon distances, from 0 (alike) to 0.83 (no overlap); "
            "dependence is the change in the signed gap between the groups' label rates.",
            FROM_BELOW,
        ]
        return grid

    def bound(self, run: Run) -> Grid:
        if run.header["fingerprint"] != self.fingerprint:
            raise UserError("the data has changed since this run")
        gaps, targets = run.values[-1, ..., METRIC_INDEX["dp_diff"]], run.args["test_envs"]
        sources = run.sources
        distances = self._distances(with_labels=True)
        grid = Grid(
            f"Terms of FEDORA's Theorem 2 for {run.algorithm} at its last step",
            ["Held out", "source gap", "to nearest source", "among sources", "their sum", "measured gap"],
        )
        for target in targets:
            terms = shift.bound_terms(gaps[sources, OUT].tolist(), distances, sources, target)
            figures = (formatted(figure, "dp_diff") for figure in (*terms, sum(terms), gaps[target, IN]))
            grid.rows.append([Cell.of(text) for text in (self.samples.domains[target], *figures)])
        grid.notes = [
            "These are diagnostics, not a guarantee: the theorem does not hold as printed, and the measured "
            "gap can exceed the sum. Gaps are DP gaps. The two distances, of (x, z, y), are times sqrt(2).",
            FROM_BELOW,
        ]
        return grid

    def _distances(self, with_labels: bool) -> np.ndarray:
        samples, encoding = self.samples, self.dataset.encoding
        if self.sizes.min() < 3:
            raise UserError("a domain has fewer than 3 rows, too few to measure a shift")
        inputs = self.dataset.inputs(np.arange(len(samples.y)), encoding, torch.device("cpu"))
        y, z, domain = (torch.from_numpy(values).long() for values in (samples.y, samples.z, samples.domain))
        data = DataInfo(
            self.dataset.input_shape, self.dataset.kind(self.overrides), self.counts, encoding=encoding
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return shift.estimated_distances(Rows(inputs, y, z, domain, str), data, with_labels)
