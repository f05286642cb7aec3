"""The files that the images among predictions were made from, where `predict` had to encode them anew."""

import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

from upsnet.storage.ownership import PREDICTIONS_MARK

log = logging.getLogger(__name__)

ORIGINALS_KEY = "originals"  # in the mark: a `Content` for each such image, by its path within the folder


class Content(NamedTuple):
    """What tells one file's bytes from another's."""

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Content":
        data = path.read_bytes()
        return cls(len(data), hashlib.sha256(data).hexdigest())


class Originals:
    """Looks images up in the marks of the folders that hold them. Each mark is read once."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[Path, Content]] = {}

    def of(self, image: Path) -> Content | None:
        """The content of the file that an image was made from, or None if no mark names one."""
        return self._known_in(image.parent).get(image)

    def _known_in(self, folder: Path) -> dict[Path, Content]:
        if folder not in self._by_folder:
            if (folder / PREDICTIONS_MARK).is_file():
                self._by_folder[folder] = _read(folder / PREDICTIONS_MARK)
            else:
                self._by_folder[folder] = {} if folder == folder.parent else self._known_in(folder.parent)
        return self._by_folder[folder]


def _read(mark: Path) -> dict[Path, Content]:
    try:
        stated = json.loads(mark.read_bytes() or "{}").get(ORIGINALS_KEY, {})
        return {mark.parent / name: Content(int(each["size"]), str(each["sha256"])) for name, each in stated.items()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        log.warning("%s cannot be read (%s), so its images are matched with others by their bytes alone.", mark, error)
        return {}
