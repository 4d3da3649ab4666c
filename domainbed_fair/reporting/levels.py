"""What FEDORAPlus's jobs said of a new domain, and what any other level would have given."""

from typing import Any

import numpy as np

from domainbed_fair.correction import frontier
from domainbed_fair.metrics import mean_where_defined
from domainbed_fair.model_selection import Selected
from domainbed_fair.reporting.results import Results

LEVELS = np.arange(100) / 100


def with_outlook(results: Results, label: str) -> list[Selected]:
    return [choice for choice in results.selected(label) if "outlook" in choice.run.header]


def at_levels(choice: Selected, metric: str, levels: np.ndarray = LEVELS) -> np.ndarray:
    """The test figure that the choice's job has at each level."""
    recorded = choice.run.header["frontier"]
    values = np.array(recorded.get(f"env{choice.env}", {}).get(metric, [None] * len(recorded["held"])), float)
    return values[[frontier.index_for(recorded["held"], level) for level in levels]]


def curve(results: Results, label: str, metric: str) -> np.ndarray:
    """By level, the mean over held-out domains and trials."""
    by_choice = [at_levels(choice, metric) for choice in with_outlook(results, label)]
    return mean_where_defined(np.array(by_choice)) if by_choice else np.zeros(0)


def has_dial(results: Results, label: str, metric: str) -> bool:
    """Whether the row's level moves anything, and is of the notion that the metric measures."""
    choices = with_outlook(results, label)
    if not choices or choices[0].run.header["outlook"]["metric"] != metric.replace("_diff", "_ratio"):
        return False
    return np.ptp(np.nan_to_num(curve(results, label, metric))) > 0


def at_level(results: Results, label: str, metric: str, level: float) -> float:
    """The mean over held-out domains and trials."""
    values = [at_levels(choice, metric, np.array([level]))[0] for choice in with_outlook(results, label)]
    return float(mean_where_defined(np.array(values)))


def median_outlook(outlooks: list[dict[str, Any]]) -> dict[str, Any]:
    typical = outlooks[0] | {
        "reach": np.median([outlook["reach"] for outlook in outlooks]),
        "domains": int(np.median([outlook["domains"] for outlook in outlooks])),
    }
    for name in "accuracy", "ratio":
        ranges = [outlook[name] for outlook in outlooks if outlook[name]]
        typical[name] = np.median(ranges, 0).tolist() if ranges else []
    return typical


def sentences(results: Results, preferred: str | None = None) -> list[str]:
    """From the median of a row's outlooks: of the preferred row if it has any, and otherwise of each."""
    lines = []
    for label in [preferred] if preferred and with_outlook(results, preferred) else results.cells:
        outlooks = list({c.run.id: c.run.header["outlook"] for c in with_outlook(results, label)}.values())
        if not (outlooks := [outlook for outlook in outlooks if not outlook["calibration"]]):
            continue
        short = [outlook for outlook in outlooks if not outlook["within_reach"]]
        typical = median_outlook(short or outlooks)
        some = f", in {len(short)} of its {len(outlooks)} jobs" if 0 < len(short) < len(outlooks) else ""
        lines.append(f"What {label} said before it was tested{some}: {' '.join(frontier.sentences(typical))}")
    return lines
