"""FactorTable: made-up rows that meet FEDORA's assumptions exactly, so that the true T is known.

A row is x = G(c, a, s), and G can be inverted. The label depends on the semantic factor c alone, the group is
the sign of the sensitive factor a, and the style s is drawn by the domain alone. The label and the group
depend on each other, to a degree that differs between domains.
"""

from typing import NamedTuple

import numpy as np

from domainbed_fair.data.samples import Column, Samples
from domainbed_fair.lib.errors import UserError

DOMAINS = ("A", "B", "C", "target")
ROWS = 4000  # of each domain
SOURCE_STYLES, STYLE_SPREAD = (-0.3, 0.0, 0.3), 0.15
SOURCE_DEPENDENCES = (0.4, 0.5, 0.6)  # P(y = 1 | z = 1) − P(y = 1 | z = 0)
SEPARATION = 1.0  # of each class from 0 in c, in standard deviations
SEMANTIC_SIZE = 4
NAMES = tuple(f"x{index}" for index in range(SEMANTIC_SIZE + 2))
_MIXING = np.linalg.qr(np.vander(np.linspace(-1, 1, len(NAMES))))[0]  # so that no column is one factor


class Factors(NamedTuple):
    semantic: np.ndarray  # rows × SEMANTIC_SIZE; the first tells the label
    sensitive: np.ndarray
    style: np.ndarray


def rendered(factors: Factors) -> np.ndarray:
    """G. The style is an angle, by which it turns the semantic factor."""
    return np.c_[_turned(factors.semantic, factors.style), factors.sensitive, factors.style] @ _MIXING.T


def factors_of(x: np.ndarray) -> Factors:
    unmixed = x @ _MIXING
    return Factors(_turned(unmixed[:, :-2], -unmixed[:, -1]), unmixed[:, -2], unmixed[:, -1])


def make_factor_table(covariate_shift: float, dependence_shift: float) -> Samples:
    """The target's style lies so many radians from the sources' mean, and its dependence so far below."""
    if dependence_shift > 1 + np.mean(SOURCE_DEPENDENCES):
        raise UserError(f"dependence_shift can be at most {1 + np.mean(SOURCE_DEPENDENCES):g}")
    rng = np.random.RandomState(0)  # NumPy promises never to change this stream
    domain = np.arange(len(DOMAINS)).repeat(ROWS)
    dependence = np.array([*SOURCE_DEPENDENCES, np.mean(SOURCE_DEPENDENCES) - dependence_shift])[domain]
    y = rng.randint(2, size=len(domain))
    z = np.where(rng.rand(len(y)) < (1 + dependence) / 2, y, 1 - y)
    semantic = rng.randn(len(y), SEMANTIC_SIZE)
    semantic[:, 0] += SEPARATION * (2 * y - 1)
    sensitive = np.abs(rng.randn(len(y))) * (2 * z - 1)
    style = np.array([*SOURCE_STYLES, covariate_shift])[domain] + STYLE_SPREAD * rng.randn(len(y))
    x = rendered(Factors(semantic, sensitive, style)).round(4).astype(np.float32)
    return Samples(x, y, z, domain, ("0", "1"), ("0", "1"), DOMAINS, tuple(map(Column, NAMES)))


def _turned(semantic: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Each coordinate of the first half turns together with its partner in the second."""
    (first, second), cos, sin = np.split(semantic, 2, 1), np.cos(angles)[:, None], np.sin(angles)[:, None]
    return np.c_[cos * first - sin * second, sin * first + cos * second]
