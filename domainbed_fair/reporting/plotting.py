"""What the figures share. Series are told apart by number, shape or dashes, never by colour alone."""

import math
from typing import Any

from matplotlib.figure import Figure

from domainbed_fair.reporting.results import metric_named, title_of

BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666"  # Okabe and Ito
LINE_STYLES = [(BLUE, "-"), (ORANGE, "--"), (GREEN, ":"), (PINK, "-.")]
STYLE: Any = {"font.size": 10, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}


def make_panels(
    count: int, across: int, size: tuple[float, float], extra_width: float = 0
) -> tuple[Figure, list[Any]]:
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Figure((size[0] * across + extra_width, size[1] * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def axis_label(metric: str) -> str:
    return f"{title_of(metric)} ({'higher' if metric_named(metric).higher_is_better else 'lower'} is fairer)"
