"""Generated landscapes with exact panoptic labels, for the demo and for tests."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from upsnet.io.images import encode_ids
from upsnet.storage.atomic import write_text
from upsnet.structures.regions import Regions

SKY, MEADOW, WATER, BALLOON, HOUSE, BOAT = range(1, 7)
_THINGS = (BALLOON, HOUSE, BOAT)
_CATEGORIES = [
    {"id": SKY, "name": "sky", "isthing": 0, "color": [120, 180, 240]},
    {"id": MEADOW, "name": "meadow", "isthing": 0, "color": [110, 180, 90]},
    {"id": WATER, "name": "water", "isthing": 0, "color": [30, 90, 170]},
    {"id": BALLOON, "name": "balloon", "isthing": 1, "color": [230, 70, 80]},
    {"id": HOUSE, "name": "house", "isthing": 1, "color": [250, 190, 60]},
    {"id": BOAT, "name": "boat", "isthing": 1, "color": [180, 110, 230]},
]


def _envelope(half_width: float) -> list[tuple[float, float]]:
    angles = np.linspace(-0.3 * np.pi, 1.3 * np.pi, 24)
    return [*zip(half_width * np.cos(angles), -0.1 - 0.4 * np.sin(angles), strict=True), (0, 0.42)]


# A thing is a few polygons within the unit square around 0, each with its RGB colour.
_PARTS: dict[int, list[tuple[list[tuple[float, float]], tuple[int, int, int]]]] = {
    BALLOON: [
        (_envelope(0.42), (225, 65, 85)),
        (_envelope(0.26), (250, 160, 140)),
        (_envelope(0.10), (225, 65, 85)),
        ([(-0.11, 0.33), (0.11, 0.33), (0.09, 0.5), (-0.09, 0.5)], (120, 70, 50)),
    ],
    HOUSE: [
        ([(-0.42, -0.08), (0.42, -0.08), (0.42, 0.45), (-0.42, 0.45)], (245, 205, 95)),
        ([(-0.5, -0.05), (0, -0.47), (0.5, -0.05)], (170, 95, 50)),
        ([(-0.28, 0.12), (-0.06, 0.12), (-0.06, 0.45), (-0.28, 0.45)], (130, 85, 55)),
        ([(0.08, 0.1), (0.3, 0.1), (0.3, 0.28), (0.08, 0.28)], (255, 245, 200)),
    ],
    BOAT: [
        ([(0.02, -0.5), (0.42, 0.22), (0.02, 0.22)], (250, 248, 245)),
        ([(0.02, -0.42), (0.02, 0.22), (-0.36, 0.22)], (215, 195, 240)),
        ([(-0.5, 0.2), (0.5, 0.2), (0.34, 0.45), (-0.34, 0.45)], (125, 60, 170)),
    ],
}
_HEIGHTS = {BALLOON: (0.14, 0.45), HOUSE: (0.42, 0.62), BOAT: (0.68, 0.86)}  # of their centres, from the top


class Scene(NamedTuple):
    image: np.ndarray  # uint8 RGB [H, W, 3]
    ids: np.ndarray  # int32 [H, W]
    kinds: list[tuple[int, bool]]  # the category and the crowd flag of the ids 1, 2 and so on

    def jpeg(self) -> bytes:
        return cv2.imencode(".jpg", self.image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()

    def segments(self) -> list[dict[str, Any]]:
        regions = Regions(self.ids)
        return [
            {
                "id": id_,
                "category_id": self.kinds[id_ - 1][0],
                "iscrowd": int(self.kinds[id_ - 1][1]),
                "area": area,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for id_, area, (x1, y1, x2, y2) in zip(
                regions.values.tolist(), regions.areas.tolist(), regions.boxes.astype(int).tolist(), strict=True
            )
        ]


def write_scenes(
    root: Path,
    train: int,
    val: int,
    size: int,
    seed: int = 0,
    *,
    objects: tuple[int, int] = (2, 6),
    crowds: float = 0,
    small_objects: int = 0,
) -> None:
    """Write the splits `train` and `val` in COCO's panoptic format; one with no images is left out.

    Images are `size` pixels square. Each has between `objects[0]` and `objects[1]` things, which may overlap, or else
    exactly `small_objects` small ones. The fraction `crowds` of the images also has a crowd.
    """
    write_splits(
        root, train, val, seed, _CATEGORIES, lambda rng: _Landscape(size, rng).painted(objects, crowds, small_objects)
    )


def write_splits(
    root: Path,
    train: int,
    val: int,
    seed: int,
    categories: list[dict[str, Any]],
    generate: Callable[[np.random.Generator], Scene],
) -> None:
    """Write this many generated scenes as the splits `train` and `val`, in COCO's panoptic format."""
    for part, (split, count) in enumerate({"train": train, "val": val}.items()):
        if not count:
            continue
        folder, labels = Path(root) / split, Path(root) / "annotations" / f"panoptic_{split}"
        folder.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for number in range(count):
            scene = generate(np.random.default_rng([seed, part, number]))
            name, image_id, (height, width) = f"{split}_{number:05}", part * train + number + 1, scene.ids.shape
            (folder / f"{name}.jpg").write_bytes(scene.jpeg())
            (labels / f"{name}.png").write_bytes(encode_ids(scene.ids))
            images.append({"id": image_id, "file_name": f"{name}.jpg", "height": height, "width": width})
            annotations.append({"image_id": image_id, "file_name": f"{name}.png", "segments_info": scene.segments()})
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_text(labels.with_suffix(".json"), json.dumps(content))


class _Landscape:
    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.kinds = [(SKY, False), (MEADOW, False), (WATER, False)]
        y = np.linspace(0, 1, size)[:, None]
        self.ids = (SKY + (y > self._ridge(0.42, 0.07)).astype(np.int32) + (y > self._ridge(0.7, 0.03))).astype(
            np.int32
        )
        tops = np.array([(90, 155, 230), (190, 225, 120), (130, 200, 235)]) + rng.uniform(-18, 18, (3, 3))
        bottoms = np.array([(330, 300, 255), (30, 120, 60), (20, 80, 155)]) + rng.uniform(-18, 18, (3, 3))
        rows = (tops + y[:, :, None] * (bottoms - tops)).clip(0, 255).astype(np.uint8)  # [H, stuff class, RGB]
        self.image = rows[np.arange(size)[:, None], self.ids - SKY]

    def painted(self, objects: tuple[int, int], crowds: float, small_objects: int) -> Scene:
        self._populate(objects, crowds, small_objects)
        return Scene(cv2.GaussianBlur(self.image, (3, 3), 0.5), self.ids, self.kinds)

    def _populate(self, objects: tuple[int, int], crowds: float, small_objects: int) -> None:
        rng = self.rng
        if rng.random() < crowds:
            self.kinds.append((BALLOON, True))
            for x, y in rng.uniform(0.2, (0.8, 0.3)) + rng.uniform(-0.1, 0.1, (8, 2)):
                self._paint(BALLOON, x, y, 0.09)
        if small_objects:
            side = int(np.ceil(np.sqrt(small_objects)))  # one to a cell of a grid, so that none is hidden
            for cell in rng.permutation(side * side)[:small_objects]:
                x, y = (np.array(divmod(cell, side)) + rng.uniform(0.4, 0.6, 2)) / side
                self._add(int(rng.choice(_THINGS)), x, y, rng.uniform(0.55, 0.8) / side)
            return
        things = rng.choice(_THINGS, rng.integers(objects[0], objects[1] + 1)).tolist()
        for y, category in sorted((rng.uniform(*_HEIGHTS[category]), category) for category in things):
            self._add(category, rng.uniform(0.1, 0.9), y, rng.uniform(0.18, 0.34))

    def _ridge(self, height: float, swing: float) -> np.ndarray:
        """[W]: a gently waving line, in fractions of the image's height."""
        x = np.linspace(0, 2 * np.pi, self.size)
        waves = sum(np.sin(k * self.rng.uniform(0.6, 1.2) * x + self.rng.uniform(0, 7)) / k for k in (1, 2))
        return height + swing * (np.asarray(waves) / 1.5 + self.rng.uniform(-0.5, 0.5))

    def _add(self, category: int, x: float, y: float, extent: float) -> None:
        self.kinds.append((category, False))
        self._paint(category, x, y, extent)

    def _paint(self, category: int, x: float, y: float, extent: float) -> None:
        """Draw a thing as part of the newest segment. Its centre and extent are fractions of the image's side."""
        tint = self.rng.uniform(-25, 25, 3)
        stretch = extent * np.array([self.rng.choice([-1, 1]) * self.rng.uniform(0.85, 1.1), 1])
        for outline, colour in _PARTS[category]:
            corners = np.rint(((np.array(outline) * stretch + (x, y)) * self.size - 0.5) * 16).astype(np.int32)
            cv2.fillPoly(self.image, [corners], (tint + colour).clip(0, 255).tolist(), shift=4)
            cv2.fillPoly(self.ids, [corners], [len(self.kinds)], shift=4)
