"""The reader of Cityscapes as it is downloaded, from its `instanceIds` images alone.

A pixel there is a label id, or `1000 x label id + n` for the n-th object. A thing's bare label id marks a crowd.
"""

import os
from pathlib import Path

from upsnet.data.filenames import walk
from upsnet.data.images import IMAGE_SUFFIXES, UnreadableImage, read_header, read_ids, size_mismatch
from upsnet.data.records import UNREADABLE, Entry, ListedCategory, Listing, Segment, Source, read_each
from upsnet.data.regions import Regions
from upsnet.errors import InputError
from upsnet.structures import Categories, Category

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


def read_cityscapes(source: Source) -> Listing:
    table = source.labels.parents[1] / "label_colors.txt"
    own_categories = _own_categories(table) if table.is_file() else None
    standard = [ListedCategory(c.id, c.name, c.isthing, c.color) for c in CITYSCAPES]
    listing = Listing("cityscapes", own_categories or standard, source.image_folders[0])
    listing.watched.update(map(str, [table, source.labels, listing.image_folder]))
    images: dict[str, str] = {}
    labels: dict[str, str] = {}
    for folder, names in walk(listing.image_folder):
        listing.watched.add(folder)
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in IMAGE_SUFFIXES and not name.startswith("."):
                images[stem.removesuffix("_leftImg8bit")] = os.path.join(folder, name)
    for folder, names in walk(source.labels):
        listing.watched.add(folder)
        found = (name for name in names if name.endswith(LABEL_SUFFIX) and not name.startswith("."))
        labels |= {name.removesuffix(LABEL_SUFFIX): os.path.join(folder, name) for name in found}
    listing.watched.update(labels.values())

    def read(id_: str) -> Entry:
        if id_ not in images:
            raise UnreadableImage(f"{id_}_leftImg8bit.png: no such file under {listing.image_folder}.")
        if labels and id_ not in labels:
            raise UnreadableImage(f"{id_}{LABEL_SUFFIX}: no such file under {source.labels}.")
        return _entry(id_, images[id_], labels.get(id_), listing.categories)

    ids = sorted(images.keys() | labels.keys())
    for id_, entry in zip(ids, read_each(read, ids), strict=True):
        if isinstance(entry, UnreadableImage):
            listing.problems.add(UNREADABLE, images.get(id_) or labels[id_], id_, str(entry))
            listing.watched.add(images.get(id_) or labels[id_])
        else:
            listing.entries.append(entry)
    if own_categories:
        things = {segment.category for entry in listing.entries for segment in entry.segments if not segment.crowd}
        listing.categories = [c._replace(isthing=i in things) for i, c in enumerate(own_categories)]
    return listing


def _entry(id_: str, path: str, label_path: str | None, categories: list[ListedCategory]) -> Entry:
    positions = {category.id: position for position, category in enumerate(categories)}
    header = read_header(path)
    name = os.path.basename(path)
    entry = Entry(id_, name, path, header.height, header.width, header.file_size, audited=True)
    entry.label_path, entry.label_name = label_path, f"{id_}_gtFine_panoptic.png"
    if label_path:
        regions = Regions(read_ids(label_path))
        if regions.shape != header[:2]:
            raise size_mismatch(path, header[:2], regions.shape)
        for value, box, area in zip(
            regions.values.tolist(), regions.boxes.tolist(), regions.areas.tolist(), strict=True
        ):
            label = value if value < 1000 else value // 1000
            if label in positions:
                crowd = value < 1000 and categories[positions[label]].isthing is not False
                entry.segments.append(Segment(value, positions[label], crowd, tuple(box), area=area))
    return entry


def _own_categories(table: Path) -> list[ListedCategory] | None:
    """CVAT exports any classes in this layout, listed as `R G B name`. None if they are Cityscapes' own."""
    lines = [line.strip() for line in table.read_text("utf-8-sig", errors="replace").splitlines()]
    categories = []
    for id_, line in enumerate(line for line in lines if line and not line.startswith("#")):
        *color, name = line.split(maxsplit=3)
        if len(color) != 3 or not all(channel.isdecimal() for channel in color):
            raise InputError(f"{table}: the line `{line}` should read `R G B name`.")
        categories.append(ListedCategory(id_, name, None, (int(color[0]), int(color[1]), int(color[2]))))
    names = {(category.id, category.name.replace(" ", "")) for category in categories}
    return None if all((c.id, c.name.replace(" ", "")) in names for c in CITYSCAPES) else categories
