"""The table of format changes. A stored record is brought up to today's version once, where its file is opened.

No code outside this package knows that there were earlier versions.
"""

import re
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any, Literal

from upsnet.errors import InputError
from upsnet.storage.integrity import CHECKSUM_KEY, parse_object, without_checksum
from upsnet.storage.migrations.configs import CONFIGS, keys_set_under_0_2
from upsnet.storage.migrations.predictions import PREDICTIONS
from upsnet.storage.migrations.results import RESULTS, gained_a_checksum

Kind = Literal["model", "checkpoint", "config", "bad step", "results", "predictions", "onnx"]
Record = dict[str, Any]


def _model_gained_a_spec(record: Record) -> Record:
    """Version 1 stated its network only inside the training config, and had no checksums."""
    keys = (
        *("pixel_format", "inclusive_boxes", "head_norm", "fpn.channels", "fpn.global_context", "box_head.width"),
        *("backbone.depth", "backbone.width", "backbone.norm", "backbone.deformable_from", "backbone.stride_in_1x1"),
        *("rpn.anchor_sizes", "rpn.anchor_ratios", "rpn.round_anchors"),
        *("mask_head.channels", "mask_head.layers", "semantic_head.channels"),
    )
    network = {f"model.{key}": reduce(getitem, key.split("."), record["config"]["model"]) for key in keys}
    spec = {"network": network, "categories": record["categories"]}
    return {"spec": spec, "config": record["config"], "tensors_crc32": None}


def _model_without_its_images(record: Record) -> Record:
    """Version 2 kept no record of its training images."""
    return record | {"learnt": ""}


def _checkpoint_with_named_metrics(run: Record) -> Record:
    """Version 1 summed the metrics in unnamed slots, and knew only its training data."""
    roi_loss = ["fcn_roi_loss"] * run["config"]["model"]["semantic_head"]["roi_loss"]
    names = ["loss", "non_finite_proposals", "rpn_cls_loss", "rpn_bbox_loss", "cls_loss", "bbox_loss", "mask_loss"]
    names += ["fcn_loss", *roi_loss, "panoptic_loss", "rcnn_accuracy", "panoptic_accuracy", "degenerate_proposals"]
    progress, health = dict(run["progress"]), dict(run["progress"]["health"])
    health["bad_steps"] = health.pop("trouble")
    progress |= {"health": health, "unlogged_sums": dict(zip(names, progress["unlogged_sums"], strict=False))}
    return run | {"progress": progress, "data": {"train": run["fingerprint"], "val": None}}


def _checkpoint_with_given_keys(run: Record) -> Record:
    """Version 2 did not say which keys the user had set. Version 1's hash of its data cannot be compared with ours."""
    return run | {"given": keys_set_under_0_2(run["config"]), "data": None if "fingerprint" in run else run["data"]}


def _onnx_without_a_network(record: Record) -> Record:
    """Version 1 did not name its network's inputs and outputs, so it can only run whole.

    Nor did it say which bytes of the file's `content` its checksum covers: those between its producer and its opset.
    """
    graph = re.match(rb"(?s)\x08.\x12\x06upsnet\x1a.[^:]*:[\x80-\xff]*.(.*)B\x04\n\x00\x10\x13r", record["content"])
    return record | {"has_network": False, "learnt": "", "checked_bytes": graph.span(1) if graph else (0, 0)}


# Entry i of a list turns version i + 1 into version i + 2. A released entry never changes.
MIGRATIONS: dict[Kind, list[Callable[[Record], Record]]] = {
    "model": [_model_gained_a_spec, _model_without_its_images],
    "checkpoint": [_checkpoint_with_named_metrics, _checkpoint_with_given_keys],
    "config": CONFIGS,
    "bad step": [gained_a_checksum],
    "results": RESULTS,
    "predictions": PREDICTIONS,
    "onnx": [_onnx_without_a_network],
}


def current_version(kind: Kind) -> int:
    return len(MIGRATIONS[kind]) + 1


def check_version(kind: Kind, version: object, source: object) -> int:
    """Return the version, or raise `InputError` if this release cannot know it."""
    if type(version) is not int or version < 1:
        raise InputError(f"{source}: `format_version` cannot be {version!r:.40}. It counts from 1, unquoted.")
    if version > current_version(kind):
        raise InputError(
            f"{source}: `format_version` is {version}, and this upsnet reads {current_version(kind)}. Upgrade it."
        )
    return version


def migrate(kind: Kind, record: Mapping[str, Any], source: object) -> Record:
    """Return the record in today's version. One that states no `format_version` is of version 1."""
    migrated = dict(record)
    for migration in MIGRATIONS[kind][check_version(kind, record.get("format_version", 1), source) - 1 :]:
        migrated = migration(migrated)
    return migrated | {"format_version": current_version(kind)}


def read_record(kind: Kind, text: str | bytes, source: object, **context: Any) -> Record:
    """Parse a JSON record, verify its checksum and migrate it. Raise `ValueError` if it is damaged.

    `context` is what the migrations of this kind need to know about the record's file.
    """
    record = parse_object(text)
    # The version comes first, as a newer release may compute checksums in another way. Version 1 needed none.
    if check_version(kind, record.get("format_version", 1), source) > 1 or CHECKSUM_KEY in record:
        record = without_checksum(record)
    return {key: value for key, value in migrate(kind, record | context, source).items() if key not in context}
