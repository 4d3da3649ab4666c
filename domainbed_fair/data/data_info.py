"""What an algorithm may know about its data beyond the arguments of its constructor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from domainbed_fair.data.encoding import Numeric, TableEncoding
from domainbed_fair.lib.distributions import Kind


@dataclass(frozen=True)
class DataInfo:
    """Available as `hparams.data`. It describes the source training rows only."""

    input_shape: tuple[int, ...]
    kind: Kind
    cell_counts: np.ndarray  # source domains × classes × groups
    total_steps: int = 1000
    encoding: TableEncoding = TableEncoding(())  # empty for images
    photographs: bool = False  # flips and colour changes keep the label and the group
    adapting: bool = False  # `update` gets unlabeled target rows
    bfloat16: bool = False  # convolutions run in reduced precision
    cuda_graphs: bool = False  # steps may be recorded and replayed
    load_pretrained: bool = True  # off when stored weights are about to replace the backbone's

    @property
    def num_domains(self) -> int:
        return self.cell_counts.shape[0]

    @property
    def num_classes(self) -> int:
        return self.cell_counts.shape[1]

    @property
    def num_groups(self) -> int:
        return self.cell_counts.shape[2]

    @property
    def is_table(self) -> bool:
        return self.kind == "table"


class HParams(dict[str, Any]):
    """The hyperparameters, which are recorded, and `data`, which is not."""

    data: DataInfo

    def __init__(self, values: Mapping[str, Any], data: DataInfo) -> None:
        super().__init__(values)
        self.data = data


def with_data(
    hparams: Mapping[str, Any], input_shape: Sequence[int], num_classes: int = 2, num_domains: int = 1
) -> HParams:
    """Accept a plain dict, as code written for DomainBed passes: two groups, and inputs taken as they are."""
    if isinstance(hparams, HParams):
        return hparams
    shape, counts = tuple(input_shape), np.ones((num_domains, num_classes, 2), int)
    if len(shape) == 1:
        encoding = TableEncoding(tuple(Numeric(f"x{index}", 0.0) for index in range(shape[0])))
        return HParams(hparams, DataInfo(shape, "table", counts, encoding=encoding))
    return HParams(hparams, DataInfo(shape, "small_image" if max(shape[1:]) <= 64 else "image", counts))
