"""What a reader must know about a figure, and whether it may be called the best."""

import math
from collections.abc import Sequence

import numpy as np

from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.model_selection import CLEARLY, Selected, blind_guess
from domainbed_fair.reporting.results import Results

SHAKY, CONSTANT, NO_GAIN, BALANCED, UNMEASURED, POOLED, PARTIAL, OUT_OF_REACH = "*!=~?+<^"
ANCHORED, RESTYLED = "@&"
MARKS = {
    SHAKY: f"a group has fewer than {LEAST_ROWS} predicted positives, so the fairness figure is shaky",
    CONSTANT: "a selected model gives nearly everyone the same answer",
    NO_GAIN: "it does not clearly beat a blind guess on the test rows",
    BALANCED: "no candidate clearly beat a blind guess, so balanced accuracy selected",
    UNMEASURED: "the fairness metric is undefined on the validation rows, so accuracy selected",
    POOLED: "no validation domain had enough rows alone, so their pooled rows selected",
    PARTIAL: "a figure rests on fewer trials or domains than others in its column",
    OUT_OF_REACH: "the model said beforehand that its fairness level is out of reach",
    ANCHORED: "T has anchors that FEDORA's paper lacks; t_anchor 0 removes them",
    RESTYLED: "hue_turn or style_reach changed T's samples, which FEDORA's paper does not do",
}
FEW_EXCEPTIONS = 0.1  # of the rows whose label is not the model's usual answer


class Marks:
    """An average, and the worst, carry the marks of all their cells. Only NO_GAIN is judged afresh."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._of_cell: dict[tuple[str, int], set[str]] = {}
        self._gains: dict[tuple[str, int], np.ndarray] = {}
        for label, row in results.cells.items():
            for env, cell in row.items():
                self._of_cell[label, env] = {mark for choice in cell.values() for mark in _marks_of(choice)}
                if gains := [gain for choice in cell.values() if (gain := _gain(choice))]:
                    self._gains[label, env] = np.mean(gains, 0)

    def of(self, label: str, column: int | str, shown: Sequence[str]) -> str:
        if label not in self.results.cells:
            return ""
        envs = self._envs(label, column)
        found = {mark for env in envs for mark in self._of_cell[label, env]}
        if not any(metric in FAIRNESS_METRICS for metric in shown):
            found.discard(SHAKY)
        if not self._beats_blind_guess(label, envs):
            found.add(NO_GAIN)
        for metric in shown:
            figure = self.results.estimate(label, column, metric)
            if not math.isnan(figure.mean) and (
                figure.trials < self.results.trials or self._lacks_a_domain(label, envs, metric)
            ):
                found.add(PARTIAL)
        return "".join(mark for mark in MARKS if mark in found)

    def objection(self, label: str, column: int | str, metric: str) -> str | None:
        """The mark that keeps the figure from being the best or second best, if any does."""
        envs = self._envs(label, column)
        constant = [env for env in envs if CONSTANT in self._of_cell[label, env]]
        # A domain on which every algorithm gives one answer does not tell them apart.
        if constant and (constant == envs or not all(map(self._all_are_constant, constant))):
            return CONSTANT
        if not self._beats_blind_guess(label, envs):
            return NO_GAIN
        return PARTIAL if self._lacks_a_domain(label, envs, metric) else None

    def _envs(self, label: str, column: int | str) -> list[int]:
        """A domain that is too small to measure passes on no marks."""
        if isinstance(column, int):
            return [column]
        return self.results.domains(label, "acc")

    def _all_are_constant(self, env: int) -> bool:
        rows = self.results.cells.items()
        return all(CONSTANT in self._of_cell[label, env] for label, row in rows if row[env])

    def _beats_blind_guess(self, label: str, envs: Sequence[int]) -> bool:
        gains = [self._gains[label, env] for env in envs if (label, env) in self._gains]
        if not gains:  # there is nothing to judge by, as in DomainBed's records
            return True
        gain, variance = sum(gains, np.zeros(2))
        return bool(gain > CLEARLY * math.sqrt(variance))

    def _lacks_a_domain(self, label: str, envs: Sequence[int], metric: str) -> bool:
        lacking = set(envs).difference(self.results.domains(label, metric))
        return bool(lacking and lacking.intersection(self.results.measured_domains(metric)))


def _marks_of(choice: Selected) -> list[str]:
    hparams = choice.run.header.get("hparams", {})
    has_pixels = "data_augmentation" in hparams
    applies = {
        CONSTANT: choice.constant,
        BALANCED: choice.by_balanced_accuracy,
        UNMEASURED: choice.unmeasured,
        POOLED: choice.pooled,
        OUT_OF_REACH: not choice.run.header.get("outlook", {}).get("within_reach", True),
        ANCHORED: hparams.get("t_anchor"),
        RESTYLED: hparams.get("style_reach") or (has_pixels and hparams.get("hue_turn")),
    }
    if (counts := choice.test_counts) is not None:
        predicted = counts.sum(1)
        compared = predicted[predicted.sum(1) >= LEAST_ROWS]
        positives = compared[:, 1] if predicted.shape[1] == 2 else compared
        applies[SHAKY] = len(compared) > 1 and positives.min() < LEAST_ROWS
        usual, rows = predicted.sum(0).argmax(), counts.sum()
        exceptions, due = rows - predicted[:, usual].sum(), rows - counts[:, usual].sum()
        if not choice.run.rule.top:  # a quota may be as small as its user likes
            applies[CONSTANT] |= due >= LEAST_ROWS and exceptions < FEW_EXCEPTIONS * due
    return [mark for mark in applies if applies[mark]]


def _gain(choice: Selected) -> tuple[float, float] | None:
    """Test accuracy less a blind guess's, and its variance. Both answered the same rows."""
    counts, totals, sizes = choice.test_counts, choice.test_totals, choice.test_sizes
    if counts is None or totals is None or sizes is None or counts.sum() < LEAST_ROWS:
        return None
    gains, shares = choice.run.rule.gains(blind_guess(choice.run)), totals.sum(0) / totals.sum()
    return (shares * gains).sum(), (shares * gains**2).sum() / sizes.sum()
