"""The semantic head. Shapes: B images of H x W pixels, K classes."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import SemanticHeadConfig
from upsnet.model.layers import Conv, Norm, normal
from upsnet.model.resampling import nearest
from upsnet.operators import roi_align, upsampled_cross_entropy
from upsnet.operators.boxes import bin_centres
from upsnet.structures import VOID, Target

STRIDE = 4
LEVELS = 4
CROP_SIZE = 28
ROI_LOSS_FACTOR = 0.2


class SemanticHead(nn.Module):
    def __init__(
        self, config: SemanticHeadConfig, channels: int, num_classes: int, norm: Norm, inclusive: bool
    ) -> None:
        super().__init__()
        self.config, self.inclusive = config, inclusive
        widths = pairwise([channels, *config.channels])
        self.convs = nn.ModuleList(Conv(inputs, outputs, 3, norm=norm, deformable=True) for inputs, outputs in widths)
        self.logits = Conv(LEVELS * config.channels[-1], num_classes, 1, init=normal(0.01))

    def forward(self, pyramid: list[Tensor]) -> Tensor:
        """P2 to P5 -> float32 logits [B, K, H / 4, W / 4]."""
        # The 1x1 convolution commutes with upsampling, so each level takes its share of it at its own size.
        shares = []
        for level, (features, weight) in enumerate(zip(pyramid, self.logits.weight.chunk(LEVELS, 1), strict=True)):
            for conv in self.convs:
                features = conv(features).relu_()
            shares.append(F.conv2d(features, weight, None if level else self.logits.bias).float())
        logits = shares[0]
        for share in shares[1:]:
            logits = logits + F.interpolate(share, logits.shape[2:], mode="bilinear")
        return logits

    def losses(self, logits: Tensor, target: Target) -> dict[str, Tensor]:
        """The weighted losses of one image's [K, H / 4, W / 4] logits."""
        labels = target.classes.index_select(0, target.ids.flatten()).view_as(target.ids)
        weight = self.config.loss_weight
        losses = {"fcn_loss": weight * upsampled_cross_entropy(logits, labels) / (labels != VOID).sum().clamp(min=1)}
        if self.config.roi_loss:
            losses["fcn_roi_loss"] = weight * ROI_LOSS_FACTOR * self._roi_loss(logits, labels, target.boxes)
        return losses

    def _roi_loss(self, logits: Tensor, labels: Tensor, boxes: Tensor) -> Tensor:
        image = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        crops = roi_align(logits[None], boxes, image, CROP_SIZE, STRIDE, self.inclusive)
        wanted = nearest(labels, *bin_centres(boxes, CROP_SIZE)).flatten()
        pixels = crops.permute(0, 2, 3, 1).flatten(0, 2).float()
        return F.cross_entropy(pixels, wanted, ignore_index=VOID, reduction="sum") / max(1, len(wanted))
