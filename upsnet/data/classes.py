"""From the categories that files list to a model's classes, and which of them are stuff."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from upsnet.config import DataConfig
from upsnet.data.index import Index, Usage
from upsnet.data.records import ListedCategory
from upsnet.errors import InputError
from upsnet.structures import VOID, Categories, Category

BACKGROUND = "background"
_PLACEHOLDERS = (BACKGROUND, "_background_", "__background__", "__ignore__")  # tools list these of their own accord


def derive_classes(indexes: Sequence[Index], config: DataConfig) -> tuple[Categories, list[str]]:
    """The classes to train on, and what had to be assumed about them."""
    listed = _listed(indexes)
    stuff, assumptions = _stuff_names(listed, config, indexes[0])
    members = [Category(c.id, c.name, _folded(c.name) not in stuff, c.color) for c in listed]
    has_stuff = not all(category.isthing for category in members)
    wants_background = not has_stuff if config.background is None else config.background
    if wants_background and background_class(members) == VOID:
        spare_id = max((c.id for index in indexes for c in index.categories), default=0) + 1
        members.append(Category(spare_id, BACKGROUND, isthing=False, color=(60, 60, 60)))
        if config.background is None:
            assumptions.append("unlabelled pixels are the class `background` (`data.background=false` ignores them)")
    members = _with_distinct_ids(members, keep=range(len(members)))
    return Categories(tuple(sorted(members, key=lambda category: (category.isthing, category.id)))), assumptions


def match_classes(index: Index, categories: Categories) -> np.ndarray:
    """The class of each category that a file lists, or VOID. Names decide, since ids often differ between files."""
    exact = {(c.id, c.name): i for i, c in enumerate(categories)}
    by_name = {c.name: i for i, c in enumerate(categories)}
    loosely = {_folded(c.name): i for i, c in enumerate(categories)}
    matches = [
        exact.get((c.id, c.name), by_name.get(c.name, loosely.get(_folded(c.name), VOID))) for c in index.categories
    ]
    return np.array(matches, np.int64)


def with_ids_of(index: Index, categories: Categories) -> Categories:
    """The same classes under this file's ids, so that results can be scored against it."""
    members, classes = list(categories), match_classes(index, categories).tolist()
    # Where two categories give one class, the one in use comes last and wins, or else the one with the same id.
    ranked = sorted(
        (usage.segments, listed.id == categories[class_].id, class_, listed.id)
        for listed, usage, class_ in zip(index.categories, index.usage, classes, strict=True)
        if class_ != VOID
    )
    for _, _, class_, id_ in ranked:
        members[class_] = replace(members[class_], id=id_)
    return Categories(tuple(_with_distinct_ids(members, keep=sorted(set(classes) - {VOID}))))


def background_class(categories: Sequence[Category] | Categories) -> int:
    return next((i for i, c in enumerate(categories) if c.name == BACKGROUND and not c.isthing), VOID)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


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


def _listed(indexes: Sequence[Index]) -> dict[ListedCategory, Usage]:
    """The real categories of these files. Left out are the unused extras of tools, like Roboflow's parent category."""
    merged: dict[ListedCategory, Usage] = {}
    for index in indexes:
        earlier = {category.name: category for category in merged}
        used = {c.name for c, usage in zip(index.categories, index.usage, strict=True) if usage.segments}
        for category, usage in zip(index.categories, index.usage, strict=True):
            is_root = category.is_parent and category.id == 0 and category.isthing is None
            if not usage.segments and (is_root or category.name in used or category.name in _PLACEHOLDERS):
                continue
            used.add(category.name)
            category = earlier.get(category.name, category)
            merged[category] = max(usage, merged.get(category, usage))
    return merged


def _stuff_names(listed: dict[ListedCategory, Usage], config: DataConfig, index: Index) -> tuple[set[str], list[str]]:
    names = {_folded(category.name): category.name for category in listed}
    if config.stuff is not None:
        for name in config.stuff:
            if _folded(name) not in names and name != BACKGROUND:
                nearest = difflib.get_close_matches(name, names.values(), n=20, cutoff=0)
                raise InputError(
                    f"{index.labels}: `data.stuff` names `{name}`, which is not a class here. "
                    f"The nearest are: {', '.join(nearest)}."
                )
        return {_folded(name) for name in config.stuff}, []
    how = "name the stuff classes with `data.stuff=[a,b]`"
    flagged = {_folded(category.name) for category in listed if category.isthing is False}
    unflagged = [category.name for category in listed if category.isthing is None]
    if len(unflagged) == len(listed):
        return set(_PLACEHOLDERS), [f"all classes are things, as the labels have no `isthing` ({how})"]
    if unflagged:
        return flagged, [f"classes with no `isthing` are things: {', '.join(unflagged)} ({how})"]
    if any(category.isthing for category in listed):
        return flagged, []
    if any(usage.repeats for usage in listed.values()):  # CVAT writes `isthing` 0 whatever the class
        return set(_PLACEHOLDERS), [
            f"all classes are things despite `isthing` 0, as images have several of one ({how})"
        ]
    return flagged, [f"all classes are stuff, as `isthing` is 0 for each, so no objects are learnt ({how}, or `[]`)"]
