"""Changing an exported file."""

import onnx
from onnx import numpy_helper


def changed_copy(source, target, producer="upsnet"):
    model = onnx.load(source)
    shift_weights(model, "")
    model.producer_name = producer
    onnx.save(model, target)
    return target


def shift_weights(model, part):
    """Give the first matrix whose name holds `part` other values."""
    tensor = next(tensor for tensor in model.graph.initializer if part in tensor.name and len(tensor.dims) > 1)
    tensor.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))
