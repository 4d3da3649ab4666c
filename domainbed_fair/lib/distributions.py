"""What a hyperparameter is by default, and how a random search draws it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from domainbed_fair.lib.hashing import seed_from

Kind = Literal["table", "small_image", "image"]


@dataclass(frozen=True, kw_only=True)
class Distribution:
    default: Any

    def sample(self, rng: random.Random) -> Any:
        return self.default

    def draw(self, seed: int, name: str) -> Any:
        """Each draw is seeded by its name too, so that none disturbs another."""
        return self.sample(random.Random(seed_from(seed, name)))


@dataclass(frozen=True)
class Option(Distribution):
    """A setting with a few valid values, which a search leaves at its default."""

    values: Sequence[Any]


@dataclass(frozen=True)
class Choice(Distribution):
    """A search takes any of the values, with equal chances."""

    values: Sequence[Any]

    def sample(self, rng: random.Random) -> Any:
        return self.values[int(rng.random() * len(self.values))]


@dataclass(frozen=True)
class Uniform(Distribution):
    """A search draws evenly from the range."""

    low: float
    high: float

    def sample(self, rng: random.Random) -> float:
        return rng.uniform(self.low, self.high)


@dataclass(frozen=True)
class LogUniform(Distribution):
    """A search draws the logarithm evenly from the range."""

    low: float
    high: float
    integer: bool = field(default=False, kw_only=True)

    def sample(self, rng: random.Random) -> float:
        # Rounded, because the last digits of exp and log differ between machines and name the job.
        value = float(f"{math.exp(rng.uniform(math.log(self.low), math.log(self.high))):.8g}")
        return int(value) if self.integer else value


@dataclass(frozen=True, kw_only=True)
class ByKind:
    """A different value or distribution for each kind of input."""

    table: Any
    small_image: Any
    image: Any


def as_distribution(declared: Any, kind: Kind) -> Distribution:
    """A plain value stands for a hyperparameter that is not searched."""
    if isinstance(declared, ByKind):
        declared = getattr(declared, kind)
    return declared if isinstance(declared, Distribution) else Distribution(default=declared)


def declared_hparams(cls: type) -> dict[str, Any]:
    """The class's HPARAMS, merged over its parents'."""
    parents = reversed(cls.__mro__)
    return {name: value for parent in parents for name, value in vars(parent).get("HPARAMS", {}).items()}
