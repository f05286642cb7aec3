"""What a model finds in one image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from upsnet.inference.drawing import draw
from upsnet.inference.measures import PixelBox, measure
from upsnet.structures import Categories


@dataclass(frozen=True)
class Segment:
    id: int  # its value in `Prediction.ids`
    category_id: int  # as in the user's labels
    name: str
    isthing: bool
    score: float
    box: PixelBox
    area: int  # in pixels


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`ids`, `segments` and `draw` are public."""

    image: np.ndarray  # uint8 [H, W, 3], RGB
    ids: np.ndarray  # int32 [H, W]: 0 is void, and 1..S are the segments
    classes: np.ndarray  # int64 [S], indices into `categories`
    scores: np.ndarray  # float32 [S]
    categories: Categories

    @cached_property
    def segments(self) -> list[Segment]:
        segments = []
        for id_, area, box in measure(self.ids):
            category, score = self.categories[self.classes[id_ - 1]], float(self.scores[id_ - 1])
            segments.append(Segment(id_, category.id, category.name, category.isthing, score, box, area))
        return segments

    def draw(self) -> np.ndarray:
        """The image with its segments coloured, outlined and named: uint8 [H, W, 3], RGB."""
        return draw(self.image, self.ids, self.classes, self.categories, self.scores)

    def __repr__(self) -> str:
        return f"<Prediction of {len(self.segments)} segments in {self.ids.shape[1]}x{self.ids.shape[0]} pixels>"
