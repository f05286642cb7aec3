"""The semantic head. Shapes: B images of H x W pixels, C channels, K classes."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import SemanticHeadConfig
from upsnet.model.layers import Conv, Norm, initialised, normal
from upsnet.model.upsnet.geometry import LEVEL_STRIDES, Geometry, Pyramid, nearest
from upsnet.model.upsnet.sampling import sum_of_means
from upsnet.model.upsnet.targets import Targets
from upsnet.operators import upsampled_cross_entropy
from upsnet.operators.boxes import bin_centres
from upsnet.structures.batch import Losses
from upsnet.structures.categories import VOID
from upsnet.structures.outputs import SEMANTIC_STRIDE

CROP_SIZE = 28
ROI_LOSS_FACTOR = 0.2


class PyramidLogits(nn.Conv2d):
    """A 1x1 convolution of all levels, as if they were upsampled to the first and concatenated.

    It commutes with upsampling, so each level takes its part of the weights at its own size.
    """

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__(len(LEVEL_STRIDES) * channels, num_classes, 1)
        initialised(self, normal(0.01))

    def forward(self, levels: list[Tensor]) -> Tensor:  # type: ignore[override]
        """Turn each level's [B, C, H / stride, W / stride] into float32 [B, K, H / 4, W / 4]."""
        weights = self.weight.chunk(len(levels), 1)
        logits = F.conv2d(levels[0], weights[0], self.bias).float()
        for features, weight, stride in zip(levels[1:], weights[1:], LEVEL_STRIDES[1:], strict=True):
            coarse = F.conv2d(features, weight).float()
            logits += F.interpolate(coarse, scale_factor=stride / SEMANTIC_STRIDE, mode="bilinear")
        return logits


class SemanticHead(nn.Module):
    def __init__(self, config: SemanticHeadConfig, channels: int, num_classes: int, norm: Norm) -> None:
        super().__init__()
        self.config = config
        widths = pairwise([channels, *config.channels])
        self.convs = nn.ModuleList(Conv(inputs, outputs, 3, norm=norm, deformable=True) for inputs, outputs in widths)
        self.logits = PyramidLogits(config.channels[-1], num_classes)

    def forward(self, pyramid: Pyramid) -> Tensor:
        """Return float32 logits [B, K, H / 4, W / 4]. All levels share one stack of deformable convolutions."""
        levels = []
        for features in pyramid.levels:
            for conv in self.convs:
                features = conv(features).relu_()
            levels.append(features)
        return self.logits(levels)

    def outputs(self) -> list[nn.Module]:
        return [self.logits, *(conv.get_submodule("offset") for conv in self.convs)]

    def losses(self, logits: Tensor, targets: Targets, geometry: Geometry) -> Losses:
        """Compute the weighted losses of [B, K, H / 4, W / 4] logits, over each image's pixels, boxes and classes."""
        weight, labels, images = self.config.loss_weight, targets.labels, logits.unbind()
        totals = torch.stack([*map(upsampled_cross_entropy, images, labels)])
        terms = {"fcn_loss": weight * (totals / (labels != VOID).sum((1, 2)).clamp(min=1)).sum()}
        if self.config.roi_loss:
            in_boxes = [
                _roi_loss(image, own[: len(target.ids), : target.ids.shape[1]], target.boxes, geometry)
                for image, own, target in zip(images, labels, targets, strict=True)
            ]
            terms["fcn_roi_loss"] = weight * ROI_LOSS_FACTOR * torch.stack(in_boxes).sum()
        if self.config.dice_weight:
            terms["fcn_dice_loss"] = self.config.dice_weight * _dice_loss(logits, labels)
        return Losses(terms)


def _roi_loss(logits: Tensor, labels: Tensor, boxes: Tensor, geometry: Geometry) -> Tensor:
    """Average the cross-entropy on a 28x28 crop of each labelled box, so that small and large objects count alike."""
    pixels = geometry.crop_logits(logits, boxes, CROP_SIZE).permute(0, 2, 3, 1).flatten(0, 2).float()
    wanted = nearest(labels, *bin_centres(boxes, CROP_SIZE)).flatten()
    return F.cross_entropy(pixels, wanted, ignore_index=VOID, reduction="sum") / max(1, len(wanted))


def _dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Average `1 - 2 |p y| / (|p| + |y|)` over each image's classes in [B, H, W] labels, at the logits' resolution."""
    wanted = labels[:, SEMANTIC_STRIDE // 2 :: SEMANTIC_STRIDE, SEMANTIC_STRIDE // 2 :: SEMANTIC_STRIDE, None]
    found = logits.permute(0, 2, 3, 1)[:, : wanted.shape[1], : wanted.shape[2]].softmax(3) * (wanted != VOID)
    truth = wanted == torch.arange(logits.shape[1], device=logits.device)
    areas = truth.sum((1, 2))
    dice, present = 2 * (found * truth).sum((1, 2)) / (found.sum((1, 2)) + areas).clamp(min=1), areas > 0
    return sum_of_means(1 - dice, present, over=present)
