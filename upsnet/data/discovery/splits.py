"""Finding the files that list a data set's splits, wherever they lie, and making splits of them."""

import logging
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from upsnet.data.discovery.accounting import files_of
from upsnet.data.discovery.class_names import is_class_list
from upsnet.data.discovery.tree import Tree, folder_of
from upsnet.data.filenames import Finder, role_of, split_name
from upsnet.data.records import Source, spread
from upsnet.data.split_lists import LIST_SUFFIXES, ListedImages, read_split_lists
from upsnet.errors import InputError
from upsnet.io.fields import EncodingError

log = logging.getLogger(__name__)

_MAX_LISTS, _MAX_BYTES = 60, 1 << 26


def with_split_lists(tree: Tree, sources: list[Source]) -> list[Source]:
    """Divide the labels that training would take by the lists that name their images."""
    main = [source for source in sources if not source.kind and not source.only]
    wholes = [s for s in main if role_of(s.name) is None] or [s for s in main if role_of(s.name) == "train"]
    files = _candidates(tree)
    if not files or not wholes or len({source.name for source in wholes if not source.joins}) > 1:
        return sources
    whole, has_val = wholes[0], any(role_of(source.name) == "val" for source in sources)
    labels = {
        image: paths for files in whole.files for image, paths in tree.pairs(whole, files).labels.items() if paths
    }
    root = os.path.join(tree.root, "")
    images = ListedImages(
        tree.root, {root + image: [root + path for path in labels.get(image, ())] for image in files_of(tree, whole)[0]}
    )
    lists: list[tuple[str, Path]] = []
    unfit: list[Source] = []
    for file in files:
        for name, lines in _lists_in(file, tree.encoding).items():
            name = name if role_of(name) else split_name(tree.prefix(file.parent))
            found = images.find(spread(lines, 100)) if role_of(name) and lines else {}
            paths = [path for path in found.values() if path]
            if 2 * len(paths) > len(found) and not (has_val and _is_for_another_folder(tree, found, name)):
                lists.append((name, file))
            elif found and role_of(name) == "val" and not has_val and file.suffix != ".json":
                question = (
                    f"{file} seems to list the validation images, but its names, such as {min(found)!r:.80}, fit none. "
                    "Mend it; `data.val_split=holdout` does without it."
                )
                unfit.append(Source(name, file, (tree.root,), format="coco", root=tree.root, question=question))
    others = [(name, file) for name, file in lists if role_of(name) != "train"]
    if has_val:
        tree.passed_over |= {tree.prefix(file)[:-1]: "the splits are given by their folders" for _, file in lists}
        clash = next((file for name, file in others if role_of(name) == "val"), None)
        question = f"{clash} lists images for validation that lie in the split `{whole.name}`. Remove it, or move them."
        return [replace(source, question=question) if clash and source is whole else source for source in sources]
    if not any(role_of(name) == "val" for name, _ in lists):
        sources = sources + unfit[:1]
    if not lists:
        return sources
    repeats = Counter(name for name, _ in lists)
    splits = []
    for name, file in lists:
        unique = name if repeats[name] == 1 else tree.prefix(file.with_suffix(""))[:-1].replace("/", "-")
        splits += [replace(source, name=unique, only=file) for source in sources if source.name == whole.name]
    if len(others) == len(lists):  # the training images are the ones that no list names
        rest = tuple(dict.fromkeys(file for _, file in others))
        splits += [replace(source, name="train", without=rest) for source in sources if source.name == whole.name]
    names = {source.name for source in splits}
    return splits + [source for source in sources if source.name != whole.name and source.name not in names]


def _candidates(tree: Tree) -> list[Path]:
    """Return the text files that no split has taken, if their names or folders could make them split lists."""
    paths = [
        path
        for path in tree.with_suffix(LIST_SUFFIXES)
        if path not in tree.taken and not is_class_list(os.path.basename(path))
    ]
    siblings = Counter(map(folder_of, paths))
    files = [tree.root / path for path in paths if siblings[folder_of(path)] <= _MAX_LISTS]
    files.sort(key=lambda file: not role_of(file.stem))
    return [file for file in files[:_MAX_LISTS] if file.is_file() and file.stat().st_size < _MAX_BYTES]


def _lists_in(file: Path, encoding: str) -> dict[str, list[str]]:
    try:
        return read_split_lists(file, encoding)
    except InputError as error:
        if role_of(file.stem) and (isinstance(error, EncodingError) or file.suffix != ".json"):
            raise
        log.debug("Not a split list: %s", error)
        return {}


def _is_for_another_folder(tree: Tree, found: dict[str, str | None], name: str) -> bool:
    """Tell whether a list's names also fit the images in its own split's folder, which then are the ones it means."""
    own = [path for path in tree.taken if role_of(split_name(folder_of(path))) == role_of(name) != "train"]
    finder = Finder(tree.root, own)
    return 2 * sum(map(finder.nearly_knows, found)) > len(found)
