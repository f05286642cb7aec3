"""Every kind of model is exported, agrees with itself on images of any shape, and stays inside TensorRT's limits."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import upsnet
from tests.export.examples import save_lively_model
from tests.model.examples import BALANCED, PUBLISHED
from upsnet.export.check import agreeing_pixels, reference_prediction
from upsnet.export.exporter import export_model

SHAPES = [(1, 1), (3, 700), (500, 9), (64, 64), (75, 101), (333, 260)]
BANDS = [[100 * band, 4000] for band in range(16)]
DEFORMABLE = ["norm=frozen", "depth=50", "width=4", "deformable_from=5", "stride_in_1x1=true", "frozen_stages=0"]
DINO = "model.backbone.options={width: 64, blocks: [1, 2], registers: true}"
SWIN = "model.backbone.options={embed_dim: 12, depths: [2, 2, 2, 2]}"
CROWDED = [
    *("test.max_instances=400", "model.rpn.test_proposals=1500", "test.overlap_limit=1", "test.nms_threshold=0.7"),
    *("model.rpn.anchor_sizes=[4, 6, 8, 12, 16]", "test.size=128", "test.max_size=256", "test.smooth_outlines=true"),
]
MODELS = {
    "published": [*PUBLISHED, *(f"model.backbone.{setting}" for setting in DEFORMABLE)],
    "balanced": [
        *BALANCED,
        "model.head_norm=group",
        "test.smooth_outlines=true",
        "test.class_thresholds={class 3: 0.9}",
    ],
    "stuff only": ["model.pixel_ranges=[[-5, 5]]", "model.learn_unlabelled=true", "test.scale=0.7"],
    "things only": [f"model.pixel_ranges={BANDS}"],
    "crowded": CROWDED,
    "dinov2": ["model.backbone.name=dinov2", DINO],
    "hybrid": ["model.backbone.name=dinov2_hybrid", "model.backbone.options={width: 64, blocks: [1, 2]}"],
    "convnext": ["model.backbone.name=timm/test_convnext"],
    "vit": ["model.backbone.name=timm/test_vit"],
    "batch norm": ["model.backbone.name=timm/test_efficientnet"],
    "swin": ["model.backbone.name=timm/swin_tiny_patch4_window7_224", SWIN],
}
CLASSES = {"stuff only": {"things": 0}, "things only": {"stuff": 0}, "crowded": {"stuff": 0, "things": 5}}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_exported(name, tmp_path):
    weights = save_lively_model(tmp_path / "model.safetensors", *MODELS[name], **CLASSES.get(name, {}))
    checked = export_model(weights, tmp_path / "model.onnx")
    assert checked.instances >= 10 or name == "stuff only"
    assert_portable(onnx.load(tmp_path / "model.onnx"))

    exported, model = upsnet.load(tmp_path / "model.onnx"), upsnet.load(weights, "cpu")
    exported.backend.can_tile = model.backend.can_tile = False  # to run the whole graph
    random, ranges, most = np.random.default_rng(1), model.backend.model.config.pixel_ranges, 0
    for shape in SHAPES:
        pixels = random.integers(0, 256, (*shape, len(ranges or "rgb")), np.uint8)
        if ranges:
            pixels = pixels.astype(np.float32) / 255 * ranges[0][1]
            pixels[2:3, 5:6] = np.nan
        found, wanted = exported(pixels), reference_prediction(model, pixels)
        assert found.ids.shape == shape and np.array_equal(
            np.unique(found.ids[found.ids > 0]) - 1, range(len(found.scores))
        )
        # One pixel becomes a flat image, on which all scores tie.
        assert shape == (1, 1) or agreeing_pixels(wanted, found) >= 0.99 * found.ids.size, shape
        most = max(most, len(found.segments))
    assert most >= (200 if name == "crowded" else 2)


def test_the_released_model_is_portable(released):
    assert_portable(onnx.load(released))


def assert_portable(model):
    """Only standard operators, and nothing that TensorRT 10 is known to lack, to cut short or to get wrong."""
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
