"""What the data pipeline hands to the model.

Shapes: B images, H x W pixels with C channels, N objects, K crowds, S segments. Boxes are continuous `x1 y1 x2 y2` in
pixels: a box over pixels 3..5 has `x1=3, x2=6`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

ANCHOR_STRIDES = (4, 8, 16, 32, 64)  # of the pyramid's levels P2 to P6, which anchors are fitted to and laid on


@dataclass(frozen=True)
class Target:
    """The labels of one image after augmentation.

    In `ids`, 0 is void, 1..N are the objects in the order of `boxes`, and crowds and stuff follow. For a model
    that learns unlabelled pixels, those are a last segment, whose class is one past the categories. In partial labels
    they are one too, with the class VOID.
    """

    ids: Tensor  # int32 [H, W], not padded
    classes: Tensor  # int64 [1 + S]: the class of each id, starting with VOID
    boxes: Tensor  # float32 [N, 4], tight around each object's whole mask
    crowd_boxes: Tensor  # float32 [K, 4]
    seed: int  # below 2**63; decides which anchors, RoIs and instances are sampled
    # float32 [I, 4], around objects that are neither foreground nor background
    ignored_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))
    # int32 [L, H, W]: the ids of the objects that lie beneath those in `ids`, where labels overlap
    covered: Tensor = field(default_factory=lambda: torch.zeros(0, 0, 0, dtype=torch.int32))
    is_partial: bool = False  # objects may lie where there is no label, or only one of stuff

    def holds(self, objects: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Check whether the whole masks of `objects`, counted from 0, hold these pixels. All three broadcast."""
        own, pixels = (objects + 1).int(), rows * self.ids.shape[1] + columns
        return reduce(torch.logical_or, (layer.take(pixels) == own for layer in (self.ids, *self.covered)))

    @property
    def object_classes(self) -> Tensor:
        """int64 [N]."""
        return self.classes[1 : 1 + len(self.boxes)]

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, seed=self.seed, is_partial=self.is_partial, **tensors)


@dataclass(frozen=True)
class Sample:
    image: Tensor  # [H, W, C]: uint8 RGB, or float32 for a model with `pixel_ranges`
    target: Target
    name: str  # the image's file, for messages


class Images(NamedTuple):
    pixels: Tensor  # [B, H, W, C], padded at the bottom and right
    sizes: Tensor  # int64 [B, 2]: height and width before padding

    @classmethod
    def stack(cls, images: Sequence[Tensor]) -> Self:
        """Pad [h, w, C] images to the largest."""
        sizes = [image.shape[:2] for image in images]
        pixels = images[0].new_zeros(len(images), *map(max, zip(*sizes, strict=True)), images[0].shape[2])
        for padded, image in zip(pixels, images, strict=True):
            padded[: image.shape[0], : image.shape[1]] = image
        return cls(pixels, torch.tensor(sizes).to(pixels.device, non_blocking=True))


@dataclass(frozen=True)
class Batch:
    """The images of one micro-batch."""

    images: Images
    targets: list[Target]
    names: list[str]

    @classmethod
    def collate(cls, samples: Sequence[Sample]) -> Self:
        return cls(Images.stack([s.image for s in samples]), [s.target for s in samples], [s.name for s in samples])

    def __len__(self) -> int:
        return len(self.names)

    def map(self, move: Callable[[Tensor], Tensor]) -> Self:
        images = Images(*map(move, self.images))
        return replace(self, images=images, targets=[target.map(move) for target in self.targets])

    def pin_memory(self) -> Self:
        return self.map(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


@dataclass(frozen=True)
class Losses:
    """The scalars of a micro-batch. Each sums over its images, so dividing by the global batch size gives a mean."""

    terms: dict[str, Tensor] = field(default_factory=dict)  # weighted losses; training minimises their sum
    stats: dict[str, Tensor] = field(default_factory=dict)  # accuracies and dropped proposals, for the log

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(self.terms | other.terms, self.stats | other.stats)
