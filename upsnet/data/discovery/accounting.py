"""Accounting for every file: which ones the splits use, why the others are not used, and whether that could matter."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from upsnet.data.discovery.class_names import is_class_list
from upsnet.data.discovery.pairing import looks_like_labels
from upsnet.data.discovery.tree import PICTURE_WORDS, Tree, folder_of, names_labels, words
from upsnet.data.discovery.yolo_columns import is_label_file
from upsnet.data.filenames import role_of, split_name, suffix_of, walk
from upsnet.data.formats.coco import PANOPTIC
from upsnet.data.formats.table import all_formats
from upsnet.data.label_images import LABEL_SUFFIXES
from upsnet.data.records import Files, Source, read_each, spread
from upsnet.data.split_lists import LIST_SUFFIXES
from upsnet.io.fields import glimpse
from upsnet.io.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES, read_image

_EXPORT = "Export the labels from that tool as COCO, with masks."
# A file's suffixes, a pattern in its text, what it then is, and the remedy.
_KNOWN = (
    ((".json", ".xml", ".txt", ".yaml"), rb"^version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`."),
    ((".xml",), rb"<annotations>", "in CVAT's XML format, which is not read", _EXPORT),
    ((".xml",), rb"<bndbox>", "a Pascal VOC file of boxes", "Give each the name of its image."),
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
_ARRAYS = (".npy", ".npz", ".mat", ".h5", ".nii", ".roi")
_NOTES = re.compile(r"readme|licen[cs]e|thumbs\.db|desktop\.ini", re.I)
IN_NO_LIST = "no split list names them"
NO_IMAGE, _NO_LABELS = "no image has that name", "no labels were found for them"


def files_of(tree: Tree, source: Source) -> tuple[set[str], set[str]]:
    """Return the images and the other files in the tree that a split uses.

    Where one file holds all the labels it is not parsed here, so all the images in the folder that it goes with count.
    """
    lists = (source.only, *source.without, source.class_list and source.root / source.class_list)
    images, others = set[str](), {tree.prefix(file)[:-1] for file in lists if file}
    for files in source.files if source.root == tree.root else ():
        labels = tree.pairs(source, files)
        shows_nothing = source.format in ("yolo", "cityscapes") and not source.labelled_only
        images.update(image for image, paths in labels.labels.items() if paths or shows_nothing)
        others.update(*labels.labels.values())
        if source.format == "labelme":  # a file may name an image elsewhere, or embed it
            others.update(path for path in labels.strays if not re.search(r"(^|/)(split\w*|train|val\w*)\.json$", path))
        others.update(*tree.pairs(source, Files(files.images, files.objects)).labels.values() if files.objects else ())
    if source.files and (images or source.format != "labelme"):
        return images, others
    others.update(
        [tree.prefix(source.labels)[:-1]]
        if source.labels.is_file()
        else ()
        if source.files
        else tree.under(source.labels)
    )
    if source.layout == PANOPTIC or source.format == "mapillary":
        file = source.labels
        folders = [file.with_suffix(""), file.parent.parent / file.stem] if source.layout == PANOPTIC else [file.parent]
        others.update(path for folder in folders for path in tree.under(folder))
    for folder in source.image_folders:
        if images := {path for path in tree.under(folder) if suffix_of(path) in IMAGE_SUFFIXES} - others:
            break
    return images, others


def unused_files(tree: Tree, sources: Sequence[Source]) -> dict[str, str]:
    """Return each image, label and list that no split uses, with the reason."""
    used = set[str]().union(*(files for source in sources for files in files_of(tree, source)))
    strays = {path for s in sources if s.root == tree.root for files in s.files for path in tree.pairs(s, files).strays}
    lists = {source.class_list for source in sources}
    reasons, unused = dict[tuple[str, str], str](), dict(tree.left_out)
    for path in tree.paths:
        if path in used or os.path.basename(path) in lists or tree.passed_over.get(path) == "":
            continue
        suffix = suffix_of(path)
        if path in tree.passed_over:
            unused[path] = tree.passed_over[path]
        elif path in strays and (suffix != ".txt" or is_label_file(os.path.join(tree.root, path))):
            unused[path] = NO_IMAGE
        elif suffix in LABEL_SUFFIXES:
            unused[path] = _NO_LABELS if not names_labels(words(folder_of(path))) else "they go with no image"
        elif is_class_list(os.path.basename(path)):
            unused[path] = "no split takes its classes from this list"
        elif suffix in UNREAD_SUFFIXES:
            unused[path] = "this kind of image is not read"
        elif suffix in (*LIST_SUFFIXES, *_ARRAYS, ".xml", ".geojson") and not _NOTES.search(path):
            if (key := (path.partition("/")[0] if "/" in path else path, suffix)) not in reasons:
                reasons[key] = (_unread_kind(tree.root / path) or ("not among the labels that are read", ""))[0]
            unused[path] = reasons[key]
    return unused


def is_worrying(path: str, reason: str) -> bool:
    """Tell whether an unused file deserves a warning at every start."""
    return reason in (NO_IMAGE, IN_NO_LIST) or (reason == _NO_LABELS and role_of(split_name(folder_of(path))) == "val")


def summarised(unused: dict[str, str]) -> list[str]:
    """Return a line for each reason and folder. Many folders share one."""
    for depth in (3, 2, 1, 0):
        groups = defaultdict(list)
        for path, reason in unused.items():
            groups["".join(f"{part}/" for part in path.split("/")[:-1][:depth]), reason].append(path)
        if len(groups) <= 5:
            break
    return [
        f"{paths[0]}: {reason}" if len(paths) == 1 else f"{len(paths):,} files like {paths[0]}: {reason}"
        for (_, reason), paths in groups.items()
    ]


def omitted_images(folders: Iterable[Path], named: set[str]) -> list[str]:
    """Return the lines of `summarised` for the images in these folders that files of labels could name, but do not."""
    omitted = (
        os.path.join(folder, name)
        for top in folders
        for folder, names in walk(top)
        if not names_labels(own := words(folder.removeprefix(str(top)))) and PICTURE_WORDS.isdisjoint(own)
        if not role_of(split_name(folder.removeprefix(str(top))))
        for name in names
        if suffix_of(name) in IMAGE_SUFFIXES
    )
    return summarised({path: "no labels name them" for path in omitted if path not in named})


def with_missed_splits(tree: Tree, sources: list[Source], is_one_format: bool) -> list[Source]:
    """Add a split that asks, for a folder of training or validation images in which no labels were found.

    With `is_one_format` the user has chosen a format, so its labels that are not split are the ones meant.
    """
    roles, missed = {role_of(source.name) for source in sources if not source.kind}, defaultdict[str, list[str]](list)
    for folder, names in tree.folders.items():
        if role_of(name := split_name(folder)) in {"train", "val"} - roles:
            missed[name] += [folder + each for each in names]
    asked = []
    for name, paths in missed.items():
        role, images = role_of(name), [path for path in paths if suffix_of(path) in IMAGE_SUFFIXES]
        is_read = None in roles and (
            is_one_format or (role == "train" and tree.taken.issuperset(images))
        )  # by the labels of no split
        are_labels = all(names_labels(words(p)) and looks_like_labels(str(tree.root / p)) for p in spread(images, 8))
        if not are_labels and not is_read and (role == "train" or _may_have_labels(tree, sources, images)):
            way_on = (
                "`data.train_split` chooses another split"
                if role == "train"
                else "`data.val_split=holdout` does without it"
            )
            question = (
                f"Found no labels of its own for the split `{name}`. {what_was_seen(tree, paths)} Add them, or "
                "name them with "
                f"`data.{role}_labels`; {way_on}."
            )
            home = tree.root / folder_of(images[0])
            asked.append(Source(name, home, (home,), format="coco", root=tree.root, question=question))
    return sources + asked


def _may_have_labels(tree: Tree, sources: list[Source], images: list[str]) -> bool:
    """Tell whether any file could be a label of these validation images. A challenge withholds them all."""
    if any(names_labels(words(path)) for path in images):
        return True
    stems, unused = {Path(path).stem for path in images}, unused_files(tree, sources)
    others = (p for p in tree.paths if p not in tree.taken and unused.get(p) != _NO_LABELS and not _NOTES.search(p))
    return any(
        unused.get(path) == NO_IMAGE or Path(path).stem in stems or "val" in map(role_of, path.split("/"))
        for path in others
    ) or any(looks_like_labels(str(tree.root / path)) for path in (*images[:4], *spread(images, 8)))


def with_doubts(tree: Tree, source: Source, unused: dict[str, str]) -> Source:
    """Have a split ask where many of its labels, or labels that look like its own, are left over beside its images."""
    if source.question or source.kind or source.format not in ("label-images", "yolo") or source.root != tree.root:
        return source
    role = role_of(source.name)
    own = [
        path
        for path in unused
        if role_of(split_name(folder_of(path))) == role and PICTURE_WORDS.isdisjoint(words(folder_of(path)))
    ]
    labels = [
        p
        for p in own
        if unused[p] == NO_IMAGE or (suffix_of(p) in (*LABEL_SUFFIXES, *_ARRAYS) and names_labels(words(folder_of(p))))
    ]
    bare = [image for files in source.files for image, paths in tree.pairs(source, files).labels.items() if not paths]
    images = [path for path in own if unused[path] == _NO_LABELS] + (bare if source.format == "yolo" else [])
    if shifted := _shifted(tree, source):
        return replace(source, question=f"{shifted} They may be counted from different starts. Renumber one kind.")
    if twins := _held_twice(tree, source):
        seen = f"Most images are here twice, as {twins[0]} and {twins[1]} are."
        return replace(source, question=f"{seen} Point `data.root` at one copy, or narrow the patterns.")
    paired = sum(1 for _ in tree.labelled(source))
    if min(len(labels), len(images)) > max(1, paired / 20):
        seen = (
            f"{len(labels)} label files such as {labels[0]} fit no image, and {len(images)} images such as "
            f"{images[0]} have none."
        )
        return replace(source, question=f"{seen} Rename them, or add their patterns to the description.")
    masks = [path for path in labels if unused[path] != NO_IMAGE and suffix_of(path) in LABEL_SUFFIXES]
    if len(masks) > max(1, paired / 20) and source.format == "label-images":
        seen = f"{len(masks)} files such as {masks[0]} may be more labels, but fit no image."
        return replace(
            source, question=f"{seen} Add their pattern, or name the folder to read with `data.train_labels`."
        )
    if len(strays := [path for path in labels if unused[path] == NO_IMAGE]) > max(paired, 2):
        return replace(source, question=f"Most label files, such as {strays[0]}, have no image. Add the images.")
    return source


def _held_twice(tree: Tree, source: Source) -> list[str]:
    """Return two of a split's images if most have a namesake with the same pixels, as in `png/` and `tiff/`."""
    by_stem = defaultdict(list)
    for image in {image for f in source.files for image, labels in tree.pairs(source, f).labels.items() if labels}:
        by_stem[os.path.basename(image).rpartition(".")[0]].append(image)
    twins = sorted(sorted(paths) for paths in by_stem.values() if len(paths) > 1)

    def are_alike(paths: list[str]) -> bool:
        first, second = (read_image(tree.root / path).astype(np.float32) for path in paths[:2])
        return bool(first.shape == second.shape and np.abs(first - second).mean() < 0.05 * first.std(axis=(0, 1)).max())

    is_twice = 2 * len(twins) > len(by_stem) and all(found is True for found in read_each(are_alike, spread(twins, 3)))
    return twins[0] if is_twice else []


def _shifted(tree: Tree, source: Source) -> str:
    """Say so if the first numbered image has no labels and the last label has no image, or the reverse."""
    for pairs in (tree.pairs(source, files) for files in source.files):
        bare = [image for image, labels in pairs.labels.items() if not labels]
        if bare and len(bare) == len(pairs.strays):
            fields = {
                path: re.findall(r"\d+", match.groupdict().get("name", "")) for path, match in pairs.matches.items()
            }
            numbers = {path: int(found[-1]) for path, found in fields.items() if found}
            shared = [numbers[image] for image, labels in pairs.labels.items() if labels and image in numbers]
            ends = {frozenset(numbers.get(path) for path in paths) for paths in (bare, pairs.strays)}
            if shared and ends == {frozenset([min(shared) - 1]), frozenset([max(shared) + 1])}:
                return f"{bare[0]} has no labels and {pairs.strays[0]} has no image, at the two ends of their numbers."
    return ""


def why_nothing_was_found(tree: Tree, chosen_format: str | None, predictions: Sequence[Path]) -> str:
    """Return the sentences that follow "found no labels"."""
    if chosen_format:
        return f"`data.format` is `{chosen_format}`; leave it out to have the format recognised."
    lists = [file for depth in range(3) for file in sorted(tree.root.glob("*/" * depth + "panoptic.json"))]
    settings = [f"`data.root={folder}`" for folder in predictions]
    settings += [f"`data.train_labels={file}`" for file in lists if b"Predictions of upsnet" in glimpse(file)]
    if settings:
        return f"It holds predictions, which are labels only when named: choose {' or '.join(settings[:6])}."
    return (
        f"{what_was_seen(tree, tree.paths)} The formats that are read are "
        f"{', '.join(row.name for row in all_formats())}. "
        "For another layout of these, write its patterns into the file that "
        "`upsnet check-data ROOT --describe FILE.yaml` gives."
    )


def what_was_seen(tree: Tree, paths: Sequence[str]) -> str:
    """Describe files among which no labels were found: their folders, two names that do not pair, an unread format."""
    counts = Counter(
        (folder_of(path) or "./", suffix_of(path) if "." in os.path.basename(path) else "other") for path in paths
    )
    folders = ", ".join(f"{folder} ({count} {suffix})" for (folder, suffix), count in counts.most_common(6))
    sentences = [f"It has {folders}{', and more' * (len(counts) > 6)}." if paths else "It is empty."]
    images = [path for path in paths if suffix_of(path) in IMAGE_SUFFIXES]
    image = next((path for path in images if not names_labels(words(path))), None)
    others = (
        p
        for p in paths
        if suffix_of(p) in (*LABEL_SUFFIXES, ".txt", ".json") and image and folder_of(p) != folder_of(image)
    )
    if label := max(islice(others, 10_000), key=lambda path: names_labels(words(folder_of(path))), default=None):
        sentences.append(f"{image} and {label} do not pair as an image and its labels.")
    for path in _few_of_each_suffix(paths):
        if kind := _unread_kind(tree.root / path):
            return " ".join([*sentences, f"{tree.root / path} is {kind[0]}. {kind[1]}"])
    return " ".join(sentences)


def _few_of_each_suffix(paths: Iterable[str]) -> list[str]:
    counts, order = Counter[str](), [suffix for suffixes, *_ in _KNOWN for suffix in suffixes]
    chosen = []
    for path in paths:
        counts[suffix := suffix_of(path)] += 1
        chosen += [path] * (suffix in order and counts[suffix] <= _TRIED)
    return sorted(chosen, key=lambda path: order.index(suffix_of(path)))


def _unread_kind(file: Path) -> tuple[str, str] | None:
    """Return what a file in a known but unread format is, and the remedy."""
    for suffixes, pattern, what, remedy in _KNOWN:
        if file.suffix.lower() in suffixes and (not pattern or (file.is_file() and re.search(pattern, glimpse(file)))):
            return what, remedy
    return None
