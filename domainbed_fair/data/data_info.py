"""What an algorithm may know about its data beyond the arguments of its constructor."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from domainbed_fair.data.encoding import Numeric, TableEncoding
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.distributions import Kind
from domainbed_fair.lib.errors import UserError

LARGEST_SMALL_IMAGE = 64  # pixels a side
_CURRENT: ContextVar[DataInfo | None] = ContextVar("data", default=None)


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
    weighted: bool = False  # rows have weights, and `cell_counts` adds them up, scaled to a mean of 1
    rule: Rule = Rule()  # that turns scores into decisions
    load_pretrained: bool = True  # off when stored weights are about to replace the backbone's
    assumed: bool = False  # made up from a plain dict, so the groups and the encoding are not known

    @property
    def num_domains(self) -> int:
        return self.cell_counts.shape[0]

    @property
    def num_classes(self) -> int:
        return self.cell_counts.shape[1]

    @property
    def num_groups(self) -> int:
        self.require_real()
        return self.cell_counts.shape[2]

    @property
    def is_table(self) -> bool:
        return self.kind == "table"

    def require_real(self) -> None:
        if self.assumed:
            raise UserError(
                "this algorithm needs the data's groups or encoding, which a plain dict of hyperparameters "
                "lacks; run it with `train` or `sweep`, or pass with_data(hparams, ..., num_groups=N)"
            )

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Within the block, a plain dict such as `{**hparams}` is taken to be about this data."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def construct[Made](self, algorithm: Callable[..., Made], hparams: Mapping[str, Any]) -> Made:
        with self.as_current():
            return algorithm(self.input_shape, self.num_classes, self.num_domains, HParams(hparams, self))


class HParams(dict[str, Any]):
    """The hyperparameters, which are recorded, and `data`, which is not."""

    data: DataInfo

    def __init__(self, values: Mapping[str, Any], data: DataInfo) -> None:
        super().__init__(values)
        self.data = data

    def copy(self) -> HParams:
        return HParams(self, self.data)

    def __or__(self, other: Any) -> Any:
        return HParams({**self, **other}, self.data)

    def __ror__(self, other: Any) -> Any:
        return HParams({**other, **self}, self.data)


def with_data(
    hparams: Mapping[str, Any],
    input_shape: Sequence[int],
    num_classes: int = 2,
    num_domains: int = 1,
    num_groups: int | None = None,
) -> HParams:
    """Accept a plain dict, as code written for DomainBed passes.

    In a job it gets the job's data. Elsewhere inputs are taken as they are, and whatever needs groups is
    refused unless `num_groups` is given.
    """
    data, shape = hparams.data if isinstance(hparams, HParams) else _CURRENT.get(), tuple(input_shape)
    if data is None:
        counts = np.ones((num_domains, num_classes, num_groups or 2), int)
        data = DataInfo((), "table", counts, assumed=num_groups is None)
    if shape != data.input_shape:  # a network over other inputs, such as features, has no columns
        encoding, kind = TableEncoding(()), data.kind
        if len(shape) == 1:
            kind = "table"
            encoding = TableEncoding(tuple(Numeric(f"x{index}", 0.0) for index in range(shape[0])))
        elif data.is_table:
            kind = "small_image" if max(shape[1:]) <= LARGEST_SMALL_IMAGE else "image"
        data = dataclasses.replace(data, input_shape=shape, kind=kind, encoding=encoding)
    return hparams if isinstance(hparams, HParams) and hparams.data is data else HParams(hparams, data)
