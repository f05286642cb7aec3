"""A function module for CVAT: `cvat-cli task auto-annotate ID --function-module upsnet.cvat -p model=str:PATH`."""

import math
from collections.abc import Iterator

import cvat_sdk.auto_annotation as cvataa
from cvat_sdk.masks import encode_mask
from cvat_sdk.models import LabeledShapeRequest
from PIL import Image

from upsnet.data.classes import is_background
from upsnet.errors import InputError
from upsnet.inference.loading import load
from upsnet.inference.outlines import object_rings
from upsnet.inference.prediction import Prediction, Segment
from upsnet.inference.predictor import Predictor


def create(model: str, device: str | None = None, simplify: float = 0, settings: str = "") -> "Function":
    """Load a model file or an exported .onnx file.

    `simplify` is how many pixels polygons may stray. `settings` are words like `test.size=512`, with spaces between.
    """
    if not isinstance(simplify, int | float) or not 0 <= simplify < math.inf:
        raise InputError("`simplify` takes a number of pixels, as in `-p simplify=float:1`.")
    return Function(load(model, device, settings.split()), simplify)


class Function:
    """CVAT's `DetectionFunction`. It matches the labels to a task's by name."""

    def __init__(self, predictor: Predictor, tolerance: float) -> None:
        self._predictor, self._tolerance = predictor, tolerance
        names = dict.fromkeys(c.name for c in predictor.categories if c.isthing or not is_background(c.name))
        self._label_ids = {name: number for number, name in enumerate(names)}
        labels = [cvataa.label_spec(name, number, type="mask") for name, number in self._label_ids.items()]
        self.spec = cvataa.DetectionFunctionSpec(labels=labels)

    def detect(self, context: cvataa.DetectionFunctionContext, image: Image.Image) -> list[LabeledShapeRequest]:
        """Return a mask for each segment, or polygons if the context asks for those."""
        prediction = self._predictor(image, score_threshold=context.conf_threshold)
        segments = [segment for segment in prediction.segments if segment.name in self._label_ids]
        segments.sort(key=lambda segment: (segment.isthing, -segment.area))  # so that small objects lie on top
        return [shape for s in segments for shape in self._shapes(prediction, s, context.conv_mask_to_poly)]

    def _shapes(self, prediction: Prediction, segment: Segment, as_polygons: bool) -> Iterator[LabeledShapeRequest]:
        crop, label_id = prediction.whole(segment), self._label_ids[segment.name]
        mask, x, y = crop.mask, crop.left, crop.top
        if as_polygons:
            rings = object_rings(mask, (x, y), prediction.ids.shape, self._tolerance, segment.isthing)
            group = segment.id if rings[1:] else 0  # CVAT exports a group as one object, and 0 is none
            yield from (cvataa.polygon(label_id, ring.round(2).ravel().tolist(), group=group) for ring in rings)
        else:
            *runs, left, top, right, bottom = encode_mask(mask)
            yield cvataa.mask(label_id, [*runs, x + left, y + top, x + right, y + bottom])
