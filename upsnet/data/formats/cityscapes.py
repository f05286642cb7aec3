"""Cityscapes as it is downloaded, and as CVAT exports any classes, from the `instanceIds` images alone.

A pixel there is a label id, or `1000 x label id + n` for the n-th object. A thing's bare label id marks a crowd.
"""

import os
from collections import Counter

from upsnet.data.annotations import Meaning
from upsnet.data.filenames import name_below
from upsnet.data.listing import Listing
from upsnet.data.records import IGNORED, Crowd, ListedCategory, Source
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


def read(source: Source, listing: Listing) -> None:
    exported = [ListedCategory(entry.value, entry.name, None, entry.color) for entry in source.classes]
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

    paired = listing.paired((".png",))
    stems = {path: os.path.splitext(name_below(path, listing.image_folder))[0] for path in paired}
    stems = {path: stem.removesuffix("_leftImg8bit") for path, stem in stems.items()}
    counts = Counter(map(os.path.basename, stems.values()))
    # A frame's folder joins its id only where its name alone is not enough.
    ids = {path: name if counts[name := os.path.basename(stem)] == 1 else stem for path, stem in stems.items()}
    is_labelled = any(paired.values())  # the test split may not be
    for path in sorted(paired, key=ids.__getitem__):
        image = listing.add_image(path, name=os.path.basename(path), id=ids[path])
        image.entry.label_name = f"{ids[path]}_gtFine_panoptic.png"
        if paired[path]:
            image.add_label_image(paired[path][0].path, meaning, encoding="colors")
        elif is_labelled and not exported:  # CVAT writes no mask for an image that has no objects
            image.discard(f"{ids[path]}{LABEL_SUFFIX}: no such file under {source.labels}.")
        elif is_labelled and is_own and 0 in by_id:
            image.add_polygons(0, [[0, 0, image.width, 0, image.width, image.height, 0, image.height]])
    listing.read_label_images()
    if is_own:
        listing.categories = [c._replace(isthing=c.id in with_objects) for c in listing.categories]


def _has_the_standard_classes(categories: list[ListedCategory]) -> bool:
    names = {(category.id, category.name.replace(" ", "")) for category in categories}
    return all((c.id, c.name.replace(" ", "")) in names for c in CITYSCAPES)
