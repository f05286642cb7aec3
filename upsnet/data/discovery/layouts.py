"""Recognising the layouts of the labelling tools and of the benchmarks: where their labels and images lie."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from upsnet.data.description import with_files
from upsnet.data.discovery.tree import Tree, common_folder, folder_of, says_predicted
from upsnet.data.filenames import name_below, role_of, split_name
from upsnet.data.formats.cityscapes import LABEL_SUFFIX
from upsnet.data.formats.class_lists import read_class_list
from upsnet.data.formats.coco import IMAGES, INSTANCES, LAYOUTS, PANOPTIC, home_of
from upsnet.data.records import UNSPLIT, Files, Source, spread
from upsnet.errors import InputError
from upsnet.io.fields import glimpse

# Words in a label file's name that do not tell its split.
_FILLER = re.compile(
    r"(?<![a-z])(panoptic|instances?|image_info|annotations?|coco|labels|result|dataset|cityscapes|trainid)(?![a-z])",
    re.I,
)
_OTHER_TASKS = ("captions", "person_keypoints", "stuff_", ".")
_IMAGE_FOLDERS = ("images", "leftImg8bit", "imgsFine/leftImg8bit", "data", "JPEGImages")
_LABELME_FIELDS = rb'"imagePath"\s*:|"shapes"\s*:\s*\[\s*\{\s*"(label|points)"'
_LABEL_STUDIO_FIELDS = (
    rb'"(from_name|original_width|polygonlabels|brushlabels|was_cancelled|total_annotations|lead_time|file_upload)"\s*:'
)
# labelme once kept arrays in the folders with the plain names, and its PNGs in those that come first here.
_VOC_CLASS_FOLDERS = ("SegmentationClassPNG", "SegmentationClass", "SegmentationClassAug")
_VOC_OBJECT_FOLDERS = ("SegmentationObjectPNG", "SegmentationObject")


def find_coco(tree: Tree) -> list[Source]:
    files = set()
    for folder, names in _json_files(tree, depth=3).items():
        names = [name for name in names if not name.startswith(_OTHER_TASKS)]
        if len(names) > 100:  # a file for each image, as labelme writes them
            names = [name for name in names if _FILLER.search(name) or role_of(name)][:100]
        files |= set(filter(is_coco, (tree.root / folder / name for name in names)))
    # Cityscapes' converter writes the same labels under two numberings.
    files -= {file.with_stem(f"{file.stem}_trainId") for file in files}
    sources = [coco_source(file, tree.root) for file in files]
    return sorted(sources, key=lambda source: (LAYOUTS.index(source.layout), source.labels))


def coco_source(file: Path, root: Path) -> Source:
    """Return the split that a COCO file under `root` holds."""
    text, layout = glimpse(file), INSTANCES
    if "panoptic" in file.name.lower() or b'"segments_info"' in text:
        layout = PANOPTIC
    elif file.name.startswith("image_info"):
        layout = IMAGES
    home = home_of(file)
    name = _FILLER.sub("", file.stem).strip("_-. ")
    inner = name_below(str(home), root) if root in home.parents else ""
    if not role_of(name) and role_of(split_name(inner)):
        name = split_name(inner)
    name = name or os.path.basename(inner) or UNSPLIT
    parents = [home, *(home / folder for folder in _IMAGE_FOLDERS)]
    folders = [folder for parent in parents for folder in _split_folders(parent, name)] + [*parents[1:], home, root]
    image_folders = tuple(dict.fromkeys(folder for folder in folders if folder.is_dir()))
    return Source(name, file, image_folders, (), layout, "coco", predicted=says_predicted(file), root=root)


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


def has_only_boxes(file: Path) -> bool:
    """Tell whether a COCO or Label Studio file has boxes and no masks. It is read whole only if its ends suggest so."""
    masks = rb'"segmentation"\s*:\s*(\{\s*"|[\[\s]+[-\d"])|"(segments_info|rle|points|radiusX|imageDataURL)"'
    texts = (glimpse(file, size) for size in (1 << 16, file.stat().st_size)) if file.is_file() else [b""]
    return all(re.search(rb'"(bbox|rectanglelabels)"', text) and not re.search(masks, text) for text in texts)


def _split_folders(parent: Path, name: str) -> list[Path]:
    """Return where a split's images may be. Those of COCO's `test-dev2017` are in `test2017`."""
    aliases = {"train": ("train", "training"), "val": ("val", "valid", "validation")}.get(role_of(name) or "", ())
    return [parent / alias for alias in (name, name.lower(), name.replace("-dev", ""), *aliases)]


def _json_files(tree: Tree, depth: int) -> dict[str, list[str]]:
    """Return the names of the JSON files that may be labels, in each folder down to `depth`."""
    by_folder = defaultdict(list)
    for path in tree.free_labels((".json",)):
        if path.count("/") <= depth:
            by_folder[folder_of(path)].append(os.path.basename(path))
    return by_folder


def _image_folders_near(folder: Path, split: str, root: Path) -> tuple[Path, ...]:
    """Return where the images of the labels in `folder` may be, the likeliest first."""
    homes = [home for home in (folder, *folder.parents[:2]) if home.is_relative_to(root)]
    named = [home / name for home in homes for name in ("images", "Images", "imgs", "img", "JPEGImages")]
    candidates = [*(parent / split for parent in named), *named, *(home / split for home in homes), *homes, root]
    return tuple(dict.fromkeys(candidate for candidate in candidates if candidate.is_dir()))


def find_labelme(tree: Tree) -> list[Source]:
    def is_labelme(file: Path) -> bool:
        """By its fields alone, so that reading can name the fault in a file that is not valid JSON."""
        return (
            file.is_file()
            and not (text := glimpse(file, 4096)).startswith(b"[")
            and bool(re.search(_LABELME_FIELDS, text))
        )

    by_split = defaultdict(list)
    for folder, names in _json_files(tree, depth=8).items():
        if any(is_labelme(tree.root / folder / name) for name in spread(names, 8)):
            by_split[split_name(folder)].append(folder)
    sources = []
    for name, folders in by_split.items():
        folders.sort(key=lambda folder: folder.split("/"))
        if len(folders) > 8 and len(by_split) == 1:
            folders = [common_folder(folders) + "{folder}/"]
        source = _paired(tree, name, *(Files(f"{folder}{{name}}.*", f"{folder}{{name}}.json") for folder in folders))
        sources.append(replace(source, image_folders=_image_folders_near(source.labels, name, tree.root)))
    return sources


def find_label_studio(tree: Tree) -> list[Source]:
    sources = []
    for folder, names in _json_files(tree, depth=2).items():
        for file in (tree.root / folder / name for name in spread(names, 100)):
            if (
                file.is_file()
                and not (text := glimpse(file)).startswith(b"{")
                and re.search(_LABEL_STUDIO_FIELDS, text)
            ):
                name = role_of(file.stem) or split_name(folder)
                sources.append(Source(name, file, _image_folders_near(file.parent, name, tree.root)))
    return sources


def _paired(tree: Tree, name: str, *files: Files) -> Source:
    return with_files(Source(name, tree.root, root=tree.root), files)


def _below(tree: Tree, folder: Path, ending: str) -> str:
    """Return the pattern of the files at any depth under a folder."""
    prefix = tree.prefix(folder)
    has_subfolders = any(other.startswith(prefix) and other != prefix for other in tree.folders)
    return prefix + "{folder}/" * has_subfolders + "{name}" + ending


def find_voc(tree: Tree) -> list[Source]:
    def first(home: Path, names: tuple[str, ...]) -> Path | None:
        return next((home / name for name in names if (home / name).is_dir()), None)

    sources, pngs = [], tree.free_labels((".png",))
    for home in dict.fromkeys(folder.parent for folder in tree.called(*_VOC_CLASS_FOLDERS)):
        classes, objects = first(home, _VOC_CLASS_FOLDERS) or home, first(home, _VOC_OBJECT_FOLDERS)
        images, prefix = first(home, ("JPEGImages", "images", "Images")) or home / "JPEGImages", tree.prefix(classes)
        if not any(path.startswith(prefix) for path in pngs):
            continue
        files = Files(
            _below(tree, images, ".*"),
            _below(tree, classes, ".png"),
            "",
            _below(tree, objects, ".png") if objects else "",
        )
        if len({"{folder}" in text for text in files if text}) > 1:
            files = Files(*(text.replace("{folder}/", "").replace("{name}", "{folder}/{name}") for text in files))
        whole, folder = _paired(tree, split_name(tree.prefix(home)), files), home / "ImageSets" / "Segmentation"
        lists = [folder / name for name in tree.folders.get(tree.prefix(folder), ()) if name.endswith(".txt")]
        for file in lists:
            is_whole = len(lists) == 1 and not role_of(file.stem)
            sources.append(replace(whole, name=whole.name if is_whole else file.stem, only=file))
        sources += [whole] * (not lists)
    return sources


def find_cityscapes(tree: Tree) -> list[Source]:
    """The two archives may be unpacked into one folder, or each into its own."""
    labelled = [path for path in tree.free_labels((".png",)) if path.endswith(LABEL_SUFFIX)]
    images, labels = (next(iter(tree.called(name)), tree.root / name) for name in ("leftImg8bit", "gtFine"))
    if not images.is_dir():
        if not labelled or tree.is_restricted or find_coco(tree):
            return []
        raise InputError(f"{tree.root}: has Cityscapes' labels but not its images. Unpack leftImg8bit beside gtFine.")
    lists = [file for name in ("label_colors.txt", "dataset_meta.json") if (file := labels.parent / name).is_file()]
    classes = tuple(read_class_list(lists[0], tree.encoding)) if lists else ()
    if lists and not (classes and (lists[0].suffix == ".json" or all(entry.color for entry in classes))):
        form = "a `label_map`" if lists[0].suffix == ".json" else "lines that read `R G B name`"
        raise InputError(f"{lists[0]}: should have {form}, so the classes are unknown. Export again, or remove it.")
    sources = []
    for folder in sorted(filter(Path.is_dir, images.iterdir())):
        prefix = tree.prefix(labels / folder.name)
        if role_of(folder.name) == "test" or any(path.startswith(prefix) for path in labelled):
            ending = "_leftImg8bit" * any("_leftImg8bit." in path for path in tree.under(folder))
            files = Files(
                f"{tree.prefix(folder)}{{folder}}/{{name}}{ending}.*", f"{prefix}{{folder}}/{{name}}{LABEL_SUFFIX}"
            )
            sources.append(replace(_paired(tree, folder.name, files), classes=tuple(sorted(classes))))
            tree.passed_over |= dict.fromkeys(
                tree.under(labels / folder.name), "only the instanceIds images are needed"
            )
    return sources


def find_mapillary(tree: Tree) -> list[Source]:
    """The newest version has the split's own name, and an older one is called like `training-v1.2`."""
    sources = []
    for split in (folder.parent for folder in tree.called("images") if len(folder.parts) - len(tree.root.parts) <= 3):
        name = UNSPLIT if split == tree.root else split.name
        found = list(_mapillary_versions(tree, split, name))
        sources += [replace(source, name=f"{name}-{version}", kind=version) for version, source in found[1:]]
        for version, source in found[:1]:
            notes = [
                f"the labels of {version} are meant (the split `{name}-{older}` has the older ones)"
                for older, _ in found[1:2]
            ]
            sources.append(replace(source, notes=tuple(notes)))
    return sources


def _mapillary_versions(tree: Tree, split: Path, name: str) -> Iterator[tuple[str, Source]]:
    versions = sorted(
        (folder for folder in split.glob("v*.*") if re.fullmatch(r"v\d+\.\d+", folder.name)), reverse=True
    )
    for home in versions or [split]:
        config_name = "config.json" if home == split else f"config_{home.name}.json"
        config = next((file for file in (split.parent / config_name, split / config_name) if file.is_file()), None)
        files = sorted(home.glob("panoptic/panoptic_20[0-9][0-9].json"))
        if files and any(files[-1].parent.glob("*.png")):
            source = Source(name, files[-1], (split / "images",), root=tree.root)
        elif config and (home != split or b'"readable"' in config.read_bytes()) and (home / "instances").is_dir():
            images, labels = (
                tree.prefix(folder) + "{folder}/{name}" for folder in (split / "images", home / "instances")
            )
            source = _paired(tree, name, Files(f"{images}.*", f"{labels}.png"))
        else:
            continue
        yield home.name, replace(source, class_list=os.path.relpath(config, tree.root) if config else "")
