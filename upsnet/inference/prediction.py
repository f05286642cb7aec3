"""What a model finds in one image."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from upsnet.errors import InputError
from upsnet.inference.coco_format import json_pieces
from upsnet.inference.outlines import Polygon, trace
from upsnet.storage.atomic import replacing
from upsnet.structures.categories import Categories
from upsnet.structures.measures import PixelBox, mask_in_box, measure, run_lengths
from upsnet.structures.outputs import Detections
from upsnet.visualization.drawing import Style, draw, encode, resized, resized_ids

JSON_VERSION = 1
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png")
NOTEBOOK_SIDE = 800  # pixels; a larger image is shown shrunk


@dataclass(frozen=True)
class Segment:
    id: int  # its value in `Prediction.ids`
    category_id: int  # as in the user's labels
    name: str
    isthing: bool
    score: float
    box: PixelBox
    area: int  # in pixels


class Masks(Sequence[np.ndarray]):
    """A bool [H, W] mask for each segment, made when it is asked for. `np.array(masks)` stacks them."""

    def __init__(self, ids: np.ndarray, segments: list[Segment]) -> None:
        self._ids, self._segments = ids, segments

    def __len__(self) -> int:
        return len(self._segments)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...

    def __getitem__(self, index: int | slice) -> "np.ndarray | Masks":
        if isinstance(index, slice):
            return Masks(self._ids, self._segments[index])
        segment, mask = self._segments[index], np.zeros(self._ids.shape, bool)
        x1, y1, x2, y2 = segment.box
        mask[y1:y2, x1:x2] = mask_in_box(self._ids, segment.id, segment.box)
        return mask

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.array([segment.id for segment in self._segments], self._ids.dtype)
        return np.asarray(self._ids == values[:, None, None], dtype)

    def __repr__(self) -> str:
        return f"<{len(self)} masks of {self._ids.shape[1]}x{self._ids.shape[0]} pixels>"


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`ids`, `segments`, `masks`, `polygons`, `draw`, `to_json` and `save` are public."""

    image: np.ndarray  # uint8 [H, W, 3], RGB
    ids: np.ndarray  # int32 [H, W]: 0 is void, and 1..S are the segments
    classes: np.ndarray  # int64 [S], indices into `categories`
    scores: np.ndarray  # float32 [S]
    categories: Categories
    things: Detections | None = None  # as in `Segmentation`

    @cached_property
    def segments(self) -> list[Segment]:
        segments = []
        for id_, area, box in measure(self.ids):
            category, score = self.categories[self.classes[id_ - 1]], float(self.scores[id_ - 1])
            segments.append(Segment(id_, category.id, category.name, category.isthing, score, box, area))
        return segments

    @property
    def masks(self) -> Masks:
        """A bool [H, W] mask for each of `segments`."""
        return Masks(self.ids, self.segments)

    @cached_property
    def polygons(self) -> list[list[Polygon]]:
        """For each of `segments` its connected parts, outlined exactly along the pixels' edges."""
        return [self._trace(segment) for segment in self.segments]

    def draw(
        self,
        *,
        opacity: float = Style.opacity,
        outlines_only: bool = False,
        hide: Collection[str] = (),
        labels: bool = True,
        legend: bool = False,
    ) -> np.ndarray:
        """Return the image with its segments tinted, outlined and named: uint8 [H, W, 3], RGB. `hide` names classes."""
        style = Style(opacity, outlines_only, hide, labels, legend)
        return draw(self.image, self.ids, self.classes, self.categories, self.scores, style)

    def to_json(self, shapes: Literal["polygons", "rle"] | None = "polygons") -> str:
        """Return the image's size and its segments as JSON, each with its `polygons`, its COCO `rle`, or neither."""
        if shapes not in ("polygons", "rle", None):
            raise InputError(f"`shapes` cannot be {shapes!r:.40}. Give 'polygons', 'rle' or None.")

        def record(segment: Segment) -> dict[str, Any]:
            fields = vars(segment) | {"score": round(segment.score, 4)}
            if shapes == "rle":
                fields["rle"] = run_lengths(self._crop(segment), *segment.box[:2], self.ids.shape)
            elif shapes:
                fields["polygons"] = (
                    {"outer": part.outer.astype(int), "holes": (hole.astype(int) for hole in part.holes)}
                    for part in self._trace(segment)
                )
            return fields

        height, width = self.ids.shape
        head = {"format_version": JSON_VERSION, "height": height, "width": width}
        return "".join(json_pieces(head | {"segments": map(record, self.segments)}))

    def save(self, path: str | os.PathLike[str], **options: Any) -> Path:
        """Write the overlay to a .jpg or .png file, or the segments to a .json file, and return its path.

        `options` are those of `draw`, or of `to_json`. The file appears whole or not at all.
        """
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if suffix not in (*PICTURE_SUFFIXES, ".json"):
            raise InputError(f"{path}: end the name in .jpg or .png for the overlay, or in .json for the segments.")
        content = self.to_json(**options).encode() if suffix == ".json" else encode(self.draw(**options), suffix)
        with replacing(path) as partial:
            partial.write_bytes(content)
        return path

    def _crop(self, segment: Segment) -> np.ndarray:
        return mask_in_box(self.ids, segment.id, segment.box)

    def _trace(self, segment: Segment) -> list[Polygon]:
        return trace(self._crop(segment), segment.box[:2])

    def _repr_png_(self) -> bytes:
        """Return the picture that a notebook shows."""
        image = resized(self.image, min(NOTEBOOK_SIDE, max(self.ids.shape)))
        return encode(draw(image, resized_ids(self.ids, image), self.classes, self.categories, self.scores), ".png")

    def __repr__(self) -> str:
        return f"<Prediction of {len(self.segments)} segments in {self.ids.shape[1]}x{self.ids.shape[0]} pixels>"
