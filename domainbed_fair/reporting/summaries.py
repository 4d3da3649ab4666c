"""What a person is told about the data, a checkpoint, and new rows."""

import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.job_args import source_envs
from domainbed_fair.metrics import METRICS
from domainbed_fair.records.runs import Record
from domainbed_fair.reporting.tables import Cell, Grid

MOST_NAMES = 100
MOST_TESTS_APART = 2


def data_summary(name: str, samples: Samples) -> str:
    counts = samples.cell_counts()
    positive = f"; the positive class is {samples.classes[1]!r}" if len(samples.classes) == 2 else ""
    lines = [
        f"Classes: {_counted(samples.classes, counts.sum((0, 2)))}{positive}",
        f"Groups: {_counted(samples.groups, counts.sum((0, 1)))}",
        f"Domains: {_counted(samples.domains, counts.sum((1, 2)))}",
    ]
    numeric = [column.name for column in samples.columns if column.categories is None]
    categorical = [column.name for column in samples.columns if column.categories is not None]
    for kind, names in ("Numeric", numeric), ("Categorical", categorical):
        if names:
            lines.append(f"{kind} inputs: {', '.join(names) if len(names) <= MOST_NAMES else len(names)}")
    lines += [*samples.understood, *(caveat[0].upper() + caveat[1:] for caveat in samples.caveats)]
    wrapped = (
        textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="    ", break_long_words=False)
        for line in lines
    )
    return "\n".join([f"{name}: {len(samples.y):,} rows", *wrapped])


def checkpoint_line(record: Record) -> str:
    names, held_out = record["environments"], record["args"]["test_envs"]
    sources = source_envs(record["args"], len(names))
    tests = {f"test ({names[env]})": [f"env{env}_in"] for env in held_out}
    if len(held_out) > MOST_TESTS_APART:
        tests = {f"test ({len(held_out)} domains)": [f"env{env}_in" for env in held_out]}
    parts = [f"step {record['step']:>5}", *([f"loss {record['loss']:.4f}"] if "loss" in record else [])]
    for title, splits in [
        ("train", [f"env{env}_in" for env in sources]),
        ("validation", [f"env{env}_out" for env in sources]),
        *tests.items(),
    ]:
        figures = (
            f"{'acc' if metric == 'acc' else METRICS[metric].title} {_mean(record, splits, metric)}"
            for metric in ("acc", record["fairness"] or "dp")
        )
        parts.append(f"{title}: {', '.join(figures)}")
    return " | ".join(parts)


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def domains_grid(by_domain: Mapping[str, Mapping[str, float | None]]) -> Grid:
    grid = Grid("By domain", ["Domain", *next(iter(by_domain.values()))])
    for name, figures in by_domain.items():
        grid.rows.append([Cell.of(name), *(Cell.of(figure(value)) for value in figures.values())])
    return grid


def _mean(record: Record, splits: Sequence[str], metric: str) -> str:
    defined = [value for split in splits if (value := record[f"{split}_{metric}"]) is not None]
    return f"{statistics.fmean(defined):.3f}" if defined else "n/a"


def _counted(names: Sequence[str], counts: Iterable[int]) -> str:
    return listed([f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)], MOST_NAMES)
