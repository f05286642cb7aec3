"""Migrations of a folder of predictions: its `panoptic.json`, and each format's `upsnet-predictions.json`."""

from collections.abc import Callable
from typing import Any

from upsnet.storage.migrations.configs import TEST_KEYS_ADDED_IN_0_3, raised_caps

Record = dict[str, Any]


def _states_every_key(record: Record) -> Record:
    """Version 1 left out what it did not know, which is now null: 0.1 recorded no provenance, paths or checksums."""
    if "annotations" not in record:
        return {"originals": {}} | record | {"settings": _every_setting(record["settings"])}
    return {"skipped": []} | _whole_group(record) | {"earlier": [*map(_whole_group, record.get("earlier", []))]}


def _every_setting(stated: Record) -> Record:
    return TEST_KEYS_ADDED_IN_0_3 | raised_caps(stated) | stated


def _whole_group(group: Record) -> Record:
    stated = group["info"]
    settings = _every_setting(stated["settings"]) if "settings" in stated else None
    weights = stated.get("weights", {"file": None, "checksum": None})
    return group | {
        "info": stated | {"format_version": 2, "weights": weights, "settings": settings},
        "annotations": [annotation | {"crc32": annotation.get("crc32")} for annotation in group["annotations"]],
        "images": [image | {"path": image.get("path")} for image in group["images"]],
    }


PREDICTIONS: list[Callable[[Record], Record]] = [_states_every_key]
