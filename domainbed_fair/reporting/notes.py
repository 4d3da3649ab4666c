"""The notes beneath a table: what was measured, what was too small, and what is missing."""

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from domainbed_fair.lib.files import without_folders
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.model_selection import Selected
from domainbed_fair.records.runs import IN, OUT, least_in_cell
from domainbed_fair.reporting.results import Results, title_of

ERROR_RATES = ("eopp_diff", "eopp_ratio", "eo_diff", "eo_ratio", "v_acc", "worst_group_acc")


def on_the_data(results: Results, shown: Sequence[str]) -> list[str]:
    """What the figures are of, and what they leave out."""
    experiment = results.experiment
    return [
        *experiment.roles,
        *experiment.caveats,
        *_too_small(results, shown),
        *_averaged_over(results, shown),
    ]


def on_the_rows(results: Results) -> list[str]:
    experiment, notes = results.experiment, []
    lacking = collections.defaultdict(list)  # one note for all that lack the same domains for one reason
    for label, by_env in results.cells.items():
        if empty := [env for env, cell in by_env.items() if not cell]:
            lacking[f"{results.names(empty)}: {why_empty(results, label)}"].append(label)
    for what, labels in lacking.items():
        notes.append(f"- {', '.join(labels)} {'has' if len(labels) == 1 else 'have'} no result for {what}.")
    for label in results.cells:
        choices = results.selected(label)
        if failed := [choice for choice in choices if choice.run.header.get("first_stage_failed")]:
            notes.append(f"{label}: T missed a quality check in {len(failed)} of {len(choices)} runs.")
    weak = {label: [*map(_has_weak_teacher, results.selected(label))] for label in results.cells}
    if doubtful := [
        f"{label} ({sum(runs)} of {len(runs)} runs)" for label, runs in weak.items() if any(runs)
    ]:
        notes.append(
            f"{', '.join(doubtful)}: self-training began with a teacher that was wrong on a third or "
            "more of some group's rows of one label, so it may have spread those errors."
        )
    for skip in experiment.sweep.plan.skipped:
        if skip["dataset"] == experiment.example.dataset and skip["algorithm"] not in results.cells:
            notes.append(f"{skip['algorithm']} was skipped: it {without_folders(skip['reason'])}.")
    return notes


def _has_weak_teacher(choice: Selected) -> bool:
    """At the last checkpoint before self-training. FCR's Theorem 1 needs every cell's error below a third."""
    series = choice.run.series
    last = max(bisect.bisect(series["step"], choice.run.last_warm_up_step) - 1, 0)
    return any(values[last] >= 1 / 3 for name, values in series.items() if name.startswith("teacher_error_"))


def why_empty(results: Results, label: str | None) -> str:
    experiment = results.experiment
    algorithm = experiment.rows[label][0].algorithm if label else None
    if results.rule != "leave_one_out" or not results.envs:
        return "no job that tests that domain has finished; `sweep launch` runs it"
    if len(experiment.environments) < 3:
        return "this rule needs three domains"
    if experiment.example.args.get("forward"):
        return "under --forward this rule needs the jobs of the earlier domains, and the first has none"
    if experiment.example.args.get("folds") in (1, 2):
        return "this rule needs three folds"
    for skip in experiment.sweep.plan.skipped:
        if (skip["dataset"], skip["algorithm"]) == (experiment.example.dataset, algorithm):
            return f"it {without_folders(skip['reason'])}"
    return "this rule needs the paired runs; `sweep launch` without --single_test_envs adds them"


def _too_small(results: Results, shown: Sequence[str]) -> list[str]:
    header = results.experiment.example.header
    by_cell = least_in_cell(header) and any(metric.endswith(ERROR_RATES) for metric in shown)
    places: dict[str, dict[str, set[int]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for run in {run.id: run for run in results.examples.values()}.values():
        if run.counts is None:
            continue
        splits = [("test", env, IN) for env in run.tested]
        if results.rule != "leave_one_out":
            validating = run.tested if results.rule == "oracle" else run.sources
            splits += [("validation", other, OUT) for other in validating]
        labelled = run.counts[0].sum(-1)
        for use, other, part in splits:
            for what in _small_parts(labelled[other, part], header, bool(by_cell) and use == "test"):
                places[what][use].add(other)
    return [
        f"Too small to measure (under {LEAST_ROWS} rows): {what}"
        + " and ".join(f"the {use} rows of {results.names(sorted(envs))}" for use, envs in uses.items())
        + "."
        for what, uses in places.items()
    ]


def _small_parts(labelled: np.ndarray, header: dict, by_cell: bool) -> list[str]:
    """For one split's rows by group × label."""
    sizes = labelled.sum(1).tolist()
    if sum(sizes) < LEAST_ROWS:
        return [""]
    parts = []
    for group, size, cells in zip(header.get("groups", []), sizes, labelled, strict=False):
        if 0 < size < LEAST_ROWS:
            parts.append(f"group {group!r} in ")
        elif size and by_cell:
            few = (header["classes"][label] for label in np.flatnonzero(cells < LEAST_ROWS))
            parts += [f"the error rate of group {group!r} on label {label!r} in " for label in few]
    return parts


def _averaged_over(results: Results, shown: Sequence[str]) -> list[str]:
    titles = collections.defaultdict(list)
    finished = {env for row in results.cells.values() for env, cell in row.items() if cell}
    for metric in shown:
        if (envs := results.measured_domains(metric)) and (undefined := finished.difference(envs)):
            titles[results.names(envs), results.names(sorted(undefined))].append(title_of(metric))
    return [
        f"{', '.join(metrics)}: undefined in {undefined}, so the average and the worst are over {defined}."
        for (defined, undefined), metrics in titles.items()
    ]
