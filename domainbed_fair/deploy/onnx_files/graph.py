"""A graph that is written one operator at a time."""

import itertools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn

OPSETS = {"": 18, "ai.onnx.ml": 3}
ML_OPERATORS = ("LabelEncoder", "TreeEnsembleRegressor")
IR_VERSION = 10
ROWS = "rows"


class Graph:
    """A value is known by its name. Any other operand becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self._names = (f"#{number}" for number in itertools.count())

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        domain, output = "ai.onnx.ml" if operator in ML_OPERATORS else "", next(self._names)
        self.nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def constant(self, value: Any) -> str:
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name

    def input(self, name: str, dtype: type, shape: Sequence[int] = ()) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, _type(dtype), [ROWS, *shape]))
        return name

    def cast(self, value: str, dtype: type) -> str:
        return self("Cast", value, to=_type(dtype))

    def columns(self, value: str, which: Any) -> str:
        return self("Gather", value, np.array(which, np.int64), axis=1)

    def network(self, owner: nn.Module, function: Callable[[Tensor], Tensor], x: str, example: Tensor) -> str:
        """`function` of x, by PyTorch's own exporter. It may read the weights of `owner`."""
        exporter = logging.getLogger("torch.onnx")
        level = exporter.level
        exporter.setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                exported = torch.onnx.export(
                    _Function(owner, function).eval(),
                    (example,),
                    opset_version=OPSETS[""],
                    dynamic_shapes=({0: ROWS},),
                    dynamo=True,
                    verbose=False,
                )
        finally:
            exporter.setLevel(level)
        assert exported is not None
        part = onnx.compose.add_prefix_graph(exported.model_proto.graph, next(self._names))
        for entry in (*part.node, *part.initializer):
            del entry.metadata_props[:]  # they hold stack traces, with this machine's paths
            entry.doc_string = ""
        self.nodes += [helper.make_node("Identity", [x], [part.input[0].name]), *part.node]
        self.constants += part.initializer
        return part.output[0].name

    def finished(self, outputs: dict[str, tuple[str, type, Sequence[int]]], maker: str) -> Any:
        """For each output's name: its value, its type, and the shape of one row."""
        described = []
        for name, (value, dtype, shape) in outputs.items():
            while name in (entry.name for entry in self.inputs):
                name = f"model_{name}"
            self.nodes.append(helper.make_node("Identity", [value], [name]))
            described.append(helper.make_tensor_value_info(name, _type(dtype), [ROWS, *shape]))
        graph = helper.make_graph(self.nodes, "model", self.inputs, described, self.constants)
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, producer_name=maker, ir_version=IR_VERSION)


class _Function(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _type(dtype: type) -> int:
    return onnx.TensorProto.STRING if dtype is str else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
