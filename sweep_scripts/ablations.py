"""FEDORAPlus without one ingredient each, as plug-ins for `levels_ablation.sh`."""

import dataclasses
from unittest import mock

import torch

from domainbed_fair.adapters.scorers import people_of
from domainbed_fair.algorithms import FEDORAPlus
from domainbed_fair.correction import fitting


class _Refitted(FEDORAPlus):
    def prepare(self, train):
        data, (rows, outputs) = self.hparams.data, self.scorer.fit(train)
        outputs, people = self.changed(
            train.subset(torch.from_numpy(rows)), outputs, people_of(train, data)[rows]
        )
        chances = self.scorer.chances(outputs, own_prices=False)
        self.frontier = fitting.fit_frontier(chances, people, self.hparams["fair_notion"], data.rule)


class InSampleScores(_Refitted):
    """The correction is fitted on the scores of rows that the scorer trained on."""

    def changed(self, rows, outputs, people):
        return rows.map(self.scorer).numpy(), people


class PooledLevel(_Refitted):
    """The level is met on the pooled sources, with no thought for a new domain."""

    def changed(self, rows, outputs, people):
        return outputs, dataclasses.replace(people, domain=0 * people.domain)


class OneMember(_Refitted):
    """New rows are scored by one fold's trees, and not by the mean of all."""

    def changed(self, rows, outputs, people):
        del self.scorer.labels[1:], self.scorer.groups[1:]
        return outputs, people


class OtherPenalty(FEDORAPlus):
    """The reverse of the default: prices are fitted to many domains pooled, and to each of a few."""

    def prepare(self, train):
        path = fitting._path
        with mock.patch.object(fitting, "_path", lambda *given: path(*given[:-1], not given[-1])):
            super().prepare(train)
