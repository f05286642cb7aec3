"""Generated scenes of long, thin curves that cross on cluttered ground, with each curve's whole mask."""

import json
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from upsnet.storage.atomic import write_text

_CURVES, _WIDTHS, _LENGTHS = (3, 7), (3, 12), (0.4, 0.9)  # the last in sides of the image
_SUPERSAMPLING = 2


def write_curve_scenes(root: Path, train: int, val: int, size: int, seed: int = 0) -> None:
    """Write the splits `train` and `val` as COCO instances, in images that are `size` pixels square."""
    for part, (split, count) in enumerate({"train": train, "val": val}.items()):
        (root / split).mkdir(parents=True, exist_ok=True)
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for number in range(count):
            image, masks = curve_scene(size, np.random.default_rng([seed, part, number]))
            name = f"{split}_{number:05}.jpg"
            (root / split / name).write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
            images.append({"id": number, "file_name": name, "height": size, "width": size})
            for rle in coco_mask.encode(np.asfortranarray(np.dstack(masks), np.uint8)):
                record = {"id": len(annotations) + 1, "image_id": number, "category_id": 1, "iscrowd": 0}
                record |= {"bbox": coco_mask.toBbox(rle).tolist(), "area": int(coco_mask.area(rle))}
                annotations.append(record | {"segmentation": rle | {"counts": rle["counts"].decode()}})
        content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "curve"}]}
        (root / "annotations").mkdir(exist_ok=True)
        write_text(root / "annotations" / f"instances_{split}.json", json.dumps(content))


def curve_scene(size: int, rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a uint8 [size, size, 3] image and the bool [size, size] mask of each curve, the lowest first."""
    image, masks = _ground(size, rng), []
    for _ in range(rng.integers(*_CURVES, endpoint=True)):
        points, width = _path(size, size * rng.uniform(*_LENGTHS), rng), rng.uniform(*_WIDTHS)
        body, shine = (_stroke(points, each, size)[..., None] for each in (width, width / 3))
        image += body * (rng.uniform(0, 220, 3) + 35 * shine - image)
        masks.append(body[..., 0] >= 0.5)
    image = cv2.GaussianBlur(image, (0, 0), 0.6) + rng.normal(0, 5, image.shape)
    return image.clip(0, 255).astype(np.uint8), masks


def _ground(size: int, rng: np.random.Generator) -> np.ndarray:
    """Paint float32 [size, size, 3] blotches, with patches and short scratches in the curves' own colours."""
    blotches = (cv2.resize(rng.normal(0, 14, (cells, cells, 3)), (size, size)) for cells in (4, 16, 64))
    image = sum(blotches, rng.uniform(70, 190, 3)).astype(np.float32)
    for _ in range(size**2 // 6000):
        centre, colour = rng.uniform(0, size, 2), rng.uniform(0, 255, 3).tolist()
        corners = (centre + rng.normal(0, rng.uniform(4, 20), (5, 2))).astype(np.int32)
        if rng.random() < 0.6:
            cv2.fillConvexPoly(image, cv2.convexHull(corners), colour)
        else:
            cv2.polylines(image, [corners[:2]], False, colour, int(rng.integers(1, 5)))
    return image


def _path(size: int, length: float, rng: np.random.Generator) -> np.ndarray:
    """Return [N, 2] points, a pixel apart, of a smooth path that lies in the image."""
    along = np.linspace(0, 1, round(length))
    bends = sum(rng.normal(0, 0.7 / k) * np.sin(np.pi * k * along + rng.uniform(0, 7)) for k in (1, 2, 3))
    angles = rng.uniform(0, 2 * np.pi) + bends
    points = np.stack([np.cos(angles), np.sin(angles)], 1).cumsum(0)
    points -= points.min(0)
    return points + rng.uniform(0, size - points.max(0))


def _stroke(points: np.ndarray, width: float, size: int) -> np.ndarray:
    """Return float32 [size, size]: how much of each pixel a line of `width` along the points covers."""
    beside = np.ones((_SUPERSAMPLING * size,) * 2, np.uint8)
    cv2.polylines(beside, [np.rint(_SUPERSAMPLING * points).astype(np.int32)], False, (0,))
    distance = cv2.distanceTransform(beside, cv2.DIST_L2, cv2.DIST_MASK_5) / _SUPERSAMPLING
    return cv2.resize((width / 2 + 0.25 - distance).clip(0, 0.5) * 2, (size, size), interpolation=cv2.INTER_AREA)
