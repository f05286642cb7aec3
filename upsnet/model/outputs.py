"""What the model finds in one image. Classes index its `Categories`."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Detections:
    """D objects, best first."""

    boxes: Tensor  # float32 [D, 4]
    scores: Tensor  # float32 [D]
    classes: Tensor  # int64 [D]
    mask_logits: Tensor  # float32 [D, 28, 28], each spanning its box


@dataclass(frozen=True)
class Segmentation:
    """S segments at the original image size: stuff by class, then instances, best first."""

    ids: Tensor  # int32 [H, W]: 0 is void, and id i has row i - 1 below
    classes: Tensor  # int64 [S]
    scores: Tensor  # float32 [S]; 1 for stuff
    semantic: Tensor  # int64 [H, W]: the semantic head's own class for each pixel
    detections: Detections | None = None  # the longer list that box and mask AP are scored on
