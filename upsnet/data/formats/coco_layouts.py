"""Finding COCO files, and the folders of their images, as COCO and the annotation tools lay them out."""

import re
from pathlib import Path

from upsnet.data.filenames import role_of, walk
from upsnet.data.records import Source
from upsnet.io.fields import glimpse

PANOPTIC, INSTANCES, IMAGES = _LAYOUTS = "coco_panoptic", "coco_instances", "coco_images"  # the richest first

# Words in a label file's name that do not tell its split.
_FILLER = re.compile(
    r"(?<![a-z])(panoptic|instances?|image_info|annotations?|coco|labels|result|dataset|cityscapes|trainid)(?![a-z])",
    re.I,
)
_OTHER_TASKS = ("captions", "person_keypoints", "stuff_", ".")
_LABEL_FOLDERS = ("annotations", "annotation", "labels", "gtfine")
_IMAGE_FOLDERS = ("images", "leftImg8bit", "imgsFine/leftImg8bit", "data", "JPEGImages")


def detect(root: Path) -> list[Source]:
    files = set(_coco_files(root))
    # Cityscapes' converter writes the same labels under two numberings.
    files -= {file.with_stem(f"{file.stem}_trainId") for file in files}
    sources = [source_of(file, root) for file in files]
    return sorted(sources, key=lambda source: (_LAYOUTS.index(source.layout), source.labels))


def source_of(file: Path, root: Path) -> Source:
    """The split that a COCO file under `root` holds."""
    text, layout = glimpse(file), INSTANCES
    if "panoptic" in file.name.lower() or b'"segments_info"' in text:
        layout = PANOPTIC
    elif file.name.startswith("image_info"):
        layout = IMAGES
    home = file.parent.parent if file.parent.name.lower() in _LABEL_FOLDERS else file.parent
    name = _FILLER.sub("", file.stem).strip("_-. ")
    if role_of(home.name) and not role_of(name) and home != root:
        name = home.name
    name = name or (home.name if home != root else "default")
    parents = [home, *(home / folder for folder in _IMAGE_FOLDERS)]
    folders = [folder for parent in parents for folder in _split_folders(parent, name)] + [*parents[1:], home, root]
    image_folders = tuple(dict.fromkeys(folder for folder in folders if folder.is_dir()))
    predicted = bool(re.search(rb'"description"\s*:\s*"Predictions of upsnet', text))
    return Source(name, file, image_folders, (home,), layout, "coco", predicted=predicted)


def is_coco(file: Path) -> bool:
    text = glimpse(file)
    if not text.startswith((b"{", b"[")):  # empty or damaged: under a usual name, let the reader say so
        return bool(_FILLER.search(file.name))
    # Other formats have small files that list only `categories`, and files for each image that list `shapes`.
    fields = (
        rb"images|categories" if len(text) > 1 << 16 or _FILLER.search(file.name) or role_of(file.stem) else b"images"
    )
    is_like_coco = re.search(rb'"(%s)"\s*:\s*\[|"image_id"' % fields, text)
    return text.startswith(b"{") and bool(is_like_coco) and b'"imagePath"' not in text


def _coco_files(root: Path) -> list[Path]:
    files = []
    for folder, names in walk(root, depth=2):
        names = [name for name in names if name.lower().endswith(".json") and not name.startswith(_OTHER_TASKS)]
        if len(names) > 100:  # a file for each image, as labelme writes them
            names = [name for name in names if _FILLER.search(name) or role_of(name)][:100]
        files += [Path(folder, name) for name in names]
    return [file for file in files if is_coco(file)]


def _split_folders(parent: Path, name: str) -> list[Path]:
    """Where a split's images may be. Those of COCO's `test-dev2017` are in `test2017`."""
    aliases = {"train": ("train", "training"), "val": ("val", "valid", "validation")}.get(role_of(name) or "", ())
    return [parent / alias for alias in (name, name.lower(), name.replace("-dev", ""), *aliases)]
