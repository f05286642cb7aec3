"""Label images: beside each image, or in a folder of their own, an image whose values are objects or classes."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from upsnet.data.filenames import role_of, walk
from upsnet.data.formats.folders import (
    common_folder,
    name_below,
    split_name,
    state_unlabelled,
    with_suffix,
)
from upsnet.data.formats.label_meanings import JUDGED_IMAGES, judge, object_class
from upsnet.data.formats.pairing import (
    EACH_OBJECT,
    LABEL_SUFFIXES,
    Pairing,
    divide,
    find_pairings,
    marker_of,
    match,
    own_words,
)
from upsnet.data.listing import Listing
from upsnet.data.records import Source, read_each, spread
from upsnet.io.images import UnreadableImage


class _Details(NamedTuple):
    root: Path
    pairings: tuple[Pairing, ...]
    judged: tuple[Pairing, ...]  # of all the splits, so that they are read alike
    note: str = ""  # what was assumed


class _Labelled(NamedTuple):
    image: str
    labels: list[str]  # one label image, or a mask for each object


def detect(root: Path) -> list[Source]:
    """Where images have several kinds of label images, the others are splits with names like `train-semantic`."""
    kinds: defaultdict[str, defaultdict[str, list[Pairing]]] = defaultdict(lambda: defaultdict(list))
    for images, (best, *rest) in find_pairings(root).items():
        kinds[""][split_name(images, root)].append(best)
        for pairing in rest:
            kinds["-".join(own_words(pairing)) or "plain"][split_name(images, root)].append(pairing)
    sources = []
    for kind, splits in kinds.items():
        judged = tuple(spread([pairing for pairings in splits.values() for pairing in pairings], JUDGED_IMAGES))
        for split, pairings in splits.items():
            others = [other for other in kinds if other and split in kinds[other]]
            name = "train" if others and not role_of(split) and set(kinds[""]) == {split} else split
            note = ""
            if others and not kind:
                chosen, choices = "-".join(own_words(pairings[0])), ", ".join(f"`{name}-{other}`" for other in others)
                note = (
                    f"the labels are those called `{chosen}` (`data.train_split` and `data.val_split` take {choices})"
                )
            details = _Details(root, tuple(pairings), judged, note)
            labels, images = common_folder(p.labels for p in pairings), common_folder(p.images for p in pairings)
            sources.append(Source(f"{name}-{kind}" if kind else name, labels, (images,), tuple(details)))
    return sources


def read(source: Source, listing: Listing) -> None:
    root, pairings, judged, note = _Details(*source.details)
    if note:
        listing.assume(note)
    top = listing.image_folder
    usual_top = common_folder(pairing.images for pairing in pairings)  # `data.train_images` may have replaced it
    labelled, unlabelled = [], []
    for pairing in pairings:
        moved = pairing._replace(images=top / pairing.images.relative_to(usual_top))
        for path, labels in _pairs(listing, moved):
            if path is None:
                listing.skip_image(os.path.basename(labels[0]), f"{labels[0]}: has no image in {moved.images}.")
            elif labels:
                labelled.append(_Labelled(path, labels))
            else:
                unlabelled.append(name_below(path, top))
    state_unlabelled(listing, unlabelled, "label image")
    sample = [labels for pairing in judged for image, labels in _pairs(listing, pairing) if image and labels]
    homes = [home for home in (source.labels, *source.labels.parents) if home.is_relative_to(root)]
    if any(pairing.marker == EACH_OBJECT for pairing in judged) or any(len(labels) > 1 for labels in sample):
        _read_masks(listing, labelled, homes)
    elif labelled:
        reading_of = judge(listing, [labels[0] for labels in sample], own_words(pairings[0]), homes)
        readings = read_each(reading_of, [labels[0] for _, labels in labelled])
        for (path, labels), reading in zip(labelled, readings, strict=True):
            if image := listing.add_image(path, name=name_below(path, top)):
                if len(labels) > 1:
                    image.discard(f"{path}: both {labels[0]} and {labels[1]} could be its label. Keep one.")
                elif isinstance(reading, UnreadableImage):
                    listing.watch(labels[0])
                    image.discard(reading)
                else:
                    image.add_label_image(
                        labels[0], reading.meaning, components=reading.parts, encoding=reading.encoding
                    )


def _read_masks(listing: Listing, labelled: list[_Labelled], homes: list[Path]) -> None:
    listing.assume("each of an image's mask files is one object")
    name = object_class(listing, homes)
    for path, masks in labelled:
        image = listing.add_image(path, name=name_below(path, listing.image_folder))
        for mask in masks:
            image.add_mask_file(name, mask)


def _pairs(listing: Listing, pairing: Pairing) -> Iterator[tuple[str | None, list[str]]]:
    """Each image with its label files, which may be none; and None with each label file that has no image."""

    def names_in(folder: Path) -> list[str]:
        listing.watch(folder)
        return [name for _, names in walk(folder, depth=0) for name in with_suffix(names, LABEL_SUFFIXES)]

    images, beside = divide(names_in(pairing.images))
    labels = beside if pairing.images == pairing.labels else names_in(pairing.labels)
    strays = []
    if pairing.per_image:
        files = {
            name: [f"{Path(name).stem}/{mask}" for mask in names_in(pairing.labels / Path(name).stem)]
            for name in images
        }
    elif pairing.marker == EACH_OBJECT:
        files = dict.fromkeys(images[:1], labels)
    else:
        matches = match(images, labels)
        files = matches.by_marker[pairing.marker]
        strays = [name for name in matches.strays if marker_of(name) == marker_of(f"{pairing.marker}.")]
    for name in images:
        yield str(pairing.images / name), [str(pairing.labels / label) for label in files.get(name, ())]
    for name in strays:
        yield None, [str(pairing.labels / name)]
