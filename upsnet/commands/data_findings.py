"""What `upsnet check-data` finds, as JSON has it and as text for people."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Column, Table

from upsnet.config import Config
from upsnet.console import console
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.autoconfig.framing import MOSTLY_EMPTY
from upsnet.data.autoconfig.object_layout import ObjectLayout, anchor_overlaps, box_sides
from upsnet.data.inspection import FATAL, ImageContent, Inspection
from upsnet.data.split import Split

FORMAT_VERSION = 1
_SHOWN = 20  # problems of one kind in the text for people


def collect_findings(inspection: Inspection, config: Config) -> dict[str, Any]:
    """Return the findings of a finished inspection. Objects are measured by the size and anchors of `config`."""
    train = inspection.train
    return {
        "format_version": FORMAT_VERSION,
        "trainable": inspection.trainable,
        "train_split": train and train.name,
        "val_split": inspection.val and inspection.val.name,
        "stuff": [category.name for category in train.categories if not category.isthing] if train else [],
        "things": [category.name for category in train.categories if category.isthing] if train else [],
        "splits": {
            name: {
                "layout": counts.layout,
                "images": counts.images,
                "empty_images": counts.empty_images,
                "segments": counts.segments.total(),
                "ignored": counts.ignored,
                "boxes": counts.boxes,
                "classes": {key: {"segments": n, "crowds": counts.crowds[key]} for key, n in counts.segments.items()},
            }
            for name, counts in inspection.counts.items()
        },
        "seen": {"train": _seen(inspection, train), "val": _seen(inspection, inspection.val)},
        "objects": train and _objects(fit_to_data(config, train), train),
        "unlabelled_fraction": train and round(train.unlabelled_fraction, 3),
        "warnings": inspection.opener.notes,
        "problem_counts": {kind: count for kind, count in inspection.problems.counts.items() if count},
        "problems": [problem._asdict() for problem in inspection.problems.listed],
        "model_made": None,
        "sheet": None,
        "disputes": None,
    }


def _seen(inspection: Inspection, split: Split | None) -> dict[str, Any] | None:
    """Total what training or scoring gets of a split. Crowds count as their class's pixels, but not as objects."""
    if split is None:
        return None
    images = inspection.contents(split)
    objects, pixels = np.zeros((2, len(split.categories)), np.int64)
    for image in images:
        np.add.at(objects, image.classes, image.is_object)
        np.add.at(pixels, image.classes, image.areas)
    void_pixels = sum(image.void_pixels for image in images)
    root = Path(os.path.commonpath([export.root for export in inspection.opener.catalogue.exports]))
    return {
        "files": [_relative_name(image, root, inspection.cache) for image in images],
        "pixels": int(pixels.sum()) + void_pixels,
        "void_pixels": void_pixels,
        "channel_means": _channel_means(images),
        "classes": {
            split.categories[k].name: {"objects": int(objects[k]), "pixels": int(pixels[k])}
            for k in np.flatnonzero(pixels).tolist()
        },
    }


def _relative_name(image: ImageContent, root: Path, cache: Path) -> str:
    """Return an image's path from the root. One that a label file embeds has no such path, and keeps its name."""
    is_embedded = Path(image.path).is_relative_to(cache / "images")
    return image.file_name if is_embedded else Path(os.path.relpath(image.path, root)).as_posix()


def _channel_means(images: list[ImageContent]) -> list[float | None]:
    """Average each channel over the images that have the most common number of channels."""
    if not images:
        return []
    ((shape, _),) = Counter(image.channel_sums.shape for image in images).most_common(1)
    sums, counts = np.sum([image.channel_sums for image in images if image.channel_sums.shape == shape], axis=0)
    return [float(f"{total / count:.6g}") if count else None for total, count in zip(sums, counts, strict=True)]


def _objects(config: Config, train: Split) -> dict[str, Any] | None:
    """Describe how a spread of the objects, at the training size, meets the anchors and the crops."""
    objects, data, rpn = ObjectLayout(train), config.data, config.model.rpn
    boxes = objects.training_boxes(data)
    if not len(boxes):
        return None
    overlaps = anchor_overlaps(boxes, rpn.anchor_sizes, rpn.anchor_ratios)
    sizes, own = box_sides(boxes), np.median(objects.shapes.min(axis=1))
    return {
        "training_size": float(round(data.scale * own) if data.scale else np.median(data.sizes)),
        "scale": data.scale,
        "size_percentiles": {str(p): round(float(np.percentile(sizes, p)), 1) for p in (5, 50, 95)},
        "anchor_sizes": rpn.anchor_sizes,
        "share_by_anchor": (np.bincount(overlaps.argmax(axis=1), minlength=5) / len(boxes)).round(3).tolist(),
        "share_poorly_covered": round(float((overlaps.max(axis=1) < 0.3).mean()), 3),
        "crop": data.crop,
        "empty_crops": round(objects.empty_fraction(data, data.crop), 3),
        "object_crops": data.object_crops,
        "tile": config.test.tile,
        "vertical_flip": data.vertical_flip,
        "quarter_turns": data.quarter_turns,
    }


def print_findings(findings: dict[str, Any]) -> None:
    """Print the findings for people."""
    if findings["splits"]:
        console.print(_class_table(findings))
    lines = [*_object_lines(findings["objects"]), *_problem_lines(findings)]
    if (unlabelled := findings["unlabelled_fraction"] or 0) >= 0.005:
        lines.append(f"{unlabelled:.0%} of the training pixels have no label.")
    if made := findings["model_made"]:
        lines.append(
            f"The masks of boxes are model-made, by {made['model']}. It outlined {made['masks']:,} of the "
            f"{made['boxes']:,} boxes in {made['images']:,} images. "
            + "The masks of the others fail the check, so those objects are ignored. " * (made["masks"] < made["boxes"])
            + (f"They are in {made['folder']}" if made["folder"] else "`--masks DIR` writes all out, to correct.")
        )
    if findings["sheet"]:
        lines.append(f"Labelled samples: {findings['sheet']}")
    for line in lines:
        console.print(line, soft_wrap=True)
    if findings["trainable"]:
        console.print("This data set can be trained on.", style="bold green")
    else:
        reasons = " ".join(problem["message"] for problem in findings["problems"] if problem["kind"] == FATAL)
        console.print(f"This data set cannot be trained on. {reasons}", style="bold red", soft_wrap=True)


def _class_table(findings: dict[str, Any]) -> Table:
    splits = findings["splits"].values()
    table = Table("", "", *(Column(name, justify="right") for name in findings["splits"]), box=box.SIMPLE_HEAD)
    for total in ("images", "segments"):
        table.add_row(total, "", *(f"{split[total]:,}" for split in splits), style="bold")
    others = {
        "boxes": "segments with only a box",
        "empty_images": "images with no labels",
        "ignored": "ignored regions",
    }
    for key, label in others.items():
        if any(split[key] for split in splits):
            table.add_row(label, "", *(f"{split[key]:,}" for split in splits))
    kinds = dict.fromkeys(findings["stuff"], "stuff") | dict.fromkeys(findings["things"], "thing")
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
    fractions = zip(objects["anchor_sizes"], objects["share_by_anchor"], strict=True)
    poor = objects["share_poorly_covered"]
    size, scale = f"the shorter side at {objects['training_size']:g} px", objects["scale"]
    return [
        f"With {f'images at {scale:g} times their size' if scale else size}, 90% of the objects are {small:g} to "
        f"{large:g} px across; the median is {middle:g}.",
        "Objects by best anchor: " + ", ".join(f"{size:g} px {part:.0%}" for size, part in fractions) + ".",
        f"{poor:.0%} overlap no anchor by IoU 0.3."
        + f" {'A larger `data.scale`' if scale else 'Larger `data.sizes`'} would help with small ones." * (poor > 0.15),
        *_crop_lines(objects),
        "",
    ]


def _crop_lines(objects: dict[str, Any]) -> list[str]:
    crop, empty, placed = objects["crop"], objects["empty_crops"], objects["object_crops"]
    views = f"random crops of {crop[1]}x{crop[0]} px" if crop else "the images"
    lines = [f"{empty:.0%} of {views} hold no object."]
    if placed:
        lines[0] += f" Training places {placed:.0%} of its crops on objects (`data.object_crops`)."
    elif empty >= MOSTLY_EMPTY:
        lines[0] += " `data.object_crops=auto` would place more of training's crops on objects."
    if objects["tile"]:
        lines.append(f"Larger images are predicted in tiles of {objects['tile']} px, after resizing (`test.tile`).")
    if objects["vertical_flip"] or objects["quarter_turns"]:
        upright = "data.vertical_flip=false data.quarter_turns=false data.rotation=0"
        lines.append(f"Training turns images upside down too. If they have a top, set `{upright}`.")
    return lines


def _problem_lines(findings: dict[str, Any]) -> list[str]:
    lines, warnings = [], "; but see the warnings above" * bool(findings["warnings"])
    for kind, count in findings["problem_counts"].items():
        if kind != FATAL:
            lines.append(f"{kind.replace('_', ' ').capitalize()}: {count:,}")
            lines += [f"  {problem['message']}" for problem in findings["problems"] if problem["kind"] == kind][:_SHOWN]
            lines += [f"  and {count - _SHOWN:,} more; `--json` lists up to 1,000 of a kind"] * (count > _SHOWN)
    return lines or [f"No problems in images or labels{warnings}."] * findings["trainable"]
