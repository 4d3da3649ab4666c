"""Which runs may stand in one table, and which in one row. Runs that differ in anything else never pool."""

import collections
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.files import names_only, without_folders
from domainbed_fair.lib.hashing import digest
from domainbed_fair.records.finding import Sweep
from domainbed_fair.records.runs import Run

MOST_NAMED = 40
MOST_CAVEATS = 20


@dataclass
class Experiment:
    """Runs of one sweep on the same data, with the same protocol, task, steps and splits."""

    sweep: Sweep
    name: str  # the dataset's, with whatever tells this experiment from others on it
    rows: dict[str, list[Run]]  # by the row's label
    shared_overrides: dict[str, Any]

    @property
    def name_and_place(self) -> str:
        return self.name if self.sweep.name == self.name else f"{self.name} in {self.sweep.name}"

    @property
    def example(self) -> Run:
        return next(iter(self.rows.values()))[0]

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.rows.values() for run in runs]

    @property
    def task(self) -> str:
        return self.example.args.get("task", "domain_generalization")

    @property
    def environments(self) -> list[str]:
        return self.example.environments

    @property
    def setting(self) -> str:
        """All that a reader must know to compare its figures with others."""
        header, parts = self.example.header, []
        if header.get("format") == 1:
            parts.append("run by the first release")
        if self.task == "domain_adaptation":
            parts.append("domain adaptation: unlabeled rows of the test domain were available")
        if folds := self.example.args.get("folds"):
            sources = _listed([self.environments[env] for env in self.example.sources])
            parts.append(f"domains held out in {folds} folds" if folds > 1 else f"trained on {sources} alone")
        if self.example.args.get("forward"):
            parts.append("each domain tested on a model of the earlier ones")
        parts.append(f"{self.example.series['step'][-1] + 1:,} steps")
        if self.example.rule != Rule():
            parts.append(str(self.example.rule))
        if len(header.get("classes", ())) == 2:
            parts.append(f"positive class {header['classes'][1]!r}")
        if self.shared_overrides:
            parts.append(_assignments(self.shared_overrides))
        return "; ".join(parts)

    @cached_property
    def roles(self) -> list[str]:
        """Sentences that name the label, the groups, the domains and the inputs, as far as records do."""
        known = self.example.args | self.example.header
        named = {
            "Label": known.get("label"),
            "Sensitive": known.get("sensitive"),
            "Groups": known.get("groups"),
            "Domains by": known.get("domain"),
            "Weights": known.get("weight"),
            "Units": known.get("unit"),
            "Inputs": self.inputs,
        }
        parts = [f"{role}: {_listed(names)}." for role, names in named.items() if names]
        return [" ".join(parts)] if parts else []

    @cached_property
    def caveats(self) -> list[str]:
        """What any of its jobs found in the data."""
        found = [f"Caveat: {without_folders(caveat).rstrip('.')}." for caveat in self._merged("caveats")]
        if more := len(found[MOST_CAVEATS:]):
            return [*found[:MOST_CAVEATS], f"The jobs' logs have {more:,} more caveats."]
        return found

    @cached_property
    def inputs(self) -> list[str]:
        return self._merged("inputs")

    @cached_property
    def own_metrics(self) -> list[str]:
        return self._merged("own_metrics")

    def _merged(self, key: str) -> list[str]:
        runs = [run for run in self.runs if run.tested] or self.runs  # paired jobs give no cell
        return list(dict.fromkeys(entry for run in runs for entry in run.header.get(key) or []))


def group_by[Key: Hashable](runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def experiments_of(sweep: Sweep) -> list[Experiment]:
    experiments = []
    for dataset, runs in sorted(group_by(_latest_measurements(sweep), lambda run: run.dataset).items()):
        groups = list(group_by(runs, setting_key).values())
        for group, distinction in zip(groups, _names_apart(groups), strict=True):
            shared = _shared_overrides(group)
            experiments.append(Experiment(sweep, dataset + distinction, _rows(sweep, group, shared), shared))
    return sorted(experiments, key=lambda experiment: experiment.name)


def _names_apart(groups: Sequence[Sequence[Run]]) -> list[str]:
    """Where hyperparameters or dropped columns chose the data, they say more than its fingerprint does."""
    settings, overrides = [_setting(runs[0]) for runs in groups], [_shared_overrides(runs) for runs in groups]
    if len({setting["data"] for setting in settings}) > 1:
        inputs = [{name for run in runs for name in run.header.get("inputs") or ()} for runs in groups]
        in_words = [
            setting
            | {"data": None, "without": _listed(sorted(set().union(*inputs) - own_inputs)) or "nothing"}
            | {name: str(runs[0].header["hparams"].get(name)) for own in overrides for name in own}
            for setting, runs, own_inputs in zip(settings, groups, inputs, strict=True)
        ]
        if len(set(names := _distinctions(in_words))) == len(groups):
            return names
    return _distinctions(settings)


def _latest_measurements(sweep: Sweep) -> list[Run]:
    """A model that was measured with several sets of a user's metrics counts once, as does each metric."""
    if not any(run.own for run in sweep.runs):
        return sweep.runs
    planned = {job["id"] for job in sweep.plan.jobs.values()}
    latest_last = sorted(sweep.runs, key=lambda run: (run.id in planned, len(run.own)))
    kept = {run.header.get("training") or run.id: run for run in latest_last}
    versions = {(run.dataset, name): _metric_version(run, name) for run in latest_last for name in run.own}
    runs = []
    for run in sorted(kept.values(), key=lambda run: (run.algorithm, run.id)):
        current = [name for name in run.own if _metric_version(run, name) == versions[run.dataset, name]]
        runs.append(dataclasses.replace(run, own={name: run.own[name] for name in current}))
    return runs


def _metric_version(run: Run, name: str) -> str | None:
    return run.header.get("own_metric_versions", {}).get(name)


def setting_key(run: Run) -> tuple[str, str]:
    """Runs with the same may share a table."""
    return run.dataset, str(_setting(run))


def _setting(run: Run) -> dict[str, Any]:
    names = "task", "steps", "holdout_fraction", "uda_holdout_fraction", "folds", "threshold", "top"
    return {name: run.args.get(name) for name in names} | {
        "forward": bool(run.args.get("forward")),
        "sources": _listed([run.environments[env] for env in run.sources])
        if run.args.get("folds") == 1
        else None,
        "weight": run.header.get("weight"),
        "unit": run.header.get("unit"),
        "protocol": run.header.get("protocol", 1),
        "data": run.header.get("fingerprint", "")[:8],
    }


def _overrides(run: Run) -> dict[str, Any]:
    """A file is known by its name, as in a pack."""
    return names_only(run.overrides)


def _paths(run: Run) -> str:
    """What tells two files of one name apart."""
    own = digest(run.args["hparams"]) if _overrides(run) != run.overrides else ""
    return run.header.get("overrides_digest", own)


def _shared_overrides(runs: Sequence[Run]) -> dict[str, Any]:
    """Those that every run has, if its algorithm has the hyperparameter at all."""
    overrides = [_overrides(run) for run in runs]
    given = {name: value for own in overrides for name, value in own.items()}
    return {
        name: value
        for name, value in sorted(given.items())
        if all(
            name in own and own[name] == value
            for run, own in zip(runs, overrides, strict=True)
            if name in run.header["hparams"]
        )
    }


def _rows(sweep: Sweep, runs: Sequence[Run], shared: dict[str, Any]) -> dict[str, list[Run]]:
    rows: dict[str, list[Run]] = {}
    by_algorithm = group_by(runs, lambda run: run.algorithm)
    launched = ["ERM", *sweep.plan.versions, *sorted(by_algorithm)]
    for algorithm in sorted(by_algorithm, key=launched.index):
        own = by_algorithm[algorithm]
        variants = group_by(
            own,
            lambda run: (
                run.header.get("algorithm_version"),
                json.dumps(_overrides(run), sort_keys=True) if run.overrides else "",
                _paths(run),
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
            if overrides := {
                name: value for name, value in _overrides(group[0]).items() if name not in shared
            }:
                label += f" [{_assignments(overrides)}]"
            label += extra
            if label in rows and _paths(rows[label][0]) != _paths(group[0]):
                label += f" [paths={_paths(group[0])[:6]}]"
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
    if not differing:
        return [""] * len(settings)
    return [f" [{_assignments({name: setting[name] for name in differing})}]" for setting in settings]


def _listed(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else listed([*map(str, names)], MOST_NAMED)


def _assignments(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()
    )
