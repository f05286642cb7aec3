"""Close-ups of single segments, and the choice of each class's typical errors to show as such."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from upsnet.data.split import Split
from upsnet.evaluation.examples import save_picture
from upsnet.evaluation.records import Record
from upsnet.evaluation.table import CAUSES
from upsnet.evaluation.verdicts import Cause, CountedAs, points_lost
from upsnet.io.channels import to_rgb
from upsnet.io.images import UnreadableImage, read_ids
from upsnet.storage.ownership import OutputFolder
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors
from upsnet.visualization.drawing import paint, resized, resized_ids

log = logging.getLogger(__name__)

CROPS_FOLDER = "errors"
SIDE = 168  # of a panel, in pixels
CONTEXT = 2.2  # a window's side, in longer sides of its segment
SMALLEST_WINDOW = 32  # pixels
POOR_IOU = 0.75  # a match that is better than this is no error worth a look
TINT = 0.3


class JudgedImage(NamedTuple):
    position: int  # in the split
    verdicts: np.ndarray
    png: Path  # the predicted ids
    predicted_classes: np.ndarray


class Window(NamedTuple):
    """A part of an image around a segment."""

    rows: slice
    columns: slice

    @classmethod
    def around(cls, mask: np.ndarray) -> "Window":
        """A square around a bool [H, W] mask, as far as the image holds one."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        side = max(SMALLEST_WINDOW, round(CONTEXT * max(width, height)))

        def span(middle: int, limit: int) -> slice:
            start = max(0, min(middle - side // 2, limit - side))
            return slice(start, min(limit, start + side))

        return cls(span(y + height // 2, mask.shape[0]), span(x + width // 2, mask.shape[1]))

    def photo(self, rgb: np.ndarray) -> np.ndarray:
        """This part of an image, resized so that its longer side is `SIDE`."""
        return resized(rgb[self.rows, self.columns], SIDE)

    def marked(
        self, rgb: np.ndarray, ids: np.ndarray, colors: Mapping[int, Sequence[int]], focus: int = 0
    ) -> np.ndarray:
        """The photo with the segments in `colors` tinted and outlined, and the segment `focus` outlined in white."""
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


def crops_per_class(num_classes: int) -> int:
    """Six, or fewer where that would make a page of more than a few megabytes."""
    return min(6, max(1, 270 // num_classes))


def crop_files(num_classes: int) -> list[str]:
    """Every name that `write_crops` may write."""
    return [_file_name(index, place) for index in range(num_classes) for place in range(crops_per_class(num_classes))]


def write_crops(folder: OutputFolder, split: Split, images: list[JudgedImage]) -> list[Record]:
    """Draw each class's typical errors, labels on the left and prediction on the right, and return their list."""
    verdicts = np.concatenate([image.verdicts for image in images])
    owners = np.repeat(np.arange(len(images)), [len(image.verdicts) for image in images])
    names = {row: _file_name(index, place) for index, place, row in typical_errors(verdicts, len(split.categories))}
    records = {}
    for owner, rows in itertools.groupby(sorted(names), key=lambda row: int(owners[row])):
        image = images[owner]
        try:
            truth = split.read(image.position)
        except UnreadableImage as error:
            log.warning("%s It is left out of the typical errors.", error)
            continue
        sides = [(truth.ids, truth.classes), (read_ids(image.png), image.predicted_classes)]
        rgb = to_rgb(truth.image)
        for row in rows:
            verdict = verdicts[row]
            picture = _draw(rgb, sides, verdict, split.categories)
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


def typical_errors(verdicts: np.ndarray, num_classes: int) -> Iterator[tuple[int, int, int]]:
    """Yield (class, place, row of `verdicts`).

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


def _file_name(index: int, place: int) -> str:
    return f"{CROPS_FOLDER}/{index}-{place + 1}.jpg"


def _draw(
    rgb: np.ndarray, sides: list[tuple[np.ndarray, np.ndarray]], verdict: np.void, categories: Categories
) -> np.ndarray:
    """`sides` holds the ids and the classes of the labels and of the prediction. Only the classes involved show."""
    own_side, segment = int(verdict["counted_as"] == CountedAs.FALSE_POSITIVE), int(verdict["segment"])
    window, panels = Window.around(sides[own_side][0] == segment), []
    for side, (ids, classes) in enumerate(sides):
        involved = np.flatnonzero(np.isin(classes, [verdict["class"], verdict["other_class"]])).tolist()
        colors = {n + 1: class_colors(categories)[classes[n]] for n in involved}
        panels.append(window.marked(rgb, ids, colors, segment if side == own_side else 0))
    return side_by_side(*panels)
