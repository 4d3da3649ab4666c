"""What `collect_results` prints unless it is asked for everything: a table and a few sentences."""

from collections.abc import Iterator, Sequence

from domainbed_fair.lib import shell
from domainbed_fair.reporting import document, levels, notes, render, tables
from domainbed_fair.reporting.across import across
from domainbed_fair.reporting.advice import Advice
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, RULES, Collected, Results, title_of
from domainbed_fair.reporting.tables import Cell, Figure, Grid

MANY_EXPERIMENTS = 4
MOST_TABLES = 12  # with more experiments, those outside the tables across them get a row each
BEST_FEW = 4
UNFINISHED_SHOWN = 3


def blocks(collected: Collected, metrics: Sequence[str], width: int) -> Iterator[render.Block]:
    found = document.main_results(collected)
    comparisons = across(found)
    for comparison in comparisons:
        yield min(
            (comparison.grid(), comparison.grid(by_dataset=False)),
            key=lambda grid: render.width_of(grid) > width,
        )
    ranked = {id(results) for comparison in comparisons for results in comparison.experiments}
    in_a_row = {
        id(results): results
        for results in (found[:-1] if len(found) > MOST_TABLES else [])
        if id(results) not in ranked and results.has_counts and not results.is_empty
    }
    if in_a_row:
        yield _one_row_each(list(in_a_row.values()))
    explained: dict[str, None] = {}
    for sweep, all_results in collected:
        if sweep.left_out:
            yield document.unfinished(sweep, UNFINISHED_SHOWN)
        if all_results and not all_results[0].has_counts:  # DomainBed's own records
            yield from document.blocks([(sweep, all_results)], metrics, None)
            continue
        own = [results for results in all_results if results.rule == found[0].rule]
        for results in own:
            if results.is_empty:
                yield tables.results_grid(results, ())
            elif id(results) not in in_a_row:
                shown = metrics or [name for name in results.default_metrics() if name != "auc_fair"]
                explained |= dict.fromkeys(shown)
                is_brief = len(found) >= MANY_EXPERIMENTS and results is not found[-1]
                yield from _experiment(results, shown, width, is_brief, len(own) > 1)
    if explained:
        more = "± is a standard error. --full prints every table, and --html FILE writes a report."
        yield Grid("", notes=[*tables.metric_meanings(list(explained)), more])


def _one_row_each(all_results: Sequence[Results]) -> Grid:
    first = all_results[0]
    shown = first.criterion.fairness_metric or "dp", "acc"
    grid = Grid(
        f"The best algorithm of each other experiment, selected by {RULES[first.rule]}",
        ["Experiment", "Algorithm", " / ".join(map(title_of, shown))],
    )
    for results in all_results:
        advice, experiment = Advice(results), results.experiment
        name = experiment.name_and_place + (", adapted" if experiment.task == "domain_adaptation" else "")
        row = [Cell.of(name), Cell.of(advice.best or "none is useful"), Cell.of("")]
        if advice.best:
            figures = [Figure(tables.with_error(results, advice.best, AVERAGE, metric)) for metric in shown]
            row[2] = Cell(figures, advice.marks.of(advice.best, AVERAGE, shown))
        grid.rows.append(row)
    grid.notes = [
        "Adapted means that unlabeled rows of the test domain were available. For an experiment's table and "
        "its caveats, give its folder as --input_dir.",
        *tables.mark_meanings(grid),
    ]
    return grid


def _experiment(
    results: Results, shown: Sequence[str], width: int, is_brief: bool, is_one_of_many: bool
) -> Iterator[Grid]:
    advice, experiment = Advice(results), results.experiment
    others = [label for label in results.cells if label not in advice.ranking and results.selected(label)]
    labels = [*advice.ranking, *others]
    hidden = len(labels[BEST_FEW:]) if is_brief else 0
    labels = [*labels[: len(labels) - hidden], *([] if is_brief else [MAJORITY])]
    grid = Grid(f"{experiment.name_and_place}, selected by {RULES[results.rule]}")
    for by_domain in True, False:
        grid.header, grid.rows = tables.summary_rows(results, advice.marks, labels, shown, by_domain)
        if render.width_of(grid) <= width:
            break
    best_of = f" The best {len(labels)} of {len(labels) + hidden} algorithms." if hidden else ""
    grid.notes = [f"{tables.setting_of(results)}.{best_of}"]
    grid.notes += experiment.caveats if is_brief else notes.on_the_data(results, shown)
    grid.notes += [*tables.mark_meanings(grid), *([] if is_brief else notes.on_the_rows(results))]
    if is_brief:
        grid.notes.append(advice.sentences()[0])
    yield grid
    if not is_brief:
        yield Grid(
            "",
            notes=[
                " ".join(advice.sentences()),
                *_at_the_level_asked(results),
                *levels.sentences(results, advice.best),
                *_next_command(results, advice.best, is_one_of_many, width),
            ],
        )


def _ran_at_another_level(results: Results, label: str) -> bool:
    if not levels.has_dial(results, label, "dp"):
        return False
    return levels.with_outlook(results, label)[0].run.header["outlook"]["level"] != results.level


def _at_the_level_asked(results: Results) -> Iterator[str]:
    for label in results.cells:
        if _ran_at_another_level(results, label):
            accuracy, ratio = (
                tables.formatted(levels.at_level(results, label, metric, results.level), metric)
                for metric in ("acc", "dp")
            )
            yield (
                f"Exported with --fairness_level {results.level:g}, {label} would have had accuracy "
                f"{accuracy}% and DP {ratio}."
            )


def _next_command(results: Results, best: str | None, is_one_of_many: bool, width: int) -> list[str]:
    if not best:
        return []
    experiment, criterion = results.experiment, results.criterion
    job = experiment.rows[best][0].folder
    # With several folders, the algorithm's jobs may lie in another than the experiment's own.
    place = job.parent if job and experiment.sweep.joined else experiment.sweep.place
    flags = ["--input_dir", str(place)]
    flags += ["--dataset", experiment.name] if is_one_of_many else []
    flags += ["--fairness_metric", criterion.fairness_metric] if criterion.fairness_metric else []
    flags += ["--criterion", criterion.name] if criterion.name != "fair" else []
    flags += ["--selection", results.rule] if results.rule != "training_domain" else []
    if _ran_at_another_level(results, best):
        flags += ["--fairness_level", f"{results.level:g}"]
    flags += ["--algorithm", best, "--all_domains", "--output", "model.safetensors"]
    return ["Next:", *map(render.Command, shell.command_lines(width, "domainbed-fair", "export", *flags))]
