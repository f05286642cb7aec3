"""Migrations of the records that an evaluation writes: `metrics.json`, `examples.json` and `analysis.json`.

Each record arrives with its file's `path`, because what an old one lacks can often be found in the files beside it.
"""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from upsnet.storage.integrity import file_checksum, parse_object, parse_record, read_json_lines, tensor_checksum
from upsnet.storage.migrations.configs import TEST_KEYS_ADDED_IN_0_3, raised_caps

log = logging.getLogger(__name__)

Record = dict[str, Any]

UNKNOWN = "unknown"  # in place of a checksum, a source or a fingerprint that was not recorded
_BACKGROUND = ("background", False, (60, 60, 60))  # the name, `isthing` and colour of the class that was made up


def gained_a_checksum(record: Record) -> Record:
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
    if _model_record(model).get("format_version") != 1:
        return UNKNOWN
    from safetensors import SafetensorError

    try:
        from safetensors.torch import load

        return tensor_checksum(load(model.read_bytes()))
    except (SafetensorError, ModuleNotFoundError) as error:  # an ONNX user may have no torch
        log.debug("%s cannot be matched with the results in %s: %s", model, folder, error)
        return UNKNOWN


def _model_record(path: Path) -> Record:
    """Read the record of a model file as it was stored. One that is absent or damaged gives an empty record."""
    try:
        with path.open("rb") as file:  # `safe_open` refuses a name that is not UTF-8
            header = parse_object(file.read(min(int.from_bytes(file.read(8), "little"), path.stat().st_size)))
        return parse_record(header["__metadata__"]["upsnet"])
    except (OSError, ValueError, KeyError, TypeError) as error:  # its own reader reports it
        log.debug("%s: %s", path, error)
        return {}


def _without_the_background(record: Record) -> Record:
    """Up to release 0.2, each mean over classes took in the background that was made up for unlabelled pixels."""
    if "per_class" in record:
        return _metrics_without_the_background(record)
    classes = _read_beside(record, "metrics.json").get("per_class", {})
    if not any(_is_made_up(*item) for item in classes.items()):
        return record
    counted = {index for index, item in enumerate(classes.items()) if not _is_made_up(*item)}

    def image_pq(image: Record) -> float | None:
        return _mean(100 * iou / (tp + (fp + fn) / 2) for index, iou, tp, fp, fn in image["sums"] if index in counted)

    if "best" in record:  # without an analysis, the examples' PQ is not known
        pq = {image["file_name"]: image_pq(image) for image in _read_beside(record, "analysis.json").get("images", [])}
        return record | {
            group: [each | {"pq": pq.get(each["file_name"])} for each in record[group]] for group in ("best", "worst")
        }
    is_only_stuff = sum(not row["isthing"] for row in classes.values()) == 1
    return record | {
        "images": [image | {"pq": image_pq(image)} for image in record["images"]],
        "by_threshold": [row | {"pq": row["pq_things"] if is_only_stuff else None} for row in record["by_threshold"]],
    }


def _metrics_without_the_background(metrics: Record) -> Record:
    classes = {name: row | {"made_up": _is_made_up(name, row)} for name, row in metrics["per_class"].items()}
    counted = [row for row in classes.values() if not row["made_up"]]
    stuff, means = [row for row in counted if not row["isthing"]], {}
    if len(counted) < len(classes):
        for key, column in {"pq": "pq", "sq": "sq", "rq": "rq", "miou": "iou"}.items():
            means[key] = _mean(row[column] for row in counted) if stuff else metrics[f"{key}_things"]
            means[f"{key}_stuff"] = _mean(row[column] for row in stuff)
    return metrics | means | {"per_class": classes}


def _is_made_up(name: str, row: Record) -> bool:
    bare_name = name.removesuffix(f" ({row['id']})")  # the id is added to a name that is not unique
    return (bare_name, row["isthing"], tuple(row["color"])) == _BACKGROUND


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 4) if known else None


def _read_beside(record: Record, name: str) -> Record:
    """Read another file of the same results as it was stored. One that is absent or damaged gives an empty record."""
    path = record["path"].with_name(name)
    try:
        return parse_record(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:  # its own reader reports it
        log.debug("%s: %s", path, error)
        return {}


def _with_every_setting(record: Record) -> Record:
    """Release 0.3 added keys to `test`. Settings that were not recorded stay empty."""
    settings = record.get("settings")
    return record | {"settings": TEST_KEYS_ADDED_IN_0_3 | raised_caps(settings) | settings} if settings else record


RESULTS: list[Callable[[Record], Record]] = [
    gained_a_checksum,
    _with_an_identity,
    _without_the_background,
    _with_every_setting,
]


def read_run_log(path: Path) -> list[Record]:
    """Return the undamaged records of a run's .jsonl file, in today's form.

    If a made-up background is the only stuff, a validation has a `pq_stuff` only if release 0.2 wrote it. The
    background is taken out of its PQ, and one that has no PQ without it is dropped.
    """
    events = read_json_lines(path)
    models = (_model_record(path.with_name(name)) for name in ("model.safetensors", "best.safetensors"))
    model: Record = next(filter(None, models), {})
    stuff = [each for each in model.get("spec", model).get("categories", []) if not each["isthing"]]
    if [(each["name"], False, tuple(each.get("color") or ())) for each in stuff] != [_BACKGROUND]:
        return events
    migrated = []
    for event in events:
        if event.get("kind") != "validation" or "pq_stuff" not in event:
            migrated.append(event)
        elif (pq := event.get("pq_things")) is not None:
            kept = {key: value for key, value in event.items() if key != "pq_stuff"}
            migrated.append(kept | {"pq": pq, "message": f"PQ {pq:.2f}"})
    return migrated
