"""Tensors in and out of the NMS and proposal kernels. `kernels` is `_cpu` or `_cuda`, whose signatures agree."""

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
