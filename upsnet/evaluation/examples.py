"""The best and the worst images of an evaluation, drawn beside their labels for the report."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from upsnet.data.split import Split
from upsnet.evaluation.identity import Identity
from upsnet.evaluation.records import EXAMPLES_JSON, as_stored, as_text
from upsnet.inference.prediction import Segment
from upsnet.io.channels import to_rgb
from upsnet.io.images import UnreadableImage, read_ids
from upsnet.storage.integrity import file_checksum
from upsnet.storage.ownership import OutputFolder
from upsnet.visualization.drawing import draw, resized, resized_ids

log = logging.getLogger(__name__)

COUNT = 4  # at each end
SIDE = 560  # the pictures' longer side, in pixels
PANELS = ("image", "labels", "prediction")
EXAMPLES_FOLDER = "examples"


def _panel_files(group: str, place: int) -> dict[str, str]:
    return {panel: f"{EXAMPLES_FOLDER}/{group}-{place}-{panel}.jpg" for panel in PANELS}


EXAMPLE_FILES = [
    EXAMPLES_JSON,
    *(name for group in ("best", "worst") for n in range(COUNT) for name in _panel_files(group, n + 1).values()),
]


def save_picture(folder: OutputFolder, name: str, picture: np.ndarray) -> int:
    """Write a uint8 [H, W, 3] RGB picture as a JPEG, and return the file's checksum."""
    path = folder.claim(name)
    Image.fromarray(picture).save(path, quality=85, subsampling=0)
    return file_checksum(path)


@dataclass(frozen=True)
class _Candidate:
    index: int
    pq: float
    png: Path
    segments: list[Segment]


class Examples:
    """Keeps the images of the highest and lowest PQ. It holds no pixels: the few that are chosen are read again."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._ranked: list[_Candidate] = []

    def consider(self, index: int, pq: float, png: Path, segments: list[Segment]) -> None:
        self._ranked.append(_Candidate(index, pq, png, segments))
        self._ranked.sort(key=lambda candidate: -candidate.pq)
        if len(self._ranked) > 2 * COUNT:
            del self._ranked[COUNT]

    def write(self, folder: OutputFolder, identity: Identity) -> None:
        if not self._ranked:
            return
        half = (len(self._ranked) + 1) // 2
        listing: dict[str, list[dict[str, object]]] = {"best": [], "worst": []}
        checksums = {}
        for group, chosen in (("best", self._ranked[:half]), ("worst", self._ranked[half:][::-1])):
            for place, candidate in enumerate(chosen, 1):
                try:
                    pictures = self._draw(candidate)
                except UnreadableImage as error:
                    log.warning("%s It is left out of the examples.", error)
                    continue
                files = _panel_files(group, place)
                for name, picture in zip(files.values(), pictures, strict=True):
                    checksums[name] = save_picture(folder, name, picture)
                file_name = self._split.info(candidate.index).file_name
                listing[group].append({"file_name": file_name, "pq": candidate.pq, "pictures": files})
        record = as_stored({**identity.as_record(), **listing, "checksums": checksums})
        folder.write_text(EXAMPLES_JSON, as_text(record))

    def _draw(self, candidate: _Candidate) -> list[np.ndarray]:
        truth, categories = self._split.read(candidate.index), self._split.categories
        image = resized(to_rgb(truth.image), SIDE)
        true_ids, ids = resized_ids(truth.ids, image), resized_ids(read_ids(candidate.png), image)
        class_of = {category.id: index for index, category in enumerate(categories)}
        count = max((segment.id for segment in candidate.segments), default=0)
        classes, scores = np.zeros(count, np.int64), np.zeros(count)
        for segment in candidate.segments:
            classes[segment.id - 1], scores[segment.id - 1] = class_of[segment.category_id], segment.score
        return [image, draw(image, true_ids, truth.classes, categories), draw(image, ids, classes, categories, scores)]
