"""What the model finds. Classes index its `Categories`. Shapes: B images, K classes, H x W padded pixels."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

MASK_SIZE = 28

Size = tuple[int, int]  # height and width
Window = tuple[slice, slice]  # rows and columns


@dataclass(frozen=True)
class Detections:
    """The N objects of one image, best first."""

    boxes: Tensor  # float32 [N, 4]
    scores: Tensor  # float32 [N]
    classes: Tensor  # int64 [N]
    mask_logits: Tensor  # float32 [N, 28, 28], each spanning its box

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.boxes[rows], self.scores[rows], self.classes[rows], self.mask_logits[rows])

    def cpu(self) -> Self:
        return type(self)(*(column.cpu() for column in vars(self).values()))

    def resized(self, old: Size, new: Size) -> Self:
        """The same objects, once their image has gone from one size to another."""
        scale = torch.tensor([new[1] / old[1], new[0] / old[0]] * 2, dtype=self.boxes.dtype)
        return replace(self, boxes=self.boxes * scale.to(self.boxes.device, non_blocking=True))


class Slots(NamedTuple):
    """The detections of a batch, in a fixed number D of slots an image: best first, then empty ones, which score 0."""

    boxes: Tensor  # float32 [B, D, 4], in input pixels
    scores: Tensor  # float32 [B, D]
    classes: Tensor  # int64 [B, D]
    mask_logits: Tensor  # float32 [B, D, 28, 28]

    @classmethod
    def none(cls, images: int, device: torch.device) -> Self:
        scores = torch.zeros(images, 0, device=device)
        return cls(scores.view(images, 0, 4), scores, scores.long(), scores.view(images, 0, MASK_SIZE, MASK_SIZE))

    @classmethod
    def of(cls, found: Detections) -> Self:
        """A batch of one image, with no empty slots."""
        return cls(found.boxes[None], found.scores[None], found.classes[None], found.mask_logits[None])

    def detections(self, image: int, min_score: float = 0) -> Detections:
        """Those of one image that score above `min_score`. The host waits for their number."""
        return self.of_image(image)[: int((self.scores[image] > min_score).sum())]

    def of_image(self, image: int) -> Detections:
        """All of one image's slots, the empty ones too."""
        return Detections(*(column[image] for column in self))


class TopLogits(NamedTuple):
    """One image's semantic logits, thinned to the k strongest channels of each cell, as all might not fit in memory."""

    values: Tensor  # float16 [k, h, w], the strongest first
    channels: Tensor  # int16 [k, h, w]
    num_channels: int  # K

    @classmethod
    def empty(cls, num_channels: int, kept: int, grid: Size, device: torch.device) -> Self:
        values = torch.empty(kept, *grid, dtype=torch.float16, device=device)
        return cls(values, torch.empty_like(values, dtype=torch.int16), num_channels)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.num_channels, *self.values.shape[1:]

    @property
    def device(self) -> torch.device:
        return self.values.device

    def store(self, window: Window, logits: Tensor) -> None:
        self.values[:, *window], self.channels[:, *window] = logits.topk(len(self.values), dim=0)

    def dense(self, window: Window) -> Tensor:
        """float32 [K, ., .]. The channels that were left out get the weakest value that was kept."""
        values = self.values[:, *window].float()
        return values[-1].repeat(self.num_channels, 1, 1).scatter_(0, self.channels[:, *window].long(), values)


class ModelOutput(NamedTuple):
    """The heads' outputs for a batch, before the panoptic head joins them."""

    semantic: Tensor  # float32 [B, K, H / 4, W / 4] logits; `model.learn_unlabelled` adds a last channel
    sizes: Tensor  # int64 [B, 2]: each input's height and width before padding
    instances: Slots  # for the panoptic head
    for_ap: Slots | None = None  # the longer list, with NMS per class, that box and mask AP are scored on
    tile: int | None = None  # the side of the tiles, where the batch is one image that was stitched from them
    top_channels: Tensor | None = None  # where `semantic` was thinned: the two are the tensors of `TopLogits`


@dataclass(frozen=True)
class Segmentation:
    """The S segments of one image of h x w pixels: stuff by class, then instances, best first."""

    ids: Tensor  # int32 [h, w]: 0 is void, and id i has row i - 1 below
    classes: Tensor  # int64 [S]
    scores: Tensor  # float32 [S]; 1 for stuff
    semantic: Tensor  # int16 [h, w]: the semantic head's own class for each pixel; empty where it was not wanted
    detections: Detections | None = None  # `ModelOutput.for_ap`, in the pixels of `ids`
    stuff_areas: Tensor | None = None  # int64 for each stuff class: what `test.stuff_area_limit` was compared with

    def cpu(self) -> Self:
        """The same in the host's memory."""
        return replace(self, **{name: part.cpu() for name, part in vars(self).items() if part is not None})
