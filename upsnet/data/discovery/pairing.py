"""Finding the patterns by which label files go with images.

A label file is taken as an example, and is aligned with the images whose paths are most like its own. What two paths
share becomes a field, and the rest stays as it is: `masks/a_gt.png` and `images/a.jpg` give `masks/{name}_gt.*` and
`images/{name}.*`. Each such guess is tried on the other files, by the matcher that reading uses, and the one that
explains the most is kept. This goes on until no label file is left that any guess explains.
"""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from upsnet.data.discovery.tree import (
    IMAGE_WORDS,
    PICTURE_WORDS,
    TOKEN,
    Tree,
    common_folder,
    folder_of,
    names_labels,
    words,
)
from upsnet.data.filenames import FIELD, Pairs, Pattern, pair, role_of, split_name, suffix_of
from upsnet.data.label_images import is_flat, is_soft_mask, read_binary, read_values
from upsnet.data.records import Files, spread
from upsnet.io.images import IMAGE_SUFFIXES, UnreadableImage

_EXAMPLES = 3  # label files that are tried, of each folder and suffix
_PARTNERS = 5  # images that each example is aligned with
_NEIGHBOURS = 300  # a guess is tried on this many files before and after each of its two examples
_SEARCHED = 1000  # images that are ranked, of those that have a common word in their paths
_MAX_FAILURES, _MAX_LOOKS = 40, 300  # of groups of labels that fit no image, and of files decoded in vain
_SEPARATORS = "_-. "
_SPLIT_PREFIX = re.compile(r"(train|training|val|valid|validation|test)[-_]")
_NO_DIGITS = str.maketrans("0123456789", "/" * 10)


class _Score(NamedTuple):
    """How many files a link pairs. Images count first: a coincidence can heap every label on a few of them."""

    images: int
    labels: int


class Link(NamedTuple):
    """Two patterns, and the files that they pair."""

    files: Files
    pairs: Pairs
    rivals: tuple[str, ...] = ()  # the patterns of other images that fit the same labels as well

    @property
    def labelled(self) -> dict[str, list[str]]:
        return {image: labels for image, labels in self.pairs.labels.items() if labels}

    @property
    def score(self) -> _Score:
        counts = [len(labels) for labels in self.pairs.labels.values() if labels]
        return _Score(len(counts), sum(counts))


def own_words(path: str, other: str) -> list[str]:
    """Return the words of a path or pattern that another lacks, without its fields and its extension."""
    first, second = (words(FIELD.sub("/", text.rpartition(".")[0])) for text in (path, other))
    return [word for word in first if word not in second]


def link_label_images(tree: Tree, labels: list[str]) -> list[Link]:
    """Pair images with images. The label is the one that is called so, or else the one that is made of flat regions."""
    flat = cache(lambda path: looks_like_labels(os.path.join(tree.root, path)))

    def is_example(path: str) -> bool:
        return (
            tree.is_restricted or names_labels(words(path)) or (flat.cache_info().currsize < _MAX_LOOKS and flat(path))
        )

    def is_label_of(label: str, image: str) -> bool:
        named = names_labels(own_words(label, image)), names_labels(own_words(image, label))
        return named[0] if named[0] != named[1] else flat(label) and not flat(image)

    return find_links(labels, tree.free_images(), is_example, is_label_of)


def looks_like_labels(file: str) -> bool:
    try:
        return bool(read_binary(file).any()) if is_soft_mask(file) else is_flat(read_values(file))
    except UnreadableImage:  # a photo in JPEG, or a damaged file, which reading will name
        return False


def find_links(
    labels: list[str], images: list[str], is_example: Callable[[str], bool], is_label_of: Callable[[str, str], bool]
) -> list[Link]:
    """Return the links that explain these files, of which both lists are sorted.

    `is_example(path)` tells whether a file may be a label, and `is_label_of(label, image)` whether two may be a pair.
    """
    search, groups, failures = _Search(labels, images, is_label_of), defaultdict(list), 0
    is_named = cache(lambda letters: names_labels(words(letters)))
    for path in labels if images else ():
        folder, _, name = path.rpartition("/")
        groups[not is_named(folder) and not is_named(name.translate(_NO_DIGITS)), folder, suffix_of(name)].append(path)
    for _, group in sorted(groups.items()):
        while failures < _MAX_FAILURES and (group := [path for path in group if path not in search.paired]):
            fresh = [path for path in group if path not in search.strays] or group
            examples = [*islice(filter(is_example, spread(fresh, 4 * _EXAMPLES)), 0, None, 1 + 3 * (len(fresh) > 11))]
            if not examples:
                break
            if not search.explain(examples[:_EXAMPLES], fresh):
                failures += 1
                group = [path for path in group if path in search.strays] if fresh is not group else []
    return search.links


class _Search:
    def __init__(self, labels: list[str], images: list[str], is_label_of: Callable[[str, str], bool]) -> None:
        self.labels, self.images, self.is_label_of = labels, images, is_label_of
        self.links: list[Link] = []
        self.paired: set[str] = set()  # labels and images
        self.paired_labels: set[str] = set()
        self.strays: set[str] = set()  # which fit the pattern of some labels, but have no image by it
        self._lower = [path.lower() for path in images]
        self._holding = cache(lambda text: [i for i, path in enumerate(self._lower) if text in path])

    def explain(self, examples: list[str], group: list[str]) -> bool:
        """Add the best link that one of these label files suggests. Return whether there is any."""
        guesses = []
        for example in examples:
            if guess := self._best_guess(example):
                guesses.append(guess)
                if (
                    guess.score.images > 1
                    and min(len(group), _NEIGHBOURS) <= guess.score.labels
                    and not _takes_any_name(guess)
                ):
                    break
        if not guesses:
            return False
        best = max(guesses, key=lambda link: (link.score.images > 1 and not _takes_any_name(link), link.score))
        images = [path for path in self.images if path not in self.paired_labels]
        link = best._replace(pairs=pair(Pattern(best.files.images), Pattern(best.files.labels), images, self.labels))
        labels = {label for labels in link.pairs.labels.values() for label in labels}
        if labels <= self.paired:
            return False
        self.links = [old for old in self.links if not all(map(labels.issuperset, old.pairs.labels.values()))] + [link]
        self.paired |= labels | link.labelled.keys()
        self.paired_labels |= labels
        self.strays.update(link.pairs.strays)
        return True

    def _best_guess(self, label: str) -> Link | None:
        """Return the best link for one label file. Other images that fit as well are its rivals."""
        found: list[Link] = []
        labels = _around(self.labels, label)
        for image in islice(self._partners(label), _PARTNERS):
            if found and names_labels(words(image)) and not names_labels(words(found[0].files.images)):
                break  # a damaged label can look like a photo
            images = [path for path in _around(self.images, image) if path not in self.paired_labels]
            links = [
                Link(files, pair(Pattern(files.images), Pattern(files.labels), images, labels))
                for files in _guesses(image, label)
            ]
            links = [link for link in links if self._is_sound(link, image, label, images)]
            if any(link.score.images > 1 and not _takes_any_name(link) for link in links):
                links = [link for link in links if not _takes_any_name(link)]
            if links:
                found.append(max(links, key=lambda link: link.score))
        most = max((link.score for link in found), default=_Score(0, 0))
        found = [link for link in found if 2 * link.score.images > most.images and 2 * link.score.labels > most.labels]
        found.sort(key=lambda link: (_doubt(link), [-count for count in link.score]))
        if not found:
            return None
        best = found[0]
        equals = (
            link for link in found if _doubt(link) == _doubt(best) and link.score.images > 0.9 * best.score.images
        )
        apart = (link for link in equals if best.labelled.keys().isdisjoint(link.labelled))
        rivals = [link for link in apart if link.files.labels == best.files.labels]
        return best._replace(rivals=tuple(dict.fromkeys(link.files.images for link in rivals)))

    def _partners(self, label: str) -> Iterator[str]:
        """Yield the images that may go with a label file, first those that share the rarest words with it."""
        tokens = {_plain(word) for word in words(_stem(label))[-24:]}
        hits = {token: self._holding(token) for token in tokens}
        rarest = sorted((token for token in tokens if len(hits[token]) > 0), key=lambda t: (len(hits[t]), t))
        near = bisect_left(self.images, label)
        positions = {i for token in rarest[:4] for i in _nearest(hits[token], near)} | set(range(len(self.images))[:2])
        role, name = role_of(split_name(folder_of(label))), _stem(label).rpartition("/")[2]

        def rank(path: str) -> tuple[object, ...]:
            own = {_plain(word) for word in words(_stem(path))}
            likeness = sum(1 / max(len(hits[token]), 1) for token in sorted(own & tokens))
            is_part = _stem(path).rpartition("/")[2] in name
            return names_labels(own), -likeness, not is_part, len(own - tokens), path

        paths = (self.images[i] for i in positions)
        paths = (path for path in paths if path != label and path not in self.paired_labels)
        fitting = (
            path for path in sorted(paths, key=rank) if not role or role_of(split_name(folder_of(path))) in (role, None)
        )
        return (path for path in islice(fitting, 8 * _PARTNERS) if self.is_label_of(label, path))

    def _is_sound(self, link: Link, image: str, label: str, images: list[str]) -> bool:
        """Tell a rule from a coincidence, such as the one that pairs a stray `a_5.png` with `a_6.jpg`."""
        files, labelled = link.files, link.labelled
        if re.search(r"\{name\d*\}\{(name|number)", files.images + " " + files.labels):  # one name, cut anywhere
            return False
        is_related = (
            len(labelled) > 1 or FIELD.search(files.images.rpartition("/")[2]) or names_labels(own_words(label, image))
        )
        if label not in labelled.get(image, ()) or files.images == files.labels or not is_related:
            return False
        labels = {path for paths in labelled.values() for path in paths}
        if not IMAGE_WORDS.issuperset(own_words(files.images.rpartition("/")[2], ".")):
            folder, suffix = folder_of(image), suffix_of(image)
            beside = (path for path in images if folder_of(path) == folder and path not in link.pairs.labels)
            others = (
                path
                for path in beside
                if path not in link.pairs.matches or suffix_of(path) == suffix != suffix_of(label)
            )
            if any(not names_labels(own_words(path, image)) for path in others):
                return False
        # `batch1/images` does not go with `batch2/masks`.
        numbers = [re.findall(r"(?:^|/|\}[-_ ]?)\d+/", folder_of(text)) for text in files[:2]]
        if (all(numbers) and numbers[0] != numbers[1]) or (
            "{subfolder}" in files.labels and len(labels) > len(labelled)
        ):
            return False
        if _takes_any_name(link) and not labels.isdisjoint(self.paired):
            return False
        is_known = any(files.images == old.files.images for old in self.links) or self.paired.isdisjoint(labelled)
        return label not in self.strays or (len(labels - self.paired) > 1 and is_known)


def _takes_any_name(link: Link) -> bool:
    return link.files.labels.endswith("/*.*")


def _doubt(link: Link) -> tuple[bool, int, bool, bool]:
    """Return how unlikely a link's images are to be the labelled ones: pictures are, and those further away."""
    images, labels = link.files[:2]
    own = own_words(images, labels)
    unexplained = len(own_words(f"{folder_of(labels)}.", images))
    return (
        not PICTURE_WORDS.isdisjoint(own),
        unexplained,
        folder_of(images) != folder_of(labels),
        IMAGE_WORDS.isdisjoint(own),
    )


def _around(paths: list[str], path: str) -> list[str]:
    position = bisect_left(paths, path)
    return paths[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]


def _nearest(positions: list[int], near: int) -> Sequence[int]:
    """Return some of the sorted positions: all if they are few, or else the first ones and those around `near`."""
    at = bisect_left(positions, near)
    return positions[:_SEARCHED] + positions[max(at - _SEARCHED // 2, 0) : at + _SEARCHED // 2]


def _stem(path: str) -> str:
    """Return a path without its extension, and without an image's before that, as in `a.jpg.png`."""
    stem = path.rpartition(".")[0]
    return stem.rpartition(".")[0] if suffix_of(stem) in IMAGE_SUFFIXES else stem


def _plain(token: str) -> str:
    return (token.lstrip("0") or "0") if token.isdigit() else token.lower()


def _guesses(image: str, label: str) -> list[Files]:
    """Return the pairs of patterns that two paths suggest, the most literal first."""
    aligned = [_aligned(image.rpartition(".")[0], _stem(label))]
    if folder_of(label) not in (folder_of(image), ""):
        images, labels = _aligned(image.rpartition(".")[0], folder_of(label) + "*")  # the files' names may be unrelated
        aligned += [(images, labels[:-1] + _stem(label).rpartition("/")[2]), (images, labels)]
    guesses = []
    for images, labels in aligned:
        is_marked = images != labels and suffix_of(label) not in (".txt", ".json", ".xml")
        endings = ".*", ".*" if is_marked else suffix_of(label)
        (image_folder, image_name), (label_folder, label_name) = (
            (folder_of(text), text.rpartition("/")[2]) for text in (images, labels)
        )
        image_names = [image_name] if FIELD.search(image_name) else [image_name, "*"]
        label_names = [label_name, re.sub(r"(\{\w+\}|class_?\d+)|\d+", lambda m: m[1] or "{number}", label_name)]
        # Either side may have more folders, such as one for each plate or each thousand files.
        image_folders = [image_folder, re.sub(r"(?<=[^}]/)([^/{]+/)+$", "{subfolder}/", image_folder)]
        label_folders = [label_folder, re.sub(r"(?<=[^}]/)[^/{]*\d[^/{]*/$", "{subfolder}/", label_folder)]
        for a, b, c, d in product(image_folders, image_names, label_folders, label_names):
            if "{subfolder}" not in a or "{subfolder}" not in c:
                guesses.append(Files(a + b + endings[0], c + d + endings[1]))
    return list(dict.fromkeys(guesses))


def _aligned(image: str, label: str) -> tuple[str, str]:
    """Return two paths with a field in the place of each run of words that they share."""
    tokens = [TOKEN.findall(path) for path in (image, label)]
    keys = [[side if token == "/" else _plain(token) for token in tokens[side]] for side in range(2)]
    blocks = []
    for a, b, size in SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks():
        while size and tokens[0][a] in _SEPARATORS and not _is_edge(tokens, a - 1, b - 1):
            a, b, size = a + 1, b + 1, size - 1
        while size and tokens[0][a + size - 1] in _SEPARATORS and not _is_edge(tokens, a + size, b + size):
            size -= 1
        if any(token.isalnum() for token in tokens[0][a : a + size]):
            blocks.append((a, b, size))
    for number, (a, b, size) in reversed(list(enumerate(blocks))):
        tokens[0][a : a + size] = tokens[1][b : b + size] = [f"{{part{number}}}"]
    image, label = map("".join, tokens)
    runs = [run for run in re.findall(r"(?<![^/])(?:\{part\d+\}/)+", image) if f"/{run}" in f"/{label}"]
    for number, run in enumerate(runs, 1):
        image, label = (text.replace(run, f"{{folder{number if number > 1 else ''}}}/") for text in (image, label))
    for number, field in enumerate(reversed(re.findall(r"\{part\d+\}", image)), 1):
        image, label = (text.replace(field, f"{{name{number if number > 1 else ''}}}") for text in (image, label))
    return image, label


def _is_edge(tokens: list[list[str]], a: int, b: int) -> bool:
    """Tell whether both positions lie just outside the name of a file or folder."""
    return all(not 0 <= i < len(side) or side[i] == "/" for side, i in zip(tokens, (a, b), strict=True))


def by_split(link: Link, by_folder: bool = False) -> Iterator[tuple[str, Files]]:
    """Yield the name of each split that a link has files in, with the narrowest patterns for those files.

    With `by_folder`, there are patterns for each folder of images.
    """
    prefixes = {_split_prefix(link, image) for image in link.labelled}
    if len(prefixes) > 1 and all(prefixes):  # the splits are told by the files' names, as in `val_001.png`
        for prefix in sorted(prefixes):
            files = _narrowed(link, list(link.labelled))
            yield prefix[:-1], Files(*(text.replace("{name}", prefix + "{name}") for text in files))
        return
    groups = defaultdict(list)
    heads = cache(_split_and_head)
    for image, labels in link.labelled.items():
        folders = folder_of(image), folder_of(labels[0])
        groups[heads(folders[0]) if heads(folders[0])[1] else heads(folders[1]), folders[0] * by_folder].append(image)
    for ((split, head), _), images in groups.items():
        parts = [images]
        if not head and len(groups) > 1 and not by_folder:  # a wider pattern could take in the other splits
            by_top = defaultdict(list)
            for image in images:
                by_top[folder_of(image)].append(image)
            parts = list(by_top.values())
        for part in parts:
            yield split, _narrowed(link, part)


def _split_prefix(link: Link, image: str) -> str:
    prefix = _SPLIT_PREFIX.match(image, image.rfind("/") + 1)
    is_whole = prefix and link.files.images.endswith("/{name}.*") and not role_of(folder_of(image))
    return prefix[0] if prefix and is_whole else ""


def _split_and_head(folder: str) -> tuple[str, str]:
    """Return a folder's split, and its path up to the part that names it, which is empty if none does."""
    name = split_name(folder)
    return name, folder[: f"/{folder}".rindex(f"/{name}/") + len(name)] if role_of(name) else ""


def _narrowed(link: Link, images: list[str]) -> Files:
    """Write out whatever the folders of all these images and their labels have in common."""
    texts, matches = list(link.files[:2]), link.pairs.matches
    sides = images, [label for image in images for label in link.pairs.labels[image]]
    for side, paths in enumerate(sides):
        for field in set(FIELD.findall(folder_of(texts[side]))) - {"number"}:
            values = {matches[path][field] for path in paths}
            if "folder" in field:
                common = common_folder(values)
                texts[side] = texts[side].replace(f"{{{field}}}/", common + f"{{{field}}}/" * (len(values) > 1))
            elif len(values) == 1 and field != "name":
                texts[side] = texts[side].replace(f"{{{field}}}", values.pop())
    return Files(*texts)
