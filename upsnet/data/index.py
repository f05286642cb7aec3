"""One compact file for each split, which every rank and worker maps into memory.

The file is a line of JSON that describes some arrays, then those arrays, and last a checksum of all that.
"""

import hashlib
import json
import mmap
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from upsnet.data.filenames import path_parts, result_names, stamp
from upsnet.data.listing import Listing
from upsnet.data.records import Annotation, Entry, ListedCategory, Problem, Role, read_each
from upsnet.errors import InputError
from upsnet.storage.atomic import replacing
from upsnet.storage.integrity import ChecksumError, file_checksum

FORMAT_VERSION = 4  # raise it too when a reader's results change

_IMAGE = np.dtype([("height", "<i4"), ("width", "<i4"), ("name_hash", "<u4"), ("file_size", "<i8")])
_SEGMENT = np.dtype([("id", "<i8"), ("category", "<i4"), ("crowd", "?"), ("box", "<f4", 4), ("area", "<f8")])
_ENDS, _BYTES = np.dtype("<i8"), np.dtype("u1")
_ARRAYS = {
    "images": _IMAGE,
    "segments": _SEGMENT,
    "roles": _BYTES,  # for each segment
    "segment_ends": _ENDS,  # for each image
    "shapes": _BYTES,
    "shape_ends": _ENDS,  # for each segment
    "texts": _BYTES,
    "text_ends": _ENDS,  # for each image
    "problems": _BYTES,
    "watched": _BYTES,  # a JSON list of paths
}
_TEXT_FIELDS = ("id", "file_name", "path", "label_path", "compared")
_RARE_FIELDS = {
    "encoding": "colors",
    "components": False,
    "parted": False,
    "ground": 0,
    "as_stored": False,
    "has_label_file": False,
}  # stored only where they differ


class Usage(NamedTuple):
    """How a category is used in a file."""

    segments: int
    crowds: int
    repeats: bool  # some image has several segments of it


class Index:
    """A stored `Listing`. It pickles as its path."""

    def __init__(self, path: Path, identity: str | None = None) -> None:
        """Raises `OSError` or `ValueError` if the file is missing, damaged or of another version.

        A worker gives the `identity` that its rank found, and then need not go over the file again.
        """
        self.path = path
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if identity is None:
                _verify(file, len(memory))
                file.seek(0)
            header, offset = json.loads(file.readline()), file.tell()
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError("another format version")
        self._header, self._arrays = header, {}
        for name, dtype in _ARRAYS.items():
            self._arrays[name] = np.frombuffer(memory, dtype, header["lengths"][name], offset)
            offset += self._arrays[name].nbytes
        self.images, self.segments, self.roles = (self._arrays[name] for name in ("images", "segments", "roles"))
        self.layout: str = header["layout"]
        self.labels, self.image_folder = Path(header["labels"]), Path(header["image_folder"])
        self.categories = [ListedCategory(*c)._replace(color=c[3] and tuple(c[3])) for c in header["categories"]]
        self.usage = [Usage(*usage) for usage in header["usage"]]
        self.ordered: bool = header["ordered"]
        self.coco_flags: bool = header["coco_flags"]
        self.has_label_images: bool = header["has_label_images"]
        self.assumptions: list[str] = header["assumptions"]
        self.repairs: dict[str, int] = header["repairs"]
        self.identity: str = header["identity"]  # a hash of the labels, and of the images' names and sizes
        self._stamps: str = header["stamps"]
        if identity not in (None, self.identity):
            raise InputError(f"{self.labels}: the data set has changed while in use. Start the command again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.identity)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def num_masks(self) -> int:
        return sum(usage.segments for usage in self.usage)

    def boxed(self, with_mask: bool) -> np.ndarray:
        """Return bool [S]: the objects labelled with a box, for which a mask has been made or has not."""
        return (self.roles == Role.BOXED) & ((np.diff(self._arrays["shape_ends"], prepend=0) > 0) == with_mask)

    def with_shapes(self, shapes: Mapping[int, Sequence[bytes]], folder: Path) -> "Index":
        """Return a copy, stored in `folder`, in which the boxed objects of some rows have these shapes.

        It keeps its identity, which is that of what the user labelled.
        """
        pieces = [self._arrays["shapes"][self._span("shape_ends", n)].tobytes() for n in range(len(self.segments))]
        for row, made in shapes.items():
            span = self._span("segment_ends", row)
            for position, shape in zip(np.flatnonzero(self.roles[span] == Role.BOXED), made, strict=True):
                pieces[span.start + position] = shape
        arrays = self._arrays | {"shapes": np.frombuffer(b"".join(pieces), _BYTES), "shape_ends": _ends(pieces)}
        digest = hashlib.sha256(json.dumps(self._header | {"lengths": None}).encode())
        for array in arrays.values():
            digest.update(array.data)
        path = folder / f"{digest.hexdigest()[:24]}.index"
        _write(path, self._header, arrays)  # other ranks and runs can only write the same bytes
        return Index(path)

    def is_fresh(self) -> bool:
        """Whether the files and folders that it was built from are as they were."""
        stamps = read_each(stamp, json.loads(self._arrays["watched"].tobytes()))  # in threads, on a network disk
        return _digest(map(str, stamps)) == self._stamps

    def entry(self, row: int, with_annotations: bool = True) -> Entry:
        text = json.loads(self._arrays["texts"][self._span("text_ends", row)].tobytes())
        height, width, _, file_size = self.images[row].item()
        entry = Entry(height=height, width=width, file_size=file_size, **text)
        span = self._span("segment_ends", row)
        for position in range(span.start, span.stop) if with_annotations else ():
            id_, category, crowd, box, area = self.segments[position].item()
            shape = self._arrays["shapes"][self._span("shape_ends", position)].tobytes()
            area, role = None if area < 0 else area, int(self.roles[position])
            entry.annotations.append(Annotation(id_, category, crowd, tuple(box.tolist()), shape, area, role))
        return entry

    def segment_rows(self) -> np.ndarray:
        """The image of each segment."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self._arrays["segment_ends"], prepend=0))

    def problems(self) -> list[Problem]:
        return [Problem(*problem) for problem in json.loads(self._arrays["problems"].tobytes())]

    def _span(self, name: str, row: int) -> slice:
        ends = self._arrays[name]
        return slice(int(ends[row - 1]) if row else 0, int(ends[row]))


def _reopen(path: Path, identity: str) -> Index:
    try:
        return Index(path, identity)
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: this index was lost while in use ({error}). Start the command again.") from error


def _verify(file: BinaryIO, size: int) -> None:
    """Read the file in blocks, so that its pages do not all count as this process's memory."""
    crc = 0
    while block := file.read(max(min(1 << 20, size - 4 - file.tell()), 0)):
        crc = zlib.crc32(block, crc)
    if file.read() != crc.to_bytes(4):
        raise ChecksumError


def write_index(path: Path, listing: Listing) -> None:
    entries = listing.entries
    arrays = _arrays(listing, entries)
    fingerprint = _fingerprint(listing, entries, arrays)
    label_paths = [Path(entry.label_path) for entry in entries if entry.label_path]
    is_mask = np.isin(arrays["roles"], (Role.MASK, Role.HIDDEN, Role.BOXED))
    rows = np.repeat(np.arange(len(entries)), np.diff(arrays["segment_ends"], prepend=0))
    header = {
        "format_version": FORMAT_VERSION,
        "layout": listing.layout,
        "labels": str(listing.source.labels),
        "image_folder": str(listing.image_folder),
        "categories": listing.categories,
        "usage": _usage(arrays["segments"][is_mask], rows[is_mask], len(listing.categories)),
        "ordered": listing.ordered,
        "coco_flags": listing.coco_flags,
        "has_label_images": bool(label_paths),
        "assumptions": listing.assumptions,
        "repairs": listing.problems.counts,
        "stamps": _digest(listing.stamps.values()),
        "identity": _digest([fingerprint, *map(str, read_each(file_checksum, label_paths))]),
    }
    _write(path, header, arrays)


def _write(path: Path, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    header = header | {"lengths": {name: len(array) for name, array in arrays.items()}}
    with replacing(path) as partial, partial.open("wb") as file:
        crc = 0
        for piece in (memoryview(json.dumps(header).encode() + b"\n"), *(arrays[name].data for name in _ARRAYS)):
            file.write(piece)
            crc = zlib.crc32(piece, crc)
        file.write(crc.to_bytes(4))


def _fingerprint(listing: Listing, entries: list[Entry], arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the labels but for label images. Stored results rely on it, so it must not change for the same data."""
    digest = hashlib.sha256(json.dumps([listing.categories, [(e.id, e.file_name) for e in entries]]).encode())
    for name in ("images", "segments", "segment_ends", "shapes"):  # the others hold this host's paths
        digest.update(arrays[name].data)
    if (arrays["roles"] > Role.HIDDEN).any():
        digest.update(np.maximum(arrays["roles"], Role.HIDDEN).data)
    if listing.ordered or any(entry.as_stored for entry in entries):
        digest.update(bytes([listing.ordered, *(entry.as_stored for entry in entries)]))
    return digest.hexdigest()[:32]


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]


def _arrays(listing: Listing, entries: list[Entry]) -> dict[str, np.ndarray]:
    annotations = [annotation for entry in entries for annotation in entry.annotations]
    label_names = result_names([entry.label_name or entry.file_name for entry in entries])
    texts = [_text(entry, name) for entry, name in zip(entries, label_names, strict=True)]
    folder = str(listing.image_folder)
    images = ((e.height, e.width, _name_hash(e.path, folder), e.file_size) for e in entries)
    rows = ((a.id, a.category, a.crowd, a.box, -1 if a.area is None else a.area) for a in annotations)
    return {
        "images": np.fromiter(images, _IMAGE, len(entries)),
        "segments": np.fromiter(rows, _SEGMENT, len(annotations)),
        "roles": np.frombuffer(bytes(annotation.role for annotation in annotations), _BYTES),
        "segment_ends": _ends(entry.annotations for entry in entries),
        "shapes": np.frombuffer(b"".join(annotation.shape for annotation in annotations), _BYTES),
        "shape_ends": _ends(annotation.shape for annotation in annotations),
        "texts": np.frombuffer(b"".join(texts), _BYTES),
        "text_ends": _ends(texts),
        "problems": np.frombuffer(json.dumps(listing.problems.listed).encode(), _BYTES),
        "watched": np.frombuffer(json.dumps(list(listing.stamps)).encode(), _BYTES),
    }


def _text(entry: Entry, label_name: str) -> bytes:
    fields = [*_TEXT_FIELDS, *(name for name, usual in _RARE_FIELDS.items() if getattr(entry, name) != usual)]
    return json.dumps({name: getattr(entry, name) for name in fields} | {"label_name": label_name}).encode()


def _ends(pieces: Iterable[Sequence[Any]]) -> np.ndarray:
    return np.cumsum(np.fromiter(map(len, pieces), _ENDS))


def _name_hash(path: str, folder: str) -> int:
    """Roboflow's augmented copies of a photo differ only after `.rf.`. They get one hash, to be held out together."""
    parts = path_parts(path.removeprefix(folder)) if path.startswith(folder) else path_parts(path)[-1:]
    name = re.sub(r"\.rf\.\w+\.\w+$", "", "/".join(parts))
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4])


def _usage(segments: np.ndarray, rows: np.ndarray, count: int) -> list[Usage]:
    category = segments["category"].astype(np.int64)
    pairs = np.sort(rows * count + category)
    repeated = set((pairs[1:][pairs[1:] == pairs[:-1]] % max(count, 1)).tolist())
    totals, crowds = (np.bincount(c, minlength=count).tolist() for c in (category, category[segments["crowd"]]))
    return [Usage(totals[i], crowds[i], i in repeated) for i in range(count)]
