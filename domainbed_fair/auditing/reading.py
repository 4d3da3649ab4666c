"""A table of anyone's scores or predictions, under the flags of `audit`."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_fair.data.categories import are_yes_and_no, positions_among
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import UserError, listed
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL, DataArgs, check_shares
from domainbed_fair.readers.cells import Categories
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.flagged import MOST_CLASSES, MOST_DOMAINS, MOST_GROUPS, RoleTable, require_count
from domainbed_fair.readers.numbers import read_numbers
from domainbed_fair.readers.roles import Role, intersections, readings_of, with_positive_last
from domainbed_fair.readers.survey import units_of, weights_of
from domainbed_fair.readers.table import Table
from domainbed_fair.readers.table_folders import read_tables

log = logging.getLogger(__name__)

EVERYONE = "(all)"


@dataclass(frozen=True, kw_only=True)
class AuditArgs(DataArgs):
    score: str | None = None
    prediction: str | None = None
    threshold: float | None = None
    top: float | None = None
    intersect: bool = False
    fairness_level: float = FAIRNESS_LEVEL

    def check(self) -> None:
        check_shares(fairness_level=self.fairness_level, top=self.top)
        if not self.sensitive:
            raise UserError("name the groups with --sensitive")
        if bool(self.score) == bool(self.prediction):
            raise UserError("give either --score COL or --prediction COL")
        if self.threshold is not None and (self.top or not np.isfinite(self.threshold)):
            raise UserError("--threshold must be a number, and --top is another rule; give one")
        if self.prediction and (self.threshold is not None or self.top):
            raise UserError("--threshold and --top cut scores; give --score, or leave them out")


@dataclass
class Decided:
    """The rows that have a decision and a domain. A label or a group that is missing is -1."""

    decisions: np.ndarray
    scores: np.ndarray | None
    y: np.ndarray | None
    classes: tuple[str, ...]
    attributes: dict[str, Categories]
    domains: Categories
    weight: np.ndarray | None
    unit: np.ndarray | None
    account: list[str]  # how the table was understood
    undecided: dict[str, np.ndarray]  # by attribute: the rows with no decision, by domain × group


def read_decided(rows: Any, args: AuditArgs) -> Decided:
    """`rows` is a DataFrame or a path."""
    args.check()
    specs = [
        *args.sensitive,
        *args.domain,
        *filter(None, [args.label, args.score, args.prediction, args.weight, args.unit]),
    ]
    if hasattr(rows, "columns"):
        table = Table.from_frame(rows)
    else:
        table = read_tables(
            Path(rows), [name for spec in specs for name, _, _ in readings_of(spec)], args.columns
        )
    if not len(table):
        raise UserError("the table has no rows")
    return _Reading(table, args).decided()


class _Reading(RoleTable):
    args: AuditArgs

    def decided(self) -> Decided:
        table, args = self.table, self.args
        numeric = [table.find(name) for name in (args.score, args.weight) if name]
        compared = [
            role.column
            for spec in (*args.sensitive, *args.domain, args.label)
            if spec and (role := Role.parse(spec, table)).compares
        ]
        everything = self.every_row()
        self.mark = args.decimal or everything.decimal_mark([*numeric, *compared], table.delimiter)

        attributes = {spec: self.read([self._role(spec)]) for spec in args.sensitive}
        if args.intersect and len(specs := tuple(attributes)) > 1:
            for together in *itertools.combinations(specs, 2), specs:
                attributes[" & ".join(together)] = intersections([attributes[spec] for spec in together])
        for name, groups in attributes.items():
            require_count([name], groups.counts(), "groups", MOST_GROUPS)
        domains = Categories(np.zeros(len(table), np.int32), (EVERYONE,))
        if args.domain:
            domains = self.read([self._role(spec) for spec in args.domain])
            require_count(args.domain, domains.counts(), "domains", MOST_DOMAINS, least=1)
            if EVERYONE in domains.names:
                raise UserError(
                    f"a domain is called {EVERYONE!r}, which here means all rows together; rename it"
                )
        label = self._with_positive(args.label, "label") if args.label else None
        labels = label.read(table[label.column]) if label else None

        scores = None
        if args.score:
            scores, classes = self._scores(everything), labels.names if labels else ("negative", "positive")
            if len(classes) != 2:
                raise UserError(
                    f"--score needs a label of two classes, and {args.label!r} has {len(classes)}"
                )
            decisions, has_decision = np.zeros(len(table), np.intp), ~np.isnan(scores)
        else:
            decisions, classes = self._predictions(label, labels)
            has_decision = decisions >= 0
        weight = weights_of(table[args.weight], args.weight, self.mark) if args.weight else None
        kept, account = np.ones(len(table), bool), list(table.notes)
        for what, usable in {
            "no score" if args.score else "no prediction": has_decision,
            "no domain": domains.codes >= 0,
            "the weight 0": np.ones(len(table), bool) if weight is None else weight > 0,
        }.items():
            if lacking := (kept & ~usable).sum():
                account.append(f"Left out {lacking:,} rows with {what}")
            kept &= usable
        if not kept.any():
            raise UserError(f"no row is left. {'. '.join(account)}")

        if labels and (lacking := (kept & (labels.codes < 0)).sum()):
            account.append(f"{lacking:,} rows have no label, and count in no accuracy or error rate")
        undecided = {}
        for name, groups in attributes.items():
            rows = ~has_decision & (domains.codes >= 0) & (groups.codes >= 0)
            undecided[name] = np.zeros((len(domains.names), len(groups.names)), int)
            np.add.at(undecided[name], (domains.codes[rows], groups.codes[rows]), 1)

        order = np.flatnonzero(kept)[np.argsort(domains.codes[kept], kind="stable")]
        decided = Decided(
            decisions[order],
            None if scores is None else scores[order],
            labels.codes[order].astype(np.intp) if labels else None,
            classes,
            {name: Categories(groups.codes[order], groups.names) for name, groups in attributes.items()},
            Categories(domains.codes[order], domains.names),
            None if weight is None else weight[order],
            units_of(table[args.unit], args.unit)[order] if args.unit else None,
            account,
            undecided,
        )
        if decided.scores is not None:
            self._cut(decided, decided.scores)
        elif len(classes) == 2:
            says = "holds" if Role.parse(args.prediction or "", table).operator else f"says {classes[1]!r}"
            account.append(f"A decision is positive where {args.prediction!r} {says}")
        return decided

    def _role(self, spec: str) -> Role:
        role = Role.parse(spec, self.table)
        self.settle_na(role)
        return self.fitted(role, self.mark)

    def _with_positive(self, spec: str, flag: str) -> Role:
        role = self.fitted(Role.parse(spec, self.table), self.mark)
        if not role.operator and len(role.known) == 1 and are_yes_and_no([*role.known, "no", "yes"]):
            # One answer alone is still a yes or a no.
            return dataclasses.replace(role, operator="=", values=("yes",), known=("no", "yes"))
        if not role.operator:
            require_count([spec], np.ones(len(role.known)), "classes", MOST_CLASSES)
        return with_positive_last(role, self.table[role.column], flag)

    def _scores(self, everything: Evidence) -> np.ndarray:
        name = self.table.find(self.args.score or "")
        numbers = read_numbers(self.table[name], name, everything.number_format(name, self.mark))
        if len(unread := np.concatenate([numbers.words, numbers.misfits])):
            value = self.table[name].values[int(unread.min())].as_py()
            raise UserError(
                f"the score {name!r} is no number in {len(unread):,} rows, such as {value!r}; give that to "
                "--na_values, or give the column as --prediction"
            )
        return np.nan_to_num(numbers.values.astype(float), nan=np.nan)

    def _predictions(
        self, label: Role | None, labels: Categories | None
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        """They are read as the label is, if they are in its values, and otherwise on their own."""
        spec = self.args.prediction or ""
        own = self.fitted(Role.parse(spec, self.table), self.mark)
        cells = self.table[own.column]
        if label and labels and not own.operator:
            found = own.read(cells)
            if (places := positions_among(labels.names, found.names)).min(initial=0) >= 0:
                return found.recoded(places, ()).codes.astype(np.intp), labels.names
            if label.operator == "=" and positions_among(label.known, found.names).min() >= 0:
                return label.read(cells).codes.astype(np.intp), labels.names
        found = self._with_positive(spec, "prediction").read(cells)
        if labels and (len(labels.names), len(found.names)) != (2, 2):
            raise UserError(
                f"the predictions ({listed(found.names, 5)}) are not in the label's values "
                f"({listed(labels.names, 5)}); write them alike, or give the column as --score"
            )
        return found.codes.astype(np.intp), labels.names if labels else found.names

    def _cut(self, decided: Decided, scores: np.ndarray) -> None:
        rule, name = Rule(self.args.threshold, self.args.top), self.args.score
        if rule == Rule() and not 0 <= scores.min() <= scores.max() <= 1:
            raise UserError(
                f"the score {name!r} runs from {scores.min():g} to {scores.max():g}, so it is no "
                "probability; "
                "say where it is cut with --threshold or --top"
            )
        decided.decisions = rule.decide(np.c_[1 - scores, scores], decided.weight, decided.domains.counts())
        if rule.top:
            where = f"is among the highest {100 * rule.top:g}% of its domain"
        else:
            where = "is above 0.5" if rule.threshold is None else f"is {rule.threshold:g} or more"
        decided.account.append(f"A decision is positive where {name!r} {where}")
        if not decided.decisions.any():
            decided.account.append(
                f"No row is positive: the scores run from {scores.min():g} to {scores.max():g}"
            )
