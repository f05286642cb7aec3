"""From the paths that the user names to the images and videos behind them."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from upsnet.errors import InputError
from upsnet.io.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from upsnet.io.video import ANIMATION_SUFFIXES, VIDEO_SUFFIXES, is_video
from upsnet.storage.atomic import LONGEST_STEM
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.ownership import LEDGER, written_files

log = logging.getLogger(__name__)

MOST_NAMED = 10


class Input(NamedTuple):
    path: Path
    stem: str  # what to call its results, if no other input has taken that
    location: str  # the absolute path, which is the same however its folder was named
    stamp: str  # which changes when the file does
    is_video: bool


class Frame(NamedTuple):
    """An image, or one frame of a video."""

    input: Input
    number: int | None = None  # None for an image
    time: float = 0  # in seconds from the start
    rate: float = 0  # of the video's overlay, in frames a second
    picture: np.ndarray | None = None  # of a video's frame: uint8 [H, W, 3]

    @property
    def key(self) -> str:
        """What a later command knows these very pixels by."""
        return f"{self.input.location} {self.input.stamp} {self.number}"

    @property
    def ending(self) -> str:
        """What follows the video's stem in the name of a frame."""
        return f"_{self.number:06d}"


class Inputs:
    """What a search found."""

    def __init__(self) -> None:
        self.by_location = DiskDict(lambda fields: Input(Path(fields[0]), *fields[1:]))
        self.media = self.by_location.values()  # each file once, in the order given
        self.skipped: list[str] = []  # files in the folders, of kinds that are not read
        self.problems: list[str] = []  # a message for each path that is of no use

    def add(self, path: Path, relative: Path) -> None:
        """Add a file, whose results are named after its `relative` path, unless it is there already."""
        if (location := os.path.join(os.path.realpath(path.parent), path.name)) not in self.by_location:
            status = path.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns}"
            self.by_location[location] = Input(path, _stem(relative), location, stamp, is_video(path))

    def report(self, error: InputError) -> None:
        """Log what is wrong with an input and add it to `problems`, so that the others go on."""
        log.warning("%s", error)
        self.problems.append(str(error))

    def warn_of_skipped(self) -> None:
        """Name a few skipped files of each kind. A folder may hold thousands of label files."""
        by_suffix = defaultdict(list)
        for name in self.skipped:
            by_suffix[Path(name).suffix.lower()].append(name)
        for suffix, names in by_suffix.items():
            kind = f"`{suffix}` files" if suffix else "files with no suffix"
            more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            remedy = " Convert them to JPEG, PNG or TIFF." if suffix in UNREAD_SUFFIXES else ""
            log.warning("Skipped %s%s: %s are not read.%s", ", ".join(names[:MOST_NAMED]), more, kind, remedy)


def find_inputs(paths: Sequence[Path], output: Path) -> Inputs:
    """Find the images and videos at these paths.

    Folders are searched at any depth, leaving out hidden files and the results of earlier commands.
    """
    inputs = Inputs()
    for path in paths:
        if os.path.isdir(path):
            has_media = False
            for file in _walk(path, output, inputs.problems):
                if file.suffix.lower() not in IMAGE_SUFFIXES | ANIMATION_SUFFIXES | VIDEO_SUFFIXES:
                    inputs.skipped.append(str(file))
                elif os.path.isfile(file):
                    inputs.add(file, file.relative_to(path))
                    has_media = True
                else:
                    inputs.problems.append(f"{file}: a broken link, or not a regular file.")
            if not has_media:
                inputs.problems.append(f"{path}: this folder has no image or video, other than earlier results.")
        elif os.path.isfile(path):
            inputs.add(path, Path(path.name))
        else:
            inputs.problems.append(f"{path}: no such file or folder.")
    named = set(map(str, paths))
    inputs.skipped = [name for name in dict.fromkeys(inputs.skipped) if name not in named]
    return inputs


def _walk(root: Path, output: Path, problems: list[str]) -> Iterator[Path]:
    def report(error: OSError) -> None:
        problems.append(f"{error.filename}: cannot list this folder ({error.strerror}).")

    def leave_out_results_in(folder: Path) -> None:
        if os.path.isfile(folder / LEDGER):
            results.update((os.path.join(folder, os.path.normpath(name)), None) for name in written_files(folder))

    results, visited = DiskDict[None](), DiskDict[None]()
    leave_out_results_in(output.resolve())
    for parent, folders, files in os.walk(root, onerror=report, followlinks=True):
        real = Path(parent).resolve()
        if str(real) in visited:  # a link back up the tree
            folders.clear()
            continue
        visited[str(real)] = None
        leave_out_results_in(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if not name.startswith(".") and os.path.join(real, name) not in results:
                yield Path(parent, name)


def _stem(relative: Path) -> str:
    """Return the name for a file's results: `2024/june/a.jpg` gives `2024_june_a`."""
    joined = "_".join([*relative.parent.parts, relative.stem]).replace("\\", "_")
    return joined.encode(errors="replace")[-LONGEST_STEM:].decode(errors="ignore").replace("?", "_").lstrip(".") or "_"
