"""Choosing the images of `data.unlabelled` that may be learnt from."""

import hashlib
import logging
from pathlib import Path

import numpy as np

from upsnet.config import Config
from upsnet.data.copies import find_copies
from upsnet.data.records import read_each
from upsnet.data.selection import training_relatives
from upsnet.data.split import Split
from upsnet.data.unlabelled import Unlabelled
from upsnet.errors import InputError
from upsnet.inference.inputs import find_inputs
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import read_header
from upsnet.storage import cache_folder

log = logging.getLogger(__name__)


def open_unlabelled(config: Config, train: Split, val: Split | None) -> Unlabelled | None:
    """Return the images of `data.unlabelled`, without label images and those that the two splits have.

    Copies count as the image, and so do the neighbouring video frames of a validation image. Without that key,
    `train.teacher` labels the training images a second time.
    """
    if config.data.unlabelled is None:
        return Unlabelled.of(train, train.paths(), train.image_sizes()) if config.train.teacher else None
    if not config.train.teacher:
        raise InputError(
            "`data.unlabelled` needs a trained model to label its images, as a model gains nothing from its own "
            "answers. Give a stronger one as `train.teacher`, or choose images to label with `upsnet suggest`."
        )
    folder, splits = config.data.unlabelled.expanduser(), [val, train] if val else [train]
    inputs, labels = find_inputs([folder], config.output), _label_folders(splits)
    images = [each.location for each in inputs.media if not each.is_video]
    if not images:
        cause = inputs.problems[0] if inputs.problems else f"{folder} holds only videos, so save their frames."
        raise InputError(f"`data.unlabelled`: {cause} Give a folder of images.")
    for problem in inputs.problems:
        log.warning("%s", problem)

    files = [path for path in images if not _is_label(Path(path), labels)]
    labelled = [path for split in splits for path in split.paths()]
    copies, scored = find_copies(labelled + files, cache_folder()), len(val or ())
    hashes, headers = copies.hashes[len(labelled) :], read_each(read_header, files)
    reasons = {
        "unreadable or blank": (hashes == 0) | np.array([isinstance(each, UnreadableImage) for each in headers], bool),
        "validation images or like them": training_relatives(scored, copies)[len(train) :] >= 0,
        "labelled": copies.original[len(labelled) :] < len(labelled),
    }
    is_kept = np.ones(len(files), bool)
    left_out = [f"{count} label images"] if (count := len(images) - len(files)) else []
    left_out += [f"{count} videos"] if (count := len(inputs.media) - len(images)) else []
    for reason, flags in reasons.items():
        if len(rows := np.flatnonzero(flags & is_kept)):
            left_out.append(f"{len(rows)} that are {reason} (such as {files[rows[0]]})")
        is_kept &= ~flags
    but = f", leaving out {', '.join(left_out)}" if left_out else ""
    if not is_kept.any():
        raise InputError(f"`data.unlabelled`: {folder} has no image to learn from{but}. Give a folder of other images.")
    log.info("Learning from %d unlabelled images in %s too%s.", is_kept.sum(), folder, but)
    rows = np.flatnonzero(is_kept)
    sizes = np.array([headers[row][:2] for row in rows])  # type: ignore[index]
    digest = hashlib.sha256(hashes[rows].astype("<i8").tobytes()).hexdigest()[:32]
    return Unlabelled.of(train, [files[row] for row in rows], sizes, digest)


def _label_folders(splits: list[Split]) -> set[Path]:
    """Return the splits' label images, and those of their folders that hold none of the splits' images."""
    entries = [
        p.index.entry(row, with_annotations=False) for s in splits for p in s.parts for row in range(len(p.index))
    ]
    labels = {Path(entry.label_path).resolve() for entry in entries if entry.label_path}
    return labels | {path.parent for path in labels} - {Path(entry.path).parent.resolve() for entry in entries}


def _is_label(path: Path, labels: set[Path]) -> bool:
    return path.parent in labels or path.resolve() in labels
