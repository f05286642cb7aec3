"""Every kind of model is exported, agrees with itself on images of any shape, and runs in tiles."""

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from onnx import helper, numpy_helper

import upsnet
from tests.export.examples import MODELS
from upsnet.export.check import NO_TILES, agreeing_pixels, reference_prediction, whole_graph_prediction

SHAPES = [(1, 1), (3, 700), (500, 9), (64, 64), (333, 260)]  # besides the three that the export's check tries


def noise(predictor, shape):
    """Return random pixels of the kind that a model takes: 8-bit colours, or floats of which one is missing."""
    ranges = predictor.backend.config.pixel_ranges
    pixels = np.random.default_rng(1).integers(0, 256, (*shape, len(ranges or "rgb")), np.uint8)
    if ranges:
        pixels = pixels.astype(np.float32) / 255 * ranges[0][1]
        pixels[2:3, 5:6] = np.nan
    return pixels


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_exported(name, exported):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    file, checked = exported(name)
    assert_portable(onnx.load(file))

    graph, most = upsnet.load(file), 0
    model = upsnet.load(file.with_suffix(".safetensors"), "cpu", {"test.tile": NO_TILES, "test.find_scale": False})
    assert checked.instances >= 10 or not model.categories.num_things
    for shape in SHAPES:
        pixels = noise(model, shape)
        found, wanted = whole_graph_prediction(graph.backend, graph.test, pixels), reference_prediction(model, pixels)
        assert found.ids.shape == shape
        assert np.array_equal(np.unique(found.ids[found.ids > 0]) - 1, range(len(found.scores)))
        # One pixel becomes a flat image, on which all scores tie.
        assert shape == (1, 1) or agreeing_pixels(wanted, found) >= 0.99 * found.ids.size, shape
        most = max(most, len(found.segments))
    assert most >= (200 if name == "crowded things" else 2)


@pytest.mark.parametrize("name", ["balanced", "dynamic", "stuff only", "crowded things"])
def test_a_file_runs_in_tiles(name, exported):
    file, settings = exported(name)[0], ["test.scale=0.9", "test.tile=64"]
    graph, model = (upsnet.load(path, "cpu", settings) for path in (file, file.with_suffix(".safetensors")))
    pixels = noise(model, (110, 120))
    if name == "crowded things":
        pixels = np.nan_to_num(pixels).astype(np.uint16)
    found, wanted = graph(pixels), model(pixels)
    assert agreeing_pixels(wanted, found) >= 0.99 * found.ids.size and len(found.segments) >= 2


def test_a_file_gives_whole_masks_without_being_cut(exported, monkeypatch):
    monkeypatch.setattr("upsnet.inference.backends.onnx_runtime._cut_network", None)
    file = exported("crowded things")[0]
    graph, model = upsnet.load(file), upsnet.load(file.with_suffix(".safetensors"), "cpu")
    found, wanted = (each(noise(model, (90, 150))) for each in (graph, model))
    layers = [np.array(each.instance_masks).sum(0) for each in (found, wanted)]
    assert (layers[0] > 1).mean() > 0.02 and (layers[0] == layers[1]).mean() > 0.99


def test_the_released_model_is_portable(released):
    assert_portable(onnx.load(released))


def assert_portable(model):
    """Allow only standard operators that TensorRT 10 has, and keep TopK and NMS within its limits."""
    onnx.checker.check_model(model)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 19)] and not model.functions
    nodes = list(all_nodes(model.graph))
    assert {node.domain for node in nodes} == {""}
    assert not {node.op_type for node in nodes} & {"Unique", "GridSample"}

    makers = {name: node for node in nodes for name in node.output}
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}

    def constant(name):
        if name not in constants:
            assert makers[name].op_type in ("Identity", "Reshape"), f"{name} is not constant"
            return constant(makers[name].input[0])
        return numpy_helper.to_array(constants[name]).ravel()

    for node in nodes:
        if node.op_type == "TopK":
            assert constant(node.input[1]) < 3840
        elif node.op_type == "ScatterElements" and any(each.name == "reduction" for each in node.attribute):
            # onnxruntime-gpu before 1.32 adds up integers wrongly
            assert makers[node.input[0]].op_type == "Expand" and constant(makers[node.input[0]].input[0]).dtype == "f4"
        elif node.op_type == "NonMaxSuppression":  # its boxes are reshaped to [images, boxes, 4]
            assert (
                makers[node.input[0]].op_type == "Reshape" and 0 < constant(makers[node.input[0]].input[1])[1] <= 5000
            )


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from all_nodes(helper.get_attribute_value(attribute))
