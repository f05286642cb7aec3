"""Finding label images, and the image that each belongs to, by the names of their files and folders."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from upsnet.data.filenames import walk
from upsnet.data.formats.coco_layouts import source_of
from upsnet.data.formats.folders import DEPTH, folded, with_suffix, words
from upsnet.data.label_values import is_flat, is_soft_mask, read_values
from upsnet.data.records import spread
from upsnet.io.images import IMAGE_SUFFIXES, UnreadableImage

LABEL_SUFFIXES = IMAGE_SUFFIXES | {".gif"}
OBJECT_WORDS = frozenset({"instance", "instances", "inst", "object", "objects"})
CLASS_WORDS = frozenset({"semantic", "semantics", "class", "classes", "trimap", "trimaps"})
EACH_OBJECT = "*"  # the marker of a folder that holds one image's masks, whatever their names

_LABEL_WORDS = {
    *("mask", "masks", "label", "labels", "lbl", "seg", "segs", "segmentation", "segmentations", "gt", "truth"),
    *("groundtruth", "annotation", "annotations", "annot", "ann", "anno", "manual", "target", "targets"),
    *("instance", "instances", "inst", "semantic", "trimap", "trimaps"),
}
_IMAGE_WORDS = {
    *("image", "images", "img", "imgs", "im", "photo", "photos", "raw", "rgb", "sat", "input", "inputs", "original"),
    *("frame", "frames"),
}
# For pictures of labels, and for what a model made: Cellpose calls its predictions `cp_masks`.
_PICTURE_WORDS = {"vis", "viz", "overlay", "overlays", "preview", "pred", "predictions", "cp", "color", "colour"}
_SPLIT_WORDS = ("train", "val", "test")
_MAX_SIBLINGS = 12  # among more folders than this, only those with like names are compared


class Pairing(NamedTuple):
    """A folder of images, and one kind of label file for them."""

    images: Path
    labels: Path
    marker: str  # the words by which a label file's name differs from its image's
    per_image: bool = False  # `labels` has a subfolder for each image


class Matches(NamedTuple):
    by_marker: dict[str, dict[str, list[str]]]  # each image's label files
    strays: list[str]  # label files without an image


def find_pairings(root: Path) -> dict[Path, list[Pairing]]:
    """For each folder of images that has label images, its pairings, the best first."""
    tree = {Path(folder): with_suffix(names, LABEL_SUFFIXES) for folder, names in walk(root, depth=DEPTH)}
    tree = {folder: names for folder, names in tree.items() if names and not _is_predicted(folder)}
    counts: dict[Pairing, int] = dict(_folders_per_image(tree))
    flat = cache(lambda folder: _holds_flat_images(folder, tree[folder]))
    for images, labels, is_named in _candidates(tree, root):
        matches = match(*divide(tree[images])) if images == labels else match(divide(tree[images])[0], tree[labels])
        found = {marker: len(files) for marker, files in matches.by_marker.items()}
        is_paired = 2 * sum(found.values()) >= min(len(tree[images]), len(tree[labels])) or images == labels
        if found and is_paired and (is_named or (flat(labels) and not flat(images))):
            counts |= {Pairing(images, labels, marker): count for marker, count in found.items()}
        elif not found and is_named and images != labels and len(divide(tree[images])[0]) == 1:
            counts[Pairing(images, labels, EACH_OBJECT)] = 1
    return _ranked(counts)


def divide(names: list[str]) -> tuple[list[str], list[str]]:
    """The images and the label images among one folder's files. The name of a label ends or begins with a word for it.

    Such a word marks no label where every name has it, as in photos of face masks.
    """
    labels = [name for name in names if _has_label_word(os.path.splitext(name)[0])]
    if len(labels) == len(names):
        return names, []
    return sorted(set(names) - set(labels)), labels


def match(images: Iterable[str], labels: Iterable[str]) -> Matches:
    """Give each label file to the image whose name it shares, but for words such as `img` and `mask` or a last one."""
    exact: dict[str, str] = {}
    by_key: dict[tuple[str, ...], str | None] = {}
    for name in images:
        stem = os.path.splitext(name)[0]
        exact |= {stem: exact.get(stem, name), name: name}
        key = _key(words(stem))
        by_key[key] = None if key in by_key else name  # two images are called alike
    matches = Matches(defaultdict(lambda: defaultdict(list)), [])
    for name in labels:
        stem = os.path.splitext(name)[0]
        image, marker = (exact[stem], "") if stem in exact else _match_loosely(stem, exact, by_key)
        (matches.by_marker[marker][image] if image else matches.strays).append(name)
    return matches


def marker_of(name: str) -> str:
    """The words for a label in a file's name."""
    return " ".join(word for word in words(os.path.splitext(name)[0]) if word in _LABEL_WORDS)


def own_words(pairing: Pairing) -> list[str]:
    """The words that tell a pairing's labels from its images."""
    shared = set(words(str(pairing.images)))
    return [*(word for word in words(str(pairing.labels)) if word not in shared), *words(pairing.marker)]


def _is_predicted(folder: Path) -> bool:
    """Whether `predict` or `eval` wrote this folder. Early releases kept no list of their files."""
    listed = folder.parent / "panoptic.json"
    return folder.name in ("panoptic", "overlays") and listed.is_file() and source_of(listed, folder.parent).predicted


def _match_loosely(
    stem: str, exact: dict[str, str], by_key: dict[tuple[str, ...], str | None]
) -> tuple[str | None, str]:
    parts = words(stem)
    marker = marker_of(f"{stem}.")
    head, _, last = stem.rpartition("_")
    if head in exact and folded(last) == marker:
        return exact[head], marker
    key = _key(parts)
    if key in by_key or len(key) < 2:
        return by_key.get(key), marker
    if key[-1].isdigit():  # `a_1` and `a_mask_1` may be objects of `a`, but `a_1_mask` is the label of `a_1`
        return (by_key.get(key[:-1]), marker or "#") if parts[-1] == key[-1] else (None, "")
    return by_key.get(key[:-1]), f"{key[-1]} {marker}".strip()


def _key(parts: list[str]) -> tuple[str, ...]:
    return tuple(word for word in parts if word not in _LABEL_WORDS and word not in _IMAGE_WORDS)


def _has_label_word(name: str) -> bool:
    parts = [word for word in words(name) if not word.isdigit()]
    return not _LABEL_WORDS.isdisjoint(parts[:1] + parts[-2:])


def _names_labels(name: str) -> bool:
    """Whether a folder's name says that it holds labels, as `train_masks` and CamVid's `trainannot` do."""
    parts = set(words(name))
    is_joined = folded(name).endswith(("annot", "masks", "labels"))
    return (is_joined or not _LABEL_WORDS.isdisjoint(parts)) and _IMAGE_WORDS.isdisjoint(words(name)[-1:])


def _candidates(tree: dict[Path, list[str]], root: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Folders that may hold images and their labels, and whether names say that the second holds labels.

    They are one folder, a folder and its child, or two whose paths differ in one name, as `images/a` and `masks/a` do.
    """
    groups = defaultdict(list)
    for folder in tree:
        parts = folder.relative_to(root).parts
        if divide(tree[folder])[1] and not (parts and _names_labels(parts[-1])):
            yield folder, folder, True
        if parts and folder.parent in tree and _names_labels(parts[-1]) and not _names_labels(folder.parent.name):
            yield folder.parent, folder, True
        for i, name in enumerate(parts):
            groups[parts[:i], parts[i + 1 :]].append((name, folder))
    for group in groups.values():
        alike = defaultdict(list)
        for name, folder in group:
            alike[_key(words(name)) if len(group) > _MAX_SIBLINGS else ()].append((name, folder))
        for members in alike.values():
            for (first, images), (second, labels) in permutations(members[:_MAX_SIBLINGS], 2):
                if not _names_labels(first) and _are_of_one_part(first, second):
                    yield images, labels, _names_labels(second)


def _are_of_one_part(first: str, second: str) -> bool:
    """Whether two folders' names allow them to be of one split or sequence, unlike `train` and `val_masks`."""
    splits = [{s for s in _SPLIT_WORDS for word in words(name) if word.startswith(s)} for name in (first, second)]
    numbers = [[word for word in words(name) if word.isdigit()] for name in (first, second)]
    return splits[0] == splits[1] and (numbers[0] == numbers[1] or not all(numbers))


def _folders_per_image(tree: dict[Path, list[str]]) -> Iterator[tuple[Pairing, int]]:
    """Such as `images/a.png` with `masks/a/1.png` and `masks/a/2.png`."""
    stems = defaultdict(set)
    for folder in tree:
        if _names_labels(folder.parent.name):
            stems[folder.parent].add(folder.name)
    siblings = defaultdict(list)
    for folder in tree:
        if not _names_labels(folder.name):
            siblings[folder.parent].append(folder)
    for labels, names in stems.items():
        for images in siblings[labels.parent][:_MAX_SIBLINGS]:
            if count := len(names & {os.path.splitext(name)[0] for name in tree[images]}):
                yield Pairing(images, labels, EACH_OBJECT, per_image=True), count


def _holds_flat_images(folder: Path, names: list[str]) -> bool:
    votes = []
    for name in spread(names, 3):
        try:
            votes.append(is_soft_mask(folder / name) or is_flat(read_values(folder / name)))
        except UnreadableImage:  # not a label image, or a damaged one, which reading will name
            votes.append(False)
    return 2 * sum(votes) > len(votes)


def _ranked(counts: dict[Pairing, int]) -> dict[Path, list[Pairing]]:
    """Give each folder of labels one folder of images, and order each folder of images' kinds of labels."""

    def image_rank(pairing: Pairing) -> tuple[bool, bool, bool, int, Path]:
        parts = set(words(str(pairing.images))) - set(words(str(pairing.labels)))
        is_picture = not _PICTURE_WORDS.isdisjoint(parts - {"color", "colour"})
        return (
            pairing.marker == EACH_OBJECT,
            is_picture,
            _IMAGE_WORDS.isdisjoint(parts),
            -counts[pairing],
            pairing.images,
        )

    def label_rank(pairing: Pairing) -> tuple[bool, bool, bool, int, Pairing]:
        parts = own_words(pairing)
        is_picture = not _PICTURE_WORDS.isdisjoint(parts)
        return is_picture, OBJECT_WORDS.isdisjoint(parts), _LABEL_WORDS.isdisjoint(parts), len(parts), pairing

    images_of: dict[Path, Path] = {}
    by_images = defaultdict(list)
    for pairing in sorted(counts, key=image_rank):
        if images_of.setdefault(pairing.labels, pairing.images) == pairing.images:
            by_images[pairing.images].append(pairing)
    ranked = {}
    for images, pairings in sorted(by_images.items()):
        most = max(counts[pairing] for pairing in pairings)
        ranked[images] = sorted((pairing for pairing in pairings if 2 * counts[pairing] > most), key=label_rank)
    return ranked
