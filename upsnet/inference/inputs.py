"""From the paths that the user names to the images and videos behind them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from upsnet.data.images import IMAGE_SUFFIXES
from upsnet.inference.video import VIDEO_SUFFIXES
from upsnet.storage.ownership import written_files

LONGEST_STEM = 200  # bytes; file systems allow 255 for a whole name


@dataclass(frozen=True)
class Input:
    path: Path
    stem: str  # what to call its results, if no other input has taken that

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(paths: Sequence[Path], output: Path) -> tuple[list[Input], list[str]]:
    """Each file once, in the order given, and a message for each path that is of no use.

    Folders are searched at any depth, leaving out hidden files and the results of earlier runs.
    """
    inputs: dict[str, Input] = {}
    problems: list[str] = []
    for path in paths:
        if os.path.isdir(path):
            found = [Input(file, _stem(file.relative_to(path))) for file in _walk(path, output, problems)]
            if not found:
                problems.append(f"{path}: there is no image or video in this folder, other than earlier results.")
        elif os.path.isfile(path):
            found = [Input(path, _stem(Path(path.name)))]
        else:
            found = []
            problems.append(f"{path}: no such file or folder.")
        for item in found:
            inputs.setdefault(os.path.join(os.path.realpath(item.path.parent), item.path.name), item)
    return list(inputs.values()), problems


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
            suffix = Path(name).suffix.lower()
            is_media = suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES
            if is_media and not name.startswith(".") and real / name not in results:
                yield Path(parent, name)


def _stem(relative: Path) -> str:
    """`2024/june/a.jpg` gives `2024_june_a`."""
    joined = "_".join([*relative.parent.parts, relative.stem]).replace("\\", "_")
    return joined.encode(errors="replace")[-LONGEST_STEM:].decode(errors="ignore").replace("?", "_").lstrip(".") or "_"
