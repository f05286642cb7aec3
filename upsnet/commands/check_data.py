"""`upsnet check-data`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from upsnet.commands.arguments import add_paths_and_settings, check_settings

if TYPE_CHECKING:
    from upsnet.config import Config
    from upsnet.data.inspection import Inspection
    from upsnet.data.split import Split

SUMMARY = "check every image and label of a data set"
RECIPE = "small"  # whose training size, crops and anchors the objects are held against, unless overridden
MEMORY_ADVICE = "Check one export or one split at a time."
# With `--weights`, the labels are read as they were for that model, unless a setting says otherwise.
READING_KEYS = (
    "label_values",
    "label_frame",
    "encoding",
    "connected_parts",
    "class_names",
    "rename",
    "drop",
    "ignore",
    "background",
    "crowds_as_objects",
    "masks_from_boxes",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    output_help = "where to put the sheet of labelled samples; if it is a folder, the disputed labels go there too"
    parser.add_argument("--output", type=Path, metavar="PATH", help=output_help)
    describe_help = "write how the data is read as a file to edit, which `data.root` and ROOT accept"
    parser.add_argument("--describe", type=Path, metavar="FILE.yaml", help=describe_help)
    masks_help = "make a mask for each box, and write the data set with them to this new folder, as COCO, to correct"
    parser.add_argument("--masks", type=Path, metavar="DIR", help=masks_help)
    parser.add_argument("--weights", type=Path, metavar="W", help="also rank the labels that this model most disputes")
    parser.add_argument("--device", help="for a model, such as cpu or cuda:1; unless given, a GPU where there is one")
    add_paths_and_settings(parser, "ROOT", "the data set's folder or description, or several to join")


def run(args: Namespace) -> int:
    check_settings(args.settings, RECIPE)
    if not args.paths:
        args.parser.error("give the data set's folder as ROOT")
    return check_data(
        args.paths, args.settings, args.json, args.output, args.weights, args.device, args.describe, args.masks
    )


def check_data(
    roots: Sequence[Path],
    settings: Sequence[str],
    as_json: bool,
    output: Path | None,
    weights: Path | None = None,
    device: str | None = None,
    describe: Path | None = None,
    masks: Path | None = None,
) -> int:
    """Print the findings. The exit code is 1 if the data cannot be trained on."""
    from upsnet.commands.data_findings import collect_findings, print_findings
    from upsnet.commands.data_sheet import is_sheet_name, shown_images, write_sheet
    from upsnet.commands.disputes import report_disputes
    from upsnet.console import console, progress
    from upsnet.data.cache import writable_cache
    from upsnet.data.inspection import Inspection
    from upsnet.weights.model_file import read_model

    model = read_model(weights.expanduser()) if weights else None
    config = _config(roots, settings, model.config if model else None)
    ranges = (model.config if model else config).model.pixel_ranges
    is_measured = model is None and "model.pixel_ranges" in config.auto
    with writable_cache() as cache:
        inspection = Inspection(config.data, cache, model.categories if model else None)
        catalogue = inspection.opener.catalogue
        described = _write_descriptions(catalogue.descriptions(describe.expanduser())) if describe else []
        with progress(sum(len(index) for index in inspection.indexes.values()), "Checking") as bar:
            inspection.run(bar.advance, "auto" if is_measured else ranges)
        findings = collect_findings(inspection, config)
        findings["description"] = catalogue.summary()
        if inspection.train:
            shown = shown_images(inspection.train)
            if inspection.trainable:
                shown, findings["model_made"] = _make_masks(inspection, shown, masks and masks.expanduser(), device)
            if sheet := write_sheet(shown, roots, output):
                findings["sheet"] = str(sheet)
    if not as_json:
        for line in (*findings["description"], *(f"Description: {file}" for file in described)):
            console.print(line, soft_wrap=True, markup=False)
        print_findings(findings)
    if weights and inspection.trainable:
        folder = None if output is None or is_sheet_name(output) else output
        findings["disputes"] = report_disputes(weights, config, device, folder, quiet=as_json)
    if as_json:
        print(json.dumps(findings, indent=1))
    return 0 if inspection.trainable else 1


def _make_masks(
    inspection: Inspection, shown: Split, folder: Path | None, device: str | None
) -> tuple[Split, dict[str, object] | None]:
    """Make the masks of the boxes that the sheet shows, or of all for `folder`. Returns `shown`, and what was made."""
    from upsnet.data.made_masks import can_make_masks, with_made_masks
    from upsnet.data.mask_export import check_export, write_export
    from upsnet.inference.backends.pytorch import choose_device

    config, splits = inspection.config, {"train": inspection.train, "val": inspection.val}
    whole = {name: split for name, split in splits.items() if split} if folder else {}
    if folder:
        check_export(folder, whole, [export.root for export in inspection.opener.catalogue.exports])
    elif not can_make_masks():
        return shown, None
    shown, *made = with_made_masks([shown, *whole.values()], config, choose_device(device), cache=inspection.cache)
    if folder:
        write_export(folder, dict(zip(whole, made, strict=True)), str(config.masks_from_boxes))
    masks, failed = (sum(split.num_boxes(with_mask) for split in made or [shown]) for with_mask in (True, False))
    counts = {"images": sum(map(len, made or [shown])), "boxes": masks + failed, "masks": masks}
    return shown, {"model": config.masks_from_boxes, **counts, "folder": folder and str(folder)} if counts[
        "boxes"
    ] else None


def _write_descriptions(texts: dict[Path, str]) -> list[Path]:
    """Write each text to its file, but never over another, which may hold the user's edits."""
    from upsnet.errors import InputError
    from upsnet.storage.atomic import replacing

    for file, text in texts.items():
        if file.suffix.lower() not in (".yaml", ".yml"):
            raise InputError(f"{file}: `--describe` takes the name of a file that ends in .yaml.")
        try:
            if file.exists() and file.read_bytes() != text.encode():
                raise InputError(f"{file}: exists, and is kept. Give `--describe` another name, or remove the file.")
            with replacing(file) as partial:
                partial.write_bytes(text.encode())
        except OSError as error:
            raise InputError(f"{file}: cannot be written ({error.strerror}). Choose another place.") from error
    return list(texts)


def _config(roots: Sequence[Path], settings: Sequence[str], trained: Config | None) -> Config:
    from upsnet.config.loading import command_line, load_config, updated

    values: dict[str, object] = {"data.root": roots}
    if trained:
        values |= {f"data.{key}": getattr(trained.data, key) for key in READING_KEYS}
    given = command_line(settings).values
    return updated(load_config(RECIPE, settings), {key: value for key, value in values.items() if key not in given})
