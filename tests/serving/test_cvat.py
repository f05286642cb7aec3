"""`upsnet.cvat`, through the checks and the mask decoder of CVAT's own SDK."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import upsnet
from tests.serving.helpers import CROSSING, MARKUP, PHOTOS, WEIGHTS, Crossing, Known
from upsnet.data import shapes
from upsnet.errors import InputError

pytest.importorskip("cvat_sdk")

from cvat_sdk.auto_annotation import driver
from cvat_sdk.masks import decode_mask

from upsnet import cvat


def annotate(function, image, threshold=None, polygons=False):
    """Return each shape's label and mask, after the checks that `cvat-cli` makes before it uploads them."""
    names = [label.name for label in reversed(function.spec.labels)]
    kind = "polygon" if polygons else "mask"
    labels = [
        SimpleNamespace(id=100 + n, name=name, type=kind, attributes=[], sublabels=[]) for n, name in enumerate(names)
    ]
    options = {"allow_unmatched_labels": False, "conv_mask_to_poly": polygons}
    mapper = driver._AnnotationMapper(logging.getLogger(), function.spec.labels, labels, **options)
    context = driver._DetectionFunctionContextImpl(frame_name="a", conf_threshold=threshold, conv_mask_to_poly=polygons)
    _, found = mapper.validate_and_remap(function.detect(context, image), 7)
    width, height = image.size

    def mask(points):
        if polygons:
            return shapes.paint([shapes.pack([points], None, height, width)[0]], None, height, width) > 0
        return decode_mask(points, image_width=width, image_height=height)

    return [(names[shape.label_id - 100], mask(shape.points)) for shape in found]


@pytest.mark.parametrize("polygons", [False, True])
def test_holes_and_parts_are_kept_and_a_thing_is_one_shape(polygons):
    function = cvat.Function(known := Known(), 0)
    assert [label.name for label in function.spec.labels] == ["sky", "car", MARKUP]
    found = annotate(function, Image.new("RGB", (60, 40)), polygons=polygons)
    assert [name for name, _ in found] == ["sky"] * (1 + polygons) + ["car", MARKUP]
    for name, id_ in [("sky", 2), ("car", 3), (MARKUP, 4)]:
        assert np.array_equal(sum(mask for own, mask in found if own == name), known.ids == id_)


@pytest.mark.parametrize("polygons", [False, True])
def test_things_that_overlap_are_whole(polygons):
    found = annotate(cvat.Function(Crossing(), 0), Image.new("RGB", (100, 75)), polygons=polygons)
    assert np.array_equal([mask for _, mask in found], CROSSING)


def test_the_masks_are_the_predictors_at_any_threshold():
    function = cvat.create(str(WEIGHTS), device="cpu", settings="test.size=80 test.flip=true")
    predictor, counts = upsnet.load(WEIGHTS, "cpu", ["test.size=80", "test.flip=true"]), []
    for threshold in (None, 0.0, 1.0):
        prediction = predictor(PHOTOS[0], score_threshold=threshold)
        expected = [(s.name, mask.tobytes()) for s, mask in zip(prediction.segments, prediction.masks, strict=True)]
        found = annotate(function, Image.open(PHOTOS[0]), threshold)
        assert sorted((name, mask.tobytes()) for name, mask in found) == sorted(expected)
        counts.append(len(found))
    assert counts[1] >= counts[0] > counts[2]


def test_bad_parameters_are_named():
    with pytest.raises(InputError, match="simplify=float:1"):
        cvat.create(str(WEIGHTS), simplify="1")
    with pytest.raises(InputError, match="missing"):
        cvat.create("missing.safetensors")
