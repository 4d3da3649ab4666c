"""Which rows a job trains on, and which it is measured on."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from domainbed_fair import datasets
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.data.samples import Samples
from domainbed_fair.data.splits import regrouped, split_for_job, trained_groups, trained_sources
from domainbed_fair.decisions import Rule
from domainbed_fair.lib import devices
from domainbed_fair.lib.cache import cached
from domainbed_fair.lib.errors import UserError, listed
from domainbed_fair.lib.hashing import digest, seed_from
from domainbed_fair.lib.job_args import LEAST_ROWS, JobArgs, source_envs
from domainbed_fair.training.jobs import Job

TRAINING_ROWS_MEASURED = 2000  # no selection rule reads them


class JobRows:
    """An algorithm is handed `train`, `data` and, under adaptation, `unlabeled`; never `measured`."""

    def __init__(self, job: Job, device: torch.device, seed: int) -> None:
        args = job.args
        self.device, self.seed = device, seed
        self.dataset = datasets.dataset_class_for(args)(args.data_dir, args.test_envs, job.hparams)
        samples = self.dataset.samples
        if samples.fingerprint != job.fingerprint:
            raise UserError("the algorithm or the data has changed since this job was planned; launch again")
        self.splits = split_for_job(samples, args)
        large_enough = trained_sources(samples.cell_counts(), args)
        self.sources = [env for env in large_enough if len(self.splits[env].inside)]
        inside = np.concatenate([self.splits[env].inside for env in self.sources])
        unlabeled = np.concatenate([split.unlabeled for split in self.splits])
        adapting = args.adapting and bool(args.test_envs)
        self.group_numbers = _group_numbers(samples, self.sources, unlabeled if adapting else unlabeled[:0])
        train = inside[self.group_numbers[samples.z[inside]] >= 0]
        announced = [column.name for column in samples.columns]
        self.samples = samples = self.dataset.settle(train, device)
        encoding = self.dataset.fit_encoding(train)
        group_sizes = samples.cell_counts(train).sum((0, 1))
        self.public_groups = list(itertools.compress(samples.groups, group_sizes >= LEAST_ROWS))
        self.caveats = [*samples.caveats, *self._left_out(args, inside), *self._unread(announced)]
        self.data = DataInfo(
            self.dataset.shape_under(encoding),
            self.dataset.kind(job.hparams),
            regrouped(samples.cell_counts(train, weighted=True)[self.sources], self.group_numbers),
            args.steps or 0,
            encoding,
            photographs=self.dataset.PHOTOGRAPHS and not samples.is_table,
            weighted=samples.weight is not None,
            rule=Rule.of(vars(args)),
            adapting=adapting,
            bfloat16=not samples.is_table and devices.uses_bfloat16(job.hparams["precision"], self.device),
        )
        self.train = self._rows(train, stream="batches")
        self.unlabeled = None
        if adapting:
            target = self._rows(unlabeled, stream="unlabeled")
            self.unlabeled = dataclasses.replace(target, y=torch.zeros_like(target.y))
        self.measured = {}
        for env, split in enumerate(self.splits):
            limit = None if env in args.test_envs else TRAINING_ROWS_MEASURED
            self.measured[f"env{env}_in"] = self._rows(np.sort(split.inside[:limit]))
            self.measured[f"env{env}_out"] = self._rows(np.sort(split.outside))

    @property
    def group_members(self) -> list[list[str]]:
        """For each group as the algorithm counts them, the names of those that it stands for."""
        names = np.array(self.samples.groups, object)
        return [list(names[self.group_numbers == number]) for number in range(self.data.num_groups)]

    @property
    def group_names(self) -> list[str]:
        return [", ".join(own) or "(none)" for own in self.group_members]

    @property
    def account(self) -> dict[str, Any]:
        """What each record says about the data."""
        samples = self.samples
        return {
            "environments": list(samples.domains),
            "classes": list(samples.classes),
            "groups": list(samples.groups),
            "caveats": self.caveats,
            "inputs": [column.name for column in samples.columns if self.dataset.KIND == "table"],
            **samples.roles,
        }

    def _left_out(self, args: JobArgs, inside: np.ndarray) -> Iterator[str]:
        samples = self.samples
        for env in sorted({*source_envs(vars(args), len(samples.domains))} - {*self.sources}):
            yield f"the domain {samples.domains[env]!r} is too small to train on"
        held_out = np.isin(samples.domain, args.test_envs).sum()
        if seen := held_out - sum(len(rows) for env in args.test_envs for rows in self.splits[env]):
            names = listed([repr(samples.domains[env]) for env in args.test_envs], 2)
            yield (
                f"{seen:,} of the {held_out:,} rows of {names} are not tested on, since their units are "
                "in the sources too"
            )
        for group in np.unique(samples.z[inside]):
            if self.group_numbers[group] < 0:
                yield f"the group {samples.groups[group]!r} is too small to train on"

    def _unread(self, announced: list[str]) -> Iterator[str]:
        """A launch describes the whole table, and a job decides by its own training rows."""
        if unread := sorted({*announced} - {column.name for column in self.samples.columns}):
            yield (
                f"jobs leave out {listed([*map(repr, unread)])} where the training rows look like ids or are "
                "empty; --categorical or --numeric keeps a column"
            )

    def _rows(self, rows: np.ndarray, stream: str | None = None) -> Rows:
        """Rows with a random `stream` are for the algorithm; the others are for measuring."""
        samples, encoding, group = self.samples, self.data.encoding, self.samples.z[rows]
        if stream:
            group = self.group_numbers[group]
        domain = np.unique(samples.domain[rows], return_inverse=True)[1]
        y, z, domains = (torch.from_numpy(v).long().to(self.device) for v in (samples.y[rows], group, domain))
        generator = torch.Generator(self.device).manual_seed(seed_from(self.seed, stream)) if stream else None

        @functools.cache
        def x_digest() -> str:
            """Of what a network sees, so that neither a column's name nor a target's category counts."""
            if samples.is_table:
                bins = [column.bins for column in encoding.numeric]
                return digest(bins, encoding.block_sizes, *encoding.encode(samples.x[rows], samples.columns))
            return _pixel_digest(samples, rows)

        found = Rows(self.dataset.inputs(rows, encoding, self.device), y, z, domains, x_digest, generator)
        if samples.weight is not None:
            weight = samples.weight[rows]
            found.weight = torch.from_numpy(weight / weight.mean() if stream else weight).to(self.device)
        if samples.unit is not None:
            found.unit = torch.from_numpy(samples.unit[rows]).to(self.device)
        return found


def _pixel_digest(samples: Samples, rows: np.ndarray) -> str:
    """Cached, so that only the first job with these rows reads them all."""

    def build(folder: Path) -> None:
        parts = np.array_split(rows, len(rows) // 256 + 1)
        (folder / "digest").write_text(digest([digest(samples.x[part]) for part in parts]))

    return (cached("pixel_digests", digest(samples.fingerprint, rows), build) / "digest").read_text()


def _group_numbers(samples: Samples, sources: list[int], unlabeled: np.ndarray) -> np.ndarray:
    """The sources' groups, then any that only the unlabeled target rows have. Test rows have no say."""
    numbers = trained_groups(samples.cell_counts()[sources].sum((0, 1)))
    own = (numbers < 0) & (np.bincount(samples.z[unlabeled], minlength=len(numbers)) > 0)
    numbers[own] = numbers.max() + 1 + np.arange(own.sum())
    return numbers
