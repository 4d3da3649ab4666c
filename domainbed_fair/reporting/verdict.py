"""An experiment's results in a few plain sentences."""

import collections
import math

from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.job_args import several
from domainbed_fair.reporting import levels, notes
from domainbed_fair.reporting.advice import Advice
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.experiments import MOST_NAMED
from domainbed_fair.reporting.marks import MARKS, Marks
from domainbed_fair.reporting.results import (
    AVERAGE,
    MAJORITY,
    TRUE_LABELS,
    WORST,
    Results,
    metric_named,
    title_of,
)
from domainbed_fair.reporting.tables import DP_IN_WORDS, formatted, level_in_words, setting_of, with_error

LIMITS = [
    "A domain that is unlike all of these may fare otherwise.",
    "The model was picked by these same figures, so they flatter it a little.",
    "Other groups and other ideas of fairness were not judged, and the labels were taken as true.",
]


def first_screen(results: Results, advice: Advice) -> dict[str, list[str]]:
    """For a reader who does not know the code: sentences, by heading."""
    experiment, known = (
        results.experiment,
        results.experiment.example.args | results.experiment.example.header,
    )
    if not results.has_counts:
        return {"What was tested": [f"{experiment.name}: {experiment.setting}."]}
    classes, by = known["classes"], " and ".join(several(known.get("sensitive") or "group"))
    subject = f"{known['label']}: " if known.get("label") else ""
    outcomes = (
        f"{classes[1]!r} (the positive outcome) or {classes[0]!r}" if len(classes) == 2 else listed(classes)
    )
    domains = " and ".join(several(known.get("domain") or "domain"))
    tested = [
        f"Models predict {subject}{outcomes}. Fairness is judged by {by}: {listed(known['groups'])}.",
        f"The data is {experiment.example.dataset}, cut by {domains}. Each model was tested on a part "
        "whose labels it never "
        f"saw ({results.names(results.envs)}), with {results.label_counts.sum():,} test rows in all.",
        f"They read {listed(experiment.inputs, MOST_NAMED)}." if experiment.inputs else "",
        "The parts that a model learned from are its sources.",
    ]
    meaning = f"{DP_IN_WORDS} 1 is parity, and the level asked for is {level_in_words(results.level)}."
    data_notes = notes.on_the_data(results, [advice.metric, "acc"])
    return {
        "What was tested": tested,
        "Which model to take": [*advice.sentences(), meaning],
        "On the next domain": levels.sentences(results, advice.best),
        "About the data": [note for note in data_notes if note not in experiment.roles],
        "Technical setting": [f"{setting_of(results)}."],
        "What this does not show": LIMITS,
    }


def summary(results: Results, fairness: str, baseline: str | None) -> list[str]:
    marks, title = Marks(results), title_of(fairness)
    shown = [fairness, "acc"] if results.has_counts else ["acc"]

    def mean(label: str, metric: str, column: str = AVERAGE) -> float:
        return results.estimate(label, column, metric).mean

    def figures(label: str) -> str:
        text = f"{label}: {with_error(results, label, AVERAGE, 'acc')}% accuracy"
        if results.has_counts:
            text += f", {title} {with_error(results, label, AVERAGE, fairness)}"
            if len(results.domains(label, fairness)) > 1:
                text += f" ({formatted(mean(label, fairness, WORST), fairness)} in its worst domain)"
        if own := marks.of(label, AVERAGE, shown):
            text += f". In at least one of its cells, {'; '.join(MARKS[mark] for mark in own)}"
        return text

    sentences: list[str] = []
    rows = [label for label in results.cells if not math.isnan(mean(label, "acc"))]
    if not rows:
        return []
    objections = collections.defaultdict(list)
    for label in rows:
        objections[marks.objection(label, AVERAGE, "acc")].append(label)
    candidates = objections.pop(None, [])
    if candidates:
        accurate = max(candidates, key=lambda label: mean(label, "acc"))
        sentences.append(f"The most accurate is {figures(accurate)}.")
    else:
        sentences.append("No algorithm can be recommended.")
    if not results.has_counts:
        return sentences

    sign = 1 if metric_named(fairness).higher_is_better else -1
    measured = [
        label
        for label in candidates
        if not math.isnan(mean(label, fairness)) and not marks.objection(label, AVERAGE, fairness)
    ]
    fairest = max(measured, key=lambda label: sign * mean(label, fairness), default=None)
    if fairest:
        sentences.append(f"Of those that clearly beat a blind guess, the fairest is {figures(fairest)}.")
    elif candidates:
        sentences.append(f"None is named the fairest, as {title} is undefined.")
    for mark, labels in objections.items():
        sentences.append(f"Not a candidate, as {MARKS[str(mark)]}: {', '.join(labels)}.")
    sentences.append(
        f"Always guessing the commonest class scores {formatted(mean(MAJORITY, 'acc'), 'acc')}%. The labels "
        f"themselves have {title} {formatted(mean(TRUE_LABELS, fairness), fairness)} "
        f"({metric_named(fairness).meaning})."
    )
    if fairest and baseline and fairest != baseline:
        comparison = Comparison(results, baseline)
        on_fairness, on_accuracy = (comparison.difference(fairest, metric) for metric in shown)
        sentences.append(
            f"Against {baseline}, {fairest} changes {title} by "
            f"{formatted(on_fairness.mean, fairness, '+')} ({on_fairness.verdict}) and accuracy by "
            f"{formatted(on_accuracy.mean, 'acc', '+')} points ({on_accuracy.verdict})."
        )
    return sentences
