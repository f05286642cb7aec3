"""Which segment a person means with clicks or a box."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from upsnet.data.shapes import box_iou
from upsnet.inference.prediction import Prediction, Segment

_LEAST_IOU = 0.25  # with a drawn box, which is often generous

Percent = Annotated[float, Field(allow_inf_nan=False)]


class Place(BaseModel):
    """A point or a box, in percent of the image. Other shapes have no `x`."""

    x: Percent | None = None
    y: Percent = 0
    width: Percent = 0
    height: Percent | None = None  # only a box has one
    keypointlabels: list[str] = []
    rectanglelabels: list[str] = []
    labels: list[str] = []


class Prompt(BaseModel):
    value: Place = Place()
    is_positive: bool = True  # false for a click on what is not the object

    @property
    def labels(self) -> list[str]:
        """The labels that the person had chosen."""
        return [*self.value.keypointlabels, *self.value.rectanglelabels, *self.value.labels] * self.is_positive


def pick(prediction: Prediction, segments: Iterable[Segment], prompts: list[Prompt]) -> Segment | None:
    """Return the one of `segments` that fits the prompts best, or None if none lies there.

    The editor sends earlier clicks again until their answer is accepted, so only the latest must hit. Where whole masks
    overlap, the segment that is visible at a click wins.
    """
    height, width = prediction.ids.shape
    boxes, clicks = [], []
    for prompt in prompts:
        if (place := prompt.value).x is None:
            continue
        x, y = place.x * width / 100, place.y * height / 100
        if place.height is None:
            clicks.append((int(np.clip(x, 0, width - 1)), int(np.clip(y, 0, height - 1)), prompt.is_positive))
        else:
            boxes.append((x, y, x + place.width * width / 100, y + place.height * height / 100))

    ranked, latest = [], next((click for click in reversed(clicks) if click[2]), None)
    for segment in segments:
        crop = prediction.whole(segment)
        mask, (x1, y1, x2, y2) = crop.mask, crop.box
        hits = [(x, y, wanted) for x, y, wanted in clicks if x1 <= x < x2 and y1 <= y < y2 and mask[y - y1, x - x1]]
        visible = sum(prediction.ids[y, x] == segment.id for x, y, _ in hits)
        overlap = box_iou(boxes[-1], crop.box) if boxes else 0
        if (overlap >= _LEAST_IOU if boxes else latest in hits) and all(wanted for *_, wanted in hits):
            ranked.append(((len(hits), overlap, segment.isthing, visible, segment.score), segment))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None
