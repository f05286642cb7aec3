"""The pictures of an evaluation: its best and worst images, and close-ups of each class's typical errors.

No pixels are kept while a split is scored. The few images that are chosen are read again.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from upsnet.data.split import Split
from upsnet.evaluation.metrics import mean_pq
from upsnet.evaluation.records import Record
from upsnet.evaluation.verdicts import CAUSES, Cause, CountedAs, points_lost, stat_of
from upsnet.io.channels import to_rgb
from upsnet.io.images import UnreadableImage, read_ids
from upsnet.storage.integrity import file_checksum
from upsnet.storage.ownership import OutputFolder
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors
from upsnet.visualization.drawing import draw, paint, resized, resized_ids

log = logging.getLogger(__name__)

EXAMPLES_FOLDER, CROPS_FOLDER = "examples", "errors"
EXAMPLES = 4  # of the best images, and of the worst
EXAMPLE_SIDE = 560  # the longer side, in pixels
CROP_SIDE = 168  # of one panel, in pixels
CONTEXT = 2.2  # a close-up's side, in longer sides of its segment
SMALLEST_CROP = 32  # in pixels of the image
POOR_IOU = 0.75  # a match that is better than this is no error worth a look
TINT = 0.3


class JudgedImage(NamedTuple):
    """What is kept of an image after it is scored."""

    position: int  # in the split
    verdicts: np.ndarray
    png: Path  # the predicted ids
    classes: np.ndarray  # of the predicted segments
    scores: np.ndarray  # likewise


def picture_files(num_classes: int) -> list[str]:
    """Return every name that `write_examples` and `write_crops` may write."""
    places = itertools.product(("best", "worst"), range(EXAMPLES))
    crops = itertools.product(range(num_classes), range(crops_per_class(num_classes)))
    return [*(name for place in places for name in _example_files(*place).values()), *(_crop_file(*c) for c in crops)]


def _example_files(group: str, place: int) -> dict[str, str]:
    return {panel: f"{EXAMPLES_FOLDER}/{group}-{place + 1}-{panel}.jpg" for panel in ("image", "labels", "prediction")}


def _crop_file(index: int, place: int) -> str:
    return f"{CROPS_FOLDER}/{index}-{place + 1}.jpg"


def save_picture(folder: OutputFolder, name: str, picture: np.ndarray) -> int:
    """Write a uint8 [H, W, 3] RGB picture as a JPEG, and return the file's checksum."""
    path = folder.claim(name)
    Image.fromarray(picture).save(path, quality=85, subsampling=0)
    return file_checksum(path)


def write_examples(folder: OutputFolder, split: Split, images: list[JudgedImage]) -> Record:
    """Draw the images of the highest and the lowest PQ beside their labels, and return the list of the pictures."""
    categories = split.categories
    scored = [(mean_pq(stat_of(image.verdicts, len(categories)), categories).all, image) for image in images]
    ranked = sorted(((pq, image) for pq, image in scored if pq is not None), key=lambda pair: -pair[0])
    half = (len(ranked) + 1) // 2
    listing: Record = {"best": [], "worst": [], "checksums": {}}
    for group, candidates in (("best", ranked[:half]), ("worst", ranked[half:][::-1])):
        for place, (pq, image) in enumerate(candidates[:EXAMPLES]):
            try:
                pictures = _draw_example(split, image)
            except UnreadableImage as error:
                log.warning("%s It is left out of the examples.", error)
                continue
            files = _example_files(group, place)
            for name, picture in zip(files.values(), pictures, strict=True):
                listing["checksums"][name] = save_picture(folder, name, picture)
            listing[group].append({"file_name": split.info(image.position).file_name, "pq": pq, "pictures": files})
    return listing


def _draw_example(split: Split, image: JudgedImage) -> list[np.ndarray]:
    """Return the photo, the photo with its labels, and the photo with the prediction."""
    truth = split.read(image.position)
    photo = resized(to_rgb(truth.image), EXAMPLE_SIDE)
    labels = draw(photo, resized_ids(truth.ids, photo), truth.classes, split.categories)
    prediction = draw(photo, resized_ids(read_ids(image.png), photo), image.classes, split.categories, image.scores)
    return [photo, labels, prediction]


def write_crops(folder: OutputFolder, split: Split, images: list[JudgedImage]) -> list[Record]:
    """Draw each class's typical errors, labels on the left and prediction on the right, and return their list."""
    verdicts = np.concatenate([image.verdicts for image in images])
    owners = np.repeat(np.arange(len(images)), [len(image.verdicts) for image in images])
    names = {row: _crop_file(index, place) for index, place, row in typical_errors(verdicts, len(split.categories))}
    records = {}
    for owner, rows in itertools.groupby(sorted(names), key=lambda row: int(owners[row])):
        image = images[owner]
        try:
            truth = split.read(image.position)
        except UnreadableImage as error:
            log.warning("%s It is left out of the typical errors.", error)
            continue
        sides = [(truth.ids, truth.classes), (read_ids(image.png), image.classes)]
        rgb = to_rgb(truth.image)
        for row in rows:
            verdict = verdicts[row]
            picture = _draw_error(rgb, sides, verdict, split.categories)
            records[row] = {
                "class": int(verdict["class"]),
                "cause": list(CAUSES)[verdict["cause"]],
                "counted_as": CountedAs(verdict["counted_as"]).name.lower(),
                "other_class": int(verdict["other_class"]) if verdict["other_class"] >= 0 else None,
                "iou": round(float(verdict["iou"]), 4),
                "file_name": split.info(image.position).file_name,
                "picture": names[row],
                "checksum": save_picture(folder, names[row], picture),
            }
    return [records[row] for row in names if row in records]


def crops_per_class(num_classes: int) -> int:
    """Return six, or fewer if that many would make a page of more than a few megabytes."""
    return min(6, max(1, 270 // num_classes))


def typical_errors(verdicts: np.ndarray, num_classes: int) -> Iterator[tuple[int, int, int]]:
    """Choose the errors to show, and yield the class, the place and the row of `verdicts` of each.

    A class's places go to its causes in proportion to the PQ that each costs. Within a cause the errors are spread
    evenly over its sizes, so that one alone is of the median size.
    """
    lost = points_lost(verdicts, num_classes)
    by_area = np.argsort(verdicts["area"], kind="stable")
    by_area = by_area[verdicts["iou"][by_area] < POOR_IOU]
    for index in range(num_classes):
        of_class = by_area[verdicts["class"][by_area] == index]
        rows = {cause: of_class[verdicts["cause"][of_class] == cause] for cause in Cause}
        # Sainte-Laguë's rule: a cause's claim to one more place is its loss over 1, 3, 5 and so on.
        places = crops_per_class(num_classes)
        claims = [(lost[index, c] / (2 * n + 1), c) for c in Cause for n in range(min(places, len(rows[c])))]
        granted = [cause for _, cause in sorted(claims, reverse=True)[:places]]
        chosen = [
            int(rows[cause][(2 * n + 1) * len(rows[cause]) // (2 * granted.count(cause))])
            for cause in dict.fromkeys(granted)
            for n in range(granted.count(cause))
        ]
        yield from ((index, place, row) for place, row in enumerate(chosen))


def _draw_error(
    rgb: np.ndarray, sides: list[tuple[np.ndarray, np.ndarray]], verdict: np.void, categories: Categories
) -> np.ndarray:
    """Draw one error. `sides` holds the ids and the classes of the labels, and then of the prediction.

    Only the classes that are involved are painted.
    """
    own_side, segment = int(verdict["counted_as"] == CountedAs.FALSE_POSITIVE), int(verdict["segment"])
    crop, panels = Crop.around(sides[own_side][0] == segment), []
    for side, (ids, classes) in enumerate(sides):
        involved = np.flatnonzero(np.isin(classes, [verdict["class"], verdict["other_class"]])).tolist()
        colors = {n + 1: class_colors(categories)[classes[n]] for n in involved}
        panels.append(crop.marked(rgb, ids, colors, segment if side == own_side else 0))
    return side_by_side(*panels)


class Crop(NamedTuple):
    """The part of an image that a close-up shows."""

    rows: slice
    columns: slice

    @classmethod
    def around(cls, mask: np.ndarray) -> "Crop":
        """Return a square around a bool [H, W] mask, cut off at the image's borders."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        side = max(SMALLEST_CROP, round(CONTEXT * max(width, height)))

        def span(middle: int, limit: int) -> slice:
            start = max(0, min(middle - side // 2, limit - side))
            return slice(start, min(limit, start + side))

        return cls(span(y + height // 2, mask.shape[0]), span(x + width // 2, mask.shape[1]))

    def photo(self, rgb: np.ndarray) -> np.ndarray:
        """Cut this part out of an image, and resize its longer side to `CROP_SIDE`."""
        return resized(rgb[self.rows, self.columns], CROP_SIDE)

    def marked(
        self, rgb: np.ndarray, ids: np.ndarray, colors: Mapping[int, Sequence[int]], focus: int = 0
    ) -> np.ndarray:
        """Return the photo with the segments in `colors` tinted, and the segment `focus` outlined in white."""
        picture = self.photo(rgb)
        ids = resized_ids(ids[self.rows, self.columns], picture)
        paint(picture, ids, colors, TINT)
        if focus:
            contours = cv2.findContours((ids == focus).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            for color, width in [((0, 0, 0), 3), ((255, 255, 255), 2)]:
                cv2.drawContours(picture, contours, -1, color, width)
        return picture


def side_by_side(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.hstack([left, np.full((left.shape[0], 4, 3), 255, np.uint8), right])
