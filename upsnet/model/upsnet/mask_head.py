"""The mask head. Shapes: B images, R regions, D slots, C channels. `things` count from 0 among the thing classes."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import MaskHeadConfig
from upsnet.model.layers import Conv, Norm, initialised, kaiming_normal
from upsnet.model.upsnet.box_head import Rois
from upsnet.model.upsnet.geometry import Pyramid, bilinear
from upsnet.model.upsnet.sampling import slots_to_compute
from upsnet.operators import cpu_layers
from upsnet.operators.boxes import bin_centres
from upsnet.operators.cpu_layers import quick_linear
from upsnet.structures.batch import Losses, Target
from upsnet.structures.masks import MASK_SIZE, Footprints

ROI_SIZE = MASK_SIZE // 2


class MaskRois(NamedTuple):
    """Where masks are wanted in one image."""

    image: int  # its place in the batch
    boxes: Tensor  # float32 [R, 4]
    things: Tensor  # int64 [R]


class Upsample(nn.ConvTranspose2d):
    """A 2x2 stride-2 transposed convolution, computed as the linear layer from one pixel to four that it is."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 2, stride=2)
        initialised(self, kaiming_normal)

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        """Turn [R, C, 14, 14] into [R x 14 x 14, 4 x outputs]: four pixels for each, which are not yet in place."""
        assert self.bias is not None
        weight, bias = self.weight.permute(2, 3, 1, 0).flatten(0, 2), self.bias.repeat(4)
        if cpu_layers.prefers_conv1x1(features, weight, bias):
            return cpu_layers.conv1x1(features, weight, bias).permute(0, 2, 3, 1).flatten(0, 2)
        with quick_linear(features):
            return F.linear(features.permute(0, 2, 3, 1).flatten(0, 2), weight, bias)


class OwnClassLogits(nn.Conv2d):
    """A 1x1 convolution with an output for each class, of which each region gets only its own."""

    def __init__(self, channels: int, num_things: int) -> None:
        super().__init__(channels, num_things, 1)
        initialised(self, kaiming_normal)

    def forward(self, hidden: Tensor, things: Tensor) -> Tensor:  # type: ignore[override]
        """Turn `Upsample`'s output into float32 [R, 28, 28]. Placing the pixels last moves one channel, not C."""
        assert self.bias is not None
        hidden = hidden.view(things.shape[0], MASK_SIZE**2, self.in_channels)
        own = self.weight.flatten(1).index_select(0, things)
        logits = (own[:, None, :] @ hidden.mT).float() + self.bias.index_select(0, things)[:, None, None]
        return logits.view(-1, ROI_SIZE, ROI_SIZE, 2, 2).transpose(2, 3).reshape(-1, MASK_SIZE, MASK_SIZE)


class SharedLogits(nn.Module):
    """One mask for all classes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shared = OwnClassLogits(channels, 1)

    def forward(self, hidden: Tensor, things: Tensor) -> Tensor:
        return self.shared(hidden, torch.zeros_like(things))


class MaskHead(nn.Module):
    def __init__(self, config: MaskHeadConfig, channels: int, num_things: int, norm: Norm, agnostic: bool) -> None:
        super().__init__()
        widths = [channels] + [config.channels] * config.layers
        self.convs = nn.ModuleList(Conv(inputs, config.channels, 3, norm=norm) for inputs in widths[:-1])
        self.upsample = Upsample(widths[-1], config.channels)
        self.logits = SharedLogits(config.channels) if agnostic else OwnClassLogits(config.channels, num_things)

    def forward(self, pyramid: Pyramid, groups: list[MaskRois]) -> tuple[Tensor, ...]:
        """Return each group's [R, 28, 28] logits of each region's own class. All groups run as one batch."""
        boxes, things = torch.cat([group.boxes for group in groups]), torch.cat([group.things for group in groups])
        image = torch.cat([torch.full_like(group.things, group.image) for group in groups])
        features = pyramid.crop(boxes, image, ROI_SIZE)
        for conv in self.convs:
            features = conv(features).relu_()
        logits = self.logits(self.upsample(features).relu_(), things)
        return logits.split([group.boxes.shape[0] for group in groups])

    def outputs(self) -> list[nn.Module]:
        return [self.logits]

    def fill_slots(self, pyramid: Pyramid, boxes: Tensor, things: Tensor, counts: Tensor) -> Tensor:
        """Return [B, D, 28, 28] logits for slots of [B, D, 4] boxes. Only the first `counts` [B] mean anything."""
        slots = boxes.shape[1]
        groups = [MaskRois(i, boxes[i, :n], things[i, :n]) for i, n in enumerate(slots_to_compute(counts, slots))]
        return torch.stack([F.pad(masks, (0, 0, 0, 0, 0, slots - masks.shape[0])) for masks in self(pyramid, groups)])


def logits_at(masks: Tensor, covered: Footprints, instance: Tensor, pixels: Tensor) -> Tensor:
    """Read [N, 28, 28] masks differentiably: the logit [Q] of each `instance` [Q] at its one of `pixels` [Q, 2]."""

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        index = columns.add(rows.add(instance, alpha=MASK_SIZE), alpha=MASK_SIZE)
        return masks.flatten().index_select(0, index.flatten()).view_as(index)

    x, y = ((pixels + 0.5 - covered.mask_origin[instance]) * (MASK_SIZE / covered.mask_extent)[instance]).unbind(1)
    return bilinear(read, x, y, MASK_SIZE, MASK_SIZE) * (pixels < covered.mask_stop[instance]).all(1)


def mask_losses(masks: Sequence[Tensor], rois: Rois, targets: Sequence[Target]) -> Losses:
    """Compute the mean binary cross-entropy of each image's [R, 28, 28] logits, which are for its first R regions."""
    images = zip(masks, rois.boxes, rois.objects, targets, strict=True)
    return Losses({"mask_loss": reduce(torch.add, (_image_loss(*image) for image in images))})


def _image_loss(logits: Tensor, boxes: Tensor, objects: Tensor, target: Target) -> Tensor:
    ids, own_id = target.ids, objects[: len(logits), None, None] + 1
    positions = bin_centres(boxes[: len(logits)], MASK_SIZE)
    covered = bilinear(lambda y, x: (ids[y, x] == own_id).float(), *positions, *ids.shape)
    total = F.binary_cross_entropy_with_logits(logits, (covered >= 0.5).float(), reduction="sum")
    return total / max(1, logits.numel())
