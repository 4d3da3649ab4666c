"""A table's raw columns as a graph's inputs, encoded as `TableEncoding` does."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from domainbed_fair.data.categories import TRUTHS, category_key, number_in
from domainbed_fair.data.encoding import DEVIATIONS_OF_INFINITY, Categorical, Numeric, TableEncoding
from domainbed_fair.deploy.onnx_files.graph import Graph
from domainbed_fair.readers.cells import MISSING, Cells
from domainbed_fair.readers.schema import Input


@dataclass
class Encoded:
    numbers: list[str]  # each rows × 1, as float32
    codes: list[str]  # each row's input within a block, from 1, or 0 for none
    encoding: TableEncoding

    def dense(self, graph: Graph) -> str:
        blocks = (
            graph.cast(graph("Equal", graph("Unsqueeze", codes, [1]), np.arange(1, size + 1)), np.float32)
            for codes, size in zip(self.codes, self.encoding.block_sizes, strict=True)
        )
        return graph("Concat", *self.numbers, *blocks, axis=1)


def table_inputs(graph: Graph, encoding: TableEncoding, inputs: Iterable[Input]) -> Encoded:
    schema, numbers, codes = {column.name: column for column in inputs}, [], []
    for numeric in encoding.numeric:
        values = graph("Unsqueeze", graph.input(numeric.name, np.float32), [1])
        for code in schema.get(numeric.name, Input("")).missing:
            if (number := number_in(category_key(code))) is not None:
                values = graph("Where", graph("Equal", values, np.float32(number)), np.float32("nan"), values)
        numbers.append(encoded_number(graph, values, numeric))
    for block in encoding.categorical:
        known = spellings(block, schema.get(block.name, Input("")))
        other = int(block.codes_of(("\0",))[0]) + 1
        attributes = {
            "keys_strings": list(known),
            "values_int64s": list(known.values()),
            "default_int64": other,
        }
        codes.append(graph("LabelEncoder", graph.input(block.name, str), **attributes))
    return Encoded(numbers, codes, encoding)


def encoded_number(graph: Graph, values: str, column: Numeric) -> str:
    values = graph.cast(values, np.float64)
    values = graph("Where", graph("IsNaN", values), column.fill, values)
    if not column.edges:
        standard = graph("Div", graph("Sub", values, column.center), column.scale)
        bounded = graph("Mul", graph("Sign", standard), DEVIATIONS_OF_INFINITY)
        return graph.cast(graph("Where", graph("IsInf", standard), bounded, standard), np.float32)
    # Interpolation, as the number of bins that the value has passed.
    edges = np.array(column.edges)
    widths = np.diff(edges) if len(edges) > 1 else np.ones(1)
    ramps = graph(
        "Clip", graph("Div", graph("Sub", values, edges[: len(widths)]), widths), 0.0, float(len(edges) > 1)
    )
    places = graph("Mul", graph("ReduceSum", ramps, [1]), 2 / len(widths))
    return graph.cast(graph("Sub", places, 1.0), np.float32)


def spellings(block: Categorical, column: Input) -> dict[str, int]:
    """A graph cannot tidy text, so it lists the usual spellings, with what the reader makes of each."""
    words = {*block.categories, *MISSING, *TRUTHS, *column.missing, "NaN"}
    words |= {f"{word}{end}" for word in words for end in (".", ".0")}
    texts = sorted({cased for word in words for cased in (word, word.lower(), word.upper(), word.title())})
    texts += [f" {text}" for text in texts]
    cells = Cells(pa.chunked_array([texts]), na_is_a_name=column.na_is_a_name).without(column.missing)
    found = cells.categories().with_missing()
    return dict(zip(texts, (block.codes_of(found.names)[found.codes] + 1).tolist(), strict=True))
