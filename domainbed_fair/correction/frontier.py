"""A model's corrections, from none to the strongest that is useful, and what is known of each."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from domainbed_fair.correction.notions import RATIOS
from domainbed_fair.metrics import METRICS

DOMAINS_THAT_HOLD = 0.9  # the share of new domains that a level is for
COVERAGE = 0.8  # of a forecast's range
LEAST_DOMAINS = 9  # for such a range: with fewer, even the lowest and the highest cover less


@dataclass
class Correction:
    prices: list[list[float]]  # classes × cells
    held: float  # the highest level that it is expected to hold
    threshold: float | None = None  # that decides a row alone
    accuracy: list[float] = field(default_factory=list)  # on a new domain: low, median, high
    ratio: list[float] = field(default_factory=list)


@dataclass
class Frontier:
    notion: str
    corrections: list[Correction]
    domains: int = 0  # that the forecasts rest on
    calibration: str | None = None  # what was done, if the prices are one new domain's

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        corrections = [Correction(**entry) for entry in stored["corrections"]]
        return cls(stored["notion"], corrections, stored["domains"], stored["calibration"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def index_for(self, level: float) -> int:
        return index_for([correction.held for correction in self.corrections], level)

    def at(self, level: float) -> Correction:
        return self.corrections[self.index_for(level)]

    def outlook(self, level: float) -> dict[str, Any]:
        """What a record and a model file say of the next domain."""
        chosen, reach = self.at(level), max(correction.held for correction in self.corrections)
        return {
            "level": level,
            "metric": RATIOS[self.notion],
            "within_reach": reach >= level,
            "reach": reach,
            "domains": self.domains,
            "accuracy": chosen.accuracy,
            "ratio": chosen.ratio,
            "calibration": self.calibration,
        }


def index_for(held: list[float], level: float) -> int:
    """The weakest correction that holds the level or, if none does, the strongest."""
    return next((index for index, own in enumerate(held) if own >= level), len(held) - 1)


def sentences(outlook: dict[str, Any]) -> list[str]:
    """An outlook in words."""
    if outlook["calibration"]:
        return [outlook["calibration"]]
    title, level, domains = METRICS[outlook["metric"]].title, outlook["level"], outlook["domains"]
    if outlook["within_reach"] and domains >= LEAST_DOMAINS:
        said = [
            f"It is set to hold {title} {level:g} on {DOMAINS_THAT_HOLD:.0%} of domains like its sources."
        ]
    elif outlook["within_reach"]:
        where = "each source when that was left out" if domains > 1 else "its one source"
        said = [f"It held {title} {level:g} on {where}. So few domains promise little for the next."]
    else:
        said = [
            f"The level {level:g} is out of reach: at a useful accuracy, the sources vouch for {title} "
            f"{math.floor(100 * outlook['reach']) / 100:.2f} only. This is the fairest useful model. "
            "The command calibrate can fit it "
            "to one domain."
        ]
    ranges = [
        f"{name} {values[0]:{form}} to {values[2]:{form}}"
        for name, values, form in [("accuracy", outlook["accuracy"], ".1%"), (title, outlook["ratio"], ".2f")]
        if values
    ]
    if domains >= LEAST_DOMAINS:
        assumption = f"for a domain that is exchangeable with the {domains} sources, and as large"
        return [*said, f"Forecast ({COVERAGE:.0%} ranges, {assumption}): {', '.join(ranges)}."]
    return [
        *said,
        f"A forecast needs {LEAST_DOMAINS} sources. The {domains} at hand showed {', '.join(ranges)}.",
    ]
