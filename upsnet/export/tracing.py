"""Tracing a model's `forward` into ONNX, for any image size.

Each of our own operators becomes one node of the domain `upsnet`, which `operators.py` then spells out.

This uses PyTorch's deprecated TorchScript exporter, which records one real pass; `pyproject.toml` bounds torch for it.
Its successor reasons about every size symbolically. On torch 2.14 it takes 38 CPU seconds for `small` where this takes
5, and still 30 for a plain ResNet-18, which every test of an export would pay. Neither notices all code that depends on
the example's size, so `check.py` tries others.
Shapes: H x W padded pixels with C channels, K classes.
"""

import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from upsnet.config import TestConfig
from upsnet.errors import UpsnetError, is_out_of_memory
from upsnet.export.graph import FLOAT, OPSET, Value
from upsnet.export.operators import DOMAIN, OPERATORS
from upsnet.model import PanopticModel
from upsnet.model.backbones.vit import bicubic_weights
from upsnet.model.upsnet.dynamic_mask_head import read_frames
from upsnet.structures.arrays import padded_size

_EXAMPLE_SIDES = (288, 352)  # pixels at least
_EXAMPLE_BOXES = 3


def add_network(model: PanopticModel, test: TestConfig, image: Value, min_score: Value) -> list[Value]:
    """Add a model's network to the graph of a resized float32 [h, w, C] image. This folds the model's frozen norms.

    Returns the semantic logits [K, H / 4, W / 4] and, if the model has things, the four columns of its `Detections`.
    Only instances above the scalar `min_score` fill a slot.
    """
    graph, network = image.graph, _trace(model, test).graph
    size, multiple = (image.size(0), image.size(1)), model.size_multiple
    pixels = image.op("Pad", graph.vector(0, 0, 0, *((multiple - side % multiple) % multiple for side in size), 0))
    for value, wanted in zip((pixels, graph.vector(*size)), network.input, strict=True):
        graph.rename(value[None], wanted.name)
    graph.weights.extend(network.initializer)
    for node in network.node:
        if node.domain != DOMAIN:
            graph.nodes.append(node)
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        values = [Value(graph, name, FLOAT) for name in node.input]
        results = OPERATORS[node.op_type](*values, *([min_score] if node.op_type == "nms" else []), **attributes)
        for result, name in zip(results, node.output, strict=True):
            graph.rename(result, name)
    return [Value(graph, output.name, output.type.tensor_type.elem_type) for output in network.output]


class _Network(nn.Module):
    def __init__(self, model: PanopticModel, test: TestConfig) -> None:
        super().__init__()
        self.model, self.test = model, test

    def forward(self, pixels: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        with _Replacements():
            output = self.model(pixels, sizes, self.test)
        return output.semantic[0], *(output.instances[0].columns if self.model.categories.num_things else ())


def _trace(model: PanopticModel, test: TestConfig) -> onnx.ModelProto:
    """Record the network, with no score threshold, on [1, H, W, C] pixels and their [1, 2] size before padding."""
    model.fold_norms()
    test = test.model_copy(update={"score_threshold": 0})
    sides, file = padded_size(_EXAMPLE_SIDES, model.size_multiple), io.BytesIO()
    try:
        # The tracer warns of every check of a shape, none of which belongs in the graph.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _Network(model, test).eval(),
                (torch.zeros(1, *sides, model.config.image_channels), torch.tensor([sides])),
                file,  # type: ignore[arg-type]
                dynamo=False,
                input_names=["pixels", "sizes"],
                dynamic_axes={"pixels": {1: "rows", 2: "columns"}},
                opset_version=OPSET,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UpsnetError(
            f"The network with the backbone `{model.config.backbone.name}` cannot be traced ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]}). docs/deployment.md says what tracing needs."
        ) from error
    return onnx.load_from_string(file.getvalue())


class _Replacements(TorchFunctionMode):
    """Swaps in a form that the exporter knows for each function in `_REPLACEMENTS`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


class _Output(NamedTuple):
    example: np.ndarray  # stands in for the result while tracing, which needs only its type and shape
    free_axes: tuple[int, ...] = ()  # those whose length depends on the image


class _Node(torch.autograd.Function):
    """A call that is exported as one node. The names of attributes end in `_i` for integers and `_f` for floats."""

    @staticmethod
    def forward(ctx: Any, operator: str, attributes: dict[str, Any], outputs: list[_Output], *inputs: Tensor) -> Any:
        return tuple(torch.from_numpy(output.example) for output in outputs)

    @staticmethod
    def symbolic(graph: Any, operator: str, attributes: dict[str, Any], outputs: list[_Output], *inputs: Any) -> Any:
        results = graph.op(operator, *inputs, outputs=len(outputs), **attributes)
        for result, (example, free_axes) in zip(results if outputs[1:] else [results], outputs, strict=True):
            shape = [None if axis in free_axes else length for axis, length in enumerate(example.shape)]
            result.setType(inputs[0].type().with_dtype(torch.from_numpy(example).dtype).with_sizes(shape))
        return results


def _floats(*shape: int, free_axes: tuple[int, ...] = ()) -> _Output:
    return _Output(np.zeros([int(length) for length in shape], np.float32), free_axes)


def _deform_conv2d(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]
) -> Tensor:
    attributes = {"kernel_shape_i": list(map(int, weight.shape[2:])), "strides_i": stride, "pads_i": padding * 2}
    output = _floats(1, len(weight), *offset.shape[2:], free_axes=(2, 3))
    return _Node.apply("DeformConv", attributes, [output], input, weight, offset, *([] if bias is None else [bias]))[0]


def _roi_align(
    levels: list[Tensor], strides: list[int], boxes: Tensor, image_index: Tensor, size: int, inclusive: bool
) -> Tensor:
    channels = int(levels[0].shape[1])
    attributes = {"strides_i": strides, "channels_i": channels, "size_i": size, "inclusive_i": inclusive}
    output = _floats(len(boxes), channels, size, size, free_axes=(0,))
    return _Node.apply(f"{DOMAIN}::roi_align", attributes, [output], boxes, *levels)[0]


def _read_frames(maps: list[Tensor], frames: Tensor, grid: int) -> list[Tensor]:
    outputs = [_floats(len(frames), values.shape[1], grid * grid, free_axes=(0,)) for values in maps]
    attributes = {"channels_i": [int(values.shape[1]) for values in maps], "grid_i": grid}
    return list(_Node.apply(f"{DOMAIN}::read_frames", attributes, outputs, frames, *maps))


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    attributes = {"candidates_i": len(boxes), "iou_threshold_f": iou_threshold, "limit_i": limit}
    outputs = [_Output(np.zeros(limit, np.int64)), _Output(np.array(min(limit, _EXAMPLE_BOXES), np.int64))]
    return _Node.apply(f"{DOMAIN}::nms", attributes, outputs, boxes, scores)


def _pyramid_proposal(
    logits: list[Tensor],
    deltas: list[Tensor],
    anchor_shapes: Tensor,
    strides: list[int],
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> tuple[Tensor, ...]:
    attributes = {"strides_i": strides, "anchors_i": len(anchor_shapes[0]), "pre_nms_i": pre_nms}
    attributes |= {"post_nms_i": post_nms, "iou_threshold_f": iou_threshold, "min_size_f": min_size}
    count = _Output(np.array([min(post_nms, _EXAMPLE_BOXES)], np.int64))
    outputs, inputs = [_floats(1, post_nms, 4), _floats(1, post_nms), count], [anchor_shapes, image_sizes.float()]
    boxes, scores, counts = _Node.apply(f"{DOMAIN}::pyramid_proposal", attributes, outputs, *inputs, *logits, *deltas)
    dropped = torch.zeros_like(counts)  # only training reads these
    return boxes, scores, counts, dropped, dropped


def _sort(tensor: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return tensor.topk(int(tensor.shape[dim]), dim, largest=descending)


def _interpolate(input: Tensor, size: Any = None, **named: Any) -> Tensor:
    """Write antialiased bicubic resizing, which timm applies to position embeddings, as two matrix products."""
    if not (named.get("antialias") and named.get("mode") == "bicubic" and size and not named.get("align_corners")):
        return F.interpolate(input, size, **named)
    sides = zip(input.shape[2:], size, strict=True)
    down, across = (bicubic_weights(int(old), new, True, input.device) for old, new in sides)
    return down @ input @ across.transpose(0, 1)


def _softplus(input: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Use operators that ONNX Runtime has vectorised, which takes a quarter of the time."""
    return F.softplus(input, *rest, **named) if rest or named else input.relu() - input.abs().sigmoid().log()


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    torch.ops.upsnet.deform_conv2d.default: _deform_conv2d,
    torch.ops.upsnet.roi_align.default: _roi_align,
    read_frames: _read_frames,
    torch.ops.upsnet.nms.default: _nms,
    torch.ops.upsnet.pyramid_proposal.default: _pyramid_proposal,
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-2, -1),  # type: ignore[attr-defined]
    # These numbers must be constants in the graph, also where the code reads them from a shape.
    F.layer_norm: lambda input, shape, *rest, **named: F.layer_norm(input, list(map(int, shape)), *rest, **named),
    Tensor.topk: lambda tensor, k, *rest, **named: tensor.topk(int(k), *rest, **named),
    Tensor.sort: _sort,
    F.interpolate: _interpolate,
    F.softplus: _softplus,
}
