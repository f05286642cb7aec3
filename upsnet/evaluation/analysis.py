"""`analysis.json`: PQ by object size, by score threshold and by image, the confusion matrix, and typical errors."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from upsnet.data.split import Split
from upsnet.evaluation.crops import JudgedImage, write_crops
from upsnet.evaluation.identity import Identity
from upsnet.evaluation.metrics import Scores, class_names, mean_percent
from upsnet.evaluation.panoptic_quality import PQStat
from upsnet.evaluation.records import ANALYSIS_JSON, Record, as_stored, as_text
from upsnet.evaluation.verdicts import confusion_matrix, tally_of
from upsnet.storage.ownership import OutputFolder

SIDES = (0, 8, 16, 32, 64, 128, 256)  # where the size bins begin: the root of an object's area, in pixels


class Analysis:
    """Gathers the verdicts of a split. It holds some 30 bytes for each segment, and no pixels."""

    def __init__(self, split: Split) -> None:
        self._split, self._num_classes, self._num_stuff = split, len(split.categories), split.categories.num_stuff
        self._images: list[JudgedImage] = []
        self._by_threshold: dict[float | None, PQStat] = defaultdict(lambda: PQStat.empty(self._num_classes))
        self._threshold_images = 0

    def add(self, index: int, scores: Scores, png: Path, predicted_classes: np.ndarray) -> None:
        self._images.append(JudgedImage(index, scores.verdicts, png, predicted_classes))
        self._threshold_images += bool(scores.by_threshold)
        for threshold, tally in scores.by_threshold.items():
            self._by_threshold[threshold] += tally

    def write(self, folder: OutputFolder, identity: Identity) -> None:
        verdicts = np.concatenate([image.verdicts for image in self._images])
        content = {
            "classes": class_names(self._split.categories),
            "confusion": confusion_matrix(verdicts, self._num_classes).tolist(),
            "by_size": self._by_size(verdicts[verdicts["class"] >= self._num_stuff]),
            "by_threshold": [
                {"threshold": threshold, **self._figures(tally)}
                for threshold, tally in sorted(self._by_threshold.items(), key=lambda item: item[0] or 0)
            ],
            "threshold_images": self._threshold_images,
            "errors": write_crops(folder, self._split, self._images),
            "images": [self._image_row(image) for image in self._images],
        }
        folder.write_text(ANALYSIS_JSON, as_text(as_stored(identity.as_record() | content), indent=None))

    def _figures(self, tally: PQStat) -> Record:
        """PQ, and the counts of objects."""
        pq, things = tally.qualities()["pq"], slice(self._num_stuff, None)
        counts = {name: int(getattr(tally, name)[things].sum()) for name in ("tp", "fp", "fn")}
        return {"pq": mean_percent(pq), "pq_things": mean_percent(pq[things]), **counts}

    def _by_size(self, objects: np.ndarray) -> list[Record]:
        rows = []
        for least, limit in itertools.zip_longest(SIDES, SIDES[1:]):
            chosen = objects[(objects["area"] >= least**2) & (objects["area"] < (limit or np.inf) ** 2)]
            if len(chosen):
                rows.append({"from": least, "below": limit, **self._figures(tally_of(chosen, self._num_classes))})
        return rows

    def _image_row(self, image: JudgedImage) -> Record:
        """An image's figures, and its sums for each class that it has, as `[class, IoU, TP, FP, FN]`."""
        info, tally = self._split.info(image.position), tally_of(image.verdicts, self._num_classes)
        sums = [
            [n, round(float(tally.iou[n]), 6), int(tally.tp[n]), int(tally.fp[n]), int(tally.fn[n])]
            for n in np.unique(image.verdicts["class"]).tolist()
        ]
        return {"id": info.id, "file_name": info.file_name, **self._figures(tally), "sums": sums}
