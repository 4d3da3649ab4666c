"""Which algorithm to take, and how sure that is."""

import math
from functools import cached_property

import numpy as np

from domainbed_fair.correction.frontier import DOMAINS_THAT_HOLD
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.metrics import mean_where_defined
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.marks import Marks
from domainbed_fair.reporting.pages import Span
from domainbed_fair.reporting.results import AVERAGE, Results, metric_named, title_of
from domainbed_fair.reporting.tables import formatted, with_error

DEVIATIONS_95 = 1.96


class Advice:
    """It goes by DP and the level, unless the criterion imposes another metric."""

    def __init__(self, results: Results) -> None:
        self.results, self.marks = results, Marks(results)
        self.metric = results.criterion.fairness_metric or "dp"

    @cached_property
    def ranking(self) -> list[str]:
        """The best first: those that meet the level, by accuracy, and then the others, by fairness."""

        def merit(label: str) -> tuple[float, ...]:
            accuracy = self._mean(label, "acc")
            if label not in self._fairness:
                return 0, accuracy
            return (2 + self._holds(label), accuracy) if self._meets(label) else (1, self._fairness[label])

        return sorted(self._useful, key=merit, reverse=True)

    @cached_property
    def _useful(self) -> list[str]:
        rows = [label for label in self.results.cells if not math.isnan(self._mean(label, "acc"))]
        return [label for label in rows if not self.marks.objection(label, AVERAGE, "acc")]

    @cached_property
    def _fairness(self) -> dict[str, float]:
        """Higher is fairer. Only of the rows whose figure counts."""
        sign = 1 if metric_named(self.metric).higher_is_better else -1
        return {
            label: sign * mean
            for label in self._useful
            if not math.isnan(mean := self._mean(label, self.metric))
            and not self.marks.objection(label, AVERAGE, self.metric)
        }

    @property
    def best(self) -> str | None:
        return self.ranking[0] if self.ranking else None

    def spans(self, label: str) -> list[Span]:
        """DP in each held-out domain, over all trials. Trials share most rows, so one trial's count."""
        from domainbed_fair.intervals import Sample, verdict_of  # SciPy is slow to import

        spans = []
        for env, cell in self.results.cells[label].items():
            if not (choices := list(cell.values())) or choices[0].test_counts is None:
                continue
            counts, totals, sizes = (
                np.array([getattr(choice, name) for choice in choices])
                for name in ("test_counts", "test_totals", "test_sizes")
            )
            labels = totals.sum(3)
            squares = labels * (labels.sum(2) / np.maximum(sizes, 1))[..., None]
            bounds = Sample(totals, squares, counts.sum((2, 3)) >= LEAST_ROWS).parity()
            low, high = mean_where_defined(np.array(bounds), 1).tolist()
            value = self.results.estimate(label, env, "dp").mean
            if len(choices) > 1:  # the trials' models differ too
                between = (
                    DEVIATIONS_95
                    * np.std([choice.value("dp") for choice in choices], ddof=1)
                    / len(choices) ** 0.5
                )
                low = float(np.fmax(value - np.hypot(value - low, between), 0))
                high = float(np.fmin(value + np.hypot(high - value, between), 1))
            verdict = "unclear" if math.isnan(value) else verdict_of(low, high, self.results.level)
            spans.append(Span(self.results.name(env), value, low, high, verdict))
        return spans

    def sentences(self) -> list[str]:
        results, best, title = self.results, self.best, title_of(self.metric)
        if not any(not math.isnan(self._mean(label, "acc")) for label in results.cells):
            return ["No algorithm has a figure for the average over the held-out domains yet."]
        if not best:
            return [
                "No algorithm can be recommended: each gives nearly everyone the same answer, or "
                "does not clearly beat a blind guess. If positives are rare, launch with --top or "
                "--threshold."
            ]
        if math.isnan(self._mean(best, self.metric)):
            said = [f"{best} is the most accurate. {title} is undefined, so none is known to be fair."]
        elif self.metric != "dp":
            said = [f"Take {best}: it is the most accurate of those whose {title} is the best or near it."]
        elif self._meets(best):
            which = "only one" if sum(map(self._meets, self.ranking)) == 1 else "most accurate"
            what = f"reaches DP {results.level:g} on average"
            if self._holds(best) and not all(
                self._holds(label) for label in self.ranking if self._meets(label)
            ):
                what += ", and is seldom or never clearly below it"
            said = [f"Take {best}: it is the {which} that {what}."]
        else:
            said = [f"No algorithm reaches DP {results.level:g} on average. {best} comes nearest."]
        said.append(
            f"On {results.tested_on}, its accuracy is "
            f"{with_error(results, best, AVERAGE, 'acc')}% and its "
            f"{title} {with_error(results, best, AVERAGE, self.metric)}."
        )
        return [*said, *self._by_domain(best), *self._against_the_next(best)]

    def _by_domain(self, label: str) -> list[str]:
        verdicts = [span.verdict for span in self.spans(label) if span.is_measured]
        if not verdicts or self.metric != "dp":
            return []
        above, below, near = map(verdicts.count, ("pass", "fail", "unclear"))
        return [
            f"Held-out domains clearly above the level: {above}; clearly below it: {below}; "
            f"too near to tell: {near}."
        ]

    def _against_the_next(self, best: str) -> list[str]:
        if len(self.ranking) < 2:
            return []
        second, parts = self.ranking[1], []
        comparison = Comparison(self.results, second, self.marks)
        for metric, unit in ("acc", " points"), (self.metric, ""):
            difference = comparison.difference(best, metric)
            parts.append(
                f"{title_of(metric)} {formatted(difference.mean, metric, '+')}{unit} ({difference.verdict})"
            )
        return [f"Against the next best, {second}: {', '.join(parts)}."]

    def _mean(self, label: str, metric: str) -> float:
        return self.results.estimate(label, AVERAGE, metric).mean

    def _meets(self, label: str) -> bool:
        """Another metric than DP has no level, so the bar is to be as fair as the fairest."""
        if self.metric == "dp":
            return self._mean(label, "dp") >= self.results.level
        fairest = max(self._fairness, key=self._fairness.__getitem__)
        difference = Comparison(self.results, fairest, self.marks).difference(label, self.metric)
        return label == fairest or difference.verdict == "no clear difference"

    def _holds(self, label: str) -> bool:
        verdicts = [span.verdict for span in self.spans(label)] if self.metric == "dp" else []
        return verdicts.count("fail") <= (1 - DOMAINS_THAT_HOLD) * len(verdicts) + 1e-9
