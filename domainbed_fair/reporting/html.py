"""The report: one page that needs no network, with its figures also saved as PDF and PNG."""

import base64
import csv
import io
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np

from domainbed_fair.lib.files import write_atomically
from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.records.finding import Sweep
from domainbed_fair.reporting import document, figures, plotting, tables, verdict
from domainbed_fair.reporting.results import Results
from domainbed_fair.reporting.tables import Cell, Grid


def write_report(
    path: Path, collected: Sequence[tuple[Sweep, list[Results]]], metrics: Sequence[str], baseline: str | None
) -> Path:
    """Write the page, and return the folder of its figures."""
    folder = path.with_name(f"{path.stem}_figures")
    sections: list[dict[str, Any]] = []
    for _, all_results in collected:
        for main in (
            results for results in all_results if results.rule == "training_domain" and not results.is_empty
        ):
            others = [r for r in all_results if r.experiment is main.experiment and r is not main]
            name = re.sub(r"\W+", "-", f"{len(sections) + 1} {main.experiment.name}").strip("-")[:80]
            sections.append(
                _section(main, others, metrics or main.default_metrics(), baseline, folder / name)
            )
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    unfinished = [(sweep.name, document.unfinished(sweep)) for sweep, _ in collected if sweep.left_out]
    write_atomically(
        path, environment.get_template("report.html").render(sections=sections, unfinished=unfinished)
    )
    return folder


def _section(
    main: Results, others: list[Results], shown: Sequence[str], baseline: str | None, stem: Path
) -> dict[str, Any]:
    fairness = next((metric for metric in shown if metric in FAIRNESS_METRICS), "dp")
    baseline = tables.baseline_of(main, baseline)
    with (
        matplotlib.rc_context(plotting.STYLE),
        warnings.catch_warnings(action="ignore"),
    ):  # glyphs that a font lacks
        plots = [
            {"caption": plot.caption, "png": _saved(plot, stem)} for plot in figures.plots(main, fairness)
        ]
    return {
        "title": main.experiment.name,
        "sweep": main.experiment.sweep.name,
        "summary": verdict.summary(main, fairness, baseline),
        "table": tables.results_grid(main, shown),
        "comparison": baseline and tables.comparison_grid(main, shown, baseline),
        "legend": tables.legend(shown, main.has_counts),
        "plots": plots,
        "details": [
            ("Other selection rules", [tables.results_grid(results, shown) for results in others]),
            ("Rates and counts by group", [_groups(main, env) for env in main.envs if main.has_counts]),
            ("Selected hyperparameters", [_hyperparameters(main)]),
        ],
        "samples": _samples(main),
    }


def _saved(plot: figures.Plot, stem: Path) -> str:
    """Save both files, and return the PNG as base64."""
    for suffix in "pdf", "png":
        content = io.BytesIO()
        plot.figure.savefig(content, format=suffix, dpi=130)
        write_atomically(stem.with_name(f"{stem.name}-{plot.name}.{suffix}"), content.getvalue())
    return base64.b64encode(content.getvalue()).decode()


def _groups(results: Results, env: int) -> Grid:
    header, labels = results.experiment.example.header, results.label_counts[results.envs.index(env)]
    binary = labels.shape[1] == 2
    grid = Grid(f"Held out: {results.experiment.environments[env]}", ["", *header["groups"]])
    grid.notes = [
        f"Positive means {header['classes'][1]!r}. " * binary + "Rates are in percent, over all trials."
    ]
    grid.rows.append([Cell.of("test rows"), *(Cell.of(f"{count:,}") for count in labels.sum(1))])
    if binary:
        grid.rows.append(
            [Cell.of("labelled positive"), *(Cell.of(_percent(row[1], row.sum())) for row in labels)]
        )
    for label, row in results.cells.items():
        if not row[env]:
            continue
        cells = []
        for counts in np.sum([choice.test_counts for choice in row[env].values()], 0):  # type: ignore[arg-type]
            text = f"accuracy {_percent(counts.trace(), counts.sum())}"
            if binary:
                text = (
                    f"predicted positive {_percent(counts[:, 1].sum(), counts.sum())}, "
                    f"TPR {_percent(counts[1, 1], counts[1].sum())}, "
                    f"FPR {_percent(counts[0, 1], counts[0].sum())}, {text}"
                )
            cells.append(Cell.of(text))
        grid.rows.append([Cell.of(label), *cells])
    return grid


def _hyperparameters(results: Results) -> Grid:
    grid = Grid(
        "The draw and step that each cell rests on",
        ["Algorithm", "held out", "trial", "draw", "step", "hyperparameters"],
    )
    grid.notes = ["Draw 0 is the defaults. Where draws differ, only the values that were searched are shown."]
    for label, runs in results.experiment.rows.items():
        first = runs[0].header["hparams"]
        searched = [
            name for name in first if any(run.header["hparams"].get(name) != first[name] for run in runs)
        ]
        for index, choice in enumerate(results.selected(label)):
            hparams, args = choice.run.header["hparams"], choice.run.args
            values = ", ".join(
                f"{n}={hparams[n]:.3g}" if isinstance(hparams[n], float) else f"{n}={hparams[n]}"
                for n in searched or first
            )
            place = (
                results.experiment.environments[choice.env],
                args["trial_seed"],
                args["hparams_seed"],
                choice.step,
            )
            grid.rows.append(
                [
                    Cell.of(str(entry))
                    for entry in (label, *place, values if searched or not index else "the same")
                ]
            )
    return grid


def _samples(results: Results) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    runs = sorted(
        (run for runs in results.experiment.rows.values() for run in runs), key=lambda run: run.algorithm
    )
    for run in (run for run in runs if run.args["hparams_seed"] == run.args["trial_seed"] == 0):
        env = run.args["test_envs"][0]
        if env not in found and (files := run.samples()):
            title = f"{run.algorithm}, with {run.environments[env]} held out"
            if "samples.png" in files:
                found[env] = {"title": title, "png": base64.b64encode(files["samples.png"]).decode()}
            elif "samples.csv" in files:
                header, *rows = csv.reader(io.StringIO(files["samples.csv"].decode()))
                found[env] = {
                    "grid": Grid(title, header, [[Cell.of(entry) for entry in row] for row in rows[:12]])
                }
    return [found[env] for env in sorted(found)]


def _percent(part: float, whole: float) -> str:
    return tables.formatted(part / whole if whole else math.nan, "acc")
