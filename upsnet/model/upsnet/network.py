"""UPSNet: one backbone and pyramid, an instance branch, a semantic head, and the panoptic head that joins them.

Xiong et al., "UPSNet: A Unified Panoptic Segmentation Network", CVPR 2019. Inference is a pipeline:

    features(pixels, sizes) -> Pyramid     the backbone and the FPN
    heads(Pyramid, sizes)   -> ModelOutput         semantic logits, and detections in a fixed number of slots
    merge(views)            -> ModelOutput         test-time augmentation, in merging.py
    stitch(tiles)           -> ModelOutput         a large image from its tiles, in merging.py
    fuse(ModelOutput)               -> Segmentation for each image, at any output size

Shapes: B images of H x W pixels with C channels.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from upsnet.config import ModelConfig, TestConfig
from upsnet.errors import InputError
from upsnet.model.backbones.base import ParameterGroup, backbone_class, default_group
from upsnet.model.backbones.dropout import seeded_maps
from upsnet.model.outputs import ModelOutput, Segmentation, Size, Slots, TopLogits
from upsnet.model.upsnet import panoptic_head
from upsnet.model.upsnet.balanced import BalancedBoxHead, BalancedRPN
from upsnet.model.upsnet.box_head import BoxHead, Candidates, best_candidates
from upsnet.model.upsnet.fpn import FPN
from upsnet.model.upsnet.geometry import Geometry, Pyramid
from upsnet.model.upsnet.mask_head import MaskHead, MaskRois, mask_losses
from upsnet.model.upsnet.panoptic_loss import choose_instances, panoptic_losses
from upsnet.model.upsnet.pixels import Normalise
from upsnet.model.upsnet.rpn import RPN, proposal_stats
from upsnet.model.upsnet.semantic_head import SemanticHead
from upsnet.structures.batch import Batch, Losses
from upsnet.structures.categories import Categories


class UPSNet(nn.Module):
    def __init__(self, config: ModelConfig, categories: Categories) -> None:
        super().__init__()
        self.config, self.categories = config, categories
        channels, norm = config.fpn.channels, config.head_norm
        things = max(1, categories.num_things)  # with stuff only, one output stays unused
        backbone = backbone_class(config.backbone.name)(config.backbone, config.image_channels)
        self.geometry = Geometry.for_backbone(backbone.strides, backbone.size_multiple, config.inclusive_boxes)
        self.normalise = Normalise(config, backbone.pixel_mean, backbone.pixel_std)
        self.backbone = backbone
        self.fpn = FPN(config.fpn, backbone.channels, backbone.strides, norm)
        rpn, box_head = (RPN, BoxHead) if config.detection_losses == "paper" else (BalancedRPN, BalancedBoxHead)
        self.rpn = rpn(config.rpn, channels)
        self.box_head = box_head(config.box_head, channels, things, config.class_agnostic)
        self.mask_head = MaskHead(config.mask_head, channels, things, norm, config.class_agnostic)
        self.semantic_head = SemanticHead(
            config.semantic_head, channels, len(categories) + config.learn_unlabelled, norm
        )
        if (stem := self._widened_stem()) is not None:
            stem.requires_grad_(True)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor, sizes: Tensor, test: TestConfig, for_ap: bool = False) -> ModelOutput:
        """`heads(features(...))`. The shapes of the results follow from those of the inputs, so a GPU never waits."""
        return self.heads(self.features(pixels, sizes), sizes, test, for_ap)

    def features(self, pixels: Tensor, sizes: Tensor) -> Pyramid:
        """The pyramid of [B, H, W, C] pixels. Each image lies top left, and has its (height, width) of [B, 2] sizes."""
        return Pyramid(self.fpn(self.backbone_maps(pixels, sizes)), self.geometry)

    def backbone_maps(self, pixels: Tensor, sizes: Tensor, seeds: Sequence[int] | None = None) -> list[Tensor]:
        """The first half of `features`. In training, each image's seed decides what dropout draws for it."""
        images = self.normalise(self.geometry.pad(pixels), sizes)
        maps = self.backbone(images) if seeds is None else seeded_maps(self.backbone, images, seeds)
        self._check_maps(images, maps)
        return maps

    def heads(self, pyramid: Pyramid, sizes: Tensor, test: TestConfig, for_ap: bool = False) -> ModelOutput:
        """The semantic logits and the instances. `for_ap` adds the list that AP is scored on."""
        semantic = self.semantic_head(pyramid)
        proposals = self.rpn.propose(pyramid, sizes, self.config.rpn.test_proposals)
        candidates = self.box_head.candidates(pyramid, proposals, sizes)
        instances = self._detect(pyramid, candidates, test, test.lowest_threshold, per_class=False)
        longer = self._detect(pyramid, candidates, test, test.ap_score_threshold, per_class=True) if for_ap else None
        return ModelOutput(semantic, sizes, instances, longer)

    def semantic_only(self, pixels: Tensor, sizes: Tensor) -> ModelOutput:
        """`forward` without the instance branch, for the views that `merge` takes only logits from."""
        return ModelOutput(
            self.semantic_head(self.features(pixels, sizes)), sizes, Slots.none(len(sizes), sizes.device)
        )

    def fuse(
        self, raw: ModelOutput, test: TestConfig, output_sizes: Sequence[Size], with_semantic: bool = True
    ) -> list[Segmentation]:
        """Apply the panoptic head to each image, giving a segmentation of its (height, width) of `output_sizes`.

        The thresholds of single classes apply here, after NMS, so one `ModelOutput` serves all that are as high or higher.
        """
        thresholds = torch.tensor(self.score_thresholds(test)).to(raw.sizes.device, non_blocking=True)
        passes = raw.instances.scores > thresholds[raw.instances.classes]
        passing_first, results = passes.argsort(dim=1, descending=True, stable=True), []
        counts = [passes.sum(1), ((raw.for_ap or raw.instances).scores > 0).sum(1)]
        known = torch.column_stack([raw.sizes, *counts]).tolist()  # one wait for the batch; `fuse` adds one an image
        for image, ((height, width, count, for_ap), output) in enumerate(zip(known, output_sizes, strict=True)):
            found = raw.instances.of_image(image)[passing_first[image, :count]]
            semantic: Tensor | TopLogits = raw.semantic[image]
            if raw.top_channels is not None:
                channels = len(self.categories) + self.config.learn_unlabelled
                semantic = TopLogits(raw.semantic[image], raw.top_channels[image], channels)
            result = panoptic_head.fuse(
                semantic, found, (height, width), output, self.categories, test, self.geometry, raw.tile, with_semantic
            )
            if raw.for_ap is not None:
                result = replace(
                    result, detections=raw.for_ap.of_image(image)[:for_ap].resized((height, width), output)
                )
            results.append(result)
        return results

    def score_thresholds(self, test: TestConfig) -> list[float]:
        """The score that an instance of each class must exceed; 1 for stuff."""
        things = [category.name for category in self.categories if category.isthing]
        return [1.0] * self.categories.num_stuff + test.thresholds(things)

    def losses(self, batch: Batch, maps: list[Tensor] | None = None) -> Losses:
        """The losses and statistics of one training pass, under the names and in the order of `metric_names`.

        `maps` are the batch's `backbone_maps`, where a frozen backbone has given them before.
        """
        config, targets, num_stuff = self.config, batch.targets, self.categories.num_stuff
        maps = maps or self.backbone_maps(*batch.images, seeds=[target.seed for target in targets])
        pyramid = Pyramid(self.fpn(maps), self.geometry)
        dense = self.rpn.dense(pyramid)
        proposals = self.rpn.propose(pyramid, batch.images.sizes, config.rpn.train_proposals, dense)
        rois = self.box_head.sample(proposals, targets, num_stuff)
        chosen = [choose_instances(target, config.panoptic_head.keep_fraction, self.geometry) for target in targets]
        rpn = self.rpn.losses(pyramid, targets, dense)
        box = self.box_head.losses(pyramid, rois, targets)

        areas = torch.stack([instances.footprints.areas.sum() for instances in chosen])
        # The pass's only wait for the device.
        counts, pairs = torch.stack([rois.foreground[:, : config.mask_head.max_rois].sum(1), areas]).tolist()
        logits = self.semantic_head(pyramid).unbind()
        sampled = [MaskRois(i, rois.boxes[i, :count], rois.things[i, :count]) for i, count in enumerate(counts)]
        labelled = [MaskRois(i, instances.boxes, instances.classes - num_stuff) for i, instances in enumerate(chosen)]
        masks = self.mask_head(pyramid, sampled + labelled)
        sampled_masks, labelled_masks = masks[: len(batch)], masks[len(batch) :]

        mask = mask_losses(sampled_masks, rois, targets)
        semantic = self.semantic_head.losses(logits, targets, self.geometry)
        panoptic = panoptic_losses(
            logits, labelled_masks, chosen, pairs, targets, self.categories, config.panoptic_head
        )
        return rpn | box | mask | semantic | panoptic | proposal_stats(proposals)

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The names of `Losses.terms` and then of `Losses.stats`, known without a pass."""
        semantic = self.config.semantic_head
        optional = {"fcn_roi_loss": semantic.roi_loss, "fcn_dice_loss": semantic.dice_weight}
        return (
            *("rpn_cls_loss", "rpn_bbox_loss", "cls_loss", "bbox_loss", "mask_loss", "fcn_loss"),
            *(name for name, is_on in optional.items() if is_on),
            *("panoptic_loss", "rcnn_accuracy", "panoptic_accuracy", "non_finite_proposals", "degenerate_proposals"),
        )

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """How each trainable parameter is to be optimised, in the order of `named_parameters`."""
        output_layers = nn.ModuleList(
            layer for head in (self.rpn, self.box_head, self.mask_head, self.semantic_head) for layer in head.outputs()
        )
        not_hidden, stem, groups = set(output_layers.parameters()), self._widened_stem(), {}
        for name, parameter in self.named_parameters():
            if parameter is stem:
                groups[name] = default_group(name, parameter)
            elif name.startswith("backbone."):
                groups[name] = self.backbone.parameter_group(name.removeprefix("backbone."), parameter)
            else:
                is_hidden = parameter.ndim > 1 and parameter not in not_hidden
                groups[name] = default_group(name, parameter)._replace(hidden_matrix=is_hidden)
        return {name: group for name, group in groups.items() if self.get_parameter(name).requires_grad}

    def _detect(
        self, pyramid: Pyramid, candidates: Candidates, test: TestConfig, min_score: float, per_class: bool
    ) -> Slots:
        if not self.categories.num_things:
            return Slots.none(len(candidates.scores), candidates.scores.device)
        boxes, scores, things, counts = best_candidates(
            candidates, min_score, test.nms_threshold, test.max_instances, per_class
        )
        masks = self.mask_head.fill_slots(pyramid, boxes, things, counts)
        return Slots(boxes, scores, things + self.categories.num_stuff, masks)

    def _widened_stem(self) -> nn.Parameter | None:
        """The first convolution's weight, where images have over three channels.

        It trains as a new layer, even in a frozen backbone: weights made for three channels cannot tell more apart.
        """
        name = self.backbone.stem_weight
        return self.backbone.get_parameter(name) if name and self.config.image_channels > 3 else None

    def _check_maps(self, images: Tensor, maps: Sequence[Tensor]) -> None:
        height, width = images.shape[2:]
        pairs = zip(self.backbone.channels, self.backbone.strides, strict=False)
        stated = [[channels, height // stride, width // stride] for channels, stride in pairs]
        if (given := [list(features.shape[1:]) for features in maps]) != stated:
            raise InputError(
                f"The backbone `{self.config.backbone.name}` turned {width}x{height} pixels into maps of {given}, but "
                f"its `channels` and `strides` state {stated}. Correct those, or its `size_multiple`."
            )
