"""Which runs may stand in one table, and which in one row. Runs that differ in anything else never pool."""

import collections
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from domainbed_fair.records.finding import Sweep
from domainbed_fair.records.runs import Run

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Experiment:
    """Runs of one sweep on the same data, with the same task, steps and splits."""

    sweep: Sweep
    name: str  # the dataset's, with whatever tells this experiment from others on it
    rows: dict[str, list[Run]]  # by the row's label
    shared_overrides: dict[str, Any]

    @property
    def example(self) -> Run:
        return next(iter(self.rows.values()))[0]

    @property
    def task(self) -> str:
        return self.example.args.get("task", "domain_generalization")

    @property
    def environments(self) -> list[str]:
        return self.example.environments

    @property
    def setting(self) -> str:
        """All that a reader must know to compare its figures with others."""
        header = self.example.header
        parts = [
            "domain adaptation: unlabeled rows of the test domain were available"
            * (self.task == "domain_adaptation"),
            f"{self.example.series['step'][-1] + 1:,} steps",
            f"positive class {header['classes'][1]!r}" if len(header.get("classes", ())) == 2 else "",
            *header.get("caveats", []),
            _assignments(self.shared_overrides),
        ]
        return "; ".join(filter(None, parts))


def group_by(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def experiments_of(sweep: Sweep) -> list[Experiment]:
    experiments = []
    for dataset, runs in sorted(group_by(sweep.runs, lambda run: run.dataset).items()):
        groups = list(group_by(runs, lambda run: str(_setting(run))).values())
        for group, distinction in zip(
            groups, _distinctions([_setting(group[0]) for group in groups]), strict=True
        ):
            shared = _shared_overrides(group)
            experiments.append(Experiment(sweep, dataset + distinction, _rows(sweep, group, shared), shared))
    return sorted(experiments, key=lambda experiment: experiment.name)


def _setting(run: Run) -> dict[str, Any]:
    names = "task", "steps", "holdout_fraction", "uda_holdout_fraction"
    return {**{name: run.args.get(name) for name in names}, "data": run.header.get("fingerprint", "")[:8]}


def _shared_overrides(runs: Sequence[Run]) -> dict[str, Any]:
    """Those that every run has, if its algorithm has the hyperparameter at all."""
    given = {name: value for run in runs for name, value in run.overrides.items()}
    return {
        name: value
        for name, value in sorted(given.items())
        if all(
            name in run.overrides and run.overrides[name] == value
            for run in runs
            if name in run.header["hparams"]
        )
    }


def _rows(sweep: Sweep, runs: Sequence[Run], shared: dict[str, Any]) -> dict[str, list[Run]]:
    rows = {}
    by_algorithm = group_by(runs, lambda run: run.algorithm)
    launched = ["ERM", *sweep.plan.versions, *sorted(by_algorithm)]
    for algorithm in sorted(by_algorithm, key=launched.index):
        own = by_algorithm[algorithm]
        variants = group_by(
            own,
            lambda run: (
                run.header.get("algorithm_version"),
                run.args.get("hparams") or "",
                run.args.get("checkpoint_freq") or 0,
            ),
        )
        groups = [part for key in sorted(variants, key=str) for part in _by_seed_if_repeated(variants[key])]
        versions = {group[0].header.get("algorithm_version") for group in groups}
        extras = _distinctions(
            [{"checkpoint_freq": group[0].args.get("checkpoint_freq")} for group in groups]
        )
        for group, extra in zip(groups, extras, strict=True):
            version = group[0].header.get("algorithm_version")
            label = (
                algorithm
                if len(versions) == 1 or version == sweep.plan.versions.get(algorithm)
                else f"{algorithm}@{str(version)[:6]}"
            )
            if overrides := {name: value for name, value in group[0].overrides.items() if name not in shared}:
                label += f" [{_assignments(overrides)}]"
            label += extra
            while label in rows:
                label += f" [seed={group[0].args.get('seed')}]"
            rows[label] = group
    return rows


def _by_seed_if_repeated(runs: list[Run]) -> list[list[Run]]:
    """The same job under two seeds would give one algorithm twice the candidates."""
    jobs = {(run.args["trial_seed"], run.args["hparams_seed"], *run.args["test_envs"]) for run in runs}
    if len(jobs) == len(runs):
        return [runs]
    return [group for _, group in sorted(group_by(runs, lambda run: run.args.get("seed", 0)).items())]


def _distinctions(settings: Sequence[dict[str, Any]]) -> list[str]:
    differing = [name for name in settings[0] if len({setting[name] for setting in settings}) > 1]
    return [
        f" [{_assignments({name: setting[name] for name in differing})}]" * bool(differing)
        for setting in settings
    ]


def _assignments(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()
    )
