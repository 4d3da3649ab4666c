"""Everything that `collect_results --full` prints, in order."""

from collections.abc import Iterator, Sequence

from domainbed_fair.records.finding import Sweep
from domainbed_fair.reporting import tables
from domainbed_fair.reporting.across import across
from domainbed_fair.reporting.render import Block, Heading
from domainbed_fair.reporting.results import Collected, Results

UNFINISHED_SHOWN = 20


def blocks(collected: Collected, metrics: Sequence[str], baseline: str | None) -> Iterator[Block]:
    explained: dict[str, None] = {}
    for sweep, all_results in collected:
        yield Heading(f"{sweep.name}: {len(sweep.runs):,} finished jobs")
        if sweep.left_out:
            yield unfinished(sweep)
        for results in all_results:
            shown = () if results.is_empty else metrics or results.default_metrics()
            explained |= dict.fromkeys(shown)
            yield tables.results_grid(results, shown)
            if results.rule == all_results[0].rule and (label := tables.baseline_of(results, baseline)):
                yield tables.comparison_grid(results, shown, label)
    yield from (found.grid() for found in across(main_results(collected)))
    if explained:
        with_references = any(results.has_counts for _, all_results in collected for results in all_results)
        yield tables.Grid("Legend", notes=tables.legend(list(explained), with_references))


def main_results(collected: Collected) -> list[Results]:
    """Each experiment under the first of the rules that were asked for."""
    found = [results for _, all_results in collected for results in all_results]
    return [results for results in found if results.rule == found[0].rule]


def unfinished(sweep: Sweep, shown: int = UNFINISHED_SHOWN) -> tables.Grid:
    notes = sweep.left_out[:shown]
    if more := len(sweep.left_out) - len(notes):
        notes.append(f"and {more:,} more")
    title = f"Left out: {len(sweep.left_out):,} unfinished jobs. The same `sweep launch` runs them."
    return tables.Grid(title, notes=notes)
