"""The splits that the user names by `data.train_labels`, `data.train_images` and the same keys for validation."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

from upsnet.config import DataConfig
from upsnet.data.description import with_files
from upsnet.data.discovery import layouts
from upsnet.data.discovery.recognition import find_splits
from upsnet.data.discovery.tree import Tree
from upsnet.data.filenames import Pattern, absolute, role_of, walk
from upsnet.data.formats.coco import INSTANCES
from upsnet.data.records import Source
from upsnet.errors import InputError

Purpose = Literal["train", "val"]
PURPOSES: tuple[Purpose, Purpose] = "train", "val"


def with_named_paths(tree: Tree, sources: list[Source], config: DataConfig) -> tuple[list[Source], dict[str, str]]:
    """Return the splits with those that the keys name in their places, and the name of each by its purpose."""
    names: dict[str, str] = {}
    for purpose in PURPOSES:
        if named := _named_by_keys(tree, sources, config, purpose):
            names[purpose] = named.name
            # A panoptic file keeps the instances file beside it.
            beside = [
                s for s in sources if s.layout == INSTANCES != named.layout and s.labels.parent == named.labels.parent
            ]
            sources = [named, *(source for source in sources if source.name != named.name or source in beside)]
    return sources, names


def _named_by_keys(tree: Tree, sources: list[Source], config: DataConfig, purpose: Purpose) -> Source | None:
    """Return the split that `data.train_labels` and `data.train_images` name, or those keys for validation."""
    labels, images = (_path(tree, config, f"{purpose}_{what}") for what in ("labels", "images"))
    if labels:
        old = [s for s in sources if labels == (s.only or s.labels) and not (s.question and not s.files)]
    elif images:
        asked, main = getattr(config, f"{purpose}_split"), [source for source in sources if not source.kind]
        old = [s for s in sources if s.name == asked] or [s for s in main if role_of(s.name) == purpose]
        old = [s for s in old or main if role_of(s.name) in (purpose, None) or s.name == asked]
        old = [s for s in old if s.files or (not s.question and purpose in ("train", role_of(s.name)))]
    else:
        return None
    old = [source for source in old if role_of(source.name) == purpose] or old
    if (
        old
        and (len({source.name for source in old}) == 1 or (labels and labels.is_file()))
        and not (labels and old[0].question)
    ):
        source = old[0]
        if not images:
            return source
        source = replace(source, name=source.name if role_of(source.name) == purpose else purpose, question="")
        if not source.files:
            return replace(source, image_folders=(images,))
        moved = [
            each._replace(images=tree.prefix(images) + each.images.removeprefix(Pattern(each.images).folder))
            for each in source.files
        ]
        if source.format == "labelme" or any(tree.labelled(with_files(source, moved))):
            return with_files(source, moved)
        labels = source.labels
    return _searched(tree, config, purpose, labels, images)


def _searched(tree: Tree, config: DataConfig, purpose: Purpose, labels: Path | None, images: Path | None) -> Source:
    """Return the one split that has these labels and these images, looking for whichever is not given."""
    is_coco = labels and labels.is_file() and config.format in (None, "coco")
    found, home = [], labels and (labels.parent if labels.is_file() else labels)
    given = [path for path in (home, images) if path]
    roots = [tree.root] * all(path.is_relative_to(tree.root) for path in given)
    top = Path(os.path.commonpath(given))
    for root in [] if labels and is_coco and layouts.is_coco(labels) else roots or [top, *top.parents[:2]]:
        for restricted in Tree(root, tree.settings, home, images), *([Tree(root, tree.settings)] if not images else []):
            found = [
                s
                for s in find_splits(restricted, config.format)
                if not s.kind and (not labels or s.labels.is_relative_to(labels) or s.only == labels)
            ]
            found = [source for source in found if role_of(source.name) == purpose] or found
            if found:
                break
        if found:
            break
    if labels and is_coco and not found:
        found = [layouts.coco_source(labels, tree.root if config.root else labels.parent)]
    if len({source.name for source in found}) != 1:
        keys = " and ".join(f"`data.{purpose}_{key}`" for key, path in (("labels", labels), ("images", images)) if path)
        names = [next((name for _, names in walk(path) for name in names), "no file") for path in given]
        cause = (
            f"They hold the splits {', '.join(s.name for s in found)}"
            if found
            else f"Found {' and '.join(names)}, but no pairs"
        )
        raise InputError(f"{labels or images}: {keys} must name the labels of one split, in a known format. {cause}.")
    source = replace(found[0], name=found[0].name if role_of(found[0].name) == purpose else purpose)
    return (
        replace(source, image_folders=(images,))
        if images and (not source.files or source.format == "labelme")
        else source
    )


def _path(tree: Tree, config: DataConfig, key: str) -> Path | None:
    """Return a path from the config, which may start from the working folder or from the root."""
    given = getattr(config, key)
    if given is None:
        return None
    for path in map(absolute, (given, tree.root / given)):
        if path.exists():
            return path
    raise InputError(f"{given}: `data.{key}` names this, but it does not exist.")
