"""Making splits of the links between images and label files, where an image may have several kinds of labels.

Masks that mark different pixels are one for each class. Pictures, predictions and fields of view are not labels. Where
more than one kind is left, the user is asked. Each kind that is not read becomes a split such as `train-semantic`.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from upsnet.data.description import with_files
from upsnet.data.discovery.pairing import Link, by_split, find_links, link_label_images, looks_like_labels, own_words
from upsnet.data.discovery.tree import LABEL_WORDS, OBJECT_WORDS, PICTURE_WORDS, TOKEN, Tree, folder_of, words
from upsnet.data.discovery.yolo_columns import is_label_file, link_text_files
from upsnet.data.filenames import FIELD, role_of
from upsnet.data.label_images import LABEL_SUFFIXES, is_soft_mask, read_mask, read_values
from upsnet.data.records import UNSPLIT, Source, read_each, spread
from upsnet.io.fields import glimpse
from upsnet.io.images import UnreadableImage

_LOOKED_AT = 6  # images, for each kind of label
_VOC_TAGS = rb"(?s)<annotation[\s>].*<(bndbox|size)>"

Kind = tuple[str, ...]  # the pieces of a pattern that tell these labels from their images
Kinds = dict[Kind, list[Link]]


class _Choice(NamedTuple):
    kept: dict[Kind, str]  # with the class of each, if it has one
    note: str = ""
    question: str = ""
    doubtful: tuple[Kind, ...] = ()  # the kinds that the question is about, besides the kept one


def find_label_images(tree: Tree) -> list[Source]:
    return _sources(tree, link_label_images(tree, tree.free_labels(LABEL_SUFFIXES)), "label-images", _choose_masks)


def find_text_files(tree: Tree) -> list[Source]:
    return _sources(tree, link_text_files(tree), "yolo", _choose_text_files)


def find_voc_boxes(tree: Tree) -> list[Source]:
    """Pair Pascal VOC's XML files with images. The lists in `ImageSets/Main` beside their folder give the splits."""

    def is_example(path: str) -> bool:
        return (tree.root / path).is_file() and bool(re.search(_VOC_TAGS, glimpse(tree.root / path, 4096)))

    def choose(_: Tree, kinds: Kinds) -> _Choice:
        return _one_of(*_narrow(kinds, [("are predictions", lambda kind: _has(kind, PICTURE_WORDS))]))

    links = find_links(tree.free_labels((".xml",)), tree.free_images(), is_example, lambda label, image: True)
    sources = []
    for whole in _sources(tree, links, "voc-boxes", choose):
        folder = whole.labels.parent / "ImageSets" / "Main"
        present = tree.folders.get(tree.prefix(folder), ()) if whole.name == UNSPLIT else ()
        lists = {name: f"{name}.txt" for name in ("train", "val", "test") if f"{name}.txt" in present}
        lists |= {"train": "trainval.txt"} if "trainval.txt" in present and lists.keys() <= {"test"} else {}
        sources += [replace(whole, name=name, only=folder / file) for name, file in lists.items()] or [whole]
        tree.passed_over |= {tree.prefix(folder) + name: "" for name in present if lists}
    return sources


def _sources(tree: Tree, links: list[Link], format_name: str, choose: Callable[[Tree, Kinds], _Choice]) -> list[Source]:
    kinds: Kinds = defaultdict(list)
    for link in links:
        kinds[_kind(link)].append(link)
    claims = Counter(
        key for group in kinds.values() for key in {k for link in group for k in (link.files.images, *link.labelled)}
    )
    rivals = {
        k: group
        for k, group in kinds.items()
        if any(claims[key] > 1 for link in group for key in (link.files.images, *link.labelled))
    }
    choice = choose(tree, rivals) if rivals else _Choice({})
    found = defaultdict(list)
    for kind, group in kinds.items():
        for link in group:
            # To YOLO an image without a label file shows nothing, so a folder that has none must stay out.
            has_bare_folders = {*map(folder_of, link.pairs.labels)} != {*map(folder_of, link.labelled)}
            for split, files in by_split(link, by_folder=format_name == "yolo" and has_bare_folders):
                other = "" if kind not in rivals or kind in choice.kept else _name_of(kind)
                found[other, split].append((files._replace(category=choice.kept.get(kind, "")), link))
                if choice.question and kind in choice.kept:  # so that the user can choose it by a name of its own
                    found[_name_of(kind), split].append((files, link))
    sources = []
    for (other, split), members in sorted(found.items()):
        name = (
            "train"
            if split == UNSPLIT and any(key[0] for key in found) and len({key[1] for key in found}) == 1
            else split
        )
        others = [f"`{name}-{key[0]}`" for key in found if key[0] and key[1] == split]
        source = Source(f"{name}-{other}" if other else name, tree.root, format=format_name, root=tree.root, kind=other)
        source = with_files(source, [files for files, _ in members])
        if format_name == "yolo" and role_of(split) and not all(role_of(files.images) for files, _ in members):
            source = replace(source, labelled_only=True)  # the splits share their folder of images
        if others and not other:
            keys = (
                "`data.train_labels` and `data.val_labels` take a folder, and `data.train_split` and `data.val_split` "
                f"take {' or '.join(others)}"
            )
            notes = (f"{choice.note} ({keys})",) if choice.note else ()
            is_open = any((_name_of(kind), split) in found for kind in choice.doubtful)
            source = replace(source, notes=notes, question=f"{choice.question} {keys}." if is_open else "")
        for link in [link for _, link in members if link.rivals][:1]:
            question = (
                f"The labels {link.files.labels} fit the images {link.files.images}, and also "
                f"{' and '.join(link.rivals)}. "
                "Name the folder that was labelled with `data.train_images` and `data.val_images`."
            )
            source = replace(source, question=question)
        sources.append(source)
    return sources


def _kind(link: Link) -> Kind:
    own = set(own_words(*link.files[1::-1]))
    stem = re.sub(r"(?<!class)[-_ ]\d+$", "", link.files.labels.rpartition(".")[0])  # without an object's number

    def piece(text: str) -> str:
        kept = (t for t in TOKEN.findall(text) if not t.isalnum() or (t.lower() in own and not role_of(t)))
        return "".join(kept).strip("_-. *")

    return tuple(filter(None, map(piece, FIELD.sub("/", stem).split("/"))))


def _name_of(kind: Kind) -> str:
    return re.sub(r"\W+", "-", "-".join(kind).lower()) or "plain"


def _shown(kinds: Kinds) -> str:
    return " and ".join(links[0].files.labels for links in kinds.values())


def _narrow(kinds: Kinds, tests: Sequence[tuple[str, Callable[[Kind], bool]]]) -> tuple[Kinds, str]:
    """Leave out the kinds that fail each test in turn, unless all do. Return the rest, and the reasons."""
    reasons = []
    for reason, fails in tests:
        failing = {kind: links for kind, links in kinds.items() if len(kinds) > 1 and fails(kind)}
        if 0 < len(failing) < len(kinds):
            reasons.append(f"{_shown(failing)} {reason}")
            kinds = {kind: links for kind, links in kinds.items() if kind not in failing}
    return kinds, "; ".join(reasons)


def _one_of(kinds: Kinds, reasons: str) -> _Choice:
    first = next(iter(kinds))
    if len(kinds) == 1:
        return _Choice({first: ""}, f"the labels are {_shown(kinds)}, as {reasons}")
    return _Choice(
        {first: ""},
        question=f"The images have several kinds of labels: {_shown(kinds)}. Choose one:",
        doubtful=tuple(kinds)[1:],
    )


def _has(kind: Kind, vocabulary: frozenset[str]) -> bool:
    return not vocabulary.isdisjoint(words(" ".join(kind)))


def _some_labels(tree: Tree, links: list[Link]) -> list[str]:
    labels = [labels[0] for link in links for labels in link.pairs.labels.values() if labels]
    return [os.path.join(tree.root, label) for label in spread(labels, _LOOKED_AT)]


def _choose_text_files(tree: Tree, kinds: Kinds) -> _Choice:
    def has_only_boxes(kind: Kind) -> bool:
        return not any(is_label_file(file, outlines=True) for file in _some_labels(tree, kinds[kind]))

    tests = [("are predictions", lambda kind: _has(kind, PICTURE_WORDS)), ("hold only boxes", has_only_boxes)]
    return _one_of(*_narrow(kinds, tests))


def _choose_masks(tree: Tree, kinds: Kinds) -> _Choice:
    files = {kind: _some_labels(tree, links) for kind, links in kinds.items()}
    masks = {kind: read_each(_binary_mask, files[kind]) for kind in kinds}
    binary = {kind for kind in kinds if all(mask is not None for mask in masks[kind])}
    objects = [kind for kind in kinds if _has(kind, OBJECT_WORDS)]
    tests: list[tuple[str, Callable[[Kind], bool]]] = [
        ("are pictures or predictions by their name", lambda kind: _has(kind, PICTURE_WORDS | {"color", "colour"})),
        ("look like photos", lambda kind: not any(map(looks_like_labels, files[kind]))),
        ("mark the same large field of view in every image", lambda kind: _is_field_of_view(masks[kind])),
        (
            "are not called objects, and tell no classes apart",
            lambda kind: bool(objects) and kind not in objects and not _has_classes(files[kind]),
        ),
    ]
    kinds, reasons = _narrow(kinds, tests)
    shared = set.intersection(*map(set, kinds))
    names = {kind: next(filter(None, (_class_name(p) for p in kind if p not in shared)), "") for kind in kinds}
    images = [image for links in kinds.values() for image in {image for link in links for image in link.labelled}]
    if len(kinds) > 1 and len(set(images)) == len(images) and not (binary.issuperset(kinds) and all(names.values())):
        return _Choice(dict.fromkeys(kinds, ""))  # each image has one kind, so they differ only in their names
    if len(kinds) == 2 and len(objects := [kind for kind in objects if kind in kinds]) == 1:
        numbers, classes = (kinds[kind][0].files for kind in sorted(kinds, key=lambda kind: kind not in objects))
        question = (
            f"{classes.labels} may hold the classes of the objects in {numbers.labels}. To read both from PNG files, "
            f'describe them as `{{format: voc, images: "{classes.images}", labels: "{classes.labels}", objects: '
            f'"{numbers.labels}", classes: [background, NAME, ...]}}`. Or choose one:'
        )
        return _one_of(kinds, reasons)._replace(question=question)
    if len(kinds) == 1 or not binary.issuperset(kinds) or not all(names.values()):
        return _one_of(kinds, reasons)
    by_image = defaultdict(list)
    for link in (link for links in kinds.values() for link in links):
        for image, labels in link.labelled.items():
            by_image[image].append(os.path.join(tree.root, labels[0]))
    if are_versions(list(by_image.values())):
        return _one_of(kinds, reasons)
    return _Choice(names, reasons and f"the masks are one for each class, and {reasons}")


def _has_classes(files: list[str]) -> bool:
    """Tell whether label images hold several values besides the background and the 255 of masks and rims."""
    found = read_each(lambda file: np.unique(0 if is_soft_mask(file) else read_values(file)), files)
    return len({int(value) for values in found if isinstance(values, np.ndarray) for value in values} - {0, 255}) > 1


def _class_name(piece: str) -> str:
    tokens = (token for token in TOKEN.findall(piece) if token.lower() not in LABEL_WORDS | {"ground", "binary"})
    name = re.sub(r"^\d+\.\s+", "", "".join(tokens).strip("_-. "))
    return piece if piece.lower() == "ground" else f"class_{name}" if name.isdigit() else name


def are_versions(masks_by_image: list[list[str]]) -> bool:
    """Tell whether the mask files of an image mostly mark the same pixels, as those of two annotators do."""
    votes = []
    for files in spread([files for files in masks_by_image if len(files) > 1], _LOOKED_AT):
        masks = [mask for mask in read_each(_marked, files[:8]) if isinstance(mask, np.ndarray) and mask.any()]
        pairs = [(a, b) for a, b in combinations(masks, 2) if a.shape == b.shape]
        votes += [any(_are_alike(*pair) for pair in pairs)] if pairs else []
    return 2 * sum(votes) > len(votes)


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether two masks mostly agree, or one is a large region of interest around the other."""
    both, either = np.count_nonzero(first & second), np.count_nonzero(first | second)
    is_inside = both > 0.95 * min(np.count_nonzero(first), np.count_nonzero(second))
    return bool(2 * both > either or (is_inside and either > 0.4 * first.size))


def _marked(file: str) -> np.ndarray:
    """Return bool [H, W]: the pixels that differ from most of the border."""
    mask = read_mask(file)
    return ~mask if np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() > 0.9 else mask


def _binary_mask(file: str) -> np.ndarray | None:
    """Return bool [H, W] for a file with at most two values, and None for any other."""
    return read_mask(file) if is_soft_mask(file) or len(np.unique(read_values(file))) <= 2 else None


def _is_field_of_view(found: Sequence[np.ndarray | UnreadableImage | None]) -> bool:
    masks = [mask for mask in found if isinstance(mask, np.ndarray)]
    if len(masks) < max(len(found), 2) or any(mask.shape != masks[0].shape for mask in masks):
        return False
    everywhere, anywhere = np.logical_and.reduce(masks), np.logical_or.reduce(masks)
    height, width = everywhere.shape
    is_central = everywhere[height // 4 : -height // 4, width // 4 : -width // 4].all()
    return bool(is_central and everywhere.mean() > max(0.5, 0.9 * anywhere.mean()))
