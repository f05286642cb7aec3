"""Choosing the images of a split: those to hold out, those with no labels, and those that several exports share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.data.classes import is_background
from upsnet.data.index import Index
from upsnet.data.originals import Content, Originals
from upsnet.data.records import Role
from upsnet.data.split import Part

Parts = tuple[Part, ...]


def hold_out(parts: Parts, fraction: float) -> tuple[Parts, Parts] | None:
    """The images to train on and those to score on, or None if there are too few.

    An image's side depends on its name alone, so it stays there when others are added or removed. Predictions are not
    held out where there are other labels, so that scores stay comparable as corrected predictions are added.
    """
    eligible = [part for part in parts if not part.source.predicted] or parts
    hashes = {part: part.index.images["name_hash"][part.rows].astype(np.int64) for part in eligible}
    distinct = np.unique(np.concatenate(list(hashes.values())))
    if fraction == 0 or len(distinct) < 2:
        return None
    limit = np.clip(fraction * 2**32, distinct[0] + 1, distinct[-1])  # leaves an image on each side
    kept = tuple(replace(part, rows=part.rows[hashes[part] >= limit]) if part in hashes else part for part in parts)
    return kept, tuple(replace(part, rows=part.rows[hashes[part] < limit]) for part in eligible)


def is_empty(index: Index) -> np.ndarray:
    """bool [N]: which images have no label, or none but the background."""
    drawn = np.array([*(not is_background(category.name) for category in index.categories), True])
    labelled = np.zeros(len(index), bool)
    labelled[index.segment_rows()[drawn[index.segments["category"]] & (index.roles != Role.UNLABELLED)]] = True
    return ~labelled


def without_repeats(parts: Parts, taken: Sequence[Part] = ()) -> Parts:
    """The parts, without the images that another export has better labels for, or has in `taken`.

    Labels beat none, the user's own beat predictions, and after that the export that is listed first wins. Images
    are the same if their bytes are, or those of the files that `predict` made them from.
    """
    everything = [*taken, *parts]
    if len({part.source.export for part in everything}) < 2:
        return parts
    originals = Originals()
    claims = defaultdict(list)  # by the file's size, so that only files that may be equal are read
    for number, part in enumerate(everything):
        for row, empty in zip(part.rows.tolist(), is_empty(part.index)[part.rows].tolist(), strict=True):
            rank = number >= len(taken), empty, part.source.predicted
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
    rank: tuple[bool, bool, bool]  # the lowest wins
    export: int
    part: int
    row: int
    path: Path
    original: str  # the hash of the file that it was made from, in a claim to that and not to its own bytes
