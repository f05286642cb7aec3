"""Joining the resizing, the traced network and the panoptic head into one graph."""

from collections.abc import Sequence

import onnx
from onnx import helper

from upsnet.config import TestConfig
from upsnet.export.graph import FLOAT, UINT8, Graph, Value
from upsnet.export.operators import DOMAIN, OPERATORS
from upsnet.export.panoptic_head import Slots, fuse
from upsnet.export.resizing import input_size, resize
from upsnet.export.tracing import trace
from upsnet.model import UPSNet
from upsnet.model.outputs import MASK_SIZE


def assemble(model: UPSNet, test: TestConfig, *, stop_at_detections: bool = False) -> onnx.ModelProto:
    """The graph from `image` to `ids`, `category_ids` and `scores`, or else to the four columns of `Slots`."""
    graph, config, network = Graph(), model.config, trace(model, test).graph
    image = graph.input("image", FLOAT if config.pixel_ranges else UINT8, ["height", "width", config.image_channels])
    original = image.size(0), image.size(1)
    size, multiple = input_size(original, test), model.geometry.size_multiple
    margins = ((multiple - side % multiple) % multiple for side in size)
    pixels = resize(image, original, size).op("Pad", graph.vector(0, 0, 0, *margins, 0))
    semantic, *columns = _insert(graph, network, [pixels[None], graph.vector(*size)[None]])
    found = Slots(*columns) if columns else None
    outputs: dict[str, tuple[Value, Sequence[int | str | None] | None]]
    if stop_at_detections:
        shapes: list[list[int]] = [[4], [], [], [MASK_SIZE, MASK_SIZE]]
        outputs = {
            f"slot_{name}": (v, ["slots", *s]) for name, v, s in zip(Slots._fields, columns, shapes, strict=True)
        }
    else:
        ids, category_ids, scores = fuse(semantic, found, size, original, model.categories, config, test)
        outputs = {
            "ids": (ids, ["height", "width"]),
            "category_ids": (category_ids, ["segments"]),
            "scores": (scores, ["segments"]),
        }
    result = graph.model(outputs)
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
        results = OPERATORS[node.op_type](*(Value(graph, name, FLOAT) for name in node.input), **attributes)
        for result, name in zip(results, node.output, strict=True):
            graph.rename(result, name)
    return [Value(graph, output.name, output.type.tensor_type.elem_type) for output in network.output]
