"""Greedy non-maximum suppression of N boxes."""

import numpy as np
import torch
import torchvision
from numpy.typing import ArrayLike
from torch import Tensor

from upsnet.errors import InputError
from upsnet.nms import backends, launch
from upsnet.nms.checks import as_int, check_at_least, check_device, check_shape, check_threshold


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices of the boxes that no better kept box overlaps by more than `iou_threshold`, best first.

    `boxes` is [N, 4], continuous `x1 y1 x2 y2`, and `scores` [N]. Of equal scores the lower index is better.
    A box with a non-finite coordinate or score is never kept. An empty or inverted box overlaps nothing.
    """
    keep, count = padded_nms(boxes, scores, iou_threshold)
    return keep[: int(count)]


def padded_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Run `nms` up to `limit` boxes (N unless given), without making the host wait.

    Returns int64 [limit] indices, padded with zeros, and their count as a scalar on the same device.
    """
    check_shape("boxes", boxes, "N", 4)
    check_shape("scores", scores, boxes.shape[0])
    check_device(boxes.device, scores=scores)
    check_threshold(iou_threshold)
    limit = boxes.shape[0] if limit is None else as_int("limit", limit)
    check_at_least(0, limit=limit)
    return _nms(boxes.detach(), scores.detach(), float(iou_threshold), limit)


def cpu_nms(dets: ArrayLike, thresh: float) -> list[int]:
    """Run `nms` on [N, 5] rows of `x1 y1 x2 y2 score` in inclusive pixels, where pixels 3..5 are `x1=3, x2=5`."""
    return _inclusive_nms(dets, thresh, torch.device("cpu"))


def gpu_nms(dets: ArrayLike, thresh: float, device_id: int = 0) -> list[int]:
    """Run `cpu_nms` on a GPU. On a machine with none it warns once and uses the CPU."""
    return _inclusive_nms(dets, thresh, backends.gpu_or_cpu(as_int("device_id", device_id)))


def _inclusive_nms(dets: ArrayLike, thresh: float, device: torch.device) -> list[int]:
    with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is dropped
        rows = np.array(dets, dtype=np.float32, order="C")
    if rows.shape == (0,):
        return []
    if rows.ndim != 2 or rows.shape[1] != 5:
        raise InputError(f"`dets` must have shape [N, 5], with rows of x1 y1 x2 y2 score, not {list(rows.shape)}.")
    rows[:, 2:4] += 1
    table = torch.from_numpy(rows).to(device)
    return nms(table[:, :4], table[:, 4], thresh).tolist()


def torch_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Run `nms` without our kernels."""
    finite = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    # Areas of huge boxes overflow float32. Apple's GPUs have nothing wider.
    dtype = torch.float32 if boxes.is_mps else torch.float64
    with torch.autocast(boxes.device.type, enabled=False):
        return finite[torchvision.ops.nms(boxes[finite].to(dtype), scores[finite].to(dtype), iou_threshold)]


@torch.library.custom_op("upsnet::nms", mutates_args=())
def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    if torch.float64 not in (boxes.dtype, scores.dtype) and (kernels := backends.box_kernels(boxes.device)):
        return launch.nms(kernels, boxes, scores, iou_threshold, limit)
    keep = torch_nms(boxes, scores, iou_threshold)[:limit]
    return torch.cat([keep, keep.new_zeros(limit - len(keep))]), keep.new_full((), len(keep))


@_nms.register_fake
def _(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    return launch.nms_outputs(boxes, limit)
