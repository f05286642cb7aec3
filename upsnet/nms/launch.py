"""Tensors in and out of the NMS and proposal kernels, and the case on which the CUDA ones must match the CPU's.

`kernels` is `_cpu` or `_cuda`, whose signatures agree.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

ProposalTensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def nms_outputs(boxes: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(limit, dtype=torch.int64), boxes.new_empty((), dtype=torch.int64)


def nms(kernels: ModuleType, boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    keep, count = nms_outputs(boxes, limit)
    kernels.nms(boxes.float().contiguous(), scores.float().contiguous(), iou_threshold, keep, count)
    return keep, count


def proposal_outputs(image_sizes: Tensor, post_nms: int) -> ProposalTensors:
    images = image_sizes.shape[0]
    boxes = image_sizes.new_empty((images, post_nms, 4), dtype=torch.float32)
    scores = image_sizes.new_empty((images, post_nms), dtype=torch.float32)
    counts, non_finite, degenerate = (image_sizes.new_empty(images, dtype=torch.int64) for _ in range(3))
    return boxes, scores, counts, non_finite, degenerate


def proposals(
    kernels: ModuleType,
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchor_shapes: Tensor,
    strides: Sequence[int],
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> ProposalTensors:
    outputs = proposal_outputs(image_sizes, post_nms)
    kernels.proposals(
        [level.float().permute(0, 2, 3, 1).contiguous() for level in logits],
        [level.float() for level in deltas],  # few are read, so any strides will do
        anchor_shapes.float().contiguous(),
        strides,
        image_sizes.float().contiguous(),
        pre_nms,
        iou_threshold,
        min_size,
        outputs,
    )
    return outputs


def disagreement(kernels: ModuleType, device: torch.device, reference: ModuleType) -> str | None:
    """Return the first result that `kernels` get wrong on `device`, if any."""
    expected = _results(reference, torch.device("cpu"))
    for name, found in _results(kernels, device).items():
        if not torch.allclose(found.cpu().double(), expected[name].double(), rtol=0, atol=1e-3):
            return name
    return None


def _results(kernels: ModuleType, device: torch.device) -> dict[str, Tensor]:
    """Run a case with ties, NaN, empty boxes, several overlap tiles, and more scores than one block sorts."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").float()

    corners = integers(0, 100, 1500, 2)
    boxes, scores = torch.cat([corners, corners + integers(0, 40, 1500, 2)], 1), integers(0, 500, 1500)
    boxes[7, 1] = scores[11] = torch.nan
    kept = nms(kernels, boxes.to(device), scores.to(device), 0.5, 1500)

    logits = [integers(-200, 200, 2, 3, side, side) for side in (24, 12)]
    deltas = [integers(-8, 8, 2, 12, side, side) / 8 for side in (24, 12)]
    logits[0][1, 2, 3, 4] = torch.nan
    for level in deltas:
        # Devices round exp differently, which could tip an overlap over the threshold. They agree on exp(0).
        level[:, 2::4] = level[:, 3::4] = 0
    proposed = proposals(
        kernels,
        [level.to(device) for level in logits],
        [level.to(device) for level in deltas],
        integers(16, 48, 2, 3, 2).to(device),
        [4, 8],
        integers(70, 96, 2, 2).to(device),
        pre_nms=300,
        post_nms=200,
        iou_threshold=0.5,
        min_size=0.0,
    )
    names = ["NMS indices", "NMS counts", "proposals", "scores", "counts", "non-finite counts", "degenerate counts"]
    return dict(zip(names, [*kept, *proposed], strict=True))
