"""The network. Defaults are the paper's ResNet-50 model for COCO."""

from typing import Annotated, Literal

from pydantic import Field

from upsnet.config.section import Count, Natural, Positive, Section, Share, Weight


class BackboneConfig(Section):
    depth: Literal[18, 34, 50, 101] = 50
    """The ResNet's depth."""
    width: Count = 64
    """Channels of the stem; each stage doubles them. ImageNet weights need 64."""
    weights: str | None = "timm/resnet50.a1_in1k"
    """ImageNet weights: a Hugging Face model name or a file, with torchvision's tensor names. `null` starts afresh."""
    norm: Literal["frozen", "group"] = "frozen"
    """Frozen batch norm, for pretrained weights, or group norm, for a fresh start."""
    frozen_stages: Literal[0, 1, 2, 3, 4, 5] = 2
    """Stages that are not trained: 1 is the stem, 2 adds res2."""
    deformable_from: Literal[3, 4, 5] | None = None
    """The first stage whose 3x3 convolutions are deformable."""
    stride_in_1x1: bool = False
    """Put a bottleneck's stride on its first convolution, as published checkpoints do."""


class FpnConfig(Section):
    channels: Count = 256
    """Channels of every pyramid level."""
    global_context: bool = True
    """Add a linear layer on the mean of res5 to the top level."""


class RpnConfig(Section):
    anchor_sizes: tuple[Positive, Positive, Positive, Positive, Positive] = (32, 64, 128, 256, 512)
    """Square root of the anchors' area on P2 to P6, in pixels. Accepts `auto`."""
    anchor_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.5, 1, 2)
    """Height over width of the anchors of a cell."""
    round_anchors: bool = False
    """Round the anchors' sides, as published checkpoints do."""
    ignore_border_anchors: bool = True
    """Leave anchors that cross the image border out of the loss."""
    sampled_anchors: Count = 256
    """Anchors in the loss of one image, at most half of them positive."""
    train_proposals: Count = 2000
    """Boxes kept per level before NMS, and per image after it, in training. Accepts `auto`."""
    test_proposals: Count = 1000
    """The same at inference. Accepts `auto`."""
    nms_threshold: Share = 0.7
    """IoU above which the weaker of two proposals is dropped."""


class BoxHeadConfig(Section):
    width: Count = 1024
    """Width of the two hidden layers."""
    sampled_rois: Count = 512
    """RoIs in the loss of one image."""
    foreground_share: Annotated[Share, Field(gt=0)] = 0.25
    """Largest share of foreground among them."""


class MaskHeadConfig(Section):
    channels: Count = 256
    """Width of the mask head."""
    layers: Natural = 4
    """Its 3x3 convolutions."""
    max_rois: Count | None = None
    """Cap on the foreground RoIs of one image in the mask loss. Unless set, all take part."""


class SemanticHeadConfig(Section):
    channels: Annotated[tuple[Count, ...], Field(min_length=1)] = (256, 128, 128)
    """Output channels of each deformable layer."""
    loss_weight: Weight = 0.2
    """Weight of `fcn_loss`."""
    roi_loss: bool = True
    """Add `fcn_roi_loss`, at 0.2 times that weight."""


class PanopticHeadConfig(Section):
    loss_weight: Weight = 0.1
    """Weight of `panoptic_loss`."""
    keep_fraction: Share = 0.7
    """Share of the objects that get a channel in training; the rest teach the unknown class."""


class ModelConfig(Section):
    pixel_format: Literal["rgb", "caffe"] = "rgb"
    """`rgb` is ImageNet's normalisation; `caffe` is mean-subtracted BGR in 0-255, as published checkpoints take."""
    inclusive_boxes: bool = False
    """Let RoIAlign and the panoptic head end boxes at `x2 - 1`, as published checkpoints do."""
    head_norm: Literal["none", "group"] = "none"
    """Group norm after the convolutions of the FPN, the mask head and the semantic head."""
    backbone: BackboneConfig = BackboneConfig()
    fpn: FpnConfig = FpnConfig()
    rpn: RpnConfig = RpnConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig = MaskHeadConfig()
    semantic_head: SemanticHeadConfig = SemanticHeadConfig()
    panoptic_head: PanopticHeadConfig = PanopticHeadConfig()
