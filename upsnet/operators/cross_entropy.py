"""Cross-entropy of logits upsampled four times, without ever holding the upsampled logits whole.

Shapes: C classes, h x w logits, H x W labels.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from upsnet.errors import InputError
from upsnet.nms import backends
from upsnet.nms.checks import check_at_least, check_device, check_floating, check_integer, check_shape
from upsnet.nms.choice import Choice, Inputs, Trial
from upsnet.operators.layout import kernel_dtype, working_dtype

SCALE = 4
BAND_ELEMENTS = 2**24  # upsampled logits that the torch path holds at a time: 64 MB


def upsampled_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum the cross-entropy of `logits` [C, h, w], upsampled 4x bilinearly, over the `labels` [H, W] other than -1.

    The labels cover the top left of the upsampled map: H <= 4h and W <= 4w. The loss is at least float32.
    """
    check_shape("logits", logits, "C", "h", "w")
    check_shape("labels", labels, "H", "W")
    check_at_least(1, **{"the smallest dimension of logits": min(logits.shape)})
    check_floating(logits=logits)
    check_integer(labels=labels)
    check_device(logits.device, labels=labels)
    if labels.shape[0] > SCALE * logits.shape[1] or labels.shape[1] > SCALE * logits.shape[2]:
        raise InputError(f"`labels` of shape {list(labels.shape)} exceed {SCALE} times `logits`, {list(logits.shape)}.")
    return _Loss.apply(logits, labels.long())


class _Loss(torch.autograd.Function):
    """The gradient is small and comes almost free with the loss, so the forward pass computes both."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        if CHOICE.takes_kernel(logits.device, logits.dtype):
            loss, gradient = _loss_and_gradient(logits.to(kernel_dtype(logits)), labels)
        else:
            loss, gradient = _torch_loss_and_gradient(logits, labels)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * grad, None


def _torch_loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits, (classes, height, width) = logits.to(working_dtype(logits)), logits.shape
    rows = max(1, BAND_ELEMENTS // (classes * width * SCALE**2))
    total, gradient = logits.new_zeros(()), torch.zeros_like(logits)
    for first in range(0, math.ceil(labels.shape[0] / SCALE), rows):
        above = min(first, 1)  # a band's edge pixels blend in the rows next to it
        truth = labels.narrow(0, SCALE * first, min(SCALE * rows, labels.shape[0] - SCALE * first))
        band = logits.narrow(1, first - above, min(above + rows + 1, height - first + above))
        right, below = SCALE * width - truth.shape[1], SCALE * (band.shape[1] - above) - truth.shape[0]
        loss, grad = _band_loss_and_gradient(band, F.pad(truth, (0, right, SCALE * above, below), value=-1))
        total.add_(loss)
        gradient.narrow(1, first - above, band.shape[1]).add_(grad)
    return total, gradient


def _band_loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the loss and its gradient for `labels` of exactly [4h, 4w]."""
    batch = logits.unsqueeze(0).contiguous()
    log_shares = F.interpolate(batch, size=labels.shape, mode="bilinear").log_softmax(1)
    labels = labels.view(1, 1, *labels.shape)
    counted, truth = labels != -1, labels.masked_fill(labels == -1, 0)
    loss = -log_shares.gather(1, truth).where(counted, 0).sum()
    weights = counted.to(log_shares.dtype)
    grad = log_shares.exp_().mul_(weights).scatter_add_(1, truth, -weights)
    return loss, torch.ops.aten.upsample_bilinear2d_backward(grad, grad.shape[2:], batch.shape, False).squeeze(0)


def _empty_outputs(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    classes, height, width = logits.shape
    gradient = logits.new_empty_strided((classes, height, width), (1, width * classes, classes), dtype=torch.float32)
    return gradient.new_empty(()), gradient


def _by_kernels(kernels: ModuleType, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    loss, gradient = _empty_outputs(logits, labels)
    dense = logits.permute(1, 2, 0).contiguous()
    return loss.fill_(kernels.cross_entropy(dense, labels.contiguous(), gradient.permute(1, 2, 0))), gradient


@torch.library.custom_op("upsnet::upsampled_cross_entropy", mutates_args=())
def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return _by_kernels(backends.gpu_kernels(logits.device) or backends.cpu, logits, labels)


def _trial(inputs: Inputs, large: bool) -> Trial:
    classes, height, width = (133, 200, 336) if large else (5, 3, 4)
    logits = inputs.maps(1, classes, height, width)[0]
    labels = inputs.integers(classes + 1, SCALE * height, SCALE * width - 3) - 1
    return Trial(lambda kernels: _by_kernels(kernels, logits, labels), lambda: _torch_loss_and_gradient(logits, labels))


CHOICE = Choice("cross_entropy", _trial)
_loss_and_gradient.register_fake(_empty_outputs)
