"""Model-made masks for the objects that were labelled with only a box. They are trained on, and never scored against.

Each image's masks are cached as soon as they are made, so an interrupted command loses one image's work. Ranks take
the images in turn and exchange the outcomes, so that all of them train on the very same masks.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as once
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from upsnet.config import DataConfig
from upsnet.console import progress
from upsnet.data import sam
from upsnet.data.filenames import stamp
from upsnet.data.index import Index
from upsnet.data.records import Entry, Role
from upsnet.data.split import Split, read_entry
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage, to_rgb
from upsnet.storage import cache_folder
from upsnet.storage.atomic import replacing

log = logging.getLogger(__name__)

INSTALL = "Run `pip install '.[boxes]'` in upsnet's source, or `pip install transformers`"
_VERSION = 1  # of the cached masks; raise it when `sam` gives others
_FEW = 0.1  # of the segments: so many boxes are strays among masks, which training can do without


class Ranks(Protocol):
    rank: int
    size: int

    def allgather(self, value: Any, /) -> list[Any]: ...


def can_make_masks() -> bool:
    return find_spec("transformers") is not None


def check_few_boxes(split: Split) -> list[str]:
    """Refuse a split that needs model-made masks where none can be made. If it has few boxes, log and return a note."""
    if not (count := split.num_boxes()):
        return []
    found = f"{count} objects in {split.name} have only a box, and making their masks needs the package transformers."
    if count > _FEW * len(split.segment_table().classes):
        raise InputError(f"{found} {INSTALL}. `data.masks_from_boxes=null` does without these objects.")
    log.warning("%s", note := f"{found} They are ignored. {INSTALL}, to learn from them.")
    return [note]


def with_made_masks(
    splits: Sequence[Split],
    config: DataConfig,
    device: torch.device,
    cluster: Ranks | None = None,
    cache: Path | None = None,
) -> list[Split]:
    """Return the splits with a mask in each box, but for those that fail the check. Every rank must call it.

    The first split is the one that is trained on. `cache` replaces the usual folder.
    """
    gather = cluster.allgather if cluster else lambda value: [value]
    rank, size = (cluster.rank, cluster.size) if cluster else (0, 1)
    parts = [part for split in splits for part in split.parts]
    indexes: dict[Path, Index] = {part.index.path: part.index for part in parts}
    rows = [(part, part.index.segment_rows()[part.boxed(False) | part.boxed(True)].tolist()) for part in parts]
    images = list(dict.fromkeys((part.index.path, row) for part, own in rows for row in own))
    if not images or not (name := config.masks_from_boxes):
        return list(splits)
    if not all(gather(can_make_masks())):
        check_few_boxes(splits[0])
        return list(splits)
    folder, model = (cache or cache_folder()) / "masks", once(lambda: sam.Sam(name, device))
    version = _VERSION, name, sam.REVISIONS.get(name) or stamp(str(Path(name).expanduser() / "model.safetensors"))
    made: dict[Path, dict[int, list[bytes]]] = defaultdict(dict)
    with progress(len(images), f"Making masks from boxes with {name}", visible=rank == 0) as bar:
        for start in range(0, len(images), size):
            turn = images[start : start + size]
            entries = [indexes[path].entry(row) for path, row in turn]
            files = [_file(folder, version, entry) for entry in entries]
            own = _masks(entries[rank], files[rank], model) if rank < len(turn) else None
            for (path, row), file, shapes in zip(turn, files, gather(own), strict=False):
                if shapes:
                    made[path][row] = shapes
                    if _stored(file) != shapes:  # another host made them
                        _store(file, shapes)
            bar.advance(len(turn))
    indexes |= {path: indexes[path].with_shapes(shapes, folder) for path, shapes in made.items()}
    return [replace(s, parts=tuple(replace(p, index=indexes[p.index.path]) for p in s.parts)) for s in splits]


def account(split: Split, config: DataConfig) -> str | None:
    """Say which of a split's masks are model-made, if any are."""
    made, failed = split.num_boxes(with_mask=True), split.num_boxes()
    if not made:
        return None
    return (
        f"{made} of the {len(split.segment_table().classes)} segments in {split.name} were labelled with a box, and "
        f"their masks are model-made, by {config.masks_from_boxes}."
        + f" The masks of another {failed} boxes fail the check, so those objects are ignored." * bool(failed)
        + " `upsnet check-data ROOT --masks DIR` writes them out, to correct."
    )


def _boxes(entry: Entry) -> np.ndarray:
    return np.array([annotation.box for annotation in entry.annotations if annotation.role == Role.BOXED])


def _file(folder: Path, version: object, entry: Entry) -> Path:
    facts = version, entry.path, stamp(entry.path), entry.height, entry.width, entry.as_stored, _boxes(entry).tolist()
    key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
    return folder / key[:2] / key


def _masks(entry: Entry, file: Path, model: Callable[[], sam.Sam]) -> list[bytes] | None:
    """Return the packed shape of each box from the cache, or make them. An unreadable image has none."""
    if shapes := _stored(file):
        return shapes
    try:
        image = to_rgb(read_entry(entry))
    except UnreadableImage as error:  # it is named and counted where it is used
        log.debug("No masks are made: %s", error)
        return None
    _store(file, shapes := model()(image, _boxes(entry)))
    return shapes


def _store(file: Path, shapes: list[bytes]) -> None:
    content = b"\n".join(shapes)  # run-length masks are printable text
    with replacing(file) as partial:
        partial.write_bytes(hashlib.sha256(content).digest() + content)


def _stored(file: Path) -> list[bytes] | None:
    """Return the shapes in a file of the cache, or None if it is missing or damaged."""
    content = file.read_bytes() if file.exists() else b""
    return content[32:].split(b"\n") if content[:32] == hashlib.sha256(content[32:]).digest() else None
