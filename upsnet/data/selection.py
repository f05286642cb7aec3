"""Choosing the images of a split: those to hold out, copies, those with no labels, and those that exports share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.data.classes import is_background
from upsnet.data.copies import Copies, Groups
from upsnet.data.index import Index
from upsnet.data.originals import Content, Originals
from upsnet.data.records import Role
from upsnet.data.split import Part, Split

Parts = tuple[Part, ...]

_NEVER = 2**40  # in place of the hash of an image that cannot be held out
_LARGE_GROUP = 0.25  # of the images
# The readers of these formats leave out the images that are not labelled yet. CVAT writes no mask for an empty one.
_MARK_EMPTY_IMAGES = ("label-studio", "label-images", "voc", "voc-boxes", "cityscapes")


def hold_out(whole: Split, fraction: float, copies: Copies | None) -> tuple[Split, Split] | None:
    """Return the images to train on and those to score on, or None if they cannot be divided.

    An image's side depends on its name alone, so it stays there when others are added or removed. The images that
    `copies` relates share one side. Predictions are not held out where there are other labels, so that scores stay
    comparable as corrected predictions are added.
    """
    sources = [part for part in whole.parts if not part.source.predicted] or whole.parts
    eligible = np.concatenate([np.full(len(part.rows), part in sources) for part in whole.parts])
    keys = np.concatenate([part.index.images["name_hash"][part.rows] for part in whole.parts]).astype(np.int64)
    keys[~eligible] = _NEVER
    if copies:
        keys = _group_keys(keys, copies, fraction)
    distinct = np.unique(keys[eligible])
    if fraction == 0 or len(distinct) < 2:
        return None
    held_out = keys < np.clip(fraction * 2**32, distinct[0] + 1, distinct[-1])  # leaves an image on each side
    val = whole.subset(held_out & eligible)
    parts = tuple(part for part, source in zip(val.parts, whole.parts, strict=True) if source in sources)
    return whole.subset(~held_out), replace(val, parts=parts)


def _group_keys(hashes: np.ndarray, copies: Copies, fraction: float) -> np.ndarray:
    """[N] -> [N]: give related images the hash of one of them. Images with one hash stay together too.

    A group that would take too much from training gets a key above all hashes, by which the smallest comes first.
    """
    images, named = np.arange(len(hashes)), np.flatnonzero(hashes != _NEVER)
    _, firsts, names = np.unique(hashes[named], return_index=True, return_inverse=True)
    pairs = np.concatenate([np.c_[images, copies.original], copies.frames, np.c_[named, named[firsts[names]]]])
    groups = Groups(len(hashes), pairs[pairs[:, 0] != pairs[:, 1]].tolist()).labels()
    # The lowest hash would hold large groups out more often than others, so the low bits choose.
    order = np.lexsort((hashes, hashes & 0xFFFF, hashes == _NEVER))
    _, leaders, members, sizes = np.unique(groups[order], return_index=True, return_inverse=True, return_counts=True)
    keys = hashes[order[leaders]]
    is_merged = np.bincount(members, hashes[order] != keys[members]) > 0
    large = np.flatnonzero(is_merged & (keys != _NEVER) & (sizes > max(fraction, _LARGE_GROUP) * len(hashes)))
    keys[large] = 2**32 + np.argsort(np.lexsort((keys[large], sizes[large])))
    return np.asarray(keys[members][np.argsort(order)])


def training_relatives(num_train: int, copies: Copies) -> np.ndarray:
    """Return, for each image after the first `num_train`, one of those that is its copy or neighbour, or else -1."""
    relatives = np.where(np.arange(len(copies.original)) < num_train, copies.original, -1)  # by original
    for ours, theirs in (copies.original[copies.frames].T, copies.original[copies.frames].T[::-1]):
        crosses = (ours >= num_train) & (theirs < num_train)
        relatives[ours[crosses]] = theirs[crosses]
    return np.asarray(relatives[copies.original[num_train:]])


def is_empty(index: Index) -> np.ndarray:
    """Return bool [N]: which images have no label, or none but the background."""
    drawn = np.array([*(not is_background(category.name) for category in index.categories), True])
    labelled = np.zeros(len(index), bool)
    labelled[index.segment_rows()[drawn[index.segments["category"]] & (index.roles != Role.UNLABELLED)]] = True
    return ~labelled


def may_be_unlabelled(part: Part) -> list[str]:
    """Return the names of a part's empty images for which nothing says whether anyone has looked at them.

    A label file with nothing in it does say so. COCO's instances have no such thing, and YOLO may omit the file.
    """
    if part.source.predicted or part.source.format in _MARK_EMPTY_IMAGES:
        return []
    rows = part.rows[is_empty(part.index)[part.rows]].tolist()
    entries = (part.index.entry(row, with_annotations=False) for row in rows)
    return [entry.file_name for entry in entries if not (entry.label_path or entry.has_label_file)]


def without_repeats(parts: Parts, taken: Sequence[Part] = ()) -> Parts:
    """Return the parts without the images that another export has better labels for, or has in `taken`.

    Labels beat none, masks beat boxes, the user's own beat predictions, and after that the export that is listed first
    wins. Images are the same if their bytes are, or those of the files that `predict` made them from.
    """
    everything = [*taken, *parts]
    if len({part.source.export for part in everything}) < 2:
        return parts
    originals = Originals()
    claims = defaultdict(list)  # by the file's size, so that only files that may be equal are read
    for number, part in enumerate(everything):
        boxed = set(part.index.segment_rows()[part.index.roles == Role.BOXED].tolist())
        for row, empty in zip(part.rows.tolist(), is_empty(part.index)[part.rows].tolist(), strict=True):
            rank = number >= len(taken), empty, row in boxed, part.source.predicted
            path = Path(part.index.entry(row, with_annotations=False).path)
            if path.is_file():  # one that has gone is named when it is read
                claim = _Claim(rank, part.source.export, number, row, path, "")
                claims[path.stat().st_size].append(claim)
                if original := originals.of(path):
                    claims[original.size].append(claim._replace(original=original.sha256))
    beaten = defaultdict(list)
    for alike in claims.values():
        winners: dict[str, int] = {}  # the export of each content
        for claim in sorted(alike) if len({claim.export for claim in alike}) > 1 else ():
            if winners.setdefault(claim.original or Content.of(claim.path).sha256, claim.export) != claim.export:
                beaten[claim.part].append(claim.row)
    return tuple(
        replace(part, rows=part.rows[~np.isin(part.rows, beaten[n])]) for n, part in enumerate(parts, len(taken))
    )


class _Claim(NamedTuple):
    rank: tuple[bool, ...]  # the lowest wins
    export: int
    part: int
    row: int
    path: Path
    original: str  # the hash of the file that it was made from, in a claim to that and not to its own bytes
