"""Finding the files that list a data set's splits, wherever they lie, and making splits of them."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from upsnet.data.discovery.accounting import IN_NO_LIST, files_of
from upsnet.data.discovery.tree import Tree, folder_of
from upsnet.data.filenames import role_of, split_name
from upsnet.data.formats.class_lists import FILE_NAMES
from upsnet.data.records import Source, spread
from upsnet.data.split_lists import LIST_SUFFIXES, ListedImages, read_split_lists
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError

log = logging.getLogger(__name__)

_MAX_LISTS, _MAX_BYTES = 60, 1 << 26
_DOCUMENTS = (".json", ".yaml", ".yml")  # which are often something else, even under a split's name


class _List(NamedTuple):
    split: str
    file: Path
    name: str  # in that file
    lines: list[str]


def with_split_lists(tree: Tree, sources: list[Source]) -> list[Source]:
    """Divide the labels that training would take by the lists that name their images."""
    main = [source for source in sources if not source.kind and not source.only]
    wholes = [s for s in main if role_of(s.name) is None] or [s for s in main if role_of(s.name) == "train"]
    candidates = list(_lists(tree))
    if not candidates or not wholes or len({source.name for source in wholes if not source.joins}) > 1:
        return sources
    whole, root = wholes[0], os.path.join(tree.root, "")
    labels = {
        image: paths for files in whole.files for image, paths in tree.pairs(whole, files).labels.items() if paths
    }
    labels = {
        root + image: [root + path for path in labels.get(image, ())] for image in sorted(files_of(tree, whole)[0])
    }
    images = ListedImages(tree.root, labels)
    lists = [each for each in candidates if _mostly_fits(images, each)]
    if any(role_of(source.name) == "val" for source in sources):
        tree.passed_over |= {tree.prefix(each.file)[:-1]: "the splits are given by their folders" for each in lists}
        return _asking_about_clashes(tree, sources, whole, [each for each in lists if role_of(each.split) == "val"])
    if not any(role_of(each.split) == "val" for each in lists):
        unfit = (each for each in candidates if role_of(each.split) == "val" and each.file.suffix not in _DOCUMENTS)
        sources = sources + [_asking_about(tree, each) for each in islice(unfit, 1)]
    if not lists:
        return sources
    parts, repeats = [source for source in sources if source.name == whole.name], Counter(each.split for each in lists)
    splits = []
    for each in lists:
        name = each.split if repeats[each.split] == 1 else tree.prefix(each.file.with_suffix(""))[:-1].replace("/", "-")
        splits += [replace(source, name=name, only=each.file, list_name=each.name) for source in parts]
    if not any(role_of(each.split) == "train" for each in lists):  # the training images are those that no list names
        splits += [
            replace(source, name="train", without=tuple(dict.fromkeys(each.file for each in lists))) for source in parts
        ]
    else:
        listed = {path for each in lists for paths in images.find(each.lines).values() for path in paths}
        tree.left_out |= {path.removeprefix(root): IN_NO_LIST for path in labels if path not in listed}
    names = {whole.name, *(source.name for source in splits)}
    return splits + [source for source in sources if source.name not in names]


def _mostly_fits(images: ListedImages, listed: _List) -> bool:
    found = images.find(spread(listed.lines, 100))
    return 2 * sum(map(bool, found.values())) > len(found)


def _asking_about(tree: Tree, unfit: _List) -> Source:
    question = (
        f"{unfit.file} seems to list the validation images, but its lines, such as {unfit.lines[-1]!r:.80}, fit none. "
        "Mend it; `data.val_split=holdout` does without it."
    )
    return Source(unfit.split, unfit.file, (tree.root,), format="coco", root=tree.root, question=question)


def _asking_about_clashes(tree: Tree, sources: list[Source], whole: Source, lists: list[_List]) -> list[Source]:
    """Have the training split ask if a list for validation names its images, and not those of the validation folder."""
    own = (os.path.join(tree.root, path) for path in tree.taken if role_of(split_name(folder_of(path))) == "val")
    images = ListedImages(tree.root, dict.fromkeys(own if lists else (), ()))
    for clash in (each.file for each in lists if not _mostly_fits(images, each)):
        question = f"{clash} lists images for validation that lie in the split `{whole.name}`. Remove it, or move them."
        return [replace(source, question=question) if source is whole else source for source in sources]
    return sources


def _lists(tree: Tree) -> Iterator[_List]:
    """Yield each list that is named after a split, by its own name or by its folder's."""
    for file in _candidates(tree):
        for name, lines in _lists_in(file, tree.encoding).items():
            split = name if role_of(name) else split_name(tree.prefix(file.parent))
            if role_of(split) and lines and (role_of(name) or re.search("list|files|names|ids|split", name, re.I)):
                yield _List(split, file, name, lines)


def _candidates(tree: Tree) -> list[Path]:
    """Return the text files that no split has taken. Folders of very many hold labels or notes, and no lists."""
    bare = [
        folder + name for folder, names in tree.folders.items() for name in names if "." not in name and role_of(name)
    ]
    paths = [*tree.with_suffix(LIST_SUFFIXES), *bare]
    paths = [
        path
        for path in paths
        if path not in tree.taken and os.path.basename(path) not in FILE_NAMES and path not in tree.passed_over
    ]
    siblings = Counter(map(folder_of, paths))
    files = [tree.root / path for path in paths if siblings[folder_of(path)] <= _MAX_LISTS]
    files.sort(key=lambda file: not role_of(file.stem))
    return [file for file in files[:_MAX_LISTS] if file.is_file() and file.stat().st_size < _MAX_BYTES]


def _lists_in(file: Path, encoding: str) -> dict[str, list[str]]:
    try:
        return read_split_lists(file, encoding)
    except InputError as error:
        if role_of(file.stem) and (isinstance(error, EncodingError) or file.suffix not in _DOCUMENTS):
            raise
        log.debug("Not a split list: %s", error)
        return {}
