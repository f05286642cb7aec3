"""The record of its training images that a model carries, so that evaluation can leave them out.

The record is base64 text of one 8-byte hash for each image, from which no picture can be recovered. It recognises the
same pixels under any name, flip or turn. Resized and recompressed copies are found while the training images exist.
"""

import base64
import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.copies import find_copies
from upsnet.data.discovery.catalogue import HOLDOUT
from upsnet.data.opening import Opener, open_training_as
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.storage import cache_folder

log = logging.getLogger(__name__)

_MOST_NAMED = 10


def record_of(train: Split, earlier: Iterable[str] = ()) -> str:
    """Return the record of a split's images, together with those of `earlier` records."""
    hashes = np.unique(
        np.concatenate([find_copies(train.paths(), cache_folder()).hashes, *map(recorded_hashes, earlier)])
    )
    return base64.b64encode(hashes[hashes != 0].astype("<i8").tobytes()).decode()


def without_learnt(val: Split, config: DataConfig, record: str, trained: DataConfig) -> Split:
    """Return `val` without the images of a model's `record`, and name them in its notes.

    `config` is the data of `val`, and `trained` that of the model. A training split that was asked for stays whole.
    """
    if not record or config.copies == "scored" or not val.labelled:
        return val
    paths, own = val.paths(), []
    try:
        if config != trained:  # otherwise opening `val` has compared the two
            own = open_training_as(trained, val.categories).paths()
    except InputError as error:
        log.debug("The model's own data cannot be opened, so only its record is used: %s", error)
    copies = find_copies(paths + own, cache_folder())
    is_learnt = np.isin(copies.original[: len(paths)], copies.original[np.isin(copies.hashes, recorded_hashes(record))])
    if not (names := [paths[i] for i in np.flatnonzero(is_learnt)]):
        return val
    is_asked = _is_training_split(val, config)
    outcome = "its scores are too high" if is_asked else "they are not scored (`data.copies=scored` scores them)"
    note = f"The model was trained on {len(names)} of the {len(val)} images in {val.name}, so {outcome}:"
    note += "".join(f"\n  {name}" for name in names[:_MOST_NAMED])
    note += f"\n  and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    if is_learnt.all() and not is_asked:
        raise InputError(f"{note}\nNo image is left. Give other data with `data.root` or `data.val_split`.")
    log.warning("%s", note)
    return replace(val if is_asked else val.subset(~is_learnt), notes=(*val.notes, note))


def _is_training_split(val: Split, config: DataConfig) -> bool:
    """Return whether the user has named the training split as the one to score."""
    if val.name == HOLDOUT or not (config.val_split or config.val_labels):
        return False
    try:
        opener = Opener(config)
        training = {opener.index(source).path for source in opener.catalogue.training()}
    except InputError as error:  # scoring needs no training split
        log.debug("No training split can be chosen: %s", error)
        return False
    return any(part.index.path in training for part in val.parts)


def recorded_hashes(record: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(record), "<i8")
