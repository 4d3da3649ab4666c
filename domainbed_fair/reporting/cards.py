"""The model card that is written beside an exported model."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from domainbed_fair.correction import frontier
from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.files import write_atomically
from domainbed_fair.reporting import render
from domainbed_fair.reporting.results import title_of
from domainbed_fair.reporting.tables import Cell, Grid, formatted

MOST_NAMED = 60
LIMITS = [
    "The figures are evidence about the domains that were measured, and no guarantee for another.",
    "Fairness is measured between the named groups only. The labels are taken as true.",
    "Check it where it is used: `domainbed-fair audit` judges its decisions on new rows.",
]


def write_card(model: Path, info: Mapping[str, Any], evidence: list[str]) -> None:
    """`evidence` is what the model's sweep showed."""
    blocks: list[render.Block] = [
        render.Heading(f"Model card: {model.name}"),
        Grid("What it does", notes=_purpose(info)),
        _figures(info),
        Grid(
            "On a new domain",
            notes=[*evidence, *(frontier.sentences(info["outlook"]) if "outlook" in info else [])],
        ),
        Grid("Limits", notes=[limit.replace("`", "") for limit in LIMITS]),
    ]
    filled = [block for block in blocks if not isinstance(block, Grid) or block.notes or block.rows]
    write_atomically(outputs.card_of(model), outputs.sealed(render.markdown(filled)))


def _purpose(info: Mapping[str, Any]) -> list[str]:
    encoding, classes, label = info["data"]["encoding"], info["classes"], info["schema"].get("label")
    names = [column["name"] for column in (*encoding["numeric"], *encoding["categorical"])]
    column = f"{label['column']}: " if isinstance(label, dict) else ""
    positive = f" The positive class is {classes[1]}." if len(classes) == 2 else ""
    rule = (
        f"positive from a probability of {info['threshold']:.4g}"
        if info.get("threshold")
        else "the likeliest class"
    )
    sensitive = " and ".join(role["column"] for role in info["schema"].get("sensitive", []))
    use_of_group = "It does not read a row's group."
    if info["hparams"].get("sensitive_input"):
        use_of_group = "It reads a row's group."
    elif "outlook" in info:
        use_of_group += " It estimates the group from the inputs, and acts on that estimate."
    trained_on = f"without {listed(info['held_out'])}" if info["held_out"] else "on every domain"
    return [
        f"It predicts {column}{listed(classes)}.{positive}",
        f"Algorithm: {info['algorithm']}, trained on {info['dataset']}, {trained_on}.",
        f"Inputs: {'images' if 'backbone' in info['hparams'] else listed(sorted(names), MOST_NAMED)}.",
        f"Groups{f' of {sensitive}' if sensitive else ''}: {listed(info['groups'], MOST_NAMED)}. "
        f"{use_of_group}",
        *(["It was trained and measured with row weights."] if info["data"].get("weighted") else []),
        f"Decision: {rule}.",
    ]


def _figures(info: Mapping[str, Any]) -> Grid:
    shown = list(dict.fromkeys(["acc", "dp", info.get("outlook", {}).get("metric", "eo_diff")]))
    grid = Grid("Its own figures")
    for role, title in ("test", "Held-out domains"), ("validation", "The sources' validation rows"):
        splits = [figures for name, figures in info["metrics"].items() if name.startswith(f"{role} (")]
        if splits:
            defined = (
                [split[metric] for split in splits if split.get(metric) is not None] for metric in shown
            )
            means = (
                formatted(statistics.fmean(values), metric) if values else "n/a"
                for metric, values in zip(shown, defined, strict=True)
            )
            grid.header = ["Mean over", *map(title_of, shown)]
            grid.rows.append([*map(Cell.of, [f"{title} ({len(splits)})", *means])])
    return grid
