"""The folders that hold the results of evaluations: choosing one, and writing its files.

The first results take `eval/`. Others go beside it, to a folder named after their identity. Results are replaced only
by those of the same data and settings, and only if their weights are the same or no longer exist. New files take the
place of the old once all of them are ready.
"""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.evaluation.analysis import Analysis
from upsnet.evaluation.metrics import Scores
from upsnet.evaluation.pictures import (
    CROPS_FOLDER,
    EXAMPLES_FOLDER,
    JudgedImage,
    picture_files,
    write_crops,
    write_examples,
)
from upsnet.evaluation.records import (
    ANALYSIS_JSON,
    EXAMPLES_JSON,
    INSTANCES_JSON,
    METRICS_JSON,
    MODEL_FILE,
    REPORT,
    SUBMISSION,
    Identity,
    Record,
    as_stored,
    as_text,
    read_if_sound,
)
from upsnet.inference.coco_format import OVERLAY_FOLDER, PANOPTIC_FOLDER, PANOPTIC_JSON, json_list, panoptic_json
from upsnet.inference.loading import read_weights
from upsnet.inference.prediction import Segment
from upsnet.storage.atomic import remove_partial_files
from upsnet.storage.migrations.results import UNKNOWN
from upsnet.storage.ownership import LEDGER, PREDICTIONS_MARK, OutputFolder, is_run_folder, open_output
from upsnet.weights.onnx_file import ExportedModel, is_exported

if TYPE_CHECKING:
    from upsnet.weights.model_file import StoredModel

log = logging.getLogger(__name__)

MAIN_FOLDER = "eval"
STAGING = ".upsnet-staging"


def stored_results(parent: Path, *, warn: bool = False) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the metrics of each sound result in `parent`: `eval/`, and then the others, newest first."""
    others = sorted(parent.glob(f"{MAIN_FOLDER}-*/{METRICS_JSON}"), key=lambda path: -path.stat().st_mtime)
    for path in [parent / MAIN_FOLDER / METRICS_JSON, *others]:
        if metrics := read_if_sound(path, warn=warn):
            yield path.parent, metrics


def stored_metrics(run: Path, weights_checksum: str) -> Record | None:
    """Return what a run's `eval/metrics.json` holds, if it is sound and belongs to these weights."""
    metrics = read_if_sound(run / MAIN_FOLDER / METRICS_JSON)
    return as_stored(metrics) if metrics and metrics["weights"]["checksum"] == weights_checksum else None


def stated_identity(folder: Path) -> Identity | None:
    """Return the identity of the results in a folder, or None if they are absent or damaged."""
    metrics = read_if_sound(folder / METRICS_JSON, warn=False)
    return Identity.stated_in(metrics) if metrics else None


def weights_if_held(path: Path, checksum: str) -> "StoredModel | ExportedModel | None":
    """Return the weights in a model file or an ONNX file, if it can be read and has this checksum."""
    try:
        stored = read_weights(path) if path.is_file() else None
    except InputError as error:
        log.debug("%s", error)
        return None
    return stored if stored and stored.checksum == checksum else None


def choose_folder(parent: Path, identity: Identity, split: Split, *, is_runs_own: bool) -> Path:
    """Return the folder for new results, passing over any where the user's files leave no room for them.

    A run's own results are those of its `model.safetensors`, on the data and with the settings of its training.
    """
    wanted = [parent / MAIN_FOLDER] if is_runs_own else _folders_open_to(identity, parent)
    return next(
        folder for folder in itertools.chain(wanted, _own_folders(identity, parent)) if _has_room(folder, split)
    )


def _folders_open_to(identity: Identity, parent: Path) -> Iterator[Path]:
    """Yield the folders that hold the same results already, and then `eval/` if it is free."""
    yield from (folder for folder, metrics in stored_results(parent) if Identity.stated_in(metrics).is_same(identity))
    if identity.weights.file == MODEL_FILE or not is_run_folder(parent):
        main = parent / MAIN_FOLDER
        earlier = stated_identity(main)
        if not (main / METRICS_JSON).exists() or (earlier and _is_superseded(earlier, identity, parent)):
            yield main


def _own_folders(identity: Identity, parent: Path) -> Iterator[Path]:
    """Yield a folder that is named after the identity, and then the same name with 2, 3 and so on."""
    facts = json.dumps([identity.weights.checksum, identity.data.fingerprint, identity.settings], sort_keys=True)
    words = [re.sub(r"\W+", "_", word)[:24] for word in (Path(identity.weights.file).stem, identity.data.split)]
    words = (
        ["earlier"]
        if identity.data.fingerprint == UNKNOWN
        else [*words, hashlib.sha256(facts.encode()).hexdigest()[:8]]
    )
    name = "-".join([MAIN_FOLDER, *words])
    yield parent / name
    yield from (parent / f"{name}-{number}" for number in itertools.count(2))


def _is_superseded(earlier: Identity, later: Identity, parent: Path) -> bool:
    """Return whether `later` may replace `earlier`: the test is the same, and the weights are the same or gone."""
    if not earlier.is_same_test(later):
        return False
    if earlier.is_same(later):
        return True
    named = parent / earlier.weights.file
    if is_exported(named) and named.is_file() and not find_spec("onnxruntime"):  # it cannot be told from another
        return False
    files = dict.fromkeys([named, *parent.glob("*.safetensors")])  # they may have been renamed
    return not any(weights_if_held(file, earlier.weights.checksum) for file in files)


def _has_room(root: Path, split: Split) -> bool:
    """Return whether a split's results can go to a folder without meeting predictions or a file of the user's."""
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


def _check_room(folder: OutputFolder, split: Split) -> None:
    """Raise `InputError` if the folder holds predictions, or a file of the user's where a result belongs."""
    if any(name.startswith(f"{OVERLAY_FOLDER}/") or name.endswith(PREDICTIONS_MARK) for name in folder.names):
        raise InputError(f"{folder.root} holds the results of `upsnet predict`. Choose another `output`.")
    pngs = [f"{PANOPTIC_FOLDER}/{split.info(index).label_name}" for index in range(len(split))]
    others = [METRICS_JSON, PANOPTIC_JSON, INSTANCES_JSON]
    others += [ANALYSIS_JSON, EXAMPLES_JSON, *picture_files(len(split.categories))] if split.labelled else [SUBMISSION]
    folder.check(others + pngs, subfolders=[PANOPTIC_FOLDER, EXAMPLES_FOLDER, CROPS_FOLDER, STAGING])


@dataclass(frozen=True)
class ImageResult:
    """One image's prediction and scores, in the compact form that goes from any rank to the first."""

    index: int  # in the split
    shape: tuple[int, int]
    png: bytes
    classes: np.ndarray  # [S], of the ids in the PNG
    confidences: np.ndarray  # [S]
    segments: list[Segment]
    instances: list[Record]  # with class indices as `category_id`
    scores: Scores | None  # None if the split has no labels


class ResultWriter:
    """Writes the images' results to a staging folder as they come, until `publish` moves them into place."""

    def __init__(
        self, folder: OutputFolder, staging: OutputFolder, split: Split, identity: Identity, lists: ExitStack
    ) -> None:
        self._folder, self._staging, self._split, self._lists = folder, staging, split, lists
        self._identity = identity
        listing = panoptic_json(staging.claim(PANOPTIC_JSON), split.categories, identity.as_record())
        self._add_panoptic = lists.enter_context(listing)
        self._add_instance = lists.enter_context(json_list(staging.claim(INSTANCES_JSON)))
        self._analysis = Analysis(split)

    def add(self, result: ImageResult) -> None:
        info = self._split.info(result.index)
        png = self._staging.claim(f"{PANOPTIC_FOLDER}/{info.label_name}")
        png.write_bytes(result.png)
        image = {"id": info.id, "file_name": info.file_name, "height": result.shape[0], "width": result.shape[1]}
        self._add_panoptic(image, info.label_name, result.segments)
        for instance in result.instances:
            category = self._split.categories[instance["category_id"]]
            self._add_instance({"image_id": info.id, **instance, "category_id": category.id})
        if scores := result.scores:
            judged = JudgedImage(result.index, scores.verdicts, png, result.classes, result.confidences)
            self._analysis.add(judged, scores.by_threshold)

    def publish(self, metrics: Record) -> None:
        """Finish the files, and put them in place of the last evaluation's."""
        self._lists.close()
        if self._split.labelled:
            self._write_analysis()
        else:
            self._pack_submission()
        self._staging.write_text(METRICS_JSON, as_text(metrics))
        _make_way(self._folder, self._identity)
        # `metrics.json` goes first and comes last, so whatever stands beside it belongs to it.
        self._folder.remove(REPORT)
        self._folder.claim(METRICS_JSON).unlink(missing_ok=True)
        self._folder.clear()
        for name in sorted(self._staging.names, key=lambda name: (name == METRICS_JSON, name)):
            shutil.move(self._staging.root / name, self._folder.claim(name))

    def _write_analysis(self) -> None:
        staging, images, origin = self._staging, self._analysis.images, self._identity.as_record()
        examples = write_examples(staging, self._split, images)
        analysis = self._analysis.as_record() | {"errors": write_crops(staging, self._split, images)}
        staging.write_text(EXAMPLES_JSON, as_text(as_stored(origin | examples)))
        staging.write_text(ANALYSIS_JSON, as_text(as_stored(origin | analysis), indent=None))

    def _pack_submission(self) -> None:
        """Pack the JSON file and its PNGs into the one archive that COCO's and Cityscapes' servers take."""
        pngs = sorted(name for name in self._staging.names if name.startswith(f"{PANOPTIC_FOLDER}/"))
        with zipfile.ZipFile(self._staging.claim(SUBMISSION), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in [PANOPTIC_JSON, *pngs]:
                archive.write(self._staging.root / name, name)


@contextmanager
def open_results(root: Path, split: Split, identity: Identity) -> Iterator[ResultWriter]:
    """Lock a folder and yield its writer. A file of the user's that stands in the way is refused at once."""
    with open_output(root) as folder:
        _check_room(folder, split)
        _discard(root / STAGING)  # left by an evaluation that was killed
        try:
            with ExitStack() as lists:
                yield ResultWriter(folder, OutputFolder(root / STAGING), split, identity, lists)
        finally:
            _discard(root / STAGING)


def _make_way(folder: OutputFolder, identity: Identity) -> None:
    """Copy the results in `folder` to a folder of their own, unless those of `identity` may replace them."""
    parent, earlier = folder.root.parent, stated_identity(folder.root)
    if earlier is None or _is_superseded(earlier, identity, parent):
        return
    with open_output(next(path for path in _own_folders(earlier, parent) if not os.path.lexists(path))) as target:
        # `metrics.json` comes last, so that a kill cannot leave it beside a part of its files.
        for name in sorted(folder.names, key=lambda name: name == METRICS_JSON):
            if folder.is_free(name) and (folder.root / name).is_file():
                shutil.copyfile(folder.root / name, target.claim(name))
    log.info("%s held the results of other weights, data or settings. They are now in %s", folder.root, target.root)


def _discard(root: Path) -> None:
    """Remove a staging folder, except for any file that its ledger does not list."""
    staging = OutputFolder(root)
    for name in staging.names:
        staging.remove(name)
    remove_partial_files(root, lambda name: name.endswith(".json"))
    (root / LEDGER).unlink(missing_ok=True)
    for folder in (*root.glob("*/"), root):
        with suppress(OSError):  # it is absent, or not empty
            folder.rmdir()
