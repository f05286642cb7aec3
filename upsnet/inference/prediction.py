"""What a model finds in one image."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from upsnet.errors import InputError
from upsnet.inference.coco_format import json_pieces
from upsnet.inference.outlines import Polygon, trace
from upsnet.inference.overlaps import Runs, covered_runs, whole_mask
from upsnet.storage.atomic import replacing
from upsnet.structures.categories import Categories
from upsnet.structures.measures import Crop, PixelBox, mask_in_box, measure, run_lengths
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
    """A bool [H, W] mask for each of some segments, made when it is asked for. `np.array(masks)` stacks them."""

    def __init__(self, shape: tuple[int, ...], segments: list[Segment], crop: Callable[[Segment], Crop]) -> None:
        self._shape, self._segments, self._crop = shape, segments, crop

    def __len__(self) -> int:
        return len(self._segments)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...

    def __getitem__(self, index: int | slice) -> "np.ndarray | Masks":
        if isinstance(index, slice):
            return Masks(self._shape, self._segments[index], self._crop)
        return self._crop(self._segments[index]).within((0, 0, self._shape[1], self._shape[0]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.fromiter(self, (bool, self._shape), len(self)), dtype)

    def __repr__(self) -> str:
        return f"<{len(self)} masks of {self._shape[1]}x{self._shape[0]} pixels>"


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`ids`, `segments`, `masks`, `instance_masks`, `polygons`, `draw`, `to_json` and `save` are public."""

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
        """A bool [H, W] mask for each of `segments`. They never overlap."""
        return Masks(self.ids.shape, self.segments, self._visible)

    @property
    def instance_masks(self) -> Masks:
        """A bool [H, W] mask for each thing of `segments`, with the pixels on which other things cover it."""
        return Masks(self.ids.shape, [segment for segment in self.segments if segment.isthing], self.whole)

    def whole(self, segment: Segment) -> Crop:
        """Return a segment's pixels, and those on which other things cover it, in the smallest box that holds them."""
        return whole_mask(self.ids, segment.id, segment.box, self.covered(segment))

    def covered(self, segment: Segment) -> Runs:
        """Return the pixels on which other things cover a segment. Only things have any, under `test.keep_overlaps`."""
        if self.things is None or not segment.isthing:
            return []
        first = 1 + len(self.classes) - len(self.things)
        return covered_runs(self.ids, segment.id, segment.box, self.things[segment.id - first], first)

    @cached_property
    def polygons(self) -> list[list[Polygon]]:
        """For each of `segments` its connected parts, outlined exactly along the pixels' edges."""
        return [trace(self._visible(segment).mask, segment.box[:2]) for segment in self.segments]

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
        """Return the image's size and its segments as JSON, each with its `polygons`, its COCO `rle`, or neither.

        A thing that others partly cover also has `whole`: the `box`, `area` and shape of its whole mask.
        """
        if shapes not in ("polygons", "rle", None):
            raise InputError(f"`shapes` cannot be {shapes!r:.40}. Give 'polygons', 'rle' or None.")

        def shape(crop: Crop) -> dict[str, Any]:
            if shapes == "rle":
                return {"rle": run_lengths(*crop, self.ids.shape)}
            parts = (
                {"outer": part.outer.astype(int), "holes": (hole.astype(int) for hole in part.holes)}
                for part in (trace(crop.mask, crop.box[:2]) if shapes else ())
            )
            return {"polygons": parts} if shapes else {}

        def record(segment: Segment) -> dict[str, Any]:
            fields = vars(segment) | {"score": round(segment.score, 4)} | shape(self._visible(segment))
            if covered := self.covered(segment):
                whole = whole_mask(self.ids, segment.id, segment.box, covered)
                fields["whole"] = {"box": whole.box, "area": whole.area} | shape(whole)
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

    def _visible(self, segment: Segment) -> Crop:
        return Crop(mask_in_box(self.ids, segment.id, segment.box), *segment.box[:2])

    def _repr_png_(self) -> bytes:
        """Return the picture that a notebook shows."""
        image = resized(self.image, min(NOTEBOOK_SIDE, max(self.ids.shape)))
        return encode(draw(image, resized_ids(self.ids, image), self.classes, self.categories, self.scores), ".png")

    def __repr__(self) -> str:
        return f"<Prediction of {len(self.segments)} segments in {self.ids.shape[1]}x{self.ids.shape[0]} pixels>"
