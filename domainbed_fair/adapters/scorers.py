"""FEDORAPlus's scorers, which give logits of the label and of the group.

A scorer's output is rows × (classes + conditions × groups + 1). The conditions are all rows or, for the
notions about errors, each label in turn. The last is the logit that the sources have a row's style.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_fair.adapters import ensembles
from domainbed_fair.adapters.forest import Columns, Forest
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.notions import PARITY, People
from domainbed_fair.data.batches import Rows
from domainbed_fair.data.data_info import DataInfo, HParams
from domainbed_fair.generators.two_heads import TwoHeads
from domainbed_fair.lib import plugins
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import FEW_DOMAINS

FOLDS = 4
TWO_FOLDS_FROM_ROWS = 200_000  # half of so many is enough to learn from
IMAGE_FOLDS = 8  # of which one network holds back one
GROUP_ROWS = 50_000  # are enough for the trees of the group
VALUES_AT_ONCE = 1 << 22


def checked(name: str, is_table: bool) -> str:
    """A scorer's name, as any process finds it."""
    if name not in ("auto", "trees", "network") and ":" not in name:
        raise UserError(f"the scorer must be auto, trees, network or FILE.py:name, not {name!r}")
    if name not in ("auto", "network") and not is_table:
        raise UserError(f"the scorer {name} needs a table, or images under freeze_backbone")
    if ":" in name and not hasattr(_unfitted(name), "predict_proba"):
        raise plugins.refusal("scorer", name, "it has no predict_proba")
    return plugins.absolute(name)


def scorer_for(hparams: HParams) -> Scorer:
    name = hparams["scorer"]
    if name == "network" or (name == "auto" and "backbone" in hparams):
        return Networks(hparams)
    return Estimators(hparams) if ":" in name else Trees(hparams)


def people_of(rows: Rows, data: DataInfo) -> People:
    y, z, domain = (values.cpu().numpy() for values in (rows.y, rows.z, rows.domain))
    weight = np.ones(len(y)) if rows.weight is None else rows.weight.cpu().numpy()
    return People(
        y,
        z,
        domain,
        data.num_classes,
        data.num_groups,
        weight,
        None if rows.unit is None else rows.unit.cpu().numpy(),
    )


class Scorer(nn.Module):
    """One member for each fold, fitted on the other folds. New rows get the members' mean."""

    holds_rows = False
    takes_codes = False

    def __init__(self, hparams: HParams) -> None:
        super().__init__()
        self.hparams, self.data = hparams, hparams.data
        self.conditions = 1 if hparams["fair_notion"] == PARITY else self.data.num_classes

    def fit(self, train: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The positions of rows that some member did not train on, and that member's outputs for them."""
        raise NotImplementedError

    def stored(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def restore(self, stored: Mapping[str, Tensor], own_code: str | None) -> None:
        raise NotImplementedError

    def chances(self, outputs: np.ndarray, own_prices: bool) -> Chances:
        """`own_prices` says that the prices are of these rows' domain, so that no style is unfamiliar."""
        share = 1 if own_prices else self.hparams["unfamiliar_share"]
        return Chances.of(outputs, self.data.num_classes, self.data.num_groups, share)

    def held_back(self, train: Rows) -> list[np.ndarray]:
        """Each fold's rows. Many domains go to the folds whole, to be scored as a new one would be."""
        count = IMAGE_FOLDS if not self.data.is_table else 2 if len(train) >= TWO_FOLDS_FROM_ROWS else FOLDS
        if self.data.num_domains > FEW_DOMAINS:
            sizes, loads = train.domain.bincount().cpu().numpy(), np.zeros(count)
            fold_of_domain = np.zeros(len(sizes), int)
            for domain in np.argsort(-sizes, kind="stable"):
                fold_of_domain[domain] = loads.argmin()
                loads[loads.argmin()] += sizes[domain]
            if loads.max() < 2 * loads.mean() and self.data.is_table:
                folds = fold_of_domain[train.domain.cpu().numpy()]
                return [np.flatnonzero(folds == fold) for fold in range(count)]
        units = (
            np.arange(len(train))
            if train.unit is None
            else train.unit.unique(return_inverse=True)[1].cpu().numpy()
        )
        folds = np.random.RandomState(0).permutation(units.max() + 1)[units] % count
        return [np.flatnonzero(folds == fold) for fold in range(min(count, units.max() + 1))]


class Trees(Scorer):
    labels: list[Any]
    groups: list[Forest]
    takes_codes = True

    def fit(self, train: Rows) -> tuple[np.ndarray, np.ndarray]:
        train = train.coded()
        data, table, folds = self.data, self._columns(train), self.held_back(train)
        y, z, rounds = train.y.cpu().numpy(), train.z.cpu().numpy(), self.hparams["trees"]
        weights = None if train.weight is None else train.weight.cpu().numpy()
        given_label = table.with_category(y, data.num_classes) if self.conditions > 1 else table
        self.labels, self.groups, outputs = [], [], []
        for held in folds:
            fitting = np.setdiff1d(np.arange(len(y)), held, assume_unique=True)
            self.labels.append(self._fit_label(train, table, fitting, held))
            some = np.random.permutation(fitting)[:GROUP_ROWS]
            self.groups.append(Forest.fit(given_label, z, data.num_groups, weights, some, held, rounds))
            rows = train.subset(torch.from_numpy(held).to(train.device))
            outputs.append(rows.map(lambda x: self._mean_of(x, slice(-1, None))).cpu().numpy())
        return np.concatenate(folds), np.concatenate(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self._mean_of(x, slice(None))

    def stored(self) -> dict[str, Tensor]:
        return _arrays("label", self.labels) | _arrays("group", self.groups)

    def restore(self, stored: Mapping[str, Tensor], own_code: str | None) -> None:
        self.labels, self.groups = _forests("label", stored), _forests("group", stored)

    def _fit_label(self, train: Rows, table: Columns, fitting: np.ndarray, held: np.ndarray) -> Any:
        weights = None if train.weight is None else train.weight.cpu().numpy()
        y, rounds = train.y.cpu().numpy(), self.hparams["trees"]
        return Forest.fit(table, y, self.data.num_classes, weights, fitting, held, rounds)

    def _label_logits(self, member: Any, x: np.ndarray, table: Columns) -> np.ndarray:
        return member.logits(table)

    def _mean_of(self, x: Tensor, members: slice) -> Tensor:
        inputs = x.cpu().numpy()
        table = Columns.of(inputs, self.data.encoding)
        logits = [self._label_logits(member, inputs, table) for member in self.labels[members]]
        outputs = ensembles.mean_outputs(logits, self.groups[members], table, self.conditions)
        return torch.from_numpy(outputs).to(x.device)

    def _columns(self, train: Rows) -> Columns:
        """A few rows at a time, since their floats are far larger than their levels."""
        at_once = VALUES_AT_ONCE // len(self.data.encoding.names) + 1
        positions = torch.arange(len(train), device=train.device).split(at_once)
        parts = [Columns.of(train.inputs(part).cpu().numpy(), self.data.encoding) for part in positions]
        return Columns(
            np.hstack([p.levels for p in parts]), np.hstack([p.codes for p in parts]), parts[0].sizes
        )


class Estimators(Trees):
    """The user's scikit-learn classifier scores the label, and trees the group."""

    def stored(self) -> dict[str, Tensor]:
        from domainbed_fair.adapters import storage

        own_module = plugins.module_of(self.hparams["scorer"])
        files = (bytearray(storage.dumps(member, own_module)) for member in self.labels)
        tensors = {f"skops.{n}": torch.frombuffer(file, dtype=torch.uint8) for n, file in enumerate(files)}
        return tensors | _arrays("group", self.groups)

    def restore(self, stored: Mapping[str, Tensor], own_code: str | None) -> None:
        from domainbed_fair.adapters import storage

        self.groups = _forests("group", stored)
        files = [stored[f"skops.{n}"].numpy().tobytes() for n in range(len(self.groups))]
        if not own_code and storage.needs_own_code(files[0]):
            raise UserError(f"its scorer needs its own code: give --algorithm {self.hparams['scorer']}")
        own = (plugins.module_of(own_code), _unfitted(own_code)) if own_code else ()
        self.labels = [storage.loads(file, self.data, *own) for file in files]

    def _fit_label(self, train: Rows, table: Columns, fitting: np.ndarray, held: np.ndarray) -> Any:
        from domainbed_fair.adapters import estimators, storage

        rows = train.subset(torch.from_numpy(fitting).to(train.device))
        x, weights = (
            rows.map(torch.clone).cpu().numpy(),
            None if rows.weight is None else rows.weight.cpu().numpy(),
        )
        member = estimators.fit(
            _unfitted(self.hparams["scorer"]),
            x,
            rows.y.cpu().numpy(),
            self.data.encoding,
            self.data.num_classes,
            seed=np.random.randint(1 << 31),
            weights=weights,
        )
        self.holds_rows |= storage.holds_rows(member, x)
        return member

    def _label_logits(self, member: Any, x: np.ndarray, table: Columns) -> np.ndarray:
        return member.logits(x)


class Networks(Scorer):
    """On images there is time for one network only."""

    def __init__(self, hparams: HParams) -> None:
        super().__init__(hparams)
        self.hparams = hparams | {"pretrain_steps": hparams["pretrain_steps"] or self.data.total_steps}
        self.members = nn.ModuleList()

    def fit(self, train: Rows) -> tuple[np.ndarray, np.ndarray]:
        folds, outputs = self.held_back(train)[: None if self.data.is_table else 1], []
        self.members = nn.ModuleList()
        for held in folds:
            self.members.append(member := TwoHeads(self.hparams).to(train.device))
            fitting = np.setdiff1d(np.arange(len(train)), held, assume_unique=True)
            member.fit(train.subset(torch.from_numpy(fitting).to(train.device)))
            outputs.append(train.map(member, torch.from_numpy(held).to(train.device)).cpu().numpy())
        return np.concatenate(folds), np.concatenate(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members]).mean(0)

    def stored(self) -> dict[str, Tensor]:
        return {name: value.cpu().contiguous().clone() for name, value in self.members.state_dict().items()}

    def restore(self, stored: Mapping[str, Tensor], own_code: str | None) -> None:
        count = len({name.partition(".")[0] for name in stored})
        self.members = nn.ModuleList(TwoHeads(self.hparams) for _ in range(count))
        self.members.load_state_dict(stored)
        self.members.requires_grad_(False).eval()


def _unfitted(spec: str) -> Any:
    from domainbed_fair.adapters import estimators

    return estimators.made_by(plugins.load_object(spec, "scorer"), spec)


def _arrays(target: str, forests: Sequence[Forest]) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in ensembles.as_arrays(target, forests).items()}


def _forests(target: str, stored: Mapping[str, Tensor]) -> list[Forest]:
    return ensembles.forests_in(target, {name: values.numpy() for name, values in stored.items()})
