"""Quantising the backbone of an exported graph. The heads stay in float32: they are small, and they place the boxes.

A matrix product scales its input anew for each image, as a transformer's values vary too much for a fixed scale.
Convolutions get fixed scales from sample images, so that a runtime can stay in 8 bits from one to the next.

ONNX Runtime's own quantiser wants a preparation that removes the named values at which the graph is cut for tiles.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from upsnet.errors import InputError
from upsnet.export.graph import FLOAT, INT32, UINT8, Graph, Value
from upsnet.weights.onnx_file import Session

# Without VNNI, x86 adds two products of 8-bit values in 16 bits, which saturate unless 2 * 255 * |weight| < 2^15.
LARGEST_WEIGHT = 64
_LARGEST_BIAS = 2**30  # which leaves half of an int32 for the products
_LEAST_CHANNELS = 16  # so that the first layer reads the pixels as they are
_BACKBONE = "/model/backbone/"

Scaling = tuple[np.ndarray, np.ndarray]  # the float32 step between uint8 values, and the one that stands for 0


def quantised(model: onnx.ModelProto, images: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return a copy of a graph from `assemble` with its backbone in int8. `images` are inputs to calibrate it on."""
    nodes, weights = model.graph.node, {tensor.name: tensor for tensor in model.graph.initializer}
    backbone = [node for node in nodes if node.name.startswith(_BACKBONE)]
    for node in nodes:  # the tracer stores equal weights once
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
    products = {node.name for node in backbone if _is_linear_layer(node, weights)}
    convolutions, rounded, partners = _convolutions(backbone, weights)
    if not (products or convolutions):
        raise InputError("This model's backbone has no layer that gains from `--int8`. Leave it out.")
    scalings = _calibrated(model, rounded, partners, images) if rounded else {}

    graph = Graph("int8")
    for node in nodes:
        if node.name in products:
            _add_product(graph, node, numpy_helper.to_array(weights[node.input[1]]))
        elif node.name in convolutions:
            arrays = [numpy_helper.to_array(weights[name]) for name in node.input[1:]]
            _add_convolution(graph, node, scalings[node.input[0]][0], *arrays)
        else:
            graph.nodes.append(_copy(node) if node.output[0] in scalings else node)
        if (name := node.output[0]) in scalings:
            exact = graph.nodes[-1].output[0] = f"{name}/exact"
            scaling = [graph.weight(each) for each in scalings[name]]
            integers = graph.op("QuantizeLinear", Value(graph, exact, FLOAT), *scaling, dtype=UINT8)
            integers.op("DequantizeLinear", *scaling)
            graph.nodes[-1].output[0] = name
    read = {name for node in graph.nodes for name in node.input}
    kept = [tensor for tensor in model.graph.initializer if tensor.name in read]
    body = helper.make_graph(graph.nodes, model.graph.name, model.graph.input, model.graph.output, kept + graph.weights)
    return helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version)


def _is_linear_layer(node: NodeProto, weights: dict[str, onnx.TensorProto]) -> bool:
    shape = weights[node.input[1]].dims if node.op_type == "MatMul" and node.input[1] in weights else []
    return len(shape) == 2 and shape[0] >= 4 * _LEAST_CHANNELS  # which spares the position embedding


def _convolutions(
    nodes: list[NodeProto], weights: dict[str, onnx.TensorProto]
) -> tuple[set[str], list[str], dict[str, str]]:
    """Choose the convolutions that lead only to ReLUs and sums. Any other step takes floats, and converting there and
    back costs what int8 saves.

    Returns their names, the values to round, and the partner of each value that is only added to it before a ReLU.
    """
    readers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)

    def activated(node: NodeProto) -> str:
        """Name a node's output, or that of the ReLU after it, which rounding to uint8 then does for free."""
        following = readers[node.output[0]]
        return (following[0] if [each.op_type for each in following] == ["Relu"] else node).output[0]

    chosen, rounded, partners = set(), dict[str, None](), dict[str, str]()
    for node in nodes:
        if node.op_type == "Conv" and all(name in weights for name in node.input[1:]):
            following = {each.op_type for each in readers[node.output[0]]}
            if weights[node.input[1]].dims[1] >= _LEAST_CHANNELS and following and following <= {"Relu", "Add"}:
                chosen.add(node.name)
                rounded |= dict.fromkeys([node.input[0], activated(node)])
        elif node.op_type == "Add" and all(name in rounded for name in node.input):
            rounded[activated(node)] = None
            if activated(node) != node.output[0]:
                partners |= {own: other for own, other in permutations(node.input) if len(readers[own]) == 1}
    return chosen, list(rounded), partners


def _calibrated(
    model: onnx.ModelProto, names: list[str], partners: dict[str, str], images: Sequence[np.ndarray]
) -> dict[str, Scaling]:
    """Choose for each named value the scaling that covers all that it is on the images."""
    graph = Graph("range")
    ends = [Value(graph, name, FLOAT).reduce(kind).described([]) for name in names for kind in ("Min", "Max")]
    probe = onnx.ModelProto(graph=onnx.GraphProto(node=graph.nodes, output=ends))
    session = Session(model.SerializeToString() + probe.SerializeToString())  # which are read as one
    found = np.array([session(image=np.ascontiguousarray(image))[-len(ends) :] for image in images])
    low, high = found[:, ::2].min(0, initial=0), found[:, 1::2].max(0, initial=1e-6)
    for own, other in partners.items():  # the ReLU erases whatever the partner cannot lift above 0
        low[names.index(own)] = max(low[names.index(own)], -high[names.index(other)])
    steps = (high - low) / 255
    zeros = (-low / steps).round().astype(np.uint8)
    return {name: (np.array(step), np.array(zero)) for name, step, zero in zip(names, steps, zeros, strict=True)}


def _add_product(graph: Graph, node: NodeProto, weight: np.ndarray) -> None:
    """Add the product of a value [..., C] with [C, O] weights, in the form that ONNX Runtime fuses into one step."""
    integers, steps = _integers(weight.T)
    input, step, zero = graph.node("DynamicQuantizeLinear", [Value(graph, node.input[0], FLOAT)], [UINT8, FLOAT, UINT8])
    zeros = graph.weight(np.zeros(len(steps), np.int8))
    sums = input.op("MatMulInteger", graph.weight(integers.T), zero, zeros, dtype=INT32)
    sums.to(FLOAT).op("Mul", step * graph.weight(steps))
    graph.nodes[-1].output[0] = node.output[0]


def _add_convolution(
    graph: Graph, node: NodeProto, input_step: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None
) -> None:
    """Add a convolution whose weights are int8, and whose bias is in the int32 units of its sums."""
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    integers, steps = _integers(weight, least_steps=np.abs(bias) / input_step / _LARGEST_BIAS)
    pairs = (integers, steps), ((bias / (steps * input_step)).round().astype(np.int32), steps * input_step)
    inputs = [
        graph.op("DequantizeLinear", *map(graph.weight, (values, scale, np.zeros(len(scale), values.dtype))), axis=0)
        for values, scale in pairs
    ]
    graph.nodes.append(copy := _copy(node))
    copy.input[1:] = [value.name for value in inputs]


def _integers(weight: np.ndarray, least_steps: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Round [O, C, ...] weights to int8, and return those with the float32 step [O] of each output's.

    Each tap of a filter makes up for the error of those before it. Neighbouring pixels are alike, so the errors cancel.
    """
    filters = weight.reshape(*weight.shape[:2], -1).astype(np.float64)
    steps = np.maximum(np.abs(filters).max((1, 2)) / LARGEST_WEIGHT, least_steps).clip(min=1e-12)
    integers = np.diff((filters / steps[:, None, None]).cumsum(2).round(), prepend=0)
    integers = integers.clip(-LARGEST_WEIGHT, LARGEST_WEIGHT).astype(np.int8)
    return integers.reshape(weight.shape), steps.astype(np.float32)


def _copy(node: NodeProto) -> NodeProto:
    return NodeProto.FromString(node.SerializeToString())
