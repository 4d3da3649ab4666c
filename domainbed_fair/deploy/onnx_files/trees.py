"""Boosted trees as ONNX's tree ensemble."""

from typing import Any

import numpy as np

from domainbed_fair.adapters import estimators, forest
from domainbed_fair.deploy.onnx_files.columns import Encoded
from domainbed_fair.deploy.onnx_files.graph import Graph

BITS = 32  # in a word of scikit-learn's sets of categories


def levels_of(graph: Graph, table: Encoded) -> list[str]:
    """The numeric columns as `forest.Columns` has them."""
    levels = []
    for values, column in zip(table.numbers, table.encoding.numeric, strict=True):
        scaled = graph(
            "Div", graph.cast(values, np.float64), 1.0 if column.edges else float(forest.DEVIATIONS)
        )
        level = graph("Mul", graph("Add", graph("Clip", scaled, -1.0, 1.0), 1.0), forest.LEVELS / 2)
        levels.append(graph.cast(graph("Round", level), np.float32))
    return levels


def forest_logits(
    graph: Graph, trees: forest.Forest, levels: list[str], codes: list[str], sizes: list[int]
) -> str:
    starts = np.cumsum([0, *(size + 1 for size in sizes)])
    ranks = [
        graph("Gather", order[start : start + size + 1, None].astype(np.float32), own)
        for order in trees.ranks
        for own, start, size in zip(codes, starts, sizes, strict=False)
    ]
    (outputs, rounds, width), classes = trees.leaves.shape, len(trees.intercepts)
    node = np.arange(2 * width - 1)
    is_leaf, padding = node >= width - 1, np.zeros(width, int)
    described = [
        (
            classes - outputs + tree // rounds,
            {
                "is_leaf": is_leaf,
                "feature_idx": np.r_[trees.inputs[:, tree], padding],
                "num_threshold": np.r_[trees.cuts[:, tree], padding],
                "left": np.where(is_leaf, 0, 2 * node + 1),
                "right": np.where(is_leaf, 0, 2 * node + 2),
                "value": np.r_[padding[1:], trees.leaves.reshape(-1, width)[tree]],
            },
        )
        for tree in range(outputs * rounds)
    ]
    return _ensemble(graph, graph("Concat", *levels, *ranks, axis=1), described, trees.intercepts)


def boosting_logits(graph: Graph, scorer: estimators.Scorer, table: Encoded) -> str:
    """For `GradientBoosting`. Each split on categories becomes an input, which is 1 for the right."""
    (model,), encoding = scorer.members, table.encoding
    inputs = []
    for values, column in zip(table.numbers, encoding.numeric, strict=True):
        if column.edges:
            steps = max(estimators.LEVELS, column.bins) / 2
            values = graph("Div", graph("Round", graph("Mul", graph.cast(values, np.float64), steps)), steps)
        inputs.append(graph.cast(values, np.float32))
    # The model puts its categorical inputs first. Each is part of a block, and counts the codes seen.
    parts = [
        (block, start)
        for block, size in enumerate(encoding.block_sizes)
        for start in range(0, size, estimators.LEVELS)
    ]
    seen = model._preprocessor.named_transformers_["encoder"].categories_ if parts else []
    with_trees = model.classes_[1:] if len(model.classes_) == 2 else model.classes_
    intercepts = np.full(scorer.num_classes, np.log(estimators.LEAST_PROBABILITY))
    intercepts[model.classes_] = 0
    intercepts[with_trees] = model._baseline_prediction[0]

    described = []
    for trees in model._predictors:
        for label, tree in zip(with_trees, trees, strict=True):
            nodes = {
                name: tree.nodes[name].astype(float if name in ("value", "num_threshold") else int)
                for name in tree.nodes.dtype.names
            }
            read = nodes["feature_idx"]
            nodes["feature_idx"] = np.maximum(read - len(parts), 0)
            for split in np.flatnonzero(nodes["is_categorical"] * (1 - nodes["is_leaf"])):
                (block, start), known = parts[read[split]], seen[read[split]]
                codes = np.arange(encoding.block_sizes[block] + 1) - start
                codes = np.where((codes > 0) & (codes <= estimators.LEVELS), codes, 0)
                places = np.searchsorted(known, codes).clip(max=len(known) - 1)
                in_left = (
                    tree.raw_left_cat_bitsets[nodes["bitset_idx"][split]][places // BITS] >> places % BITS & 1
                )
                goes_left = np.where(known[places] == codes, in_left, nodes["missing_go_to_left"][split])
                nodes["feature_idx"][split], nodes["num_threshold"][split] = len(inputs), 0.5
                inputs.append(graph("Gather", 1 - goes_left[:, None].astype(np.float32), table.codes[block]))
            described.append((label, nodes))
    return _ensemble(graph, graph("Concat", *inputs, axis=1), described, intercepts)


def _ensemble(graph: Graph, x: str, trees: list[tuple[int, dict[str, Any]]], intercepts: np.ndarray) -> str:
    """Each tree is its class, and its nodes under scikit-learn's names."""
    sizes = [len(nodes["value"]) for _, nodes in trees]
    nodes = {name: np.concatenate([own[name] for _, own in trees]) for name in trees[0][1]}
    tree, node = np.arange(len(trees)).repeat(sizes), np.concatenate([np.arange(size) for size in sizes])
    is_leaf, label = nodes["is_leaf"].astype(bool), np.repeat([label for label, _ in trees], sizes)
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": nodes["feature_idx"],
        "nodes_values": nodes["num_threshold"].astype(float),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": nodes["left"],
        "nodes_falsenodeids": nodes["right"],
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": label[is_leaf],
        "target_weights": nodes["value"][is_leaf].astype(float),
    }
    lists = {name: values.tolist() for name, values in attributes.items()}
    sums = graph("TreeEnsembleRegressor", x, n_targets=len(intercepts), **lists)
    return graph("Add", graph.cast(sums, np.float64), intercepts)
