"""Saying why a folder gave no labels: what it holds instead, and what to do about that."""

import re
from itertools import islice
from pathlib import Path

from upsnet.data.filenames import prediction_folders, walk
from upsnet.data.formats.table import all_formats
from upsnet.io.fields import glimpse

_EXPORT = "Export the labels from that tool as COCO, with masks."
# A file's suffixes, a pattern in its text, what it then is, and the remedy.
_KNOWN = (
    ((".json", ".xml", ".txt", ".yaml"), rb"^version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`."),
    ((".xml",), rb"<annotations>", "in CVAT's XML format, which is not read", _EXPORT),
    ((".xml",), rb"<bndbox>", "a Pascal VOC file of boxes", "Boxes are not enough; label masks or polygons."),
    ((".xml",), rb"<polygon>", "in the XML format of the LabelMe web tool, which is not read", _EXPORT),
    ((".json",), rb'"geometryType"|"classTitle"', "in Supervisely's format, which is not read", _EXPORT),
    ((".json",), rb'"shape_attributes"|"_via_', "in the VGG Image Annotator's format, which is not read", _EXPORT),
    ((".json",), rb"darwin", "in V7 Darwin's format, which is not read", _EXPORT),
    ((".json",), rb'"label_id"', "in Datumaro's own format, which is not read", _EXPORT),
    ((".json", ".ndjson"), rb'"data_row"', "in Labelbox's format, which is not read", _EXPORT),
    ((".json", ".geojson"), rb'"Feature(Collection)?"', "GeoJSON, which is not read", "Export label images instead."),
    ((".tfrecord", ".record"), b"", "a TFRecord file, which is not read", _EXPORT),
    ((".roi",), b"", "an ImageJ outline, which is not read", "Export label images instead."),
    ((".npy", ".npz", ".mat", ".h5", ".nii"), b"", "an array file, which is not read", "Save masks as PNG or TIFF."),
    ((".parquet", ".arrow", ".csv"), b"", "a table, which is not read", "Convert it, or add a format of your own."),
    ((".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), b"", "an archive", "Unpack it."),
)
_TRIED = 20  # files of each kind


def why_nothing_was_found(root: Path, chosen_format: str | None) -> str:
    """The sentences that follow "found no labels"."""
    if chosen_format:
        return f"`data.format` is `{chosen_format}`; leave it out to have the format recognised."
    files = [Path(folder, name) for folder, names in walk(root, depth=3) for name in sorted(names)]
    for suffixes, pattern, what, remedy in _KNOWN:
        for file in islice((file for file in files if file.suffix.lower() in suffixes), _TRIED):
            if not pattern or re.search(pattern, glimpse(file)):
                return f"{file} is {what}. {remedy}"
    if settings := _settings_for_predictions(root):
        return f"It holds predictions, which are labels only when named: choose {' or '.join(settings)}."
    formats = ", ".join(row.name for row in all_formats())
    return f"The formats that are read are {formats}. A file elsewhere can be named with `data.train_labels`."


def holds_labels(folder: Path) -> bool:
    """Whether some format would read this folder of predictions. Tables and maps are no data sets."""
    return any(row.detect(folder) for row in all_formats())


def _settings_for_predictions(root: Path) -> list[str]:
    folders = [f"`data.root={folder}`" for folder in prediction_folders(root) if holds_labels(folder)]
    lists = [file for depth in range(3) for file in sorted(root.glob("*/" * depth + "panoptic.json"))]
    files = [file for file in lists if b"Predictions of upsnet" in glimpse(file)]
    return [*folders, *(f"`data.train_labels={file}`" for file in files)][:6]
