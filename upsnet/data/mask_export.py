"""Writing a data set with its model-made masks as COCO, for a person to correct."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from upsnet.data import shapes
from upsnet.data.formats.coco import MODEL_MADE, mask_checksum
from upsnet.data.made_masks import INSTALL, can_make_masks
from upsnet.data.records import NO_CATEGORY, Entry, Role
from upsnet.data.split import Split
from upsnet.errors import InputError
from upsnet.storage.atomic import write_text


def check_export(root: Path, splits: Mapping[str, Split], data_roots: Sequence[Path]) -> None:
    """Refuse, before any mask is made, an export that cannot be written or would replace someone's corrections."""
    if not any(split.num_boxes() for split in splits.values()):
        raise InputError("`--masks` writes the masks that are made from boxes, and no object here has only a box.")
    if not can_make_masks():
        raise InputError(f"`--masks` needs the package transformers. {INSTALL}.")
    if any(root.resolve().is_relative_to(other.resolve()) for other in data_roots):
        raise InputError(f"{root}: lies in the data set, where it would be read as more labels. Choose another folder.")
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root}: is no empty folder, and may hold corrections. Give `--masks` a new one.")


def write_export(root: Path, splits: Mapping[str, Split], model: str) -> None:
    """Write `annotations/instances_NAME.json` and a copy of each image, of all but the exports of label images."""
    for name, split in splits.items():
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        ids: dict[str, int] = {}  # of the categories; CVAT takes 0 for none
        for i in range(len(split)):
            part, row = split.locate(i)
            if part.index.has_label_images:
                continue
            own = [ids.setdefault(category.name, len(ids) + 1) for category in part.index.categories]
            entry = part.index.entry(row)
            file = Path(split.info(i).label_name).stem + Path(entry.path).suffix
            (root / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry.path, root / name / file)
            images.append({"id": i + 1, "file_name": file, "height": entry.height, "width": entry.width})
            annotations += ({"image_id": i + 1} | each for each in _annotations(entry, own))
        kinds = {category.name: {"isthing": int(category.isthing)} for category in split.categories}
        content = {
            "info": {"description": f"The masks that have `{MODEL_MADE}` were made from boxes, by {model}."},
            "licenses": [],
            "categories": [{"id": id_, "name": key} | kinds.get(key, {}) for key, id_ in ids.items()],
            "images": images,
            "annotations": [{"id": number} | each for number, each in enumerate(annotations, 1)],
        }
        if images:
            write_text(root / "annotations" / f"instances_{name}.json", json.dumps(content))


def _annotations(entry: Entry, ids: list[int]) -> Iterator[dict[str, Any]]:
    """Yield an image's labels. `ids` are those of its file's categories. A box whose mask failed stays a box."""
    for annotation in entry.annotations:
        x1, y1, x2, y2 = annotation.box
        record: dict[str, Any] = {
            "category_id": None if annotation.category == NO_CATEGORY else ids[annotation.category],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "iscrowd": int(annotation.crowd),
            "area": (x2 - x1) * (y2 - y1),
            "segmentation": [],
        }
        if annotation.shape:
            rle = shapes.to_rle(annotation.shape, entry.height, entry.width)
            record |= {"area": int(coco_mask.area(rle)), "segmentation": rle | {"counts": rle["counts"].decode()}}
        if annotation.shape and annotation.role == Role.BOXED:
            record[MODEL_MADE] = mask_checksum(record["segmentation"])
        yield record | ({"ignore": 1} if annotation.role in (Role.IGNORED, Role.BOX) else {})
