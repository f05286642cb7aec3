"""All the files under a data set's folder, and what the words in their names say."""

import os
import re
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path

from upsnet.data.filenames import Pairs, Pattern, files_matching, pair, suffix_of, walk
from upsnet.data.formats.table import find_format
from upsnet.data.records import Files, Settings, Source
from upsnet.io.fields import glimpse
from upsnet.io.images import IMAGE_SUFFIXES
from upsnet.storage.ownership import PREDICTIONS_MARK

DEPTH = 8  # levels below the root

OBJECT_WORDS = frozenset({"instance", "instances", "inst", "object", "objects"})
CLASS_WORDS = frozenset({"semantic", "semantics", "class", "classes", "trimap", "trimaps"})
LABEL_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "lbl", "seg", "segs", "segmentation", "segmentations", "gt", "truth"}
    | {
        "groundtruth",
        "groundtruths",
        "annotation",
        "annotations",
        "annot",
        "ann",
        "anno",
        "manual",
        "target",
        "targets",
    }
    | {"instance", "instances", "inst", "semantic", "trimap", "trimaps"}
)
IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "im", "photo", "photos", "raw", "rgb", "sat", "input", "inputs", "original"}
    | {"frame", "frames"}
)
# For pictures of labels, and for what a model made: Cellpose calls its predictions `cp_masks`.
PICTURE_WORDS = frozenset(
    {"vis", "viz", "visualization", "visualisation", "overlay", "overlays", "preview", "previews", "thumbnails"}
    | {"pred", "preds", "predict", "predicted", "prediction", "predictions", "cp", "flows", "outlines"}
)

_HASH = r"(?<![^\W_])(?=[0-9a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}(?![^\W_])"  # its letters and digits mean nothing
TOKEN = re.compile(_HASH + r"|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_a-zA-Z]+|\d+|(?s:.)")


def words(text: str) -> list[str]:
    """Return the runs of letters and of digits in a name, in lower case. `GroundTruth_01` has three."""
    return [token.lower() for token in TOKEN.findall(text) if token.isalnum()]


def names_labels(parts: Collection[str]) -> bool:
    """Tell whether any of these words stands for labels, even joined to another as in CamVid's `trainannot`."""
    return any(word in LABEL_WORDS or word.endswith(("annot", "masks", "labels")) for word in parts)


def folder_of(path: str) -> str:
    """Return a file's folder, with a slash at its end unless it is the root."""
    return path[: path.rfind("/") + 1]


def common_folder(folders: Collection[str]) -> str:
    """Return the deepest folder that holds all of these, in the form that `folder_of` gives."""
    return os.path.join(os.path.commonpath(list(folders)), "")


def says_predicted(file: Path) -> bool:
    return bool(re.search(rb'"description"\s*:\s*"Predictions of upsnet', glimpse(file)))


class Tree:
    """The files under a root, as paths that start there. So the root's own name never matters."""

    def __init__(self, root: Path, settings: Settings, labels: Path | None = None, images: Path | None = None) -> None:
        """With `labels` or `images`, only the files under those folders are offered as labels or as images."""
        self.root, self.settings, self.encoding = root, settings, settings.encoding
        self.folders: dict[str, list[str]] = {}  # the names in each
        self.predictions: list[Path] = []  # the data sets that `predict` wrote below the root
        self.taken: set[str] = set()  # the files of the formats found so far
        self.passed_over: dict[str, str] = {}  # files that were considered, with the reason why they are not used
        self.left_out: dict[str, str] = {}  # files that a split's patterns fit, but that it leaves out
        self.is_restricted = bool(labels or images)
        self._label_top, self._image_top = (self.prefix(top or root) for top in (labels, images))
        self._pairs = cache(self._pair)
        self._sorted = cache(
            lambda suffixes: sorted(path for each in suffixes for path in self._by_suffix.get(each, ()))
        )
        for top in (labels, images) if labels and images else (root,):
            for folder, names in walk(top, depth=DEPTH):
                if names == [PREDICTIONS_MARK] and folder != str(top):
                    self.predictions.append(Path(folder))
                else:
                    self.folders[self.prefix(folder)] = names
        for folder, names in list(self.folders.items()):
            if "panoptic.json" in names and says_predicted(root / folder / "panoptic.json"):
                for results in "panoptic/", "overlays/":
                    self.folders.pop(folder + results, None)

    def prefix(self, folder: str | Path) -> str:
        """Return a folder as a key of `folders`. One outside the root stays absolute."""
        return os.path.join(folder, "").removeprefix(os.path.join(self.root, ""))

    @cached_property
    def paths(self) -> list[str]:
        return [folder + name for folder, names in self.folders.items() for name in names]

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        by_suffix: dict[str, list[str]] = {}
        for path in self.paths:
            by_suffix.setdefault(suffix_of(path), []).append(path)
        return by_suffix

    def with_suffix(self, suffixes: Collection[str]) -> list[str]:
        """Return the files that have one of these suffixes, sorted."""
        return self._sorted(frozenset(suffixes))

    def free_labels(self, suffixes: Collection[str]) -> list[str]:
        """Return the files with these suffixes that may be labels, and that no format has taken."""
        return [
            path for path in self.with_suffix(suffixes) if path.startswith(self._label_top) and path not in self.taken
        ]

    def free_images(self) -> list[str]:
        images = self.with_suffix(IMAGE_SUFFIXES)
        return [path for path in images if path.startswith(self._image_top) and path not in self.taken]

    def under(self, folder: Path) -> list[str]:
        prefix = self.prefix(folder)
        return [path for path in self.paths if path.startswith(prefix)]

    def called(self, *names: str) -> list[Path]:
        """Return the folders that have one of these names, the shallowest first."""
        found = [folder for folder in self.folders if folder[:-1].rpartition("/")[2] in names]
        return [self.root / folder for folder in sorted(found, key=lambda folder: folder.count("/"))]

    def pairs(self, source: Source, files: Files) -> Pairs:
        """Return what a source's reader will pair by two of its patterns."""
        return self._pairs(source.root, files.images, files.labels, frozenset(find_format(source.format).suffixes))

    def labelled(self, source: Source) -> Iterator[list[str]]:
        """Yield the whole paths of the label files of each image of a source that has some."""
        by_image: dict[str, dict[str, None]] = {}
        for files in source.files:
            for image, labels in self.pairs(source, files).labels.items():
                if labels:
                    by_image.setdefault(image, {}).update(dict.fromkeys(labels))
        root = os.path.join(source.root, "")
        return ([label if label[0] == "/" else root + label for label in labels] for labels in by_image.values())

    def _pair(self, root: Path, images: str, labels: str, suffixes: frozenset[str]) -> Pairs:
        def candidates(pattern: Pattern, suffixes: Collection[str]) -> list[str]:
            is_listed = root == self.root and pattern.folder in self.folders
            return self.with_suffix(suffixes) if is_listed else files_matching(root, pattern, suffixes)

        first, second = Pattern(images), Pattern(labels)
        return pair(first, second, candidates(first, IMAGE_SUFFIXES), candidates(second, suffixes))
