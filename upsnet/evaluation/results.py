"""Writing the files of an evaluation. They replace the last one's only when all are there."""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.evaluation.analysis import Analysis
from upsnet.evaluation.crops import CROPS_FOLDER, crop_files
from upsnet.evaluation.examples import EXAMPLE_FILES, EXAMPLES_FOLDER, Examples
from upsnet.evaluation.folders import MAIN_FOLDER, make_way
from upsnet.evaluation.identity import Identity
from upsnet.evaluation.metrics import Scores, mean_percent
from upsnet.evaluation.records import (
    ANALYSIS_JSON,
    INSTANCES_JSON,
    METRICS_JSON,
    REPORT,
    SUBMISSION,
    Record,
    as_stored,
    as_text,
    read_if_sound,
)
from upsnet.inference.coco_format import PANOPTIC_FOLDER, PANOPTIC_JSON, json_list, panoptic_json
from upsnet.inference.listing import OVERLAY_FOLDER
from upsnet.inference.prediction import Segment
from upsnet.storage.atomic import remove_partial_files
from upsnet.storage.ownership import LEDGER, PREDICTIONS_MARK, OutputFolder, open_output

log = logging.getLogger(__name__)

STAGING = ".upsnet-staging"


@dataclass(frozen=True)
class Output:
    """What gets written for one image."""

    shape: tuple[int, int]
    png: bytes
    classes: np.ndarray  # [S], of the ids in the PNG
    segments: list[Segment]
    instances: list[Record]  # with class indices as `category_id`


class ResultWriter:
    """Takes the images' outputs as they come, and holds them in a staging folder until `publish`."""

    def __init__(
        self, folder: OutputFolder, staging: OutputFolder, split: Split, identity: Identity, lists: ExitStack
    ) -> None:
        self._folder, self._staging, self._split, self._lists = folder, staging, split, lists
        self._identity = identity
        listing = panoptic_json(staging.claim(PANOPTIC_JSON), split.categories, identity.as_record())
        self._add_panoptic = lists.enter_context(listing)
        self._add_instance = lists.enter_context(json_list(staging.claim(INSTANCES_JSON)))
        self._examples, self._analysis = Examples(split), Analysis(split)

    def add(self, index: int, output: Output, scores: Scores | None) -> None:
        info = self._split.info(index)
        png = self._staging.claim(f"{PANOPTIC_FOLDER}/{info.label_name}")
        png.write_bytes(output.png)
        image = {"id": info.id, "file_name": info.file_name, "height": output.shape[0], "width": output.shape[1]}
        self._add_panoptic(image, info.label_name, output.segments)
        for instance in output.instances:
            category = self._split.categories[instance["category_id"]]
            self._add_instance({"image_id": info.id, **instance, "category_id": category.id})
        if scores is not None:
            self._analysis.add(index, scores, png, output.classes)
            if (pq := mean_percent(scores.tally.qualities()["pq"])) is not None:
                self._examples.consider(index, pq, png, output.segments)

    def publish(self, metrics: Record) -> None:
        """Finish the files, and put them in place of the last evaluation's."""
        self._lists.close()
        if self._split.labelled:
            self._examples.write(self._staging, self._identity)
            self._analysis.write(self._staging, self._identity)
        else:
            self._pack_submission()
        self._staging.write_text(METRICS_JSON, as_text(metrics))
        make_way(self._folder, self._identity)
        # `metrics.json` goes first and comes last, so whatever stands beside it belongs to it.
        self._folder.remove(REPORT)
        self._folder.claim(METRICS_JSON).unlink(missing_ok=True)
        self._folder.clear()
        for name in sorted(self._staging.names, key=lambda name: (name == METRICS_JSON, name)):
            shutil.move(self._staging.root / name, self._folder.claim(name))

    def _pack_submission(self) -> None:
        """Pack the JSON file and its PNGs into the one archive that COCO's and Cityscapes' servers take."""
        pngs = sorted(name for name in self._staging.names if name.startswith(f"{PANOPTIC_FOLDER}/"))
        with zipfile.ZipFile(self._staging.claim(SUBMISSION), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in [PANOPTIC_JSON, *pngs]:
                archive.write(self._staging.root / name, name)


@contextmanager
def open_results(root: Path, split: Split, identity: Identity) -> Iterator[ResultWriter]:
    """Take the folder, refusing at once if a file of the user's stands where a result belongs."""
    with open_output(root) as folder:
        _check_room(folder, split)
        _discard(root / STAGING)  # left by an evaluation that was killed
        try:
            with ExitStack() as lists:
                yield ResultWriter(folder, OutputFolder(root / STAGING), split, identity, lists)
        finally:
            _discard(root / STAGING)


def has_room(split: Split, root: Path) -> bool:
    """Whether the results of a split can go to a folder without meeting a file of the user's, or predictions."""
    if os.path.lexists(root) and not root.is_dir():
        return False
    try:
        _check_room(OutputFolder(root), split)
    except InputError:
        if root.is_dir():
            log.warning(
                "%s holds files that are no results of an evaluation, so the results go to a folder beside it.", root
            )
            return False
        raise
    return True


def stored_metrics(run: Path, weights_checksum: str) -> Record | None:
    """What a run's `eval/metrics.json` holds, if it is sound and does not name other weights."""
    metrics = read_if_sound(run / MAIN_FOLDER / METRICS_JSON)
    if metrics is None or ((identity := Identity.stated_in(metrics)) and identity.weights.checksum != weights_checksum):
        return None
    return as_stored(metrics)


def _check_room(folder: OutputFolder, split: Split) -> None:
    if any(name.startswith(f"{OVERLAY_FOLDER}/") or name.endswith(PREDICTIONS_MARK) for name in folder.names):
        raise InputError(f"{folder.root} holds the results of `upsnet predict`. Choose another `output`.")
    pngs = [f"{PANOPTIC_FOLDER}/{split.info(index).label_name}" for index in range(len(split))]
    others = [METRICS_JSON, PANOPTIC_JSON, INSTANCES_JSON]
    others += [ANALYSIS_JSON, *EXAMPLE_FILES, *crop_files(len(split.categories))] if split.labelled else [SUBMISSION]
    folder.check(others + pngs, subfolders=[PANOPTIC_FOLDER, EXAMPLES_FOLDER, CROPS_FOLDER, STAGING])


def _discard(root: Path) -> None:
    """Remove a staging folder, but for any file that its ledger does not list."""
    staging = OutputFolder(root)
    for name in staging.names:
        staging.remove(name)
    remove_partial_files(root, lambda name: name.endswith(".json"))
    (root / LEDGER).unlink(missing_ok=True)
    for folder in (*root.glob("*/"), root):
        with suppress(OSError):  # it is absent, or not empty
            folder.rmdir()
