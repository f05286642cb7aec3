"""Images without labels, as a split that training samples can be drawn from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from upsnet.data.labels import Labelled
from upsnet.data.split import ImageInfo, SegmentTable, Split
from upsnet.io.images import read_pixels


@dataclass(frozen=True, eq=False, kw_only=True)
class Unlabelled(Split):
    """It has files in place of `parts`. Every pixel of them is unknown."""

    files: list[str]
    sizes: np.ndarray  # [N, 2]
    digest: str  # of their pixels

    @classmethod
    def of(cls, train: Split, files: list[str], sizes: np.ndarray, digest: str = "") -> Self:
        """Return these images, with the classes of a training split."""
        return cls("unlabelled", train.categories, (), {}, files=files, sizes=sizes, digest=digest)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def identity(self) -> str:
        return self.digest

    def info(self, i: int) -> ImageInfo:
        return ImageInfo(i, self.files[i], Path(self.files[i]), str(i), *self.sizes[i].tolist())

    def read(self, i: int, mark_ignored: bool = False, with_covered: bool = False) -> Labelled:
        image = read_pixels(self.files[i])
        nothing = np.zeros(image.shape[:2], np.int32), np.zeros(0, np.int64), np.zeros(0, bool)
        return Labelled(image, *nothing, is_partial=True)

    def image_sizes(self) -> np.ndarray:
        return self.sizes

    def segment_table(self) -> SegmentTable:
        return SegmentTable(np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool), np.zeros((0, 4), np.float32))
