"""Cityscapes as it is downloaded, and as CVAT exports any classes, from the `instanceIds` images alone.

A pixel there is a label id, or `1000 x label id + n` for the n-th object. A thing's bare label id marks a crowd.
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from upsnet.data.filenames import role_of
from upsnet.data.formats import coco_layouts
from upsnet.data.listing import Listing, Meaning
from upsnet.data.records import IGNORED, Crowd, ListedCategory, Source
from upsnet.errors import InputError
from upsnet.io.fields import as_color, as_integer, read_json
from upsnet.io.images import IMAGE_SUFFIXES, UnreadableImage
from upsnet.structures.categories import Categories, Category

# The 19 evaluated classes in the order of their train ids, under their label ids. All other labels are void.
CITYSCAPES = Categories(
    (
        Category(7, "road", False, (128, 64, 128)),
        Category(8, "sidewalk", False, (244, 35, 232)),
        Category(11, "building", False, (70, 70, 70)),
        Category(12, "wall", False, (102, 102, 156)),
        Category(13, "fence", False, (190, 153, 153)),
        Category(17, "pole", False, (153, 153, 153)),
        Category(19, "traffic light", False, (250, 170, 30)),
        Category(20, "traffic sign", False, (220, 220, 0)),
        Category(21, "vegetation", False, (107, 142, 35)),
        Category(22, "terrain", False, (152, 251, 152)),
        Category(23, "sky", False, (70, 130, 180)),
        Category(24, "person", True, (220, 20, 60)),
        Category(25, "rider", True, (255, 0, 0)),
        Category(26, "car", True, (0, 0, 142)),
        Category(27, "truck", True, (0, 0, 70)),
        Category(28, "bus", True, (0, 60, 100)),
        Category(31, "train", True, (0, 80, 100)),
        Category(32, "motorcycle", True, (0, 0, 230)),
        Category(33, "bicycle", True, (119, 11, 32)),
    )
)
LABEL_SUFFIX = "_gtFine_instanceIds.png"


def detect(root: Path) -> list[Source]:
    """The two archives may be unpacked into one folder, or each into its own."""
    images = next((p for pattern in ("", "*/") for p in sorted(root.glob(f"{pattern}leftImg8bit"))), None)
    labels = next((p for pattern in ("", "*/") for p in sorted(root.glob(f"{pattern}gtFine"))), root / "gtFine")
    if images is None:
        if next(labels.rglob(f"*{LABEL_SUFFIX}"), None) and not coco_layouts.detect(root):
            raise InputError(f"{root}: has Cityscapes' labels but not its images. Unpack leftImg8bit beside gtFine.")
        return []
    return [
        Source(folder.name, labels / folder.name, (folder,))
        for folder in sorted(images.glob("*"))
        if folder.is_dir() and (role_of(folder.name) == "test" or any((labels / folder.name).rglob(f"*{LABEL_SUFFIX}")))
    ]


def read(source: Source, listing: Listing) -> None:
    home = source.labels.parents[1]
    listing.watch(home / "label_colors.txt", home / "dataset_meta.json")
    exported = _exported_categories(home)
    is_own = bool(exported) and not _has_the_standard_classes(exported)
    categories = exported if is_own else [ListedCategory(c.id, c.name, c.isthing, c.color) for c in CITYSCAPES]
    for category in categories:
        listing.add_category(category.name, category.id, category.isthing, category.color)
    by_id = {category.id: category for category in categories}
    with_objects: set[int] = set()

    def meaning(value: int) -> Meaning:
        label = value if value < 1000 else value // 1000
        if label not in by_id:
            return IGNORED if value else None
        if value >= 1000:
            with_objects.add(label)
        return Crowd(label) if value < 1000 and by_id[label].isthing is not False else label

    for id_, path, label_path in _pairs(source, listing):
        name = os.path.basename(path) if isinstance(path, str) else f"{id_}_leftImg8bit.png"
        image = listing.add_image(path, name=name, id=id_)
        image.entry.label_name = f"{id_}_gtFine_panoptic.png"
        if isinstance(label_path, str):
            image.add_label_image(label_path, meaning, encoding="colors")
        elif label_path and not exported:  # CVAT writes no mask for an image that has no objects
            image.discard(label_path)
        elif label_path and is_own and 0 in by_id:
            image.add_polygons(0, [[0, 0, image.width, 0, image.width, image.height, 0, image.height]])
    listing.read_label_images()
    if is_own:
        listing.categories = [c._replace(isthing=c.id in with_objects) for c in listing.categories]


def _pairs(
    source: Source, listing: Listing
) -> Iterator[tuple[str, str | UnreadableImage, str | UnreadableImage | None]]:
    """Each frame's id, image and label image. In a split with no labels at all, none is missing."""
    images: dict[tuple[str, str], str] = {}  # by stem and subfolder
    labels: dict[tuple[str, str], str] = {}
    for folder, names in listing.walk(listing.image_folder):
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in IMAGE_SUFFIXES and not name.startswith("."):
                key = stem.removesuffix("_leftImg8bit"), os.path.relpath(folder, listing.image_folder)
                images[key] = os.path.join(folder, name)
    for folder, names in listing.walk(source.labels):
        for name in names:
            if name.endswith(LABEL_SUFFIX) and not name.startswith("."):
                key = name.removesuffix(LABEL_SUFFIX), os.path.relpath(folder, source.labels)
                labels[key] = os.path.join(folder, name)
    counts = Counter(stem for stem, _ in images) | Counter(stem for stem, _ in labels)

    def by_id(files: dict[tuple[str, str], str]) -> dict[str, str]:
        """A frame's folder joins its id only where its name alone is not enough."""
        return {
            stem if counts[stem] == 1 else Path(folder, stem).as_posix(): path for (stem, folder), path in files.items()
        }

    image_paths, label_paths = by_id(images), by_id(labels)
    for id_ in sorted(image_paths.keys() | label_paths.keys()):
        no_image = UnreadableImage(f"{id_}_leftImg8bit.png: no such file under {listing.image_folder}.")
        no_label = UnreadableImage(f"{id_}{LABEL_SUFFIX}: no such file under {source.labels}.") if labels else None
        yield id_, image_paths.get(id_, no_image), label_paths.get(id_, no_label)


def _exported_categories(home: Path) -> list[ListedCategory]:
    """The classes that CVAT or Datumaro listed beside the labels, if they did."""
    if (table := home / "label_colors.txt").is_file():
        return _read_color_table(table)
    return _read_meta(meta) if (meta := home / "dataset_meta.json").is_file() else []


def _read_color_table(table: Path) -> list[ListedCategory]:
    lines = [line.strip() for line in table.read_text("utf-8-sig", errors="replace").splitlines()]
    categories = []
    for id_, line in enumerate(line for line in lines if line and not line.startswith("#")):
        *color, name = line.split(maxsplit=3)
        if len(color) != 3 or not all(channel.isdecimal() for channel in color):
            raise InputError(f"{table}: the line `{line}` should read `R G B name`.")
        categories.append(ListedCategory(id_, name, None, as_color(color)))
    return categories


def _read_meta(meta: Path) -> list[ListedCategory]:
    content = read_json(meta)
    content = content if isinstance(content, dict) else {}
    names, colors = content.get("label_map") or content.get("labels"), content.get("segmentation_colors")
    numbered = list(names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else []))
    colors = colors if isinstance(colors, list) and len(colors) == len(numbered) else [None] * len(numbered)
    categories = []
    for (key, name), color in zip(numbered, colors, strict=True):
        if (id_ := as_integer(key)) is None or not isinstance(name, str):
            raise InputError(f"{meta}: `label_map` gives {key!r:.40} to {name!r:.40}. It must give numbers to names.")
        categories.append(ListedCategory(id_, name, None, as_color(color)))
    if not categories:
        raise InputError(f"{meta}: has no `label_map`, so the classes are unknown. Export again, or remove this file.")
    return sorted(categories, key=lambda category: category.id)


def _has_the_standard_classes(categories: list[ListedCategory]) -> bool:
    names = {(category.id, category.name.replace(" ", "")) for category in categories}
    return all((c.id, c.name.replace(" ", "")) in names for c in CITYSCAPES)
