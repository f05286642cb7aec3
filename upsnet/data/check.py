"""`upsnet check-data`: a report on a data set, for people or as JSON, and a sheet of labelled samples."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rich import box
from rich.table import Column, Table

from upsnet.config import Config, load_config
from upsnet.console import console, progress
from upsnet.data.cache import cache_folder
from upsnet.data.fitting import anchor_overlaps, fit_to_data, training_boxes
from upsnet.data.images import UnreadableImage
from upsnet.data.split import Split
from upsnet.data.survey import FATAL, Survey
from upsnet.data.transforms import resize_image
from upsnet.errors import InputError
from upsnet.inference.drawing import draw
from upsnet.storage.atomic import replacing

FORMAT_VERSION = 1
RECIPE = "small_r18"  # whose training size and anchors the objects are held against, unless overridden
_SHOWN = 20  # problems of one kind in the report for people
_TILE, _COLUMNS, _SAMPLES = 480, 4, 12


def check_data(root: Path, overrides: Sequence[str], as_json: bool, output: Path | None) -> int:
    """Print the report. The exit code is 1 if the data cannot be trained on."""
    config = load_config(RECIPE, [f"data.root={root}", *overrides])
    survey = Survey(config)
    with progress(sum(len(index) for index in survey.indexes.values()), "Checking") as bar:
        survey.inspect(bar.advance)
    train = survey.train
    report = {
        "format_version": FORMAT_VERSION,
        "trainable": survey.trainable,
        "train_split": train and train.name,
        "val_split": survey.val and survey.val.name,
        "stuff": [category.name for category in train.categories if not category.isthing] if train else [],
        "things": [category.name for category in train.categories if category.isthing] if train else [],
        "splits": {
            name: {
                "layout": tally.layout,
                "images": tally.images,
                "segments": tally.segments.total(),
                "classes": {key: {"segments": n, "crowds": tally.crowds[key]} for key, n in tally.segments.items()},
            }
            for name, tally in survey.tallies.items()
        },
        "objects": train and _objects(fit_to_data(config, train), train),
        "problem_counts": {kind: count for kind, count in survey.problems.counts.items() if count},
        "problems": [problem._asdict() for problem in survey.problems.listed],
        "sheet": train and _write_sheet(train, _sheet_path(root, output)),
    }
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _print(report)
    return 0 if survey.trainable else 1


def _objects(config: Config, train: Split) -> dict[str, Any] | None:
    """How a spread of the objects, at the training size, meets the anchors."""
    boxes, rpn = training_boxes(train, train.segment_table(), config.data), config.model.rpn
    if not len(boxes):
        return None
    overlaps = anchor_overlaps(boxes, rpn.anchor_sizes, rpn.anchor_ratios)
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    return {
        "training_size": float(np.median(config.data.sizes)),
        "size_percentiles": {str(p): round(float(np.percentile(sizes, p)), 1) for p in (5, 50, 95)},
        "anchor_sizes": rpn.anchor_sizes,
        "share_by_anchor": (np.bincount(overlaps.argmax(axis=1), minlength=5) / len(boxes)).round(3).tolist(),
        "share_poorly_covered": round(float((overlaps.max(axis=1) < 0.3).mean()), 3),
    }


def _sheet_path(root: Path, output: Path | None) -> Path:
    if output:
        return output if output.suffix.lower() in (".jpg", ".jpeg", ".png") else output / "samples.jpg"
    root = root.expanduser().resolve()
    home = cache_folder() if Path.cwd().resolve().is_relative_to(root) else Path("runs")  # never among the data
    return home / "check-data" / f"{root.name}.jpg"


def _write_sheet(split: Split, path: Path) -> str | None:
    tiles = []
    for i in np.unique(np.linspace(0, len(split) - 1, _SAMPLES).round().astype(int)).tolist():
        try:
            labelled = split.read(i)
        except UnreadableImage:  # it is among the problems
            continue
        image = resize_image(labelled.image, _TILE - 8, _TILE - 8)
        ids = cv2.resize(labelled.ids, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        tiles.append(draw(image, ids, labelled.classes, split.categories))
    if not tiles:
        return None
    sheet = np.full((-(-len(tiles) // _COLUMNS) * _TILE, min(len(tiles), _COLUMNS) * _TILE, 3), 32, np.uint8)
    for n, tile in enumerate(tiles):
        top, left = np.multiply(divmod(n, _COLUMNS), _TILE) + np.subtract(_TILE, tile.shape[:2]) // 2
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    try:
        with replacing(path) as partial:
            partial.write_bytes(cv2.imencode(path.suffix, sheet[..., ::-1])[1].tobytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose a place with `--output`.") from error
    return str(path)


def _print(report: dict[str, Any]) -> None:
    if report["splits"]:
        console.print(_class_table(report))
    lines = [*_object_lines(report["objects"]), *_problem_lines(report)]
    if report["sheet"]:
        lines.append(f"Labelled samples: {report['sheet']}")
    for line in lines:
        console.print(line, soft_wrap=True)
    if report["trainable"]:
        console.print("This data set can be trained on.", style="bold green")
    else:
        reasons = " ".join(problem["message"] for problem in report["problems"] if problem["kind"] == FATAL)
        console.print(f"This data set cannot be trained on. {reasons}", style="bold red", soft_wrap=True)


def _class_table(report: dict[str, Any]) -> Table:
    splits = report["splits"].values()
    table = Table("", "", *(Column(name, justify="right") for name in report["splits"]), box=box.SIMPLE_HEAD)
    for total in ("images", "segments"):
        table.add_row(total, "", *(f"{split[total]:,}" for split in splits), style="bold")
    kinds = dict.fromkeys(report["stuff"], "stuff") | dict.fromkeys(report["things"], "thing")
    used = dict.fromkeys(name for split in splits for name in split["classes"])
    for name in kinds | used:
        if name in used:
            table.add_row(name, kinds.get(name, ""), *(_cell(split["classes"].get(name)) for split in splits))
    if unused := [name for name in kinds if name not in used]:
        table.caption = f"No segments: {', '.join(unused[:8])}" + (f" and {len(unused) - 8} more" * (len(unused) > 8))
    return table


def _cell(counts: dict[str, int] | None) -> str:
    if counts is None:
        return "-"
    return f"({counts['crowds']:,} iscrowd) " * bool(counts["crowds"]) + f"{counts['segments']:,}"


def _object_lines(objects: dict[str, Any] | None) -> list[str]:
    if objects is None:
        return []
    small, middle, large = objects["size_percentiles"].values()
    shares = zip(objects["anchor_sizes"], objects["share_by_anchor"], strict=True)
    poor = objects["share_poorly_covered"]
    return [
        f"With the shorter side at {objects['training_size']:g} px, 90% of the objects are {small:g} to {large:g} px "
        f"across; the median is {middle:g}.",
        "Objects by best anchor: " + ", ".join(f"{size:g} px {share:.0%}" for size, share in shares) + ".",
        f"{poor:.0%} overlap no anchor by IoU 0.3."
        + " Larger `data.sizes` would help with small ones." * (poor > 0.15),
        "",
    ]


def _problem_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for kind, count in report["problem_counts"].items():
        if kind != FATAL:
            lines.append(f"{kind.replace('_', ' ').capitalize()}: {count:,}")
            lines += [f"  {problem['message']}" for problem in report["problems"] if problem["kind"] == kind][:_SHOWN]
            lines += [f"  and {count - _SHOWN:,} more; `--json` lists up to 1,000 of a kind"] * (count > _SHOWN)
    return lines or ["No problems in images or labels."] * report["trainable"]
