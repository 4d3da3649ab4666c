"""What a practitioner would use today, as a plug-in. It needs `pip install fairlearn`."""

import torch
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

from domainbed_fair.algorithms import Algorithm, Minibatches
from domainbed_fair.data.batches import Rows, Unlabeled
from domainbed_fair.lib.hashing import digest


class Fairlearn(Algorithm):
    """`ExponentiatedGradient` over gradient boosting. It gives decisions only, so its AUCs mean little."""

    HPARAMS = {"parity_bound": 0.015, "quantile_bins": 255}  # as many bins as the trees use
    FAIRNESS = "dp"

    def prepare(self, train: Rows) -> None:
        self.reduction = ExponentiatedGradient(
            HistGradientBoostingClassifier(random_state=0),
            DemographicParity(difference_bound=self.hparams["parity_bound"]),
        )
        x, y, z = (values.cpu().numpy() for values in (train.map(torch.clone), train.y, train.z))
        self.reduction.fit(x, y, sensitive_features=z)
        self.decisions: dict[str, Tensor] = {}

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled | None = None) -> dict[str, float]:
        return {}

    def predict(self, x: Tensor) -> Tensor:
        rows = x.cpu().numpy()
        if (key := digest(rows)) not in self.decisions:  # every checkpoint asks again
            self.decisions[key] = torch.as_tensor(self.reduction.predict(rows, random_state=0))
        return torch.eye(2)[self.decisions[key]].to(x.device)
