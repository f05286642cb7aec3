"""The region proposal network.

Shapes: B images, C channels, A anchors a cell, S sampled anchors an image.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import RpnConfig
from upsnet.model.layers import Conv, Derived, normal
from upsnet.model.upsnet.geometry import ANCHOR_STRIDES, Pyramid
from upsnet.model.upsnet.sampling import Picks, boxes_at, lies_on, match, pick, random_keys, sum_of_means
from upsnet.model.upsnet.targets import Targets
from upsnet.operators import Proposals, pyramid_proposal
from upsnet.operators.boxes import anchor_shapes, centres, encode, grid_anchors
from upsnet.structures.batch import Losses

POSITIVE_IOU, NEGATIVE_IOU = 0.7, 0.3


class Dense(NamedTuple):
    """The head's outputs on every level, with no gradient."""

    logits: list[Tensor]  # each [B, A, H, W]
    deltas: list[Tensor]  # each [B, 4A, H, W]


class PatchConv(Conv):
    """A convolution that also runs on single patches: [B, S, k * k * C] -> [B, S, outputs]."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 4:
            return super().forward(input)
        return F.linear(input, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)


class RPN(nn.Module):
    shapes: Tensor

    def __init__(self, config: RpnConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.conv = PatchConv(channels, channels, 3, init=normal(0.01))
        self.objectness = PatchConv(channels, len(config.anchor_ratios), 1, init=normal(0.01))
        self.deltas = PatchConv(channels, 4 * len(config.anchor_ratios), 1, init=normal(0.01))
        shapes = anchor_shapes(config.anchor_sizes, config.anchor_ratios, config.round_anchors)
        self.register_buffer("shapes", shapes, persistent=False)
        self._laid_out: Derived[Tensor] = Derived()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return a map's objectness logits [B, A, H, W] and deltas [B, 4A, H, W]. Patches give [B, S, A or 4A]."""
        hidden = self.conv(features).relu_()
        return self.objectness(hidden).float(), self.deltas(hidden).float()

    def outputs(self) -> list[nn.Module]:
        return [self.objectness, self.deltas]

    @torch.no_grad()
    def dense(self, pyramid: Pyramid) -> Dense:
        logits, deltas = zip(*map(self, pyramid.with_p6()), strict=True)
        return Dense(list(logits), list(deltas))

    def propose(self, pyramid: Pyramid, sizes: Tensor, count: int, dense: Dense | None = None) -> Proposals:
        """Return the best `count` boxes of each image, clipped to its (height, width) of [B, 2] sizes."""
        logits, deltas = dense or self.dense(pyramid)
        return pyramid_proposal(
            logits,
            deltas,
            self.shapes,
            list(ANCHOR_STRIDES),
            sizes,
            pre_nms=count,
            post_nms=count,
            iou_threshold=self.config.nms_threshold,
        )

    def losses(self, pyramid: Pyramid, targets: Targets, dense: Dense) -> Losses:
        """Binary cross-entropy over the sampled anchors, and smooth L1 on the deltas of the positive ones."""
        levels = pyramid.with_p6()
        anchors = self._anchors(levels)
        (index, positive, used), wanted = self.sample(anchors, targets)
        logits, deltas = self._at_anchors(levels, index)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
        distance = F.smooth_l1_loss(deltas, wanted, beta=1 / 9, reduction="none").sum(2)
        terms = {
            "rpn_cls_loss": sum_of_means(cross_entropy, used, over=used),
            "rpn_bbox_loss": sum_of_means(distance, positive, over=used),
        }
        return Losses(terms)

    def sample(self, anchors: Tensor, targets: Targets) -> tuple[Picks, Tensor]:
        """Return the anchors in each image's loss, and the [B, S, 4] deltas that they should predict."""
        inside = self._inside(anchors, targets)
        matches = match(targets.boxes, anchors * inside[..., None], marks_best=True)  # an emptied one matches nothing
        positive = (matches.iou >= POSITIVE_IOU) | matches.is_best
        negative = (matches.iou < NEGATIVE_IOU) & inside & ~positive
        if targets.ignored_boxes is not None:
            negative &= ~lies_on(targets.ignored_boxes, anchors, NEGATIVE_IOU)
        keys = random_keys(len(anchors), targets, "anchors")
        picks = pick(positive, negative, keys, self.config.sampled_anchors, positive_fraction=0.5)
        return picks, encode(boxes_at(targets.boxes, matches.object.gather(1, picks.chosen)), anchors[picks.chosen])

    def _anchors(self, levels: list[Tensor]) -> Tensor:
        grids = [(level.shape[2], level.shape[3]) for level in levels]
        return self._laid_out.of([self.shapes], lambda: grid_anchors(self.shapes, grids, ANCHOR_STRIDES), grids)

    def _inside(self, anchors: Tensor, targets: Targets) -> Tensor:
        """Mark the [B, M] anchors that may be sampled. One centred on the padding never is, whatever the setting."""
        width, height = targets.corners[:, :, None].unbind(1)
        if not self.config.ignore_border_anchors:
            x, y = centres(anchors).unbind(1)
            return (x <= width) & (y <= height)
        x1, y1, x2, y2 = anchors.unbind(1)
        return (x1 >= 0) & (y1 >= 0) & (x2 <= width) & (y2 <= height)

    def _at_anchors(self, levels: list[Tensor], index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's logits [B, S] and deltas [B, S, 4] at [B, S] anchors.

        Running the head again on their 3x3 patches spares a backward pass over the whole pyramid.
        """
        per_cell = self.objectness.out_channels
        logits, deltas = self(_patches(levels, index // per_cell))
        deltas = deltas.unflatten(2, (per_cell, 4))
        shape = (index % per_cell)[:, :, None]
        return logits.gather(2, shape)[:, :, 0], deltas.gather(2, shape[..., None].expand(-1, -1, 1, 4))[:, :, 0]


def proposal_stats(proposals: Proposals) -> Losses:
    """Count the candidates that were dropped as unusable. A diverging model shows here first."""
    dropped = {"non_finite_proposals": proposals.non_finite, "degenerate_proposals": proposals.degenerate}
    return Losses(stats={name: counts.sum().float() for name, counts in dropped.items()})


def _patches(levels: list[Tensor], cells: Tensor) -> Tensor:
    """Return [B, S, 9C]: the zero-padded 3x3 neighbourhoods of [B, S] cells, which are numbered through all levels."""
    grids = np.array([level.shape[2:] for level in levels])
    counts, taps = grids.prod(1), np.arange(9)
    constants = [counts.cumsum(), np.vstack([counts.cumsum() - counts, *grids.T]), np.stack([taps // 3, taps % 3]) - 1]
    ends, layout, (down, across) = (torch.from_numpy(each).to(cells.device, non_blocking=True) for each in constants)
    start, height, width = layout[:, torch.searchsorted(ends, cells, right=True)[:, :, None]]
    place = cells[:, :, None] - start
    y, x = place // width + down, place % width + across
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    table = torch.cat([features.permute(0, 2, 3, 1).flatten(1, 2) for features in levels], dim=1)
    image = torch.arange(len(table), device=cells.device)[:, None, None]
    index = image * table.shape[1] + (start + y * width + x) * inside
    taps = table.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)
    return (taps * inside[..., None]).flatten(2)
