"""From a model to its graph: the preprocessing, the scorer, the correction and the decision."""

import copy
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from domainbed_fair import algorithms, networks
from domainbed_fair.adapters import scorers
from domainbed_fair.correction import chances
from domainbed_fair.data.samples import Column
from domainbed_fair.deploy.models import Model
from domainbed_fair.deploy.onnx_files import columns, trees
from domainbed_fair.deploy.onnx_files.graph import Graph
from domainbed_fair.lib import outputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers.schema import Schema

CHECKED_ROWS, CHECKED_IMAGES = 256, 4
TOLERANCE = 1e-3  # of a probability
MOST_DIFFERING = 0.02  # of the made-up rows: one may lie on a cut, or happen to be a missing-value code


def serialized(model: Model) -> bytes:
    """It is run on made-up rows first, and refused unless it scores them as the model does."""
    model = copy.deepcopy(model)
    for module in (part for owner in (model.classifier, model.backbone) if owner for part in owner.modules()):
        if isinstance(module, networks.Convolutional):
            module.reduced = False  # a graph computes in float32
    graph, classes = Graph(), model.info["classes"]
    probabilities = graph("Softmax", _logits(graph, model), axis=1)
    if threshold := model.info.get("threshold"):
        decisions = graph.cast(graph("GreaterOrEqual", graph.columns(probabilities, 1), threshold), np.int64)
    else:
        decisions = graph("ArgMax", probabilities, axis=1, keepdims=0)
    results: dict[str, Any] = {
        "probabilities": (graph.cast(probabilities, np.float32), np.float32, [len(classes)]),
        "prediction": (graph("Gather", np.array(classes, object), decisions), str, []),
    }
    written = graph.finished(results, outputs.MAKER).SerializeToString()
    _check(written, model)
    return written


def _logits(graph: Graph, model: Model) -> str:
    classifier: Any = model.classifier
    is_corrected, encoding = isinstance(classifier, algorithms.FEDORAPlus), model.data.encoding
    scorer, table = getattr(classifier, "scorer", None), None
    if isinstance(scorer, scorers.Estimators) or (
        isinstance(classifier, algorithms._Estimator) and not _is_plain_boosting(classifier)
    ):
        raise UserError(
            "ONNX holds the networks, FEDORAPlus's trees, GradientBoosting and Reweighing; name this "
            "one .safetensors"
        )
    if any(block.sensitive for block in encoding.categorical):
        raise UserError("ONNX holds no model with sensitive_input; name it .safetensors")

    if size := model.image_size:
        pixels = graph.cast(graph.input("image", np.uint8, [size, size, 3]), np.float32)
        x, example = (
            graph("Div", graph("Transpose", pixels, perm=[0, 3, 1, 2]), np.float32(255)),
            torch.zeros(2, 3, size, size),
        )
        if model.backbone:
            features = graph.network(model.backbone, model.backbone, x, example)
            places = (int(column.name.split()[-1]) for column in encoding.numeric)
            numbers = [
                columns.encoded_number(graph, graph.columns(features, [place]), column)
                for place, column in zip(places, encoding.numeric, strict=True)
            ]
            table = columns.Encoded(numbers, [], encoding)
    else:
        schema = model.info["schema"]
        table = columns.table_inputs(
            graph, encoding, Schema.from_json(schema).inputs if "inputs" in schema else ()
        )

    if table and isinstance(scorer, scorers.Trees):
        return _corrected(graph, _tree_outputs(graph, scorer, table), classifier)
    if table and isinstance(classifier, algorithms._Estimator):
        return trees.boosting_logits(graph, classifier.scorer, table)
    if table:
        x, example = table.dense(graph), torch.zeros(2, encoding.width)

    def function(inputs: Tensor) -> Tensor:
        return classifier.scorer(inputs) if is_corrected else classifier.predict(inputs)

    scores = graph.cast(graph.network(classifier, function, x, example), np.float64)
    return _corrected(graph, scores, classifier) if is_corrected else scores


def _is_plain_boosting(classifier: Any) -> bool:
    return isinstance(classifier, algorithms.GradientBoosting) and not isinstance(
        classifier, algorithms.Fairlearn
    )


def _tree_outputs(graph: Graph, scorer: scorers.Trees, table: columns.Encoded) -> str:
    levels, sizes = trees.levels_of(graph, table), table.encoding.block_sizes
    rows = graph("Shape", (levels + table.codes)[0], end=1)
    members = []
    for label, group in zip(scorer.labels, scorer.groups, strict=True):
        parts = [trees.forest_logits(graph, label, levels, table.codes, sizes)]
        for condition in range(scorer.conditions):
            codes = (
                [*table.codes, graph("Expand", [condition + 1], rows)]
                if scorer.conditions > 1
                else table.codes
            )
            parts.append(trees.forest_logits(graph, group, levels, codes, [*sizes, scorer.conditions]))
        members.append(graph("Concat", *parts, axis=1))
    mean = graph("Div", graph("Sum", *members), float(len(members)))
    return graph("Pad", mean, [0, 0, 0, 1], chances.FAMILIAR)


def _corrected(graph: Graph, scores: str, model: algorithms.FEDORAPlus) -> str:
    """As `Chances.logits`, from the scorer's outputs."""
    data, conditions = model.hparams.data, model.scorer.conditions
    classes, groups = data.num_classes, data.num_groups
    logs = graph("LogSoftmax", graph.columns(scores, range(classes)), axis=1)
    by_label = graph(
        "Reshape",
        graph.columns(scores, range(classes, classes + conditions * groups)),
        [-1, conditions, groups],
    )
    cells = graph("Transpose", graph("Softmax", by_label, axis=2), perm=[0, 2, 1])
    if conditions > 1:
        cells = graph("Mul", cells, graph("Unsqueeze", graph("Exp", logs), [1]))
    prices = np.array(model.frontier.at(model.hparams["fairness_level"]).prices)
    shifts = graph("MatMul", graph("Flatten", cells), prices.T.copy())
    if not model.frontier.calibration:
        share = model.hparams["unfamiliar_share"]
        shifts = graph(
            "Mul",
            shifts,
            graph(
                "Add", graph("Mul", graph("Sigmoid", graph.columns(scores, [-1])), 1.0 - share), float(share)
            ),
        )

    def score_of(values: str) -> str:
        return graph("Add", graph("Exp", values), graph("Mul", values, chances.LOG_SHARE))

    wanted = graph("Add", score_of(logs), shifts)
    logs = graph("Log", graph("Max", wanted, chances.LOG_SHARE))
    for _ in range(chances.NEWTON_STEPS):
        slopes = graph("Add", graph("Exp", logs), chances.LOG_SHARE)
        logs = graph("Sub", logs, graph("Div", graph("Sub", score_of(logs), wanted), slopes))
    return logs


def _check(written: bytes, model: Model) -> None:
    rng, encoding = np.random.default_rng(0), model.data.encoding
    given: dict[str, np.ndarray]
    if size := model.image_size:
        given = {"image": rng.integers(256, size=(CHECKED_IMAGES, size, size, 3), dtype=np.uint8)}
        expected = model.probabilities(given["image"])
    else:
        numbers = {
            c.name: c.decode(rng.uniform(-1, 1, CHECKED_ROWS)).astype(np.float32) for c in encoding.numeric
        }
        codes = {c.name: rng.integers(len(c.categories), size=CHECKED_ROWS) for c in encoding.categorical}
        given = numbers | {
            c.name: np.array(c.categories, object)[codes[c.name]] for c in encoding.categorical
        }
        stored = [*map(Column, numbers), *(Column(c.name, c.categories) for c in encoding.categorical)]
        x = np.stack([*numbers.values(), *codes.values()], 1).astype(np.float32)
        expected = model.probabilities(x, tuple(stored))
    session = onnxruntime.InferenceSession(written, providers=["CPUExecutionProvider"])
    differing = np.abs(session.run(None, given)[0] - expected).max(1) > TOLERANCE
    if differing.mean() > MOST_DIFFERING:
        raise UserError(
            "this model scores otherwise as an ONNX graph, so it is not written; name it .safetensors"
        )
