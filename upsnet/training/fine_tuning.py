"""The settings that a run takes over from `train.init_from`, if that model was trained on the same kind of data."""

import logging
from pathlib import Path
from typing import Any

from upsnet.config import Config, DataConfig
from upsnet.config.root import settings
from upsnet.data.classes import is_background
from upsnet.data.opening import Opener
from upsnet.errors import InputError
from upsnet.weights.model_file import StoredModel, read_model
from upsnet.weights.warm_start import as_overrides

log = logging.getLogger(__name__)

_SPLIT_KEYS = ("data.format", "data.train_split", "data.val_split")  # these hold only for the very same `data.root`
CARRIED_KEYS = (
    *_SPLIT_KEYS,
    *("data.encoding", "data.holdout", "data.label_values", "data.label_frame", "data.class_names", "data.rename"),
    *("data.drop", "data.ignore", "data.connected_parts", "data.stuff", "data.background", "data.crowds_as_objects"),
    *("data.skip_empty_images", "data.flip", "data.vertical_flip", "data.quarter_turns", "data.rotation"),
    *("data.brightness", "data.contrast", "data.color", "data.blur", "data.noise", "data.partial"),
)


def source_model(init_from: Path | None) -> StoredModel | None:
    """Read the model that `train.init_from` names, or return None if it is not a UPSNet."""
    try:
        return read_model(init_from) if init_from else None
    except InputError as error:  # such as a Mask R-CNN; loading the weights reports a file that is no good
        log.debug("Nothing but weights is taken over: %s", error)
        return None


def carried_settings(config: Config, given_keys: set[str]) -> dict[str, Any]:
    """Return the source model's values of the keys that describe its data and are not given anew, and log them.

    A flip or turn that is `auto` stays off if it was off, and is otherwise judged again.
    """
    source = source_model(config.train.init_from)
    if source is None or not (source.config.data.root or source.config.data.train_labels):
        return {}
    old, new, trained = settings(source.config), settings(config), source.config.data
    keys = [key for key in CARRIED_KEYS if key not in given_keys]
    if _roots(trained) != _roots(config.data):
        keys = [key for key in keys if key not in _SPLIT_KEYS]
    values = {key: old[key] for key in keys if (not old[key] if key in config.auto else old[key] != new[key])}
    if not values:
        return {}
    if not (_roots(trained) & _roots(config.data) or _has_its_classes(config.data, source)):
        log.info("%s learnt other classes, so these are not carried over: %s", source.source, as_overrides(values))
        return {}
    log.info("Carried over from %s, unless you give them anew: %s", source.source, as_overrides(values))
    return values


def _roots(data: DataConfig) -> set[Path]:
    roots = data.root if isinstance(data.root, tuple) else (data.root,)
    return {root.expanduser().resolve() for root in roots if root}


def _has_its_classes(data: DataConfig, source: StoredModel) -> bool:
    """Return whether the training labels name most of the model's classes, as they are or as it renamed them."""
    opener, rename = Opener(data), source.config.data.rename
    listed = {category.name for labels in opener.catalogue.training() for category in opener.index(labels).categories}
    names = {name.casefold() for name in listed | {rename.get(name, name) for name in listed}}
    learnt = [category.name.casefold() for category in source.categories if not is_background(category.name)]
    return 2 * sum(name in names for name in learnt) > len(learnt)
