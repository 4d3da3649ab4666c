"""The report: one page that needs no network, with its figures also saved as PDF and PNG."""

import base64
import csv
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np

from domainbed_fair.lib import outputs
from domainbed_fair.lib.files import names_only, write_atomically
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.metrics import FAIRNESS_METRICS, mean_where_defined
from domainbed_fair.reporting import document, figures, pages, plotting, tables, verdict
from domainbed_fair.reporting.across import across
from domainbed_fair.reporting.advice import Advice
from domainbed_fair.reporting.kit import file_name
from domainbed_fair.reporting.results import Collected, Results
from domainbed_fair.reporting.tables import Cell, Grid

SUFFIXES = {"pdf": "Creator", "png": "Software"}  # and where each names its maker


def figure_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}_figures")


def figure_paths(path: Path, collected: Collected) -> Iterator[Path]:
    """Every file that the report at `path` may write beside itself."""
    for _, _, stem in _experiments(path, collected):
        yield from (_figure_path(stem, name, suffix) for name in figures.NAMES for suffix in SUFFIXES)
    for number, _ in enumerate(across(document.main_results(collected)), 1):
        yield from (
            _figure_path(figure_folder(path) / f"across{number}", figures.RANKS, suffix)
            for suffix in SUFFIXES
        )


def write_report(
    path: Path, collected: Collected, metrics: Sequence[str], baseline: str | None, samples: bool = False
) -> None:
    sections = []
    for main, others, stem in _experiments(path, collected):
        section = _section(main, others, metrics or main.default_metrics(), baseline, stem)
        sections.append(section | {"samples": _samples(main) if samples else []})
    unfinished = [(sweep.name, document.unfinished(sweep)) for sweep, _ in collected if sweep.left_out]
    for _, grid in unfinished:  # why a job failed may quote a row or a path
        grid.notes = ["".join(note.partition(": failed")[:2]) for note in grid.notes]
    compared = [
        (
            found.grid(),
            _pictures(figures.critical_difference(found), figure_folder(path) / f"across{number}")[0],
        )
        for number, found in enumerate(across(document.main_results(collected)), 1)
    ]
    title = "Fairness and accuracy on unseen domains"
    pages.write(path, "report.html", title=title, sections=sections, unfinished=unfinished, across=compared)


def _experiments(path: Path, collected: Collected) -> Iterator[tuple[Results, list[Results], Path]]:
    """Each one's results under the default rule and under the others, and how its figures' names start."""
    found = [results for _, all_results in collected for results in all_results]
    mains = [results for results in document.main_results(collected) if not results.is_empty]
    for number, main in enumerate(mains, 1):
        others = [
            results for results in found if results.experiment is main.experiment and results is not main
        ]
        name = file_name(f"{number} {main.experiment.name}")
        yield main, others, figure_folder(path) / name


def _figure_path(stem: Path, name: str, suffix: str) -> Path:
    return stem.with_name(f"{stem.name}-{name}.{suffix}")


def _section(
    main: Results, others: list[Results], shown: Sequence[str], baseline: str | None, stem: Path
) -> dict[str, Any]:
    fairness = next((metric for metric in shown if metric in FAIRNESS_METRICS), "dp")
    baseline = tables.baseline_of(main, baseline)
    advice, plots = Advice(main), _pictures(figures.plots(main, fairness), stem)
    best = advice.best if main.has_counts else None
    return {
        "title": main.experiment.name,
        "sweep": main.experiment.sweep.name,
        "summary": verdict.first_screen(main, advice),
        "recommended": best,
        "strip": best and pages.Strip(main.level, advice.spans(best)),
        "rates": best and _rates_of(main, best),
        "leaders": verdict.summary(main, fairness, baseline),
        "table": tables.results_grid(main, shown),
        "comparison": baseline and tables.comparison_grid(main, shown, baseline),
        "legend": tables.legend(shown, main.has_counts),
        "plots": plots,
        "details": [
            ("Each held-out domain", [tables.domains_grid(main, shown)] if main.has_many_domains else []),
            ("Other selection rules", [tables.results_grid(results, shown) for results in others]),
            ("Rates and counts by group", [_groups(main, env) for env in main.envs if main.has_counts]),
            ("Selected hyperparameters", [_hyperparameters(main)]),
        ],
    }


def _pictures(plots: Iterable[figures.Plot], stem: Path) -> list[dict[str, str]]:
    # The warnings are of glyphs that a font lacks.
    with matplotlib.rc_context(plotting.STYLE), warnings.catch_warnings(action="ignore"):
        return [{"caption": plot.caption, "png": _saved(plot, stem)} for plot in plots]


def _saved(plot: figures.Plot, stem: Path) -> str:
    """Save both files, and return the PNG as base64."""
    for suffix, maker in SUFFIXES.items():
        content = io.BytesIO()
        plot.figure.savefig(content, format=suffix, dpi=130, metadata={maker: outputs.MAKER})
        write_atomically(_figure_path(stem, plot.name, suffix), content.getvalue())
    return base64.b64encode(content.getvalue()).decode()


def _rates_of(results: Results, label: str) -> Grid:
    """Each rate of each group, averaged over the held-out domains that have enough of its rows."""
    header = results.experiment.example.header
    choices = results.selected(label)
    counts, totals = (
        np.array([getattr(choice, name) for choice in choices]) for name in ("test_counts", "test_totals")
    )
    rows, labels = counts.sum(3), totals.sum(3)
    shares = {"accuracy": (totals.trace(0, 2, 3), labels.sum(2), rows.sum(2))}
    if len(header["classes"]) == 2:
        shares = {
            "decided positive": (totals[..., 1].sum(2), labels.sum(2), rows.sum(2)),
            "labelled positive": (labels[..., 1], labels.sum(2), rows.sum(2)),
            "true-positive rate": (totals[..., 1, 1], labels[..., 1], rows[..., 1]),
            "false-positive rate": (totals[..., 0, 1], labels[..., 0], rows[..., 0]),
        } | shares
    means = [
        mean_where_defined(part / np.where(size >= LEAST_ROWS, whole, np.nan))
        for part, whole, size in shares.values()
    ]
    grid = Grid(f"{label}: rates by group", ["Group", *shares])
    for name, *rates in zip(header["groups"], *means, strict=True):
        grid.rows.append([Cell.of(name), *(Cell.of(tables.formatted(rate, "acc")) for rate in rates)])
    grid.notes = ["In percent, averaged over the held-out domains and the trials."]
    return grid


def _groups(results: Results, env: int) -> Grid:
    header, place = results.experiment.example.header, results.envs.index(env)
    labels, weighed = results.label_counts[place], results.label_totals[place]
    binary = labels.shape[1] == 2
    grid = Grid(f"Held out: {results.name(env)}", ["", *header["groups"]])
    grid.notes = [f"Rates are in percent, over all trials. One that rests on under {LEAST_ROWS} rows is n/a."]
    sizes = (f"{size:,}" if size >= LEAST_ROWS else f"under {LEAST_ROWS}" for size in labels.sum(1))
    grid.rows.append([Cell.of("test rows"), *map(Cell.of, sizes)])
    if binary:
        grid.notes.append(f"Positive means {header['classes'][1]!r}.")
        grid.rows.append(
            [
                Cell.of("labelled positive"),
                *map(Cell.of, map(_percent, weighed[:, 1], weighed.sum(1), labels.sum(1), strict=True)),
            ]
        )
    for label, row in results.cells.items():
        if not row[env]:
            continue
        cells = []
        by_group = np.mean([choice.test_totals for choice in row[env].values()], 0)
        for totals, rows in zip(by_group, labels, strict=True):
            text = f"accuracy {_percent(totals.trace(), totals.sum(), rows.sum())}"
            if binary:
                text = (
                    f"predicted positive {_percent(totals[:, 1].sum(), totals.sum(), rows.sum())}, "
                    f"TPR {_percent(totals[1, 1], totals[1].sum(), rows[1])}, "
                    f"FPR {_percent(totals[0, 1], totals[0].sum(), rows[0])}, {text}"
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
            hparams, args = names_only(choice.run.header["hparams"]), choice.run.args
            values = ", ".join(
                f"{n}={hparams[n]:.3g}" if isinstance(hparams[n], float) else f"{n}={hparams[n]}"
                for n in searched or first
            )
            place = (
                results.name(choice.env),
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
    runs = sorted(results.experiment.runs, key=lambda run: run.algorithm)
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


def _percent(part: float, whole: float, rows: float) -> str:
    return tables.formatted(part / whole if rows >= LEAST_ROWS else math.nan, "acc")
