"""Folder and file names, for the formats that keep a file of labels for each image."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from upsnet.data.filenames import role_of, walk
from upsnet.data.listing import Listing
from upsnet.data.records import Source
from upsnet.io.images import IMAGE_SUFFIXES, UnreadableImage

DEPTH = 6  # levels below `data.root` at which such files are looked for
UNSPLIT = "default"
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")


def with_suffix(names: Iterable[str], suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[str]:
    """The names that end in one of the suffixes, in any case, and are not hidden. They are sorted."""
    return sorted(name for name in names if os.path.splitext(name)[1].lower() in suffixes and name[0] != ".")


def files_under(
    listing: Listing, top: Path, suffixes: Collection[str] = IMAGE_SUFFIXES, deep: bool = True
) -> Iterator[tuple[str, str]]:
    """Each such file in `top`, or with `deep` also below it: its path from `top` without the suffix, and its path."""
    listing.watch(top)
    for folder, names in listing.walk(top) if deep else walk(top, depth=0):
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
        for name in with_suffix(names, suffixes):
            yield prefix + os.path.splitext(name)[0], os.path.join(folder, name)


class FilesByStem:
    """Finds an image's file of labels, or the reverse, by the name that the two share."""

    def __init__(self, files: Iterable[tuple[str, str]]) -> None:
        self._exact: dict[str, str] = {}
        self._folded: dict[str, str | None] = {}
        for stem, path in files:
            if self._exact.setdefault(stem, path) == path:
                self._folded[folded(stem)] = None if folded(stem) in self._folded else path

    def get(self, stem: str) -> str | None:
        """Case and the encoding of accents may differ, where only one file fits."""
        return self._exact.get(stem) or self._folded.get(folded(stem))

    def items(self) -> Iterable[tuple[str, str]]:
        return self._exact.items()


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def split_name(folder: Path, root: Path) -> str:
    """The last folder on the way from `root` to `folder` that is named after a split."""
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    return next((part for part in reversed(parts) if role_of(part)), UNSPLIT)


def common_folder(folders: Iterable[str | Path]) -> Path:
    return Path(os.path.commonpath(list(folders)))


def name_below(path: str, top: Path) -> str:
    """An image's name in results: its path from `top`, or else the file's name alone."""
    prefix = os.path.join(top, "")
    return path.removeprefix(prefix) if path.startswith(prefix) else os.path.basename(path)


def image_folders_near(folder: Path, split: str, root: Path) -> tuple[Path, ...]:
    """Where the images of the labels in `folder` may be, the likeliest first."""
    homes = [home for home in (folder, *folder.parents[:2]) if home.is_relative_to(root)]
    named = [home / name for home in homes for name in ("images", "Images", "imgs", "img", "JPEGImages")]
    candidates = [*(parent / split for parent in named), *named, *(home / split for home in homes), *homes, root]
    return tuple(dict.fromkeys(candidate for candidate in candidates if candidate.is_dir()))


def find_images(listing: Listing, names: list[str], base: Path | None = None) -> list[str | UnreadableImage]:
    """As `Listing.find_images`, but a missing `val/1.jpg` is not made up for by `train/1.jpg`, unless named so."""
    found = listing.find_images(names, base) if names else []
    for i, (name, path) in enumerate(zip(names, found, strict=True)):
        if isinstance(path, str) and (split := other_split(path, listing.source)) and split not in name:
            found[i] = UnreadableImage(f"{name}: no such file under {listing.image_folder}, but for one in `{split}`.")
    return found


def other_split(path: str, source: Source) -> str:
    """The name of the folder that puts an image in another split than the source's. Empty if there is none."""
    own = role_of(source.name)
    if own is None or (len(source.image_folders) == 1 and source.image_folders[0] not in source.labels.parents):
        return ""  # the second is a folder that the user has named
    split = split_name(Path(path).parent, common_folder([path, source.labels]))
    return "" if role_of(split) in (None, own) else split


def state_unlabelled(listing: Listing, names: list[str], lacking: str) -> None:
    """Say that images are left out for want of labels. Keeping them would teach their objects as background."""
    if names:
        count = "1 image" if len(names) == 1 else f"{len(names)} images"
        listing.assume(f"{count} with no {lacking}, such as {names[0]}, are not labelled yet, so they are left out")


def words(name: str) -> list[str]:
    """The runs of letters and of digits in a name, in lower case. `GroundTruth_01` has three."""
    return re.findall(r"[^\W\d_]+|\d+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
