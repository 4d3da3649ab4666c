"""`calibrate`: an exported FEDORAPlus, fitted to the rows of one new domain."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from domainbed_fair.correction.calibration import Calibration
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Frontier
from domainbed_fair.correction.notions import PARITY, RATIOS, People
from domainbed_fair.data.categories import positions_among
from domainbed_fair.decisions import Rule
from domainbed_fair.deploy.prediction import Predictor, Rows
from domainbed_fair.lib.errors import UserError, listed
from domainbed_fair.lib.job_args import CONFIDENCE, LEAST_ROWS, DataArgs, check_shares
from domainbed_fair.metrics import METRICS
from domainbed_fair.readers.cells import Categories
from domainbed_fair.readers.new_rows import NewRows

log = logging.getLogger(__name__)

LEAST_WITHOUT_GROUPS = 500  # rows; with fewer, their noise outweighs what they tell


@dataclass(frozen=True, kw_only=True)
class CalibrateArgs(DataArgs):
    fairness_level: float | None = None  # the model's own
    confidence: float = CONFIDENCE


def calibrate(model: Predictor, rows: Rows, args: CalibrateArgs) -> Predictor:
    """A new model; the given one is left as it is."""
    check_shares(fairness_level=args.fairness_level, confidence=args.confidence)
    if "frontier" not in model.info:
        earlier = ", from before it could be calibrated" if model.info["algorithm"] == "FEDORAPlus" else ""
        raise UserError(
            f"only FEDORAPlus has a correction to fit, and this is {model.info['algorithm']}{earlier}"
        )
    current, own_level = Frontier.from_json(model.info["frontier"]), model.info["hparams"]["fairness_level"]
    level, notion = args.fairness_level or own_level, current.notion
    if not level:
        raise UserError("the model has no level; give --fairness_level")

    outputs, new_rows = model.read(rows, args, model.model.scorer_outputs)
    people, usable, names = _people(model, new_rows, ~np.isnan(outputs[:, 0]), notion)
    chances = Chances.of(outputs[usable], people.classes, people.groups)
    rule = Rule(model.info["threshold"], model.info["data"]["rule"]["top"])
    fitting = Calibration(chances, people[usable], notion, rule, level)
    aim, title = f"{len(fitting.people.y):,} rows of one domain", METRICS[RATIOS[notion]].title
    if not names:
        if usable.sum() < LEAST_WITHOUT_GROUPS:
            raise UserError(
                f"with no groups, calibrating needs {LEAST_WITHOUT_GROUPS} rows, and there are {usable.sum()}"
            )
        correction = fitting.guessed(current.at(own_level))
        account = (
            f"Calibrated on {aim} towards {title} {level:g}, with no guarantee, since their groups were "
            "only guessed."
        )
    else:
        sizes = dict(zip(names, np.bincount(fitting.people.z, minlength=len(names)).tolist(), strict=True))
        correction = fitting.guaranteed(args.confidence) or _refuse(fitting, args.confidence, sizes)
        account = (
            f"Calibrated on {aim}: with {100 * args.confidence:g}% confidence it holds {title} {level:g} "
            "on rows drawn like them."
        )
        account += "".join(_conditions(sizes, new_rows))
    frontier = Frontier(notion, [correction], calibration=account)

    info: dict[str, Any] = model.info | {
        "metrics": {},
        "hparams": model.info["hparams"] | {"fairness_level": level},
    }
    info |= {"frontier": frontier.to_json(), "outlook": frontier.outlook(level)}
    return Predictor(model.model.corrected_by(info))


def _refuse(fitting: Calibration, confidence: float, sizes: dict[str, int]) -> NoReturn:
    goal = f"the level {fitting.level:g} with {100 * confidence:g}% confidence at a useful accuracy"
    if needed := fitting.rows_needed(confidence):
        had = listed([f"{size:,} of {name!r}" for name, size in sizes.items() if size])
        raise UserError(
            f"too few rows to show {goal}: about {needed:,} are needed in each group, and there are {had}"
        )
    raise UserError(
        f"no correction shows {goal}, and more rows like these seem unlikely to help; give a lower "
        "--fairness_level or, "
        "if positives are rare, train with --top or --threshold"
    )


def _conditions(sizes: dict[str, int], new_rows: NewRows | None) -> Iterator[str]:
    if absent := [repr(name) for name, size in sizes.items() if name and not size]:
        yield f" That says nothing of {listed(absent)}, of whom there were no rows."
    if new_rows and new_rows.schema.weight and new_rows.weights() is None:
        yield f" The rates are unweighted, as the rows have no {new_rows.schema.weight!r}."
    if new_rows and new_rows.schema.unit and new_rows.units() is None:
        yield f" Each row counts as one person, as they have no {new_rows.schema.unit!r}."


def _people(
    model: Predictor, new_rows: NewRows | None, scored: np.ndarray, notion: str
) -> tuple[People, np.ndarray, list[str]]:
    """Who the rows are, which of them can be used, and the groups' names if the rows have groups."""
    y = z = nobody = np.zeros(len(scored), np.intp)
    groups, domains = (new_rows.groups(), new_rows.domains()) if new_rows else (None, None)
    if domains and np.count_nonzero(domains.counts()) > 1:
        raise UserError(
            f"the rows are from several domains ({listed(domains.names, 3)}), and a guarantee for "
            "them all together "
            "would hold for none; give one domain's rows, or leave out the domain's column"
        )
    names: list[str] = []
    if groups and (groups.codes >= 0).any():
        z, names = _numbered(groups, model.info["group_members"])
    if notion != PARITY:
        labels = new_rows.labels(model.info["classes"]) if new_rows else None
        if labels is None or (labels < 0).all():
            raise UserError(
                f"{notion} is about errors, so calibrating it needs the rows' labels; only parity needs none"
            )
        y = labels
    weights = new_rows.weights() if new_rows else None
    weights = np.ones(len(scored)) if weights is None else weights
    usable = scored & (z >= 0) & (y >= 0) & (weights > 0)
    if not usable.all():
        log.warning(
            "Left out %d rows that lack a known group, a label, an image or a weight", (~usable).sum()
        )
    if usable.sum() < LEAST_ROWS:
        raise UserError(
            f"there are {usable.sum()} usable rows, and calibrating takes some hundreds of each group"
        )
    if names and len(np.unique(z[usable])) < 2:
        raise UserError(
            f"all the rows are of the group {names[z[usable][0]]!r}; calibrating needs two groups"
        )
    units = new_rows.units() if new_rows else None
    _, num_classes, num_groups = np.shape(model.info["data"]["cell_counts"])
    return People(y, z, nobody, num_classes, num_groups, weights, units), usable, names


def _numbered(groups: Categories, members: list[list[str]]) -> tuple[np.ndarray, list[str]]:
    """Each row's group as the model counts them. A group that it never learned has no price to move."""
    places = positions_among([name for own in members for name in own], groups.names)
    numbers = np.array([number for number, own in enumerate(members) for _ in own] + [-1])[places]
    if unknown := [
        repr(name)
        for name, number, size in zip(groups.names, numbers, groups.counts(), strict=True)
        if number < 0 and size >= LEAST_ROWS
    ]:
        raise UserError(
            f"the model cannot correct for the group {listed(unknown)}, which its sources had too few "
            "rows of; "
            "spell it as they do, or give it to --na_values to calibrate without it"
        )
    return groups.recoded(numbers, ()).codes.astype(np.intp), [", ".join(own) for own in members]
