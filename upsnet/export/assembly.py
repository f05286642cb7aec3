"""Joining the resizing, the traced network and the panoptic head into one graph."""

from collections.abc import Sequence

import onnx
from onnx import helper

from upsnet.config import TestConfig
from upsnet.export.graph import FLOAT, UINT8, Graph, Value
from upsnet.export.operators import DOMAIN, OPERATORS
from upsnet.export.panoptic_head import fuse
from upsnet.export.resizing import input_size, resize
from upsnet.export.tracing import trace
from upsnet.model import PanopticModel
from upsnet.structures.outputs import Detections
from upsnet.weights.onnx_file import MIN_SCORE, NETWORK_OUTPUTS, RESIZED


def assemble(model: PanopticModel, test: TestConfig) -> onnx.ModelProto:
    """Build the graph from `image` to `ids`, `category_ids` and `scores`."""
    graph, config, network = Graph(), model.config, trace(model, test).graph
    image = graph.input("image", FLOAT if config.pixel_ranges else UINT8, ["height", "width", config.image_channels])
    original = image.size(0), image.size(1)
    resized = graph.rename(resize(image, original, input_size(original, test)), RESIZED)

    size, multiple = (resized.size(0), resized.size(1)), model.size_multiple
    pixels = resized.op("Pad", graph.vector(0, 0, 0, *((multiple - side % multiple) % multiple for side in size), 0))
    graph.rename(graph.constant(test.lowest_threshold, FLOAT), MIN_SCORE)
    results = _insert(graph, network, [pixels[None], graph.vector(*size)[None]])
    semantic, *columns = map(graph.rename, results, NETWORK_OUTPUTS)

    found = Detections(*columns) if columns else None
    ids, category_ids, scores = fuse(semantic, found, size, original, model.categories, config, test)
    result = graph.model(
        {
            "ids": (ids, ["height", "width"]),
            "category_ids": (category_ids, ["segments"]),
            "scores": (scores, ["segments"]),
        }
    )
    result.graph.initializer.extend(network.initializer)
    return result


def _insert(graph: Graph, network: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
    """Add the traced nodes to the graph, with our operators spelt out, and return the network's outputs."""
    for value, wanted in zip(inputs, network.input, strict=True):
        graph.rename(value, wanted.name)
    for node in network.node:
        if node.domain != DOMAIN:
            graph.nodes.append(node)
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        values = [Value(graph, name, FLOAT) for name in node.input]
        if node.op_type == "nms":  # it never keeps a NaN
            values[1] = values[1].where(values[1] > Value(graph, MIN_SCORE, FLOAT), float("nan"))
        results = OPERATORS[node.op_type](*values, **attributes)
        for result, name in zip(results, node.output, strict=True):
            graph.rename(result, name)
    return [Value(graph, output.name, output.type.tensor_type.elem_type) for output in network.output]
