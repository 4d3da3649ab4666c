"""A table under its flags: which column has which role, and which rows can be used."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from domainbed_fair.data.categories import positions_among
from domainbed_fair.lib.errors import UserError, listed
from domainbed_fair.lib.job_args import FEW_DOMAINS, LEAST_ROWS, DataArgs
from domainbed_fair.readers.cells import Categories, tidy
from domainbed_fair.readers.deciding import Evidence
from domainbed_fair.readers.roles import (
    ALL_ROWS,
    Role,
    are_in_order_of_time,
    intersections,
    values_of,
    with_positive_last,
)
from domainbed_fair.readers.survey import units_of, weights_of
from domainbed_fair.readers.table import Table

MOST_CLASSES, MOST_GROUPS, MOST_DOMAINS = 100, 100, 1000


class RoleTable:
    """A table whose columns have the types and the missing-value codes that the flags give."""

    def __init__(self, table: Table, args: DataArgs) -> None:
        self.table, self.args = table, args
        self._declare_columns()

    def read(self, roles: Sequence[Role], named_by: np.ndarray | slice = ALL_ROWS) -> Categories:
        return intersections([role.read(self.table[role.column], named_by) for role in roles])

    def every_row(self) -> Evidence:
        return Evidence(self.table.columns, np.arange(len(self.table)), np.zeros(len(self.table), np.int32))

    def fitted(self, role: Role, decimal: str) -> Role:
        """With the values, or the number format, that all the rows have."""
        cells = self.table[role.column]
        role = dataclasses.replace(role, missing=self.missing[role.column], na_is_a_name=cells.na_is_a_name)
        return self.every_row().role(role, decimal) if role.compares else role.among(cells)

    def settle_na(self, role: Role) -> None:
        """NA may name a region or a people. Where a group's worth of rows would be lost to it, ask."""
        cells = self.table[role.column]
        if role.compares or cells.na_is_a_name:
            return
        if cells.declared or "na" in ",".join(role.values).casefold().split(","):
            self.table.columns[role.column] = dataclasses.replace(cells, na_is_a_name=True)
            return
        texts, positions = cells.spellings
        is_na = np.array([text.strip().casefold() == "na" for text in texts.to_pylist()])
        if (rows := is_na[positions].sum()) >= LEAST_ROWS:
            raise UserError(
                f"{rows:,} rows have 'NA' in column {role.column!r}. If that is a name, give --categorical "
                f"'{role.column}'; if it means missing, give --na_values '{role.column}=NA'"
            )

    def _declare_columns(self) -> None:
        table = self.table
        self.numeric = set(map(table.find, self.args.numeric))
        self.categorical = set(map(table.find, self.args.categorical))
        if both := self.numeric & self.categorical:
            raise UserError(f"{min(both)!r} is named by both --numeric and --categorical")
        self.missing = table.missing_codes(self.args.na_values)
        for name, cells in table.columns.items():
            if name in self.categorical:
                cells = dataclasses.replace(cells, declared=True, na_is_a_name=True)
            table.columns[name] = cells.without(self.missing[name])


class FlaggedTable(RoleTable):
    """It takes `table` over, and leaves in it the rows that have a label, a group and a domain."""

    label: Role
    sensitive: list[Role]
    homes: list[Role]  # their intersections are the domains

    def __init__(self, table: Table, args: DataArgs, domain_order: Sequence[str] = ()) -> None:
        super().__init__(table, args)
        self.caveats: list[str] = []
        self._take_roles()
        self._drop_unusable_rows(all_domains_named=bool(domain_order))
        self.label = with_positive_last(self.label, table[self.label.column])
        self.domains = self.read(self.homes)
        if domain_order and set(domain_order) != set(self.domains.names):
            found, wanted = (", ".join(names) for names in (self.domains.names, domain_order))
            raise UserError(f"the data has the domains {found}, and not {wanted}")
        in_time = args.domain_order
        if not in_time and len(self.homes) == 1 and not self.homes[0].operator:
            in_time = table[self.homes[0].column].order
        self._put_domains_in(in_time or domain_order)
        self.in_order = bool(in_time) or are_in_order_of_time(self.domains.names)
        self.units = units_of(table[self.unit], self.unit) if self.unit else None
        self._refuse_groups_of_one_domain()

    def evidence(self, rows: np.ndarray) -> Evidence:
        return Evidence(self.table.columns, rows, self.domains.codes)

    def numbers(self, evidence: Evidence) -> tuple[set[str], str]:
        """The inputs that are numeric, and the decimal mark."""
        numeric = [name for name in self.candidates if name in self.numeric or evidence.holds_numbers(name)]
        compared = [role.column for role in (self.label, *self.sensitive, *self.homes) if role.compares]
        compared += [self.weight] if self.weight else []
        mark = self.args.decimal or evidence.decimal_mark([*compared, *numeric], self.table.delimiter)
        return set(numeric), mark

    def _put_domains_in(self, order: Sequence[str]) -> None:
        if not order:
            return
        names = self.domains.names
        places = positions_among([tidy(name) for name in order], names)
        if (places < 0).any():
            raise UserError(f"--domain_order lacks the domain {names[places.argmin()]!r}")
        ranking = np.argsort(places, kind="stable")
        self.domains = self.domains.recoded(np.argsort(ranking), [names[code] for code in ranking])

    def _take_roles(self) -> None:
        table, args = self.table, self.args
        self.label = Role.parse(args.label or "", table)
        self.sensitive = [Role.parse(spec, table) for spec in args.sensitive]
        self.homes = [Role.parse(spec, table) for spec in args.domain]
        columns = [{role.column for role in roles} for roles in ([self.label], self.sensitive, self.homes)]
        self.weight, self.unit = (name and table.find(name) for name in (args.weight, args.unit))
        columns += [{name} for name in (self.weight, self.unit) if name]
        if any(first & second for first, second in itertools.combinations(columns, 2)):
            raise UserError("--label, --sensitive, --domain, --weight and --unit must name different columns")
        with_roles = set.union(*columns)
        for name in sorted(set(map(table.find, args.drop)) - with_roles):
            table.notes.append(f"Left out {name!r}: --drop")
            del table.columns[name]
        self.image = args.image and table.find(args.image)
        # In the order of their names, so that rearranging a file changes no result.
        self.candidates = [] if self.image else sorted(table.columns.keys() - with_roles, key=str.casefold)
        for role in *self.sensitive, *self.homes:
            self.settle_na(role)
        compares = any(role.compares for role in (self.label, *self.sensitive, *self.homes))
        mark = self.numbers(self.every_row())[1] if compares else "."
        self.label = self.fitted(self.label, mark)
        self.sensitive = [self.fitted(role, mark) for role in self.sensitive]
        self.homes = [self.fitted(role, mark) for role in self.homes]

    def _drop_unusable_rows(self, all_domains_named: bool) -> None:
        classes, groups, domains = self.read([self.label]), self.read(self.sensitive), self.read(self.homes)
        kept = np.ones(len(self.table), bool)
        for what, found in ("label", classes), ("group", groups), ("domain", domains):
            if lacking := (kept & (found.codes < 0)).sum():
                self.caveats.append(f"dropped {lacking:,} rows with no {what}")
            kept &= found.codes >= 0
        if self.weight and kept.any():
            every_row = Evidence(self.table.columns, np.flatnonzero(kept), np.zeros(len(kept), np.int32))
            weights = weights_of(self.table[self.weight].where(kept), self.weight, self.numbers(every_row)[1])
            if weightless := np.count_nonzero(weights == 0):
                self.caveats.append(f"dropped {weightless:,} rows of weight 0")
            kept[kept] = weights > 0
        require_count(self.homes, domains.counts(kept), "domains", MOST_DOMAINS)
        sizes = domains.counts(kept)
        if not sizes.all():
            names = listed(list(map(repr, itertools.compress(domains.names, sizes == 0))))
            self.caveats.append(
                f"no row of {names} is left; a sweep tests on labelled rows only, but `predict` and "
                "`calibrate` need no labels"
            )
        too_small = (sizes > 0) & (sizes < LEAST_ROWS)
        if too_small.sum() > FEW_DOMAINS and (sizes >= LEAST_ROWS).sum() < 2:
            named = " ".join(map(str, self.homes))
            raise UserError(
                f"{named!r} gives {too_small.sum():,} domains of under {LEAST_ROWS} rows; "
                "cut it, as in 'COL>=25'"
            )
        if too_small.any() and (sizes >= LEAST_ROWS).sum() >= 2 and not all_domains_named:
            names = listed(list(map(repr, itertools.compress(domains.names, too_small))))
            self.caveats.append(
                f"dropped the {sizes[too_small].sum():,} rows of {names}: a domain with fewer than "
                f"{LEAST_ROWS} rows is too small to measure"
            )
            kept &= ~too_small[domains.codes]
        require_count([self.label], classes.counts(kept), "classes", MOST_CLASSES)
        require_count(self.sensitive, groups.counts(kept), "groups", MOST_GROUPS)
        if not kept.all():
            self.table.keep_rows(kept)
            self.label = self._among_kept_rows(self.label)
            self.sensitive = list(map(self._among_kept_rows, self.sensitive))
            self.homes = list(map(self._among_kept_rows, self.homes))

    def _among_kept_rows(self, role: Role) -> Role:
        if role.compares:
            return role
        known = values_of(self.table[role.column]).names
        places = positions_among(known, role.values, exact=True)
        return dataclasses.replace(role, values=tuple(known[at] for at in places if at >= 0), known=known)

    def _refuse_groups_of_one_domain(self) -> None:
        """One domain's F and M would otherwise stand beside the others' female and male."""
        for role in (role for role in self.sensitive if not role.operator):
            found = self.read([role])
            present = self.evidence(np.arange(len(self.table))).counts_by_domain(found) > 0
            for domain, own in zip(self.domains.names, present, strict=True):
                if own.sum() > 1 and (present[:, own].sum(0) == 1).all():
                    raise UserError(
                        f"domain {domain!r} shares no value of {role.column!r} with the others: it has "
                        f"{found.names[own.argmax()]!r}, for one. Spell the groups alike in all domains"
                    )


def require_count(
    roles: Sequence[Role | str], sizes: np.ndarray, what: str, most: int, least: int = 2
) -> None:
    if not least <= (count := np.count_nonzero(sizes)) <= most:
        raise UserError(
            f"{' '.join(map(str, roles))!r} gives {count:,} {what}; there must be {least} to {most}"
        )
