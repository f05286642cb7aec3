"""Each hand-written part of the graph against the code that it stands for."""

import numpy as np
import pytest
import torch

pytest.importorskip("onnx")

from upsnet.config import ModelConfig, TestConfig
from upsnet.export import crops, operators, panoptic_head
from upsnet.export.graph import DOUBLE, FLOAT, UINT8, Graph
from upsnet.inference.views import input_size
from upsnet.io.resizing import resize
from upsnet.model.upsnet.dynamic_mask_head import read_frames
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.nms import padded_nms
from upsnet.operators import pyramid_proposal, pyramid_roi_align
from upsnet.structures.outputs import Detections
from upsnet.weights.convert.classes import numbered
from upsnet.weights.onnx_file import Session

STRIDES = [4, 8, 16, 32]


def session(graph, results):
    return Session(graph.model({f"result_{n}": (value, None) for n, value in enumerate(results)}).SerializeToString())


def run(build, first, *others):
    """The results of `build` on values that hold these tensors."""
    graph = Graph()
    values = [graph.input("image", FLOAT, [None] * first.ndim), *(graph.constant(each.numpy()) for each in others)]
    return session(graph, build(*values))(image=first.numpy())


def random_boxes(count, height, width, longest):
    corner = torch.rand(count, 2) * torch.tensor([width, height])
    return torch.cat([corner, corner + longest ** torch.rand(count, 2) - 0.9], 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("test", [TestConfig(size=48, max_size=80), TestConfig(scale=0.3), TestConfig(scale=1.5)])
@pytest.mark.parametrize("channels", [None, 1, 6])
def test_resizing_is_the_predictors(test, channels):
    graph, random = Graph(), np.random.default_rng(0)
    image = graph.input("image", FLOAT if channels else UINT8, [None, None, channels or 3])
    old = image.size(0), image.size(1)
    resized = session(graph, [operators.resize(image, old, operators.input_size(old, test))])
    special = [(1, 1), (1, 500), (500, 1), (48, 60), (72, 72), (73, 73), (96, 128), (144, 144), (96, 97), (5, 15)]
    for size in special + random.integers(2, 400, (20, 2)).tolist():
        pixels = random.integers(0, 256, (*size, channels or 3)).astype(np.float32 if channels else np.uint8)
        (found,), wanted = resized(image=pixels), resize(pixels, *input_size(size, test))
        assert found.shape == wanted.shape
        # OpenCV rounds 8-bit pixels differently on some processors.
        np.testing.assert_allclose(found, wanted, atol=0.02 if channels else 1, err_msg=str(size))
        assert channels or np.array_equal(found, found.round())


@pytest.mark.parametrize("test", [TestConfig(size=64, max_size=96), TestConfig(scale=0.8), TestConfig(scale=1.7)])
def test_resizing_gives_the_same_pixels_where_float64_is_run_as_float32(test, monkeypatch):
    """OpenVINO does that. Blocks of equal pixels put many means half way between two values."""
    sessions, random = [], np.random.default_rng(0)
    for double in (DOUBLE, FLOAT):
        monkeypatch.setattr(operators, "DOUBLE", double)
        image = (graph := Graph()).input("image", UINT8, [None, None, 3])
        old = image.size(0), image.size(1)
        sessions.append(session(graph, [operators.resize(image, old, operators.input_size(old, test))]))
    for size in [(64, 64), *random.integers(9, 99, (10, 2)).tolist()]:
        pixels = random.integers(0, 256, (*size, 3), np.uint8).repeat(3, 0).repeat(4, 1)
        np.testing.assert_array_equal(*(resized(image=pixels)[0] for resized in sessions))


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize("count", [1, 300])
def test_roi_align(inclusive, count):
    levels = [torch.randn(1, 5, 640 // stride, 736 // stride) for stride in STRIDES]
    boxes = random_boxes(count, 680, 780, longest=1500) - 20
    boxes[1:2] = 0
    wanted = pyramid_roi_align(levels, boxes, torch.zeros(count, dtype=torch.long), 7, inclusive)
    settings = {"strides": STRIDES, "channels": 5, "size": 7, "inclusive": inclusive}
    (found,) = run(lambda *values: crops.roi_align(*values, **settings), boxes, *levels)
    np.testing.assert_allclose(found, wanted, atol=2e-4)


@pytest.mark.parametrize(("count", "grid"), [(1, 8), (70, 16)])
def test_reading_frames(count, grid):
    maps = [torch.randn(1, 1, 96, 160), torch.randn(1, 4, 48, 80), torch.randn(1, 3, 1, 2)]
    frames = random_boxes(count, 96, 160, longest=300) / torch.tensor([160, 96] * 2) - 0.05
    frames[1:2], frames[2:3] = 0, torch.tensor([0, 0, 1, 1])
    found = run(lambda *values: crops.read_frames(*values, channels=[1, 4, 3], grid=grid), frames, *maps)
    for each, wanted in zip(found, read_frames(maps, frames, grid), strict=True):
        np.testing.assert_allclose(each, wanted, atol=2e-4)


@pytest.mark.parametrize(("count", "limit", "unusable"), [(400, 400, 0.2), (400, 20, 0.2), (9, 9, 1), (6000, 99, 0.5)])
def test_nms(count, limit, unusable):
    boxes, scores = random_boxes(count, 60, 60, longest=50), torch.rand(count)
    scores[torch.rand(count) <= unusable], boxes[3, 2] = torch.nan, torch.inf
    settings = {"candidates": count, "iou_threshold": 0.3, "limit": limit}
    found = run(lambda *values: operators.nms(*values, **settings), boxes, scores, torch.tensor(0.4))
    wanted = padded_nms(boxes, scores.where(scores > 0.4, torch.nan), 0.3, limit)
    assert [each.tolist() for each in found] == [each.tolist() for each in wanted]


@pytest.mark.parametrize(("size", "count"), [((90, 120), 60), ((7, 30), 900)])
def test_proposals(size, count):
    grids = [[-(-side // stride) for side in size] for stride in STRIDES]
    logits, deltas = ([torch.randn(1, channels, *grid) for grid in grids] for channels in (3, 12))
    logits[0][0, 0, 0, 0], deltas[1][0, :, 0, 0] = torch.inf, torch.nan
    shapes, sizes = torch.rand(4, 3, 2) * 40 + 4, torch.tensor([size])
    settings = {"strides": STRIDES, "pre_nms": count, "post_nms": count, "iou_threshold": 0.6, "min_size": 0.0}
    wanted = pyramid_proposal(logits, deltas, shapes, image_sizes=sizes, **settings)
    build = lambda *values: operators.pyramid_proposal(*values, anchors=3, **settings)  # noqa: E731
    for found, column in zip(run(build, shapes, sizes.float(), *logits, *deltas), wanted[:3], strict=True):
        np.testing.assert_allclose(found, column, atol=1e-3)


@pytest.mark.parametrize("kind", ["plain", "inclusive", "smooth"])
@pytest.mark.parametrize(
    ("stuff", "things", "count", "unlabelled", "original"),
    [
        (3, 4, 30, False, (150, 301)),
        (3, 4, 600, True, (333, 500)),
        (3, 1, 1, False, (37, 61)),
        (2, 2, 0, True, (150, 301)),
        (0, 3, 40, False, (200, 200)),
        (0, 1, 0, False, (1, 1)),
        (4, 0, 0, True, (70, 900)),
    ],
)
def test_the_panoptic_head(kind, stuff, things, count, unlabelled, original, monkeypatch):
    monkeypatch.setattr(panoptic_head, "_EXACT_COUNT", 7000)  # so that the pixels are counted in several bands
    size, slots, categories = (150, 301), count + 5, numbered(stuff, things)
    model = ModelConfig(inclusive_boxes=kind != "plain", learn_unlabelled=unlabelled)
    test = TestConfig(smooth_outlines=kind == "smooth", score_threshold=0.1, max_instances=slots, stuff_area_limit=900)
    blobs = lambda *shape, by: torch.nn.functional.interpolate(torch.randn(shape), scale_factor=by, mode="bicubic")  # noqa: E731
    semantic = 2 * blobs(1, len(categories) + unlabelled, 10, 20, by=4)[0]
    semantic[stuff : len(categories)] += 1
    semantic = (semantic * 2048).round() / 2048  # see `check.reference_prediction`
    boxes = random_boxes(slots, *size, longest=40 if count > 99 else 250).minimum(torch.tensor(size[::-1] * 2))
    boxes[:1] = torch.tensor([9.3, 7.6, 280.5, 140.2])
    scores = torch.cat([torch.linspace(0.99, 0.2, count), torch.zeros(5)])
    columns = boxes, scores, stuff + torch.randint(things or 1, (slots,)), 4 * blobs(1, slots, 4, 4, by=7)[0] + 2
    detections = Detections(*(column[:count] for column in columns))
    wanted = PanopticHead(categories, model.inclusive_boxes).fuse(semantic, detections, size, original, test)

    def build(semantic, *columns):
        sizes = ([semantic.graph.constant(side) for side in sides] for sides in (size, original))
        return panoptic_head.fuse(semantic, Detections(*columns) if things else None, *sizes, categories, model, test)

    ids, category_ids, scores = run(build, semantic, *columns)
    assert category_ids.tolist() == [categories[index].id for index in wanted.classes]
    assert scores.tolist() == wanted.scores.tolist()
    assert ids.dtype == np.int32 and (ids == wanted.ids.numpy()).mean() >= 0.9999
    assert (wanted.classes >= stuff).sum() >= count // 4
