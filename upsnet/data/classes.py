"""From the categories that files list to a model's classes, and which of them are stuff."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.filenames import folded
from upsnet.data.index import Index
from upsnet.data.labels import DROPPED
from upsnet.data.records import BACKGROUND, ListedCategory
from upsnet.errors import InputError
from upsnet.structures.categories import VOID, Categories, Category

_PLACEHOLDERS = (BACKGROUND, "_background_", "__background__", "__ignore__")  # tools list these of their own accord


def derive_classes(indexes: Sequence[Index], config: DataConfig) -> tuple[Categories, list[str]]:
    """Return the classes to train on, and what had to be assumed about them."""
    listed, overruled = _listed(indexes, config)
    if not listed:
        raise InputError(f"{indexes[0].labels}: `data.drop` and `data.ignore` leave no class. Keep at least one.")
    stuff, assumptions = _stuff_names(listed, overruled, config, indexes)
    members = [Category(c.id, c.name, folded(c.name) not in stuff, c.color) for c in listed]
    has_stuff = not all(category.isthing for category in members)
    wants_background = not has_stuff if config.background is None else config.background
    if wants_background and background_class(members) == VOID:
        spare_id = max((c.id for index in indexes for c in index.categories), default=0) + 1
        members.append(Category(spare_id, BACKGROUND, isthing=False, color=(60, 60, 60)))
        if config.background is None:
            assumptions.append("unlabelled pixels are the class `background` (`data.background=false` ignores them)")
    members = _with_distinct_ids(members, keep=range(len(members)))
    return Categories(tuple(sorted(members, key=lambda category: (category.isthing, category.id)))), assumptions


def match_classes(index: Index, categories: Categories, config: DataConfig) -> np.ndarray:
    """Return each listed category's class, or VOID or DROPPED. Names decide, as ids differ between files."""
    exact = {(c.id, c.name): i for i, c in enumerate(categories)}
    by_name = {c.name: i for i, c in enumerate(categories)}
    loosely = {folded(c.name): i for i, c in enumerate(categories)}
    matches = [
        fate or exact.get((c.id, c.name), by_name.get(c.name, loosely.get(folded(c.name), VOID)))
        for c, fate in zip(_renamed(index, config), fates(index, config), strict=True)
    ]
    return np.array(matches, np.int64)


def with_ids_of(index: Index, categories: Categories, config: DataConfig) -> Categories:
    """Return the same classes under this file's ids, so that results can be scored against it."""
    members, classes = list(categories), match_classes(index, categories, config).tolist()
    # Where two categories give one class, the one in use comes last and wins, or else the one with the same id.
    ranked = sorted(
        (usage.segments, listed.id == categories[class_].id, class_, listed.id)
        for listed, usage, class_ in zip(_renamed(index, config), index.usage, classes, strict=True)
        if class_ >= 0
    )
    for _, _, class_, id_ in ranked:
        members[class_] = replace(members[class_], id=id_)
    return Categories(tuple(_with_distinct_ids(members, keep=sorted(set(classes) - {VOID, DROPPED}))))


def fates(index: Index, config: DataConfig) -> list[int]:
    """Return DROPPED for each category in `data.drop`, VOID for each in `data.ignore`, and 0 for the others."""
    chosen = {folded(name): VOID for name in config.ignore} | {folded(name): DROPPED for name in config.drop}
    return [
        chosen.get(folded(old.name)) or chosen.get(folded(new.name), 0)
        for old, new in zip(index.categories, _renamed(index, config), strict=True)
    ]


def check_class_keys(indexes: Sequence[Index], config: DataConfig, parted: Sequence[str] = ()) -> None:
    """Refuse a name in `data.rename`, `data.drop`, `data.ignore` or `parted` that none of these files has."""
    known = [category.name for index in indexes for category in index.categories]
    _check_names("rename", list(config.rename), known, indexes[0])
    _check_names("connected_parts", parted, known, indexes[0])
    for key in ("drop", "ignore"):
        _check_names(key, getattr(config, key), [*known, *config.rename.values()], indexes[0])


def is_background(name: str) -> bool:
    return folded(name) in _PLACEHOLDERS[:3]


def background_class(categories: Sequence[Category] | Categories) -> int:
    return next((i for i, c in enumerate(categories) if folded(c.name) == BACKGROUND and not c.isthing), VOID)


def _with_distinct_ids(members: list[Category], keep: Sequence[int]) -> list[Category]:
    """Renumber the classes whose id is taken. Those in `keep` have the first claim."""
    members, taken = list(members), set()
    spare = max((category.id for category in members), default=0)
    for i in dict.fromkeys([*keep, *range(len(members))]):
        if members[i].id in taken:
            spare += 1
            members[i] = replace(members[i], id=spare)
        taken.add(members[i].id)
    return members


def _renamed(index: Index, config: DataConfig) -> list[ListedCategory]:
    """Return a file's categories after `data.rename`. Merged ones become the one with the new name, or the first."""
    new_names = {folded(old): new for old, new in config.rename.items()}
    targets = {folded(c.name): c for c in reversed(index.categories) if folded(c.name) not in new_names}
    renamed = []
    for category in index.categories:
        if (name := new_names.get(folded(category.name))) is not None:
            isthing = False if category.isthing and is_background(name) else category.isthing
            category = targets.setdefault(folded(name), category._replace(name=name, isthing=isthing))
        renamed.append(category)
    return renamed


def _listed(indexes: Sequence[Index], config: DataConfig) -> tuple[list[ListedCategory], bool]:
    """Return the real categories of these files, and whether a file's `isthing` had to be overruled.

    Left out are the unused extras of tools, like Roboflow's parent category.
    """
    merged: list[ListedCategory] = []
    overruled = False
    for index in indexes:
        rows = list(zip(_renamed(index, config), index.usage, fates(index, config), strict=True))
        used = {category.name for category, usage, _ in rows if usage.segments}
        kept: dict[ListedCategory, bool] = {}  # whether an image has several segments of it
        for category, usage, fate in rows:
            is_root = category.is_parent and category.id == 0 and category.isthing is None
            is_extra = is_root or category.name in used or folded(category.name) in _PLACEHOLDERS
            if not fate and (usage.segments or not is_extra):
                used.add(category.name)
                kept[category] = usage.repeats or kept.get(category, False)
        # CVAT writes `isthing` 0 whatever the class.
        meaningless = index.coco_flags and all(category.isthing is False for category in kept) and any(kept.values())
        overruled |= meaningless
        earlier = {folded(category.name): i for i, category in enumerate(merged)}
        for category in kept:
            isthing = None if meaningless else category.isthing
            if (i := earlier.get(folded(category.name))) is None:
                merged.append(category._replace(isthing=isthing))
            elif merged[i].isthing is None:
                merged[i] = merged[i]._replace(isthing=isthing)
    return merged, overruled


def _check_names(key: str, names: Sequence[str], known: Sequence[str], index: Index) -> None:
    by_folded = {folded(name): name for name in known}
    for name in names:
        if folded(name) not in by_folded:
            nearest = difflib.get_close_matches(name, by_folded.values(), n=20, cutoff=0)
            raise InputError(
                f"{index.labels}: `data.{key}` names `{name}`, which is not a class here. "
                f"The nearest are: {', '.join(nearest)}."
            )


def _stuff_names(
    listed: list[ListedCategory], overruled: bool, config: DataConfig, indexes: Sequence[Index]
) -> tuple[set[str], list[str]]:
    if config.stuff is not None:
        named = [name for name in config.stuff if folded(name) != BACKGROUND]
        _check_names("stuff", named, [category.name for category in listed], indexes[0])
        return {folded(name) for name in config.stuff}, []
    how, is_coco = "name the stuff classes with `data.stuff=[a,b]`", any(index.coco_flags for index in indexes)
    unflagged = [category.name for category in listed if category.isthing is None]
    stuff = {folded(category.name) for category in listed if category.isthing is False}
    stuff |= set(map(folded, unflagged)) & set(_PLACEHOLDERS)
    if len(unflagged) == len(listed):
        reason = "as the labels have no `isthing`" if is_coco else "as the labels do not say which are stuff"
        reason = "despite `isthing` 0, as images have several of one" if overruled else reason
        return stuff, [f"all classes are things, {reason} ({how})"]
    if things := [name for name in unflagged if folded(name) not in stuff]:
        return stuff, [f"classes that are not marked as stuff are things: {', '.join(things)} ({how})"]
    if is_coco and not any(category.isthing for category in listed):
        return stuff, [f"all classes are stuff, as `isthing` is 0 for each, so no objects are learnt ({how}, or `[]`)"]
    return stuff, []
