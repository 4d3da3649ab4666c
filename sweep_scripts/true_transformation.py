"""FEDORA with the T that made FactorTable's rows, as plug-ins for `factor_table.sh`."""

import numpy as np
import torch
from torch import nn

from domainbed_fair.algorithms import FEDORA, FEDORA_NoFair
from domainbed_fair.readers import factors


class TrueTransformation(nn.Module):
    """It keeps the semantic factor, and draws the sensitive factor and the style from N(0, 1)."""

    def __init__(self, hparams):
        super().__init__()
        self.columns = hparams.data.encoding.numeric

    def fit(self, train):
        """There is nothing to learn."""

    def forward(self, x, z, reach):
        rows = np.stack(
            [column.decode(values) for column, values in zip(self.columns, x.T.numpy(), strict=True)], 1
        )
        sensitive, style = torch.randn(2, len(x)).numpy()
        new = factors.rendered(factors.Factors(factors.factors_of(rows).semantic, sensitive, style))
        encoded = np.stack(
            [column.encode(values) for column, values in zip(self.columns, new.T, strict=True)], 1
        )
        return torch.from_numpy(encoded).float(), torch.from_numpy(sensitive > 0).long()


class TrueT(FEDORA):
    HPARAMS = {"t_anchor": 0.0}
    TRANSFORMATION = TrueTransformation


class TrueT_NoFair(FEDORA_NoFair):
    HPARAMS = {"t_anchor": 0.0}
    TRANSFORMATION = TrueTransformation
