"""Generated aerial photos with a few tiny vehicles among things that look like them, with exact panoptic labels."""

from pathlib import Path

import cv2
import numpy as np

from upsnet.data.scenes import Scene, write_splits

GRASS, SOIL, FOREST, ROAD, ROOF, CAR, TRUCK, BUS = range(1, 9)
_CATEGORIES = [
    {"id": GRASS, "name": "grass", "isthing": 0, "color": [130, 190, 90]},
    {"id": SOIL, "name": "soil", "isthing": 0, "color": [190, 150, 100]},
    {"id": FOREST, "name": "forest", "isthing": 0, "color": [30, 100, 60]},
    {"id": ROAD, "name": "road", "isthing": 0, "color": [130, 130, 140]},
    {"id": ROOF, "name": "roof", "isthing": 0, "color": [170, 110, 190]},
    {"id": CAR, "name": "car", "isthing": 1, "color": [240, 60, 60]},
    {"id": TRUCK, "name": "truck", "isthing": 1, "color": [60, 140, 250]},
    {"id": BUS, "name": "bus", "isthing": 1, "color": [250, 220, 40]},
]
_GROUND_COLOURS = np.array([(104, 124, 76), (150, 130, 102), (52, 76, 50), (108, 108, 110)])  # GRASS to ROAD
_GROUND_ROUGHNESS = np.array([7, 9, 20, 4], np.float32)
_PAINTS = np.array(
    [(225, 225, 222), (175, 178, 182), (70, 72, 78), (170, 50, 45), (55, 85, 150), (70, 110, 85), (205, 175, 70)]
)
_ROOF_COLOURS = np.array([(150, 90, 72), (125, 125, 130), (185, 182, 175), (85, 85, 92)])
_GLASS, _CARGO = (30, 38, 48), (210, 208, 200)

# Each vehicle's frequency, and the ranges of its length and width in pixels.
_VEHICLES = {CAR: (0.64, (8, 13), (4.5, 6)), TRUCK: (0.28, (13, 19), (5.5, 7)), BUS: (0.08, (16, 20), (5.5, 7))}
# Bands across a vehicle: where each starts and ends along it, its part of the width, and its colour.
Bands = list[tuple[float, float, float, tuple[int, int, int]]]
_BANDS: dict[int, Bands] = {
    CAR: [(0.6, 0.76, 0.85, _GLASS), (0.14, 0.25, 0.8, _GLASS)],
    TRUCK: [(0, 0.68, 1, _CARGO), (0.68, 0.74, 1, _GLASS), (0.88, 0.95, 0.85, _GLASS)],
    BUS: [(0.92, 1, 0.9, _GLASS), (0.18, 0.3, 0.5, _GLASS), (0.43, 0.55, 0.5, _GLASS), (0.68, 0.8, 0.5, _GLASS)],
}
_FINE = 4  # shapes are drawn at this many times the resolution


def write_aerial_scenes(
    root: Path, train: int, val: int, size: int = 1024, seed: int = 0, *, vehicles: int = 6, sheds: int = 50
) -> None:
    """Write the splits `train` and `val` in COCO's panoptic format; one with no images is left out.

    Images are `size` pixels square, and have about `vehicles` vehicles each. Those are 8 to 20 pixels long at any
    `size`, so a larger image shows more ground. Each 1024x1024 pixels have about `sheds` unlabelled sheds, which
    differ from the vehicles only in having no windows.
    """
    write_splits(root, train, val, seed, _CATEGORIES, lambda rng: _Aerial(size, rng).photograph(vehicles, sheds))


class _Aerial:
    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.kinds = [(stuff, False) for stuff in range(GRASS, ROOF + 1)]
        self.shadow = rng.uniform(1, 2.5) * _direction(rng.uniform(0, 2 * np.pi))  # of something as tall as a car
        self.ids = np.where(self._waves(200) + 0.15 * self._waves(30) > 0.3, np.int32(SOIL), np.int32(GRASS))
        self.ids[self._waves(160) + 0.25 * self._waves(14) > 0.8] = FOREST
        roads = [self._road() for _ in range(max(1, round(size / 340)))]
        for road in roads:
            cv2.polylines(self.ids, [road], False, [ROAD], int(rng.integers(12, 22)))
        colours = (_GROUND_COLOURS + rng.uniform(-12, 12, _GROUND_COLOURS.shape)).astype(np.float32)
        self.image = colours.take(self.ids - GRASS, axis=0)
        texture = _GROUND_ROUGHNESS.take(self.ids - GRASS) * (self._waves(6) + 0.6 * self._waves(2))
        self.image += (texture + 7 * self._waves(50))[..., None]
        for road in roads:
            cv2.polylines(self.image, list(road[: len(road) // 4 * 4].reshape(-1, 4, 2)[:, :2]), False, (190, 190, 185))

    def photograph(self, vehicles: int, sheds: int) -> Scene:
        """Put buildings, clutter and vehicles on the ground, and add a camera's exposure, blur and noise."""
        rng, megapixels = self.rng, self.size**2 / 2**20
        for _ in range(rng.poisson(14 * megapixels)):
            colour, extent = rng.choice(_ROOF_COLOURS), rng.uniform((30, 20), (80, 44))
            self._draw(self._place(), extent, colour, [(0, 0.5, 1, tuple(0.8 * colour))], ROOF, tallness=3)
        for _ in range(rng.poisson(160 * megapixels)):  # bushes and rocks
            colour = _GROUND_COLOURS[FOREST - GRASS] if rng.random() < 0.6 else rng.uniform(110, 200) * np.ones(3)
            self._draw(self._place(), rng.uniform((5, 4), (14, 9)), colour, [], is_round=True)
        for _ in range(rng.poisson(sheds * megapixels)):
            colour, start = rng.choice(_PAINTS), rng.uniform(0, 0.8)
            bands: Bands = [(start, start + 0.2, 1, tuple(rng.uniform(0.7, 1.1) * colour))]
            self._draw(self._place(), rng.uniform((8, 4.5), (20, 8)), colour, bands)
        frequencies = [frequency for frequency, _, _ in _VEHICLES.values()]
        for _ in range(rng.integers(vehicles - vehicles // 3, vehicles + vehicles // 3 + 1)):
            category = int(rng.choice(list(_VEHICLES), p=frequencies))
            self.kinds.append((category, False))
            place = self._place(ROAD if rng.random() < 0.5 else None)
            extent = np.array([rng.uniform(*limits) for limits in _VEHICLES[category][1:]])
            self._draw(place, extent, rng.choice(_PAINTS), _BANDS[category], len(self.kinds))
        image = cv2.GaussianBlur(self.image, (3, 3), rng.uniform(0.4, 0.7))
        image *= rng.uniform(0.75, 1.15)
        image += rng.uniform(2, 5) * rng.standard_normal((self.size, self.size, 1), np.float32)
        return Scene(image.clip(0, 255).astype(np.uint8), self.ids, self.kinds)

    def _waves(self, length: int) -> np.ndarray:
        """float32 [H, W]: smooth noise with a standard deviation near 1, which varies over `length` pixels."""
        coarse = self.rng.standard_normal((self.size // length + 2,) * 2, np.float32)
        return cv2.resize(coarse, (self.size, self.size), interpolation=cv2.INTER_CUBIC)

    def _road(self) -> np.ndarray:
        """int32 [N, 2]: points 6 pixels apart on a gentle curve across the image."""
        rng, along = self.rng, np.arange(-1.5 * self.size, 1.5 * self.size, 6)[:, None]
        angle, aside = rng.uniform(0, np.pi), 40 * np.sin(along / rng.uniform(120, 400) + rng.uniform(0, 7))
        points = rng.uniform(0, self.size, 2) + along * _direction(angle) + aside * _direction(angle + np.pi / 2)
        return points.round().astype(np.int32)

    def _place(self, ground: int | None = None) -> np.ndarray:
        """The x and y of a random spot on this ground, or on any that is open, if a few hundred tries find one."""
        spots = self.rng.uniform(0, self.size, (300, 2))
        under = self.ids[spots[:, 1].astype(int), spots[:, 0].astype(int)]
        return spots[np.argmax(under == ground if ground else (under <= SOIL) | (under == ROAD))]

    def _draw(
        self,
        centre: np.ndarray,
        extent: np.ndarray,
        colour: np.ndarray,
        bands: Bands,
        segment: int | None = None,
        *,
        tallness: float = 1,
        is_round: bool = False,
    ) -> None:
        """Draw a shape of this length and width at a random angle, with its shadow. It is labelled as `segment`."""
        reach, angle = np.hypot(*extent) / 2 + 3 * tallness, self.rng.uniform(0, 2 * np.pi)
        left, top = np.maximum(centre - reach, 0).astype(int)
        window = np.s_[top : int(centre[1] + reach) + 1, left : int(centre[0] + reach) + 1]
        patch = self.image[window]
        height, width = patch.shape[:2]
        x, y = ((np.arange(side * _FINE, dtype=np.float32) + 0.5) / _FINE for side in (width, height))

        def cover(start: float = 0, end: float = 1, part: float = 1, shift: np.ndarray | int = 0) -> np.ndarray:
            """[h, w, 1]: how much of each pixel a band of the shape covers."""
            (x0, y0), (cos, sin) = (centre + shift - (left, top)).tolist(), _direction(angle).tolist()
            along = ((x - x0) * cos + (y[:, None] - y0) * sin) / float(extent[0])
            across = ((y[:, None] - y0) * cos - (x - x0) * sin) / float(extent[1])
            if is_round:
                inside = along**2 + across**2 < 0.25
            else:
                inside = (start - 0.5 < along) & (along < end - 0.5) & (np.abs(across) < part / 2)
            return cv2.resize(inside.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)[..., None]

        patch *= 1 - 0.45 * cover(shift=tallness * self.shadow)
        body, tint = cover(), self.rng.uniform(-12, 12, 3)
        patch += body * (colour + tint - patch)
        for start, end, part, band_colour in bands:
            patch += cover(start, end, part) * (band_colour + tint - patch)
        if segment:
            self.ids[window][body[..., 0] >= 0.5] = segment


def _direction(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])
