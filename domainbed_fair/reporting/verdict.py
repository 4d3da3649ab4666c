"""An experiment's results in a few plain sentences."""

import math

from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, TRUE_LABELS, WORST, Results, metric_named
from domainbed_fair.reporting.tables import formatted, title_of


def summary(results: Results, fairness: str, baseline: str | None) -> list[str]:
    def mean(label: str, metric: str, column: str = AVERAGE) -> float:
        return results.estimate(label, column, metric).mean

    def figures(label: str) -> str:
        accuracy = f"{formatted(mean(label, 'acc'), 'acc')}% accuracy"
        if not results.has_counts:
            return accuracy
        average, worst = (formatted(mean(label, fairness, column), fairness) for column in (AVERAGE, WORST))
        return f"{accuracy}, {title_of(fairness)} {average}" + f" ({worst} in its worst domain)" * (
            len(results.envs) > 1
        )

    rows = [label for label in results.cells if not math.isnan(mean(label, "acc"))]
    names = ", ".join(results.experiment.environments[env] for env in results.envs)
    sentences = [f"Each model was tested on a domain whose labels it never saw ({names})."]
    if not rows:
        return [*sentences, "No algorithm has finished on all of them yet."]
    accurate = max(rows, key=lambda label: mean(label, "acc"))
    sentences.append(f"The most accurate is {accurate}: {figures(accurate)}.")
    if not results.has_counts:
        return sentences

    floor, sign = mean(MAJORITY, "acc"), 1 if metric_named(fairness).higher_is_better else -1
    useful = [label for label in rows if mean(label, "acc") > floor and not math.isnan(mean(label, fairness))]
    fairest = max(useful, key=lambda label: sign * mean(label, fairness), default=None)
    if fairest:
        sentences.append(
            f"Of those that beat a constant guess, the fairest is {fairest}: {figures(fairest)}."
        )
    sentences.append(
        f"Always guessing the commonest class scores {formatted(floor, 'acc')}%"
        + (". " if useful else ", and no algorithm does better. ")
        + f"The labels themselves have {title_of(fairness)} "
        + f"{formatted(mean(TRUE_LABELS, fairness), fairness)} "
        + f"({metric_named(fairness).meaning})."
    )
    if fairest and baseline and fairest != baseline:
        comparison = Comparison(results, baseline)
        on_fairness, on_accuracy = (comparison.difference(fairest, metric) for metric in (fairness, "acc"))
        sentences.append(
            f"Against {baseline}, {fairest} changes {title_of(fairness)} by "
            f"{formatted(on_fairness.mean, fairness, '+')} ({on_fairness.verdict}) and accuracy by "
            f"{formatted(on_accuracy.mean, 'acc', '+')} points ({on_accuracy.verdict})."
        )
    return sentences
