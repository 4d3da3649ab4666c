"""FEDORAPlus as model files of format 1 hold it: one network, and prices on its logits."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from domainbed_fair import algorithms, networks


class _FirstFEDORAPlus(algorithms.Algorithm):
    """It only predicts. Its second head guesses a row's (domain, group) cell, and each cell has a price."""

    prices: Tensor

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Mapping[str, Any]
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.featurizer = networks.Featurizer(input_shape, self.hparams)
        self.classifier = networks.Classifier(
            self.featurizer.n_outputs, num_classes, hparams["nonlinear_classifier"]
        )

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        self.prices = weights["correction.prices"]
        self.head = nn.Linear(self.featurizer.n_outputs, len(self.prices) + 1)
        start = "average.network."
        self.load_state_dict(
            {name.removeprefix(start): value for name, value in weights.items() if name.startswith(start)}
        )

    def predict(self, x: Tensor) -> Tensor:
        features = self.featurizer(x)
        return self.classifier(features) + self.head(features).softmax(1)[:, :-1] @ self.prices
