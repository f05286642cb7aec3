"""The paper's mask head, which draws 28x28 logits in each box. `dynamic_mask_head.py` has the same interface.

Shapes: B images, R regions, D slots, C channels. `things` count from 0 among the thing classes.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import MASK_SIZE, ModelConfig
from upsnet.model.layers import Conv, initialised, kaiming_normal
from upsnet.model.upsnet.box_head import BoxSlots, Rois
from upsnet.model.upsnet.geometry import Pyramid, bilinear
from upsnet.model.upsnet.panoptic_loss import Drawn, Instances, shuffled_objects
from upsnet.model.upsnet.sampling import boxes_at, slots_to_compute
from upsnet.model.upsnet.targets import Targets
from upsnet.operators import cpu_layers
from upsnet.operators.boxes import bin_centres
from upsnet.operators.cpu_layers import quick_linear
from upsnet.structures.batch import Losses, Target
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import Detections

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
    boxes_for_a_slot = 1

    def __init__(self, config: ModelConfig, categories: Categories) -> None:
        super().__init__()
        self.config, self.num_stuff, channels = config, categories.num_stuff, config.mask_head.channels
        widths = [config.fpn.channels] + [channels] * config.mask_head.layers
        self.convs = nn.ModuleList(Conv(inputs, channels, 3, norm=config.head_norm) for inputs in widths[:-1])
        self.upsample = Upsample(widths[-1], channels)
        num_things = max(1, categories.num_things)
        self.logits = SharedLogits(channels) if config.class_agnostic else OwnClassLogits(channels, num_things)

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

    def detector(
        self, pyramid: Pyramid, images: Callable[[], Tensor], sizes: Tensor
    ) -> Callable[[BoxSlots, bool], Detections]:
        """Return a function that gives masks to a batch's boxes, which NMS chose for each class or not.

        `images` returns the backbone's input, whose images have the [B, 2] `sizes`.
        """
        return lambda found, _: Detections(
            found.boxes,
            found.scores,
            found.things + self.num_stuff,
            self.fill_slots(pyramid, found.boxes, found.things, found.counts),
        )

    def losses(
        self, pyramid: Pyramid, images: Callable[[], Tensor], rois: Rois, targets: Targets
    ) -> tuple[Losses, Drawn]:
        """Return the mean binary cross-entropy in the sampled regions, and the masks for the panoptic loss."""
        objects = targets.on_device(order := shuffled_objects(targets))
        boxes, things = boxes_at(targets.boxes, objects), targets.object_classes.gather(1, objects) - self.num_stuff
        chosen = Instances.of(targets, order, boxes, self.config, self.config.inclusive_boxes)
        foreground = rois.foreground[:, : self.config.mask_head.max_rois].sum(1)
        # The micro-batch's only wait for the device.
        *counts, pairs = torch.cat([foreground, chosen.footprints.areas.sum()[None]]).tolist()
        sampled = [MaskRois(i, rois.boxes[i, :count], rois.things[i, :count]) for i, count in enumerate(counts)]
        labelled = [MaskRois(i, boxes[i, :count], things[i, :count]) for i, count in enumerate(chosen.counts)]
        masks = self(pyramid, sampled + labelled)
        loss = reduce(torch.add, map(_image_loss, masks, rois.boxes, rois.objects, targets))
        return Losses({"mask_loss": loss}), Drawn(chosen, torch.cat(masks[len(targets) :]), pairs)

    def fill_slots(self, pyramid: Pyramid, boxes: Tensor, things: Tensor, counts: Tensor) -> Tensor:
        """Return [B, D, 28, 28] logits for slots of [B, D, 4] boxes. Only the first `counts` [B] mean anything."""
        slots = boxes.shape[1]
        groups = [MaskRois(i, boxes[i, :n], things[i, :n]) for i, n in enumerate(slots_to_compute(counts, slots))]
        return torch.stack([F.pad(masks, (0, 0, 0, 0, 0, slots - masks.shape[0])) for masks in self(pyramid, groups)])


def _image_loss(logits: Tensor, boxes: Tensor, objects: Tensor, target: Target) -> Tensor:
    own, positions = objects[: len(logits), None, None], bin_centres(boxes[: len(logits)], MASK_SIZE)
    covered = bilinear(lambda y, x: target.holds(own, y, x).float(), *positions, *target.ids.shape)
    total = F.binary_cross_entropy_with_logits(logits, (covered >= 0.5).float(), reduction="sum")
    return total / max(1, logits.numel())
