"""UPSNet: one backbone and pyramid, an instance branch, a semantic head, and the panoptic head that joins them.

Xiong et al., "UPSNet: A Unified Panoptic Segmentation Network", CVPR 2019.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config import ModelConfig, TestConfig
from upsnet.model.backbone import ResNet
from upsnet.model.box_head import BoxHead, Rois, best_candidates
from upsnet.model.fpn import FPN
from upsnet.model.mask_head import MaskHead, Regions, mask_loss
from upsnet.model.outputs import Detections, Segmentation
from upsnet.model.panoptic_head import fuse
from upsnet.model.panoptic_loss import choose_instances, panoptic_loss
from upsnet.model.pixels import Normalise
from upsnet.model.rpn import RPN
from upsnet.model.semantic_head import STRIDE, SemanticHead
from upsnet.structures import Batch, Categories, Images, Losses, Target


class View(NamedTuple):
    """The image once more, for test-time augmentation."""

    image: Tensor  # uint8 [h, w, 3], at any size
    flipped: bool  # whether `image` is mirrored


class UPSNet(nn.Module):
    def __init__(self, config: ModelConfig, categories: Categories) -> None:
        super().__init__()
        self.config, self.categories = config, categories
        channels, norm, inclusive = config.fpn.channels, config.head_norm, config.inclusive_boxes
        things = max(1, categories.num_things)  # with stuff only, one output stays unused
        self.normalise = Normalise(config.pixel_format)
        self.backbone = ResNet(config.backbone)
        self.fpn = FPN(config.fpn, self.backbone.channels, norm)
        self.rpn = RPN(config.rpn, channels)
        self.box_head = BoxHead(config.box_head, channels, things, inclusive)
        self.mask_head = MaskHead(config.mask_head, channels, things, norm, inclusive)
        self.semantic_head = SemanticHead(config.semantic_head, channels, len(categories), norm, inclusive)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Images) -> list[Tensor]:
        """The pyramid, P2 to P5."""
        return self.fpn(self.backbone(self.normalise(images)))

    def losses(self, batch: Batch) -> Losses:
        pyramid = self(batch.images)
        proposals = self.rpn.propose(pyramid, batch.images.sizes, self.config.rpn.train_proposals)
        rois = self.box_head.sample(proposals, batch.targets, self.categories.num_stuff)
        rpn_losses = self.rpn.losses(pyramid, batch.targets)
        box_losses, rcnn_accuracy = self.box_head.losses(pyramid, rois)
        pixel_losses, panoptic_accuracy = self._pixel_losses(pyramid, rois, batch.targets)
        stats = {
            "rcnn_accuracy": rcnn_accuracy,
            "panoptic_accuracy": panoptic_accuracy,
            "non_finite_proposals": proposals.non_finite.sum().float(),
            "degenerate_proposals": proposals.degenerate.sum().float(),
        }
        return Losses(rpn_losses | box_losses | pixel_losses, stats)

    def _pixel_losses(
        self, pyramid: list[Tensor], rois: Rois, targets: list[Target]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The mask, semantic and panoptic losses, and the panoptic accuracy."""
        head, num_stuff = self.config.panoptic_head, self.categories.num_stuff
        chosen = [choose_instances(target, head.keep_fraction, self.config.inclusive_boxes) for target in targets]
        areas = torch.stack([instances.footprints.areas.sum() for instances in chosen])
        # The pass's only wait for the device.
        counts, pairs = torch.stack([rois.foreground[:, : self.config.mask_head.max_rois].sum(1), areas]).tolist()

        semantic = self.semantic_head(pyramid).unbind()
        foreground = [Regions(i, rois.boxes[i, :count], rois.things[i, :count]) for i, count in enumerate(counts)]
        labelled = [Regions(i, instances.boxes, instances.classes - num_stuff) for i, instances in enumerate(chosen)]
        masks = self.mask_head(pyramid, foreground + labelled)

        terms, accuracies = defaultdict(list), []
        for i, target in enumerate(targets):
            terms["mask_loss"].append(
                mask_loss(masks[i], foreground[i].boxes, rois.objects[i, : counts[i]], target.ids)
            )
            for name, loss in self.semantic_head.losses(semantic[i], target).items():
                terms[name].append(loss)
            loss, accuracy = panoptic_loss(semantic[i], masks[len(targets) + i], chosen[i], pairs[i], target, num_stuff)
            terms["panoptic_loss"].append(head.loss_weight * loss)
            accuracies.append(accuracy)
        return {name: torch.stack(losses).sum() for name, losses in terms.items()}, torch.stack(accuracies).sum()

    @torch.no_grad()
    def predict(
        self,
        image: Tensor,
        original: tuple[int, int],
        test: TestConfig,
        views: Sequence[View] = (),
        detections: bool = False,
    ) -> Segmentation:
        """Segment a uint8 [h, w, 3] image that was resized from the `original` (height, width).

        The semantic logits of `views` are averaged in. `detections` adds the list that AP is scored on.
        """
        size = (image.shape[0], image.shape[1])
        pyramid = self(Images.stack([image]))
        semantic = self.semantic_head(pyramid)[0]
        for seen, view in enumerate(views, start=2):
            semantic = semantic.lerp(self._semantic_of(view, size, semantic), 1 / seen)
        candidates = self.candidates(pyramid, size)
        found = self.detect(pyramid, candidates, test, for_ap=False)
        result = fuse(semantic, found, size, original, self.categories.num_stuff, test, self.config.inclusive_boxes)
        if not detections:
            return result
        found = self.detect(pyramid, candidates, test, for_ap=True)
        scale = found.boxes.new_tensor([original[1] / size[1], original[0] / size[0]] * 2)
        return replace(result, detections=replace(found, boxes=found.boxes * scale))

    def candidates(self, pyramid: list[Tensor], size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Boxes [R, things, 4] and scores [R, things] for the proposals of one image."""
        proposals = self.rpn.propose(pyramid, [size], self.config.rpn.test_proposals)
        boxes, scores = self.box_head.candidates(pyramid, proposals.boxes[0, : int(proposals.counts[0])], size)
        return boxes[:, : self.categories.num_things], scores[:, : self.categories.num_things]

    def detect(
        self, pyramid: list[Tensor], candidates: tuple[Tensor, Tensor], test: TestConfig, for_ap: bool
    ) -> Detections:
        """The instances for the panoptic head, or the longer list, with NMS per class, for AP."""
        min_score = test.ap_score_threshold if for_ap else test.score_threshold
        boxes, scores, things = best_candidates(
            *candidates, min_score, test.nms_threshold, test.max_instances, per_class=for_ap
        )
        (masks,) = self.mask_head(pyramid, [Regions(0, boxes, things)])
        return Detections(boxes, scores, things + self.categories.num_stuff, masks)

    def _semantic_of(self, view: View, size: tuple[int, int], like: Tensor) -> Tensor:
        """A view's semantic logits on the grid of `like`, the logits of the same image at `size`."""
        logits = self.semantic_head(self(Images.stack([view.image])))

        def positions(axis: int, mirrored: bool) -> Tensor:
            share = ((torch.arange(like.shape[1 + axis], device=like.device) + 0.5) * STRIDE / size[axis]).clamp(max=1)
            pixel = (1 - share if mirrored else share) * view.image.shape[axis]
            return 2 * pixel / (STRIDE * logits.shape[2 + axis]) - 1

        grid = torch.stack(torch.meshgrid(positions(1, view.flipped), positions(0, False), indexing="xy"), dim=-1)
        return F.grid_sample(logits, grid[None], padding_mode="border", align_corners=False)[0]
