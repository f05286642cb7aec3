"""Predicting on files: from the paths that the user names to a folder of results in the formats asked for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.errors import InputError
from upsnet.inference.coco_format import PANOPTIC_FOLDER, PANOPTIC_JSON
from upsnet.inference.inputs import find_inputs
from upsnet.inference.job import Job
from upsnet.inference.listing import OVERLAY_FOLDER, Listing
from upsnet.inference.loading import build_predictor, configure, read_weights
from upsnet.inference.provenance import Provenance, inference_settings
from upsnet.inference.writers import find_writer
from upsnet.inference.writers.folder import FormatFolder, read_mark
from upsnet.inference.writers.results import Results
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder, open_output
from upsnet.visualization.drawing import Style

if TYPE_CHECKING:
    from upsnet.inference.backends import Device

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    count: int  # of images and frames that were segmented
    problems: list[str]  # a message for each input that could not be read


def predict_files(
    weights: Path,
    paths: Sequence[Path],
    output: Path,
    *,
    overrides: Sequence[str] = (),
    device: Device = None,
    formats: Sequence[str] = (),
    tolerance: float = 0,
    style: Style | None = Style(),  # noqa: B008 - it is frozen
    check_stop: Callable[[], None] = lambda: None,
) -> Summary:
    """Segment every input that can be read, and write the results.

    `tolerance` is how many pixels simplified polygons may stray. With no `style` there are no overlays. `check_stop` is
    called between images, and may raise.
    """
    inputs = find_inputs(paths, output)
    for message in inputs.describe_skipped():
        log.warning("%s", message)
    if not inputs.media:
        raise InputError("\n".join(inputs.problems))
    writers = {name: find_writer(name) for name in formats}
    stored = read_weights(weights)
    config, categories = configure(stored, stored.config, overrides), stored.categories
    if style:
        style.shown(categories)  # refuses an unknown class before any work
    predictor = build_predictor(stored, config, device)
    origin = Provenance(str(weights.expanduser().absolute()), stored.checksum, inference_settings(config))
    del stored  # the predictor has its own copy of the weights
    for problem in inputs.problems:
        log.warning("%s", problem)

    with open_output(output, keep=[item.path for item in inputs.media]) as folder:
        if "metrics.json" in folder.names:
            raise InputError(f"{output} holds the results of an evaluation. Choose another output folder.")
        folder.check([PANOPTIC_JSON], subfolders=[PANOPTIC_FOLDER, OVERLAY_FOLDER])
        targets = {name: FormatFolder(folder, name, origin) for name in writers}
        for target in targets.values():
            target.check(item.location for item in inputs.media)
        listing = Listing(folder, origin, categories, [str(path) for path in inputs.skipped])
        problems = Job(predictor, folder, listing, style, check_stop).run(inputs.media)
        if listing.added:
            for name, target in targets.items():
                with target.rewriting(listing) as entries:
                    results = Results(output, entries, categories, origin, f"Writing {name}", tolerance, check_stop)
                    writers[name](results, target)
            _warn_of_other_models(folder, listing, origin)
    return Summary(len(listing.added), inputs.problems + problems)


def _warn_of_other_models(folder: OutputFolder, listing: Listing, origin: Provenance) -> None:
    if listing.from_other_models:
        log.warning(
            "%s also holds %d earlier results of other or unknown weights or settings. %s lists them under `earlier`.",
            folder.root,
            listing.from_other_models,
            PANOPTIC_JSON,
        )
    for name in folder.names:
        if name.endswith(f"/{PREDICTIONS_MARK}") and folder.is_free(name):
            path = (folder.root / name).parent
            if not origin.made(read_mark(path) or {}):
                log.warning("%s still holds the predictions of other weights or settings.", path)
