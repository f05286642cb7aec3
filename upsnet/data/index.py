"""One compact file for each split, which every rank and worker maps into memory.

The file is a line of JSON that describes some arrays, and then those arrays.
"""

import hashlib
import json
import mmap
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upsnet.data.filenames import path_parts, result_names
from upsnet.data.records import Entry, Layout, ListedCategory, Listing, Problem, Segment
from upsnet.errors import InputError
from upsnet.storage.atomic import replacing

FORMAT_VERSION = 1  # raise it too when a reader's results change

_IMAGE = np.dtype([("height", "<i4"), ("width", "<i4"), ("name_hash", "<u4"), ("file_size", "<i8")])
_SEGMENT = np.dtype([("id", "<i8"), ("category", "<i4"), ("crowd", "?"), ("box", "<f4", 4), ("area", "<f8")])
_ENDS, _BYTES = np.dtype("<i8"), np.dtype("u1")
_ARRAYS = {
    "images": _IMAGE,
    "segments": _SEGMENT,
    "segment_ends": _ENDS,  # for each image
    "shapes": _BYTES,
    "shape_ends": _ENDS,  # for each segment
    "texts": _BYTES,
    "text_ends": _ENDS,  # for each image
    "problems": _BYTES,
}


class Usage(NamedTuple):
    """How a category is used in a file."""

    segments: int
    crowds: int
    repeats: bool  # some image has several segments of it


class Index:
    """A stored `Listing`. It pickles as its path."""

    def __init__(self, path: Path, fingerprint: str | None = None) -> None:
        """Raises `OSError` or `ValueError` if the file is missing, damaged or of another version."""
        self.path = path
        with path.open("rb") as file:
            header = json.loads(file.readline())
            if not isinstance(header, dict) or header.get("format_version") != FORMAT_VERSION:
                raise ValueError("another format version")
            offset, memory = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._arrays = {}
        for name, dtype in _ARRAYS.items():
            self._arrays[name] = np.frombuffer(memory, dtype, header["lengths"][name], offset)
            offset += self._arrays[name].nbytes
        self.images, self.segments = self._arrays["images"], self._arrays["segments"]
        self.layout: Layout = header["layout"]
        self.labels, self.image_folder = Path(header["labels"]), Path(header["image_folder"])
        self.categories = [ListedCategory(*c)._replace(color=c[3] and tuple(c[3])) for c in header["categories"]]
        self.usage = [Usage(*usage) for usage in header["usage"]]
        self.repairs: dict[str, int] = header["repairs"]
        self.stamps: dict[str, str] = header["stamps"]
        self.fingerprint: str = header["fingerprint"]
        if fingerprint not in (None, self.fingerprint):
            raise InputError(f"{self.labels}: the data set has changed while in use. Start the command again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self.fingerprint)

    def __len__(self) -> int:
        return len(self.images)

    def entry(self, row: int, with_segments: bool = True) -> Entry:
        text = json.loads(self._arrays["texts"][self._span("text_ends", row)].tobytes())
        height, width, _, file_size = self.images[row].item()
        entry = Entry(height=height, width=width, file_size=file_size, **text)
        span = self._span("segment_ends", row)
        for position in range(span.start, span.stop) if with_segments else ():
            id_, category, crowd, box, area = self.segments[position].item()
            shape = self._arrays["shapes"][self._span("shape_ends", position)].tobytes()
            entry.segments.append(Segment(id_, category, crowd, tuple(box.tolist()), shape, None if area < 0 else area))
        return entry

    def segment_rows(self) -> np.ndarray:
        """The image of each segment."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self._arrays["segment_ends"], prepend=0))

    def problems(self) -> list[Problem]:
        return [Problem(*problem) for problem in json.loads(self._arrays["problems"].tobytes())]

    def _span(self, name: str, row: int) -> slice:
        ends = self._arrays[name]
        return slice(int(ends[row - 1]) if row else 0, int(ends[row]))


def write_index(path: Path, listing: Listing, labels: Path, stamps: dict[str, str]) -> None:
    arrays = _arrays(listing)
    digest = hashlib.sha256(json.dumps([listing.categories, [(e.id, e.file_name) for e in listing.entries]]).encode())
    for name in ("images", "segments", "segment_ends", "shapes"):  # the others hold this host's paths
        digest.update(arrays[name].data)
    header = {
        "format_version": FORMAT_VERSION,
        "lengths": {name: len(array) for name, array in arrays.items()},
        "layout": listing.layout,
        "labels": str(labels),
        "image_folder": str(listing.image_folder),
        "categories": listing.categories,
        "usage": _usage(arrays["segments"], arrays["segment_ends"], len(listing.categories)),
        "repairs": listing.problems.counts,
        "stamps": stamps,
        "fingerprint": digest.hexdigest()[:32],
    }
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(json.dumps(header).encode() + b"\n")
        for name in _ARRAYS:
            file.write(arrays[name].data)


def _arrays(listing: Listing) -> dict[str, np.ndarray]:
    entries = listing.entries
    segments = [segment for entry in entries for segment in entry.segments]
    label_names = result_names([entry.label_name or entry.file_name for entry in entries])
    fields = ("id", "file_name", "path", "label_path", "audited")
    texts = [
        json.dumps({field: getattr(entry, field) for field in fields} | {"label_name": name}).encode()
        for entry, name in zip(entries, label_names, strict=True)
    ]
    folder = str(listing.image_folder)
    images = ((e.height, e.width, _name_hash(e.path, folder), e.file_size) for e in entries)
    rows = ((s.id, s.category, s.crowd, s.box, -1 if s.area is None else s.area) for s in segments)
    return {
        "images": np.fromiter(images, _IMAGE, len(entries)),
        "segments": np.fromiter(rows, _SEGMENT, len(segments)),
        "segment_ends": _ends(entry.segments for entry in entries),
        "shapes": np.frombuffer(b"".join(segment.shape for segment in segments), _BYTES),
        "shape_ends": _ends(segment.shape for segment in segments),
        "texts": np.frombuffer(b"".join(texts), _BYTES),
        "text_ends": _ends(texts),
        "problems": np.frombuffer(json.dumps(listing.problems.listed).encode(), _BYTES),
    }


def _ends(pieces: Iterable[Sequence[Any]]) -> np.ndarray:
    return np.cumsum(np.fromiter(map(len, pieces), _ENDS))


def _name_hash(path: str, folder: str) -> int:
    """Roboflow's augmented copies of a photo differ only after `.rf.`. They get one hash, to be held out together."""
    parts = path_parts(path.removeprefix(folder)) if path.startswith(folder) else path_parts(path)[-1:]
    name = re.sub(r"\.rf\.\w+\.\w+$", "", "/".join(parts))
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4])


def _usage(segments: np.ndarray, ends: np.ndarray, count: int) -> list[Usage]:
    category = segments["category"].astype(np.int64)
    pairs = np.sort(np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0)) * count + category)
    repeated = set((pairs[1:][pairs[1:] == pairs[:-1]] % max(count, 1)).tolist())
    totals, crowds = (np.bincount(c, minlength=count).tolist() for c in (category, category[segments["crowd"]]))
    return [Usage(totals[i], crowds[i], i in repeated) for i in range(count)]
