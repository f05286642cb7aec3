"""YOLO segmentation: a text file for each image, with a line for each object.

A line holds a class number, then the outline's x y pairs as fractions of the image's sides. A YAML file names the
classes, and the splits' folders or lists of images. Without one, the folders' names tell the splits.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from upsnet.data.filenames import role_of, walk
from upsnet.data.formats.class_lists import FILE_NAMES, find_class_list, read_text, read_yaml_as_text
from upsnet.data.formats.folders import (
    DEPTH,
    IMAGE_FOLDERS,
    FilesByStem,
    common_folder,
    files_under,
    find_images,
    name_below,
    split_name,
    with_suffix,
)
from upsnet.data.formats.pairing import find_pairings
from upsnet.data.listing import ImageLabels, Listing
from upsnet.data.records import Source, spread
from upsnet.errors import InputError
from upsnet.io.fields import glimpse

_TEXT = (".txt",)
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_START = rb"(?m)^[ \t]*\d+(?:\.0*)?(?:[ \t]+-?(?:[01]?[.,]\d*|[01]|[\d.]+e-\d+)(?!\S)){%d}"  # a class, and fractions
_LINE, _OUTLINE = re.compile(_START % 4), re.compile(_START % 6)
_REACH = 0.5  # how far outside the image a point may lie, as a fraction of its side


class _Details(NamedTuple):
    config: Path | None  # the YAML file
    homes: tuple[Path, ...]  # where a list of classes may lie
    label_folders: tuple[Path, ...]  # one for each image folder
    lists: tuple[Path, ...] = ()  # text files that name images
    deep: bool = True  # the folders' subfolders belong to the split
    note: str = ""  # what was assumed


def detect(root: Path) -> list[Source]:
    tree = {Path(folder): names for folder, names in walk(root, depth=DEPTH)}
    labelled = [folder for folder, names in tree.items() if _holds_labels(folder, names)]
    if (
        labelled
        and not any(_holds_labels(folder, tree[folder], _OUTLINE) for folder in labelled)
        and find_pairings(root)
    ):
        return []  # these are boxes, and the masks are in label images
    sources: dict[tuple[str, Path], Source] = {}
    configs = _configs(tree, root)
    for config in configs:
        for source in _configured(config, root):
            sources.setdefault((source.name, source.labels), source)
    named = [_Details(*source.details) for source in sources.values()]
    folders = {folder for details in named for folder in details.label_folders}
    has_lists = any(details.lists for details in named)
    images = {folder for source in sources.values() for folder in source.image_folders}
    if not labelled and not has_lists and folders <= images:  # the YAML file only names the classes of label images
        return []
    roles = {role_of(name) for name, _ in sources}
    unclaimed = [] if has_lists else [folder for folder in labelled if folders.isdisjoint([folder, *folder.parents])]
    found = _unconfigured(unclaimed, configs[0] if configs else None, root)
    return [*sources.values(), *(s for s in found if (role_of(s.name) or "train") not in roles)]


def read(source: Source, listing: Listing) -> None:
    details = _Details(*source.details)
    if details.note:
        listing.assume(details.note)
    reader = _Reader(listing, details)
    top = common_folder(source.image_folders)
    listing.image_folder = top
    for path, label_file, exists in [*_listed_images(listing, details), *_images_in_folders(listing, details)]:
        image = listing.add_image(path, name=name_below(path, top), label_file=label_file)
        if image and exists:
            reader.add_objects(image, label_file)


class _Reader:
    def __init__(self, listing: Listing, details: _Details) -> None:
        self.listing, config = listing, {}
        if details.config:
            listing.watch(details.config)
            config = read_yaml_as_text(details.config)
        classes = find_class_list(listing, details.homes, first=details.config)[0]
        self.is_named, self.has_keypoints = bool(classes), "kpt_shape" in config
        stuff = _texts(config.get("stuff"))
        if unknown := set(stuff) - {named.name for named in classes}:
            listing.report(
                "unknown_category", str(details.config), f"`stuff` names `{min(unknown)}`, which is no class."
            )
        for named in classes:
            listing.add_category(named.name, named.value, named.name not in stuff if "stuff" in config else None)
        if not classes:
            listing.assume("the classes are called class_0, class_1 and so on (`data.class_names` names them)")

    def add_objects(self, image: ImageLabels, file: str) -> None:
        try:
            rows = [(n, _numbers(line, n)) for n, line in enumerate(read_text(file).splitlines(), 1) if _has_data(line)]
        except ValueError as error:  # the object's place is unknown, so it would be learnt as background
            image.discard(f"{file}: {error}. Mend that line.")
            return
        except InputError as error:
            image.discard(str(error))
            return
        if rows and all(len(row) % 2 == 0 for _, row in rows) and not self.has_keypoints:
            self.listing.assume("the last number of a line with an odd count of coordinates is a confidence")
            rows = [(line, row[:-1]) for line, row in rows]
        for line, row in rows:
            category, numbers = int(row[0]), row[1:5] if self.has_keypoints else row[1:]
            if np.abs(numbers - 0.5).max() > 0.5 + _REACH:
                image.discard(f"{file}: line {line} has coordinates outside 0 to 1. Divide them by the image's sides.")
                return
            if not self.is_named:
                self.listing.add_category(f"class_{category}", category)
            numbers = numbers * np.resize([image.width, image.height], len(numbers))
            if len(numbers) == 4:
                x, y, width, height = numbers.tolist()
                image.add_box(category, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), id=line)
            else:
                image.add_polygons(category, [numbers], id=line)


def _has_data(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _numbers(line: str, number: int) -> np.ndarray:
    """A line's class and coordinates. A decimal comma is read as a point."""
    cells = line.partition("#")[0].replace(",", ".").split()
    try:
        row = np.array(cells, np.float64)
    except ValueError as error:
        raise ValueError(f"line {number} must hold only numbers, with spaces between them ({error!s:.80})") from error
    if len(row) < 5 or not np.isfinite(row).all() or not 0 <= row[0] < 2**31 or row[0] % 1:
        raise ValueError(f"line {number} must hold a whole class number and then at least four finite coordinates")
    return row


def _images_in_folders(listing: Listing, details: _Details) -> Iterator[tuple[str, str, bool]]:
    """Each image, its label file, and whether that exists. An image without one has no objects."""
    image_folders = listing.source.image_folders[: len(details.label_folders)]
    groups = [(folder,) for folder in details.label_folders]
    if len(image_folders) < len(groups):  # `data.train_images` has replaced several folders by one
        groups = [details.label_folders]  # type: ignore[list-item]
    for images, label_folders in zip(image_folders, groups, strict=False):
        texts = FilesByStem(f for folder in label_folders for f in files_under(listing, folder, _TEXT, details.deep))
        used = set()
        for stem, path in files_under(listing, images, deep=details.deep):
            label_file = texts.get(stem) or texts.get(stem + os.path.splitext(path)[1])
            used.add(label_file)
            yield path, label_file or f"{label_folders[0] / stem}.txt", label_file is not None
        for stem, file in texts.items():
            if file not in used and _is_label_file(Path(file)):
                listing.skip_image(stem, f"{file}: has no image of that name in {images}.")


def _listed_images(listing: Listing, details: _Details) -> Iterator[tuple[str, str, bool]]:
    for file in details.lists:
        listing.watch(file)
        names = [line.strip() for line in read_text(file).splitlines() if _has_data(line)]
        for name, path in zip(names, find_images(listing, names, file.parent), strict=True):
            if isinstance(path, str):
                label_file = f"{_label_folder(Path(path).parent) / Path(path).stem}.txt"
                yield path, label_file, os.path.isfile(label_file)
            else:
                listing.skip_image(name, path)


def _holds_labels(folder: Path, names: list[str], line: re.Pattern[bytes] = _LINE) -> bool:
    """Empty files are images without objects, and there may be many, so they do not count among those tried."""
    files = (folder / name for name in with_suffix(names, _TEXT))
    filled = (file for file in files if file.is_file() and file.stat().st_size)
    return any(_is_label_file(file, line) for _, file in zip(range(8), filled, strict=False))


def _is_label_file(file: Path, line: re.Pattern[bytes] = _LINE) -> bool:
    return file.name not in FILE_NAMES and file.is_file() and bool(line.search(glimpse(file, 512)))


def _configs(tree: dict[Path, list[str]], root: Path) -> list[Path]:
    """The YAML files that list classes and a split. The usual names come first, and win where two name one folder."""
    near = [folder for folder in tree if len(folder.parts) - len(root.parts) <= 2]
    files = [folder / name for folder in near for name in spread(with_suffix(tree[folder], (".yaml", ".yml")), 20)]
    keys = (rb"""(?m)(^|[{,])\s*["']?(names|nc)["']?\s*:""", rb"""(?m)(^|[{,])\s*["']?(train|val\w*)["']?\s*:""")
    files = [file for file in files if file.is_file() and all(re.search(key, glimpse(file)) for key in keys)]
    return sorted(files, key=lambda file: (file.stem not in ("data", "dataset"), file))


def _configured(file: Path, root: Path) -> Iterator[Source]:
    config, seen = read_yaml_as_text(file), []
    start = "".join(_texts(config.get("path"))[:1])
    for key in _SPLIT_KEYS:
        entries = _texts(config.get(key))
        places = [_locate(entry, start, file.parent) for entry in entries]
        found = list(dict.fromkeys(place for place in places if place))
        if not found or found in seen:  # tools name splits that they did not export, or the same one twice
            continue
        seen.append(found)
        if None in places:
            raise InputError(f"{file}: `{key}` names {entries[places.index(None)]}, which is not there. Mend the path.")
        lists = tuple(place for place in found if place.is_file())
        images = tuple(_image_folder(place) for place in found if place.is_dir())
        labels = tuple(map(_label_folder, images))
        outside = [place for place in found if not place.is_relative_to(root)]
        note = f"`{key}` in {file} means {outside[0]}, which is outside `data.root`" if outside else ""
        details = _Details(file, (file.parent,), labels, lists, note=note)
        yield Source(key, (*labels, *lists)[0], (*images, *(root for _ in lists[:1])), tuple(details))


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text.strip() for text in values if isinstance(text, str) and text.strip() not in ("", "null", "~")]


def _locate(entry: str, start: str, home: Path) -> Path | None:
    """What an entry of the YAML file in `home` means, where `start` is its `path`.

    Both were often written on another machine, and Roboflow writes `../train/images` for `train/images`. So what lies
    in `home` is tried before `path`, and last of all the entry's ever shorter tails.
    """
    path, base = (PurePosixPath(text.replace("\\", "/")) for text in (entry, start))
    candidates = [] if base.is_absolute() or ".." in base.parts + path.parts else [home / base / path]
    if not path.is_absolute():
        candidates.append(home.joinpath(*(part for part in path.parts if part != "..")))
    candidates.append(home / base / path)
    parts = [part for part in (base / path).parts if part not in ("/", "..")]
    named = [i for i, part in enumerate(parts) if role_of(part)]  # a tail without the split's name is another split's
    candidates += [home.joinpath(*parts[i:]) for i in range(named[-1] + 1 if named else len(parts))]
    return next((Path(os.path.normpath(place)) for place in candidates if os.path.exists(place)), None)


def _image_folder(folder: Path) -> Path:
    return next((child for name in ("images", "Images") if (child := folder / name).is_dir()), folder)


def _label_folder(images: Path) -> Path:
    """The mirror of a folder of images, with `labels` for the last `images` in its path, or else the folder itself."""
    return _mirror(images, IMAGE_FOLDERS, ("labels", "Labels"))


def _mirror(folder: Path, old: tuple[str, ...], new: tuple[str, ...]) -> Path:
    parts = folder.parts
    last = [i for i, part in enumerate(parts) if part.lower() in old][-1:]
    mirrors = [Path(*parts[:i], name, *parts[i + 1 :]) for i in last for name in new]
    return next((mirror for mirror in mirrors if mirror.is_dir()), folder)


def _unconfigured(label_folders: list[Path], config: Path | None, root: Path) -> list[Source]:
    """The splits of those folders of labels that no YAML file names."""
    by_split = defaultdict(list)
    for labels in label_folders:
        images = _mirror(labels, ("labels",), (*IMAGE_FOLDERS, "Images", "JPEGImages"))
        if images == labels and labels.name.lower() == "labels" and labels != root and not _has_images(labels):
            images = labels.parent
        if _has_images(images):
            by_split[split_name(labels, root)].append((images, labels))
    sources = []
    for name, pairs in by_split.items():
        image_folders, folders = zip(*pairs, strict=True)
        top = common_folder(folders)
        homes = tuple(home for home in (folders[0], *folders[0].parents) if home.is_relative_to(root))
        details = _Details(config, homes, folders, deep=False)
        sources.append(Source(name, top, image_folders, tuple(details)))
    return sources


def _has_images(folder: Path) -> bool:
    return any(with_suffix(names) for _, names in walk(folder, depth=0))
