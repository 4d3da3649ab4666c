"""Accuracy against DP on each dataset: every algorithm, and FEDORAPlus at every level."""

import math
from pathlib import Path
from typing import Any

import matplotlib

from domainbed_fair.lib.job_args import FAIRNESS_LEVEL
from domainbed_fair.reporting import levels, plotting
from domainbed_fair.reporting.results import Results
from sweep_scripts.tables.findings import OURS, titled
from sweep_scripts.tables.packs import ON_IMAGES, ON_TABLES, experiment, mean

NAMED = {
    "ERM": ("s", "black"),
    "GradientBoosting": ("D", "black"),
    "Reweighing": ("P", plotting.PINK),
    "Fairlearn": ("^", plotting.GREEN),
    "FEDORA": ("v", plotting.ORANGE),
    OURS: ("*", plotting.BLUE),
}


def draw(path: Path) -> None:
    folders = ON_TABLES | ON_IMAGES
    with matplotlib.rc_context(plotting.STYLE):
        figure, panels = plotting.make_panels(len(folders), min(math.ceil(len(folders) / 2), 3), (3.8, 2.5))
        for panel, (name, folder) in zip(panels, folders.items(), strict=True):
            draw_panel(panel, experiment(folder))
            panel.set_title(titled(name))
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
        )
        figure.supxlabel("DP on held-out domains (1 is fair)")
        figure.supylabel("Held-out accuracy")
        figure.savefig(path, dpi=110)


def draw_panel(panel: Any, results: Results) -> None:
    def points(labels: list[str]) -> tuple[list[float], list[float]]:
        return [mean(results, row, "dp") for row in labels], [
            100 * mean(results, row, "acc") for row in labels
        ]

    others = [label for label in results.cells if label not in NAMED]
    panel.scatter(*points(others), s=14, color="#aaaaaa", label="Other algorithms")
    for label, (marker, colour) in NAMED.items():
        if label in results.cells:
            size = 130 if label == OURS else 40
            panel.scatter(*points([label]), s=size, marker=marker, color=colour, label=label, zorder=3)
    curve = levels.curve(results, OURS, "dp"), 100 * levels.curve(results, OURS, "acc")
    panel.plot(*curve, color=plotting.BLUE, label=f"{OURS} at every level")
    panel.locator_params(axis="x", nbins=5)
    panel.axvline(FAIRNESS_LEVEL, color=plotting.GREY, linestyle=":", label=f"DP {FAIRNESS_LEVEL:g}")
