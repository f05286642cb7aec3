"""What the model finds. Classes index its `Categories`. Shapes: B images, K classes, H x W padded pixels."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

MASK_SIZE = 28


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

    def detections(self, image: int, min_score: float = 0) -> Detections:
        """Those of one image that score above `min_score`. The host waits for their number."""
        count = int((self.scores[image] > min_score).sum())
        return Detections(*(column[image, :count] for column in self))


class Raw(NamedTuple):
    """The heads' outputs for a batch, before the panoptic head joins them."""

    semantic: Tensor  # float32 [B, K, H / 4, W / 4] logits; `model.learn_unlabelled` adds a last channel
    sizes: Tensor  # int64 [B, 2]: each input's height and width before padding
    instances: Slots  # for the panoptic head
    for_ap: Slots | None = None  # the longer list, with NMS per class, that box and mask AP are scored on


@dataclass(frozen=True)
class Segmentation:
    """The S segments of one image of h x w pixels: stuff by class, then instances, best first."""

    ids: Tensor  # int32 [h, w]: 0 is void, and id i has row i - 1 below
    classes: Tensor  # int64 [S]
    scores: Tensor  # float32 [S]; 1 for stuff
    semantic: Tensor  # int64 [h, w]: the semantic head's own class for each pixel
    detections: Detections | None = None  # `Raw.for_ap`, in the pixels of `ids`
