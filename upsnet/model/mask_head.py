"""The mask head. Shapes: R regions, C channels. `things` count from 0 among the thing classes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import MaskHeadConfig
from upsnet.model.layers import Conv, Norm, initialised, kaiming_normal
from upsnet.model.resampling import bilinear
from upsnet.operators import pyramid_roi_align
from upsnet.operators.boxes import bin_centres

ROI_SIZE = 14
MASK_SIZE = 28


class Regions(NamedTuple):
    """Where masks are wanted in one image."""

    image: int  # its place in the batch
    boxes: Tensor  # float32 [R, 4]
    things: Tensor  # int64 [R]


class MaskHead(nn.Module):
    def __init__(self, config: MaskHeadConfig, channels: int, num_things: int, norm: Norm, inclusive: bool) -> None:
        super().__init__()
        self.inclusive = inclusive
        widths = [channels] + [config.channels] * config.layers
        self.convs = nn.ModuleList(Conv(inputs, config.channels, 3, norm=norm) for inputs in widths[:-1])
        self.upsample = initialised(nn.ConvTranspose2d(widths[-1], config.channels, 2, stride=2), kaiming_normal)
        self.logits = Conv(config.channels, num_things, 1)

    def forward(self, pyramid: list[Tensor], groups: list[Regions]) -> tuple[Tensor, ...]:
        """For each group, the [R, 28, 28] logits of each region's own class. All groups run as one batch."""
        boxes, things = torch.cat([group.boxes for group in groups]), torch.cat([group.things for group in groups])
        image = torch.cat([torch.full_like(group.things, group.image) for group in groups])
        features = pyramid_roi_align(pyramid, boxes, image, ROI_SIZE, self.inclusive)
        for conv in self.convs:
            features = conv(features).relu_()
        return self._own_logits(features, things).split([len(group.boxes) for group in groups])

    def _own_logits(self, features: Tensor, things: Tensor) -> Tensor:
        """`logits(relu(upsample(features)))`, for one class per region.

        A 2x2 stride-2 transposed convolution is a linear layer from one pixel to four. Putting those four in
        their places last moves one channel rather than C.
        """
        assert self.upsample.bias is not None and self.logits.bias is not None
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        hidden = F.linear(features.permute(0, 2, 3, 1).flatten(0, 2), weight, self.upsample.bias.repeat(4)).relu_()
        hidden = hidden.view(len(things), MASK_SIZE**2, self.upsample.out_channels)
        own = self.logits.weight.flatten(1).index_select(0, things)
        logits = (own[:, None, :] @ hidden.mT).float() + self.logits.bias.index_select(0, things)[:, None, None]
        return logits.view(-1, ROI_SIZE, ROI_SIZE, 2, 2).transpose(2, 3).reshape(-1, MASK_SIZE, MASK_SIZE)


def mask_loss(logits: Tensor, boxes: Tensor, objects: Tensor, ids: Tensor) -> Tensor:
    """The loss of one image's [R, 28, 28] logits in [R, 4] boxes, against [R] objects of its [H, W] id map."""
    own_id = objects[:, None, None] + 1
    covered = bilinear(lambda y, x: (ids[y, x] == own_id).float(), *bin_centres(boxes, MASK_SIZE), *ids.shape)
    return F.binary_cross_entropy_with_logits(logits, (covered >= 0.5).float(), reduction="sum") / max(
        1, logits.numel()
    )
