"""From the RPN's outputs to proposals, for all images and levels in one call.

Shapes: B images, L levels, A anchors a cell, H x W cells, P proposals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from upsnet.errors import InputError
from upsnet.nms import backends, launch
from upsnet.nms.checks import as_int, check_at_least, check_device, check_shape, check_threshold
from upsnet.nms.suppression import torch_nms
from upsnet.operators.boxes import MAX_LOG_GROWTH

# As in lib/common/.
MAX_LEVELS = 8


class Proposals(NamedTuple):
    boxes: Tensor  # float32 [B, P, 4], best first, padded with zeros
    scores: Tensor  # float32 [B, P]: their logits, padded with zeros
    counts: Tensor  # int64 [B]: the boxes before the padding
    non_finite: Tensor  # int64 [B]: candidates dropped for a NaN or infinite logit, delta or corner
    degenerate: Tensor  # int64 [B]: candidates dropped for a side of `min_size` or less after clipping


def pyramid_proposal(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchor_shapes: Tensor,
    strides: Sequence[int],
    image_sizes: Tensor,
    *,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float = 0.0,
) -> Proposals:
    """Per level, decode the best `pre_nms` anchors, clip, drop bad boxes and run NMS; keep the best `post_nms` of all.

    Each level has `logits` [B, A, H, W] and anchor-major `deltas` [B, 4A, H, W]. `anchor_shapes` [L, A, 2] holds the
    (width, height) of the anchors, centred at `(index + 0.5) * stride`, and `image_sizes` [B, 2] (height, width).
    Ties go to the lower level, row, column and anchor. A NaN logit ranks first, so that it is counted and not hidden.
    """
    strides = [as_int("strides", stride) for stride in strides]
    pre_nms, post_nms = as_int("pre_nms", pre_nms), as_int("post_nms", post_nms)
    _check_levels(logits, deltas, anchor_shapes, strides, image_sizes)
    check_at_least(0, pre_nms=pre_nms, post_nms=post_nms, min_size=min_size)
    check_threshold(iou_threshold)
    with torch.no_grad():
        settings = pre_nms, post_nms, float(iou_threshold), float(min_size)
        return Proposals(*_proposals(list(logits), list(deltas), anchor_shapes, strides, image_sizes, *settings))


def _check_levels(
    logits: Sequence[Tensor], deltas: Sequence[Tensor], anchor_shapes: Tensor, strides: Sequence[int], sizes: Tensor
) -> None:
    if not len(logits) == len(deltas) == len(strides) <= MAX_LEVELS:
        raise InputError(
            f"`logits`, `deltas` and `strides` must have one entry for each of at most {MAX_LEVELS} levels, "
            f"not {len(logits)}, {len(deltas)} and {len(strides)}."
        )
    check_shape("anchor_shapes", anchor_shapes, len(logits), "A", 2)
    check_shape("image_sizes", sizes, "B", 2)
    images, anchors = sizes.shape[0], anchor_shapes.shape[1]
    for level_logits, level_deltas, stride in zip(logits, deltas, strides, strict=True):
        check_shape("logits", level_logits, images, anchors, "H", "W")
        check_shape("deltas", level_deltas, images, 4 * anchors, *level_logits.shape[2:])
        check_device(level_logits.device, deltas=level_deltas, anchor_shapes=anchor_shapes, image_sizes=sizes)
        check_at_least(1, strides=stride)


@torch.library.custom_op("upsnet::pyramid_proposal", mutates_args=())
def _proposals(
    logits: list[Tensor],
    deltas: list[Tensor],
    anchor_shapes: Tensor,
    strides: list[int],
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    arguments = logits, deltas, anchor_shapes, strides, image_sizes, pre_nms, post_nms, iou_threshold, min_size
    kernels = backends.box_kernels(image_sizes.device)
    return launch.proposals(kernels, *arguments) if kernels else _torch_proposals(*arguments)


@_proposals.register_fake
def _(
    logits: list[Tensor],
    deltas: list[Tensor],
    anchor_shapes: Tensor,
    strides: list[int],
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    *thresholds: float,
) -> launch.ProposalTensors:
    return launch.proposal_outputs(image_sizes, post_nms)


def _torch_proposals(
    logits: list[Tensor],
    deltas: list[Tensor],
    anchor_shapes: Tensor,
    strides: list[int],
    image_sizes: Tensor,
    pre_nms: int,
    post_nms: int,
    iou_threshold: float,
    min_size: float,
) -> launch.ProposalTensors:
    result = Proposals(*(tensor.zero_() for tensor in launch.proposal_outputs(image_sizes, post_nms)))
    for image, size in enumerate(image_sizes):
        kept = [result.boxes.new_empty(0, 5)]
        for level, stride in enumerate(strides):
            boxes, scores, finite = _candidates(
                logits[level][image].float(),
                deltas[level][image].float(),
                anchor_shapes[level].float(),
                stride,
                pre_nms,
            )
            boxes = boxes.clamp(min=0).minimum(size.flip(0).repeat(2).float())
            large = (boxes[:, 2:] - boxes[:, :2] > min_size).all(1)
            result.non_finite[image] += (~finite).sum()
            result.degenerate[image] += (finite & ~large).sum()
            keep = torch_nms(boxes, scores.where(finite & large, torch.nan), iou_threshold)
            kept.append(torch.cat([boxes, scores[:, None]], 1)[keep])
        rows = torch.cat(kept)
        rows = rows[rows[:, 4].argsort(descending=True, stable=True)[:post_nms]]
        result.boxes[image, : len(rows)] = rows[:, :4]
        result.scores[image, : len(rows)] = rows[:, 4]
        result.counts[image] = len(rows)
    return result


def _candidates(
    logits: Tensor, deltas: Tensor, shapes: Tensor, stride: int, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Unclipped boxes, logits and finiteness of the best `count` anchors of one image and level."""
    anchors, _, width = logits.shape
    scores, order = logits.permute(1, 2, 0).flatten().sort(descending=True, stable=True)
    scores, order = scores[:count], order[:count]
    cell, sides = order // anchors, shapes[order % anchors]
    deltas = deltas.permute(1, 2, 0).reshape(-1, 4)[order]
    centres = (torch.stack([cell % width, cell // width], 1) + 0.5) * stride + deltas[:, :2] * sides
    half = 0.5 * deltas[:, 2:].clamp(max=MAX_LOG_GROWTH).exp() * sides
    boxes = torch.cat([centres - half, centres + half], 1)
    return boxes, scores, scores.isfinite() & deltas.isfinite().all(1) & boxes.isfinite().all(1)
