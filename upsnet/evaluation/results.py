"""The files of an evaluation. They replace the last one's only when all are there."""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from upsnet.data.splits import Split
from upsnet.evaluation.examples import EXAMPLE_FILES, EXAMPLES_FOLDER, Examples
from upsnet.evaluation.metrics import Metrics
from upsnet.inference.coco_format import PANOPTIC_FOLDER, PANOPTIC_JSON, Record, json_list, panoptic_json
from upsnet.inference.prediction import Segment
from upsnet.storage.atomic import write_text
from upsnet.storage.ownership import OutputFolder, open_output

METRICS_JSON = "metrics.json"
INSTANCES_JSON = "instances.json"
SUBMISSION = "submission.zip"
STAGING = ".upsnet-partial"


@dataclass(frozen=True)
class Output:
    """What gets written for one image."""

    shape: tuple[int, int]
    png: bytes
    segments: list[Segment]
    instances: list[Record]  # with class indices as `category_id`


class Results:
    def __init__(self, folder: OutputFolder, split: Split, lists: ExitStack) -> None:
        self._folder, self._split, self._lists = folder, split, lists
        self._staging = folder.root / STAGING
        (self._staging / PANOPTIC_FOLDER).mkdir(parents=True)
        self._add_panoptic = lists.enter_context(panoptic_json(self._staging / PANOPTIC_JSON, split.categories))
        self._add_instance = lists.enter_context(json_list(self._staging / INSTANCES_JSON))
        self._examples = Examples(split)

    def add(self, index: int, output: Output, pq: float | None) -> None:
        info = self._split.info(index)
        png = self._staging / PANOPTIC_FOLDER / info.label_name
        png.write_bytes(output.png)
        image = {"id": info.id, "file_name": info.file_name, "height": output.shape[0], "width": output.shape[1]}
        self._add_panoptic(image, info.label_name, output.segments)
        for instance in output.instances:
            category = self._split.categories[instance["category_id"]]
            self._add_instance({"image_id": info.id, **instance, "category_id": category.id})
        if pq is not None:
            self._examples.consider(index, pq, png, output.segments)

    def publish(self, metrics: Metrics) -> None:
        self._lists.close()
        self._examples.write(self._staging)
        if not self._split.labelled:
            self._pack_submission()
        write_text(self._staging / METRICS_JSON, json.dumps(metrics, indent=2) + "\n")
        names = [path.relative_to(self._staging).as_posix() for path in self._staging.rglob("*") if path.is_file()]
        # `metrics.json` goes first and comes last, so whatever stands beside it belongs to it.
        self._folder.claim(METRICS_JSON).unlink(missing_ok=True)
        self._folder.clear()
        for name in sorted(names, key=lambda name: name == METRICS_JSON):
            shutil.move(self._staging / name, self._folder.claim(name))

    def _pack_submission(self) -> None:
        """COCO's and Cityscapes' servers take one archive of the JSON file and its PNGs."""
        with zipfile.ZipFile(self._staging / SUBMISSION, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in [self._staging / PANOPTIC_JSON, *sorted((self._staging / PANOPTIC_FOLDER).iterdir())]:
                archive.write(path, path.relative_to(self._staging))


@contextmanager
def open_results(root: Path, split: Split) -> Iterator[Results]:
    pngs = [f"{PANOPTIC_FOLDER}/{split.info(index).label_name}" for index in range(len(split))]
    others = [METRICS_JSON, PANOPTIC_JSON, INSTANCES_JSON, *(EXAMPLE_FILES if split.labelled else [SUBMISSION])]
    with open_output(root) as folder:
        folder.check(others + pngs, subfolders=[PANOPTIC_FOLDER, EXAMPLES_FOLDER])
        shutil.rmtree(root / STAGING, ignore_errors=True)  # left by an evaluation that was killed
        try:
            with ExitStack() as lists:
                yield Results(folder, split, lists)
        finally:
            shutil.rmtree(root / STAGING, ignore_errors=True)
