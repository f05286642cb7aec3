"""From the paths that the user names to the images and videos behind them."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from upsnet.errors import InputError
from upsnet.io.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from upsnet.io.video import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, is_video
from upsnet.storage.atomic import LONGEST_STEM
from upsnet.storage.ownership import written_files

log = logging.getLogger(__name__)

MOST_NAMED = 10


@dataclass(frozen=True)
class Input:
    path: Path
    stem: str  # what to call its results, if no other input has taken that

    @property
    def location(self) -> str:
        """The absolute path, which is the same however its folder was named."""
        return os.path.join(os.path.realpath(self.path.parent), self.path.name)

    @cached_property
    def is_video(self) -> bool:
        return is_video(self.path)


class Frame(NamedTuple):
    """An image, or one frame of a video."""

    input: Input
    number: int | None = None  # None for an image
    time: float = 0  # in seconds from the start
    rate: float = 0  # of the video's overlay, in frames a second


@dataclass
class Inputs:
    """What a search found."""

    media: list[Input] = field(default_factory=list)  # each file once, in the order given
    skipped: list[Path] = field(default_factory=list)  # files in the folders, of kinds that are not read
    problems: list[str] = field(default_factory=list)  # a message for each path that is of no use

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Log an `InputError` of the block and add it to `problems`, so that the other inputs go on."""
        try:
            yield
        except InputError as error:
            self.report(error)

    def report(self, error: InputError) -> None:
        log.warning("%s", error)
        self.problems.append(str(error))

    def warn_of_skipped(self) -> None:
        """Name a few skipped files of each kind. A folder may hold thousands of label files."""
        by_suffix = defaultdict(list)
        for path in self.skipped:
            by_suffix[path.suffix.lower()].append(str(path))
        for suffix, names in by_suffix.items():
            kind = f"`{suffix}` files" if suffix else "files with no suffix"
            more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            remedy = " Convert them to JPEG, PNG or TIFF." if suffix in UNREAD_SUFFIXES else ""
            log.warning("Skipped %s%s: %s are not read.%s", ", ".join(names[:MOST_NAMED]), more, kind, remedy)


def find_inputs(paths: Sequence[Path], output: Path) -> Inputs:
    """Find the images and videos at these paths.

    Folders are searched at any depth, leaving out hidden files and the results of earlier commands.
    """
    inputs, media = Inputs(), dict[str, Input]()
    for path in paths:
        found = []
        if os.path.isdir(path):
            for file in _walk(path, output, inputs.problems):
                if file.suffix.lower() not in IMAGE_SUFFIXES | ANIMATION_SUFFIXES | VIDEO_SUFFIXES:
                    inputs.skipped.append(file)
                elif os.path.isfile(file):
                    found.append(Input(file, _stem(file.relative_to(path))))
                else:
                    inputs.problems.append(f"{file}: a broken link, or not a regular file.")
            if not found:
                inputs.problems.append(f"{path}: this folder has no image or video, other than earlier results.")
        elif os.path.isfile(path):
            found.append(Input(path, _stem(Path(path.name))))
        else:
            inputs.problems.append(f"{path}: no such file or folder.")
        for item in found:
            media.setdefault(item.location, item)
    inputs.media = list(media.values())
    inputs.skipped = [path for path in dict.fromkeys(inputs.skipped) if path not in paths]
    return inputs


def _walk(root: Path, output: Path, problems: list[str]) -> Iterator[Path]:
    def report(error: OSError) -> None:
        problems.append(f"{error.filename}: cannot list this folder ({error.strerror}).")

    results = {output.resolve() / name for name in written_files(output)}
    visited = set()
    for parent, folders, files in os.walk(root, onerror=report, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # a link back up the tree
            folders.clear()
            continue
        visited.add(real)
        results |= {real / name for name in written_files(real)}
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if not name.startswith(".") and real / name not in results:
                yield Path(parent, name)


def _stem(relative: Path) -> str:
    """Return the name for a file's results: `2024/june/a.jpg` gives `2024_june_a`."""
    joined = "_".join([*relative.parent.parts, relative.stem]).replace("\\", "_")
    return joined.encode(errors="replace")[-LONGEST_STEM:].decode(errors="ignore").replace("?", "_").lstrip(".") or "_"
