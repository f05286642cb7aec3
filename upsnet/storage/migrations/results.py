"""Migrations of the records that an evaluation writes: `metrics.json`, `examples.json` and `analysis.json`.

Each record arrives with its file's `path`, because what an old one lacks can often be found in the files beside it.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from upsnet.storage.integrity import file_checksum, read_json_lines, tensor_checksum

log = logging.getLogger(__name__)

Record = dict[str, Any]

UNKNOWN = "unknown"  # in place of a checksum, a source or a fingerprint that was not recorded


def _gained_a_checksum(record: Record) -> Record:
    return record


def _with_an_identity(record: Record) -> Record:
    """Release 0.1 named no weights, data or settings, and had no checksums of pictures and no account of lost PQ."""
    if "weights" in record:
        return record
    folder = record["path"].parent
    if "per_class" not in record:
        names = [name for example in record["best"] + record["worst"] for name in example["pictures"].values()]
        return record | {"checksums": {n: file_checksum(folder / n) for n in names if (folder / n).is_file()}}
    unmeasured = dict.fromkeys(["lost", "labelled_area", "predicted_area", "predicted_on_unlabelled"])
    return record | {
        "weights": {"file": "model.safetensors", "checksum": _evaluated_checksum(folder)},
        "data": {"split": record["split"], "source": UNKNOWN, "fingerprint": UNKNOWN},
        "settings": {},
        "notes": [],
        "advice": None,
        "unlabelled": None,
        "per_class": {name: row | unmeasured for name, row in record["per_class"].items()},
    }


def _evaluated_checksum(folder: Path) -> str:
    """Return the checksum of a run's model if release 0.1 wrote it, evaluated it into `folder`, and trained no more."""
    model, kinds = folder.parent / "model.safetensors", ("started", "resumed", "resized", "evaluation")
    if folder.name != "eval" or not model.is_file():
        return UNKNOWN
    events = [event["kind"] for event in read_json_lines(folder.parent / "events.jsonl") if event.get("kind") in kinds]
    if events[-1:] != ["evaluation"]:
        return UNKNOWN
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(model, "pt") as file:
            if json.loads((file.metadata() or {})["upsnet"])["format_version"] == 1:
                return tensor_checksum({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, ModuleNotFoundError) as error:  # an ONNX user may have no torch
        log.debug("%s cannot be matched with the results in %s: %s", model, folder, error)
    return UNKNOWN


RESULTS: list[Callable[[Record], Record]] = [_gained_a_checksum, _with_an_identity]
