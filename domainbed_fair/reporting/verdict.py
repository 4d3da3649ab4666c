"""An experiment's results in a few plain sentences."""

import collections
import math

from domainbed_fair.reporting import levels, notes
from domainbed_fair.reporting.comparison import Comparison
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
from domainbed_fair.reporting.tables import formatted, with_error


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

    sentences = [
        f"Each model was tested on a domain whose labels it never saw ({results.names(results.envs)})."
    ]
    sentences += notes.on_the_data(results, shown)
    rows = [label for label in results.cells if not math.isnan(mean(label, "acc"))]
    if not rows:
        return [*sentences, "No algorithm has a figure for the average over them yet."]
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
    sentences += levels.sentences(results)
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
