"""Asking each format in turn for the splits that it recognises in a folder."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from upsnet.data.discovery import accounting, layouts
from upsnet.data.discovery.label_kinds import find_label_images, find_voc_boxes
from upsnet.data.discovery.tree import PICTURE_WORDS, Tree, folder_of, words
from upsnet.data.discovery.yolo_layouts import find_yolo
from upsnet.data.filenames import absolute, loose, role_of, split_name
from upsnet.data.formats.table import all_formats, find_format
from upsnet.data.records import Source
from upsnet.storage.ownership import PREDICTIONS_MARK

_FINDERS: dict[str, Callable[[Tree], list[Source]]] = {
    "mapillary": layouts.find_mapillary,
    "cityscapes": layouts.find_cityscapes,
    "coco": layouts.find_coco,
    "labelme": layouts.find_labelme,
    "label-studio": layouts.find_label_studio,
    "voc": layouts.find_voc,
    "yolo": find_yolo,
    "label-images": find_label_images,
    "voc-boxes": find_voc_boxes,
}
# The files of predictions that `predict` writes, each with the folders that go with it.
_BARE_PREDICTIONS = {"panoptic.json": ("panoptic", "overlays"), "annotations.json": ("images",)}


def find_splits(tree: Tree, chosen_format: str | None) -> list[Source]:
    """Return the splits of every format. Each takes its files, and the next looks only at those that are left."""
    sources: list[Source] = []
    is_named = (tree.root / PREDICTIONS_MARK).is_file()  # predictions count only if the root is their own folder
    stems: set[str] = set()
    rows = [find_format(chosen_format)] if chosen_format else all_formats()
    first_round = len(rows)
    for number, row in enumerate(rows):  # a format that has only boxes is appended, to come after those with masks
        folders = {*map(folder_of, tree.free_images())} if sources else set()
        is_done = sources and not any(PICTURE_WORDS.isdisjoint(words(folder)) for folder in folders)
        if number >= first_round and sources and (is_done or not tree.settings.boxes):
            break
        if is_done and row.name != "coco":  # Cityscapes' tools add COCO files to it
            continue
        found = [
            replace(
                source,
                labels=absolute(source.labels),
                image_folders=tuple(map(absolute, source.image_folders)),
                format=row.name,
                predicted=source.predicted or is_named,
                root=tree.root,
            )
            for source in (row.detect(tree.root) if row.detect else _FINDERS[row.name](tree))
            if is_named or not source.predicted
        ]
        if found and row.detect:
            return found
        if not chosen_format and number < first_round and all(map(_has_only_boxes, found)):
            rows += [row] * bool(found)
            continue
        earlier, taken = {source.name: source for source in sources}, set[str]()
        for source in found:
            images, others = accounting.files_of(tree, source)
            new = {
                path for path in images - tree.taken if not earlier or PICTURE_WORDS.isdisjoint(words(folder_of(path)))
            }
            if earlier:
                stems = stems or {loose(Path(path).stem) for path in tree.taken}
                is_copy = 2 * sum(not stems.isdisjoint(_names_of(path)) for path in new) >= len(new)
                is_new_role = role_of(split_name(folder_of(min(new, default="")))) not in (None, *map(role_of, earlier))
                is_extra = row.name == "coco" and source.name not in earlier
                # VOC's lists for segmentation do not say to which split its further images belong.
                is_of_masks = is_copy or not tree.taken.isdisjoint(images) or any(s.format == "voc" for s in sources)
                if (number >= first_round and is_of_masks) or (is_copy and not is_new_role and not is_extra):
                    reason = f"labels in another format, which `data.format={row.name}` reads"
                    tree.passed_over |= dict.fromkeys((images | others) - tree.taken, reason)
                    continue
                if source.name in earlier:
                    source = replace(source, name=f"{source.name}-{row.name}", joins=source.name)
            sources.append(source)
            taken |= images | others
        tree.taken |= taken
    return sources


def _has_only_boxes(source: Source) -> bool:
    return source.format == "voc-boxes" or layouts.has_only_boxes(source.labels)


def _names_of(image: str) -> tuple[str, str]:
    """Return the names that an image's original may have. labelme's exporter writes that of `a.json` to `a_json/`."""
    path = Path(image)
    return loose(path.stem), loose(path.parent.name.removesuffix("_json"))


def bare_predictions(tree: Tree) -> list[Source]:
    """Return the predictions in a folder that holds nothing else, so that naming it can only have meant them."""
    present = {path.partition("/")[0] for path in tree.paths}
    for name, folders in _BARE_PREDICTIONS.items():
        if (tree.root / name).is_file() and present <= {name, *folders}:
            source = layouts.coco_source(tree.root / name, tree.root)
            return [source] * source.predicted
    return []
