"""UPSNet: one backbone and pyramid, an instance branch, a semantic head, and the panoptic head that joins them.

Xiong et al., "UPSNet: A Unified Panoptic Segmentation Network", CVPR 2019. `PanopticModel` describes the methods.

Shapes: B images of H x W pixels with C channels.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from upsnet.config import ModelConfig, TestConfig
from upsnet.errors import InputError
from upsnet.model.backbones.base import ParameterGroup, backbone_class, default_group, seeded_maps
from upsnet.model.interface import PanopticModel
from upsnet.model.upsnet.balanced import BalancedBoxHead, BalancedRPN
from upsnet.model.upsnet.box_head import BoxHead, best_candidates
from upsnet.model.upsnet.dynamic_mask_head import DynamicMaskHead
from upsnet.model.upsnet.fpn import FPN
from upsnet.model.upsnet.geometry import Geometry, Pyramid
from upsnet.model.upsnet.mask_head import MaskHead
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.model.upsnet.panoptic_loss import panoptic_losses
from upsnet.model.upsnet.pixels import Normalise
from upsnet.model.upsnet.rpn import RPN, proposal_stats
from upsnet.model.upsnet.semantic_head import SemanticHead
from upsnet.model.upsnet.targets import Targets
from upsnet.operators.boxes import clip
from upsnet.structures.arrays import Size, beside
from upsnet.structures.batch import Batch, Losses
from upsnet.structures.categories import Categories
from upsnet.structures.outputs import Detections, ModelOutput, Segmentation


def build_model(config: ModelConfig, categories: Categories) -> PanopticModel:
    """Build the model that a config describes, with random weights."""
    return UPSNet(config, categories)


class UPSNet(PanopticModel):
    def __init__(self, config: ModelConfig, categories: Categories) -> None:
        super().__init__()
        self.config, self.categories = config, categories
        channels, norm = config.fpn.channels, config.head_norm
        things = max(1, categories.num_things)  # with stuff only, one output stays unused
        backbone = backbone_class(config.backbone.name)(config.backbone, config.image_channels)
        self.geometry = Geometry.for_backbone(backbone.strides, backbone.size_multiple, config.inclusive_boxes)
        self.size_multiple = self.geometry.size_multiple
        self.normalise = Normalise(config, backbone.pixel_mean, backbone.pixel_std)
        self.backbone = backbone
        self.fpn = FPN(config.fpn, backbone.channels, backbone.strides, norm)
        rpn, box_head = (RPN, BoxHead) if config.detection_losses == "paper" else (BalancedRPN, BalancedBoxHead)
        self.rpn = rpn(config.rpn, channels)
        self.box_head = box_head(config.box_head, channels, things, config.class_agnostic)
        self.mask_head = (MaskHead if config.mask_head.kind == "paper" else DynamicMaskHead)(config, categories)
        self.semantic_head = SemanticHead(
            config.semantic_head, channels, len(categories) + config.learn_unlabelled, norm
        )
        self.panoptic_head = PanopticHead(categories, config.inclusive_boxes)
        if (stem := self._widened_stem()) is not None:
            stem.requires_grad_(True)
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        pixels: Tensor,
        sizes: Tensor,
        test: TestConfig,
        for_ap: bool = False,
        with_instances: bool = True,
        frozen: list[Tensor] | None = None,
    ) -> ModelOutput:
        pyramid = Pyramid(self.fpn(frozen), self.geometry) if frozen else self.features(pixels, sizes)
        semantic = self.semantic_head(pyramid)
        if not (with_instances and self.categories.num_things):
            none = Detections.none(len(sizes), 0).map(partial(beside, sizes))
            return ModelOutput(semantic, sizes, none, none if for_ap else None)
        proposals = self.rpn.propose(pyramid, sizes, test.room * self.config.rpn.test_proposals)
        candidates = self.box_head.candidates(pyramid, proposals, sizes)
        detect = self.mask_head.detector(pyramid, partial(self._normalised, pixels, sizes), sizes)

        def instances(min_score: float, per_class: bool) -> Detections:
            # Boxes that their masks rule out must not use up the slots, or a crowded image would not look it.
            boxes = test.max_instances * (1 if per_class else self.mask_head.boxes_for_a_slot)
            found = best_candidates(candidates, min_score, test.nms_threshold, boxes, per_class)
            return detect(found, per_class)[:, : test.max_instances]

        to_fuse = instances(test.lowest_threshold, per_class=False)  # first, so that `for_ap` cannot change them
        longer = instances(test.ap_score_threshold, per_class=True) if for_ap else None
        return ModelOutput(semantic, sizes, to_fuse, longer)

    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool = True
    ) -> list[Segmentation]:
        return self.panoptic_head(output, test, sizes, with_semantic)

    def classify(self, pixels: Tensor, sizes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        pyramid = self.features(pixels, sizes)
        logits, _ = self.box_head(pyramid, clip(boxes, sizes[:, None]))
        return logits[:, :, : 1 + self.categories.num_things].softmax(2), self.semantic_head(pyramid)

    def features(self, pixels: Tensor, sizes: Tensor) -> Pyramid:
        """Run the backbone and the FPN on [B, H, W, C] pixels of the [B, 2] `sizes`."""
        return Pyramid(self.fpn(self.backbone_maps(pixels, sizes)), self.geometry)

    def backbone_maps(self, pixels: Tensor, sizes: Tensor, seeds: Sequence[int] | None = None) -> list[Tensor]:
        """Pad, normalise and run the backbone. In training, each image's seed decides what dropout draws for it."""
        images = self._normalised(pixels, sizes)
        maps = self.backbone(images) if seeds is None else seeded_maps(self.backbone, images, seeds)
        self._check_maps(images, maps)
        return maps

    def frozen_features(self, batch: Batch) -> list[Tensor] | None:
        is_trained = any(parameter.requires_grad for parameter in self.backbone.parameters())
        return None if is_trained else self.backbone_maps(*batch.images)

    def compilable_modules(self) -> list[nn.Module]:
        # The heads' shapes follow the labels, and their costly operators are single kernels already.
        return [self.backbone, self.fpn]

    def losses(self, batch: Batch, frozen: list[Tensor] | None = None) -> Losses:
        config, targets, num_stuff = self.config, Targets(batch.targets), self.categories.num_stuff
        maps = frozen or self.backbone_maps(*batch.images, seeds=[target.seed for target in targets])
        pyramid = Pyramid(self.fpn(maps), self.geometry)
        dense = self.rpn.dense(pyramid)
        proposals = self.rpn.propose(pyramid, batch.images.sizes, config.rpn.train_proposals, dense)
        rois = self.box_head.sample(proposals, targets, num_stuff)
        rpn = self.rpn.losses(pyramid, targets, dense)
        box = self.box_head.losses(pyramid, rois, targets)
        mask, drawn = self.mask_head.losses(pyramid, partial(self._normalised, *batch.images), rois, targets)
        logits = self.semantic_head(pyramid)
        semantic = self.semantic_head.losses(logits, targets, self.geometry)
        panoptic = panoptic_losses(logits, drawn, targets, self.categories, config.panoptic_head)
        return rpn | box | mask | semantic | panoptic | proposal_stats(proposals)

    @property
    def metric_names(self) -> tuple[str, ...]:
        semantic = self.config.semantic_head
        optional = {"fcn_roi_loss": semantic.roi_loss, "fcn_dice_loss": semantic.dice_weight}
        return (
            *("rpn_cls_loss", "rpn_bbox_loss", "cls_loss", "bbox_loss", "mask_loss", "fcn_loss"),
            *(name for name, is_on in optional.items() if is_on),
            *("panoptic_loss", "rcnn_accuracy", "panoptic_accuracy", "non_finite_proposals", "degenerate_proposals"),
        )

    def parameter_groups(self) -> dict[str, ParameterGroup]:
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

    def _normalised(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        return self.normalise(self.geometry.pad(pixels), sizes)

    def _widened_stem(self) -> nn.Parameter | None:
        """Return the first convolution's weight, where images have over three channels.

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
