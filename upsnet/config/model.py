"""The network. Defaults are the paper's ResNet-50 model for COCO."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from upsnet.config.section import Count, Fraction, Natural, Positive, Section, Weight

MAX_CHANNELS = 16
MASK_SIZE = 28  # of the paper's masks


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not bounds[0] < bounds[1]:
        raise ValueError("Input should be pairs of a low and a higher value")
    return bounds


def _as_json(value: Any) -> Any:
    """Return the value as it will be after a round trip through a model file."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError("Input should hold only numbers, text, booleans, lists and mappings") from error


Range = Annotated[tuple[float, float], AfterValidator(_rising)]
Option = Annotated[Any, AfterValidator(_as_json)]


class BackboneConfig(Section):
    name: str = "resnet"
    """The backbone: `resnet`, `dinov2`, `dinov2_hybrid`, a timm model like `timm/convnext_tiny`, or one that you
    registered."""
    options: dict[str, Option] = Field(default={})
    """Settings of the chosen backbone, like `{size: base}` for DINOv2. The ResNet has none."""
    token_stride: Annotated[Count, Field(ge=8, le=32)] = 16
    """Pixels between DINOv2's tokens. Doubling it takes a quarter of the time. Accepts `auto`.

    `auto` gives 16, or up to 32 where the images are enlarged, or where objects are tiny and far apart.
    """
    depth: Literal[18, 34, 50, 101] = 50
    """The number of layers of the ResNet."""
    width: Count = 64
    """Channels of the ResNet's first convolution; each stage doubles them. ImageNet weights need 64."""
    weights: str | None = "timm/resnet50.a1_in1k"
    """Pretrained weights: `auto`, a Hugging Face model name, a file, or `null` for none. `dinov2_hybrid` takes two:
    `DINOV2,RESNET`.

    A ResNet's must have torchvision's tensor names.
    """
    norm: Literal["frozen", "group"] = "frozen"
    """The ResNet's norm layers: frozen batch norm for pretrained weights, or group norm for random ones."""
    frozen_stages: Literal[0, 1, 2, 3, 4, 5] = 2
    """How much of the backbone is not trained: 0 is none, 1 the first layer, and 5 all of it.

    Each number between adds a stage of the ResNet (2 adds res2), or a quarter of any other backbone's blocks.
    """
    deformable_from: Literal[3, 4, 5] | None = None
    """The first stage of the ResNet (res3 to res5) whose 3x3 convolutions are deformable. Unless set, none are."""
    stride_in_1x1: bool = False
    """Put the stride of a ResNet bottleneck on its first convolution, as the published UPSNet checkpoints do."""


class FpnConfig(Section):
    channels: Count = 256
    """Channels of every level of the feature pyramid."""
    global_context: bool = True
    """Add a linear layer on the spatial mean of the backbone's last map to the pyramid's top level."""
    hidden_channels: Count | None = None
    """Backbone maps with more channels than this enter the pyramid through a hidden layer of this width.

    Unless set, every map enters through one linear layer.
    """
    upsampling: Literal["nearest", "bilinear"] = "nearest"
    """How each level of the pyramid is enlarged before it is added to the next finer one."""


class RpnConfig(Section):
    anchor_sizes: tuple[Positive, Positive, Positive, Positive, Positive] = (32, 64, 128, 256, 512)
    """Square root of the anchors' area on each pyramid level, P2 to P6, in pixels. Accepts `auto`."""
    anchor_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.5, 1, 2)
    """Height over width of the anchors. Every position of the pyramid has one anchor of each ratio."""
    round_anchors: bool = False
    """Round the anchors' sides, as the published UPSNet checkpoints do."""
    ignore_border_anchors: bool = True
    """Leave anchors that cross the image border out of the proposal network's loss."""
    sampled_anchors: Count = 256
    """Anchors sampled from each image for the proposal network's loss. At most half are on objects."""
    train_proposals: Count = 2000
    """Proposals (candidate boxes) kept in training: per level before NMS, and per image after it. Accepts `auto`."""
    test_proposals: Count = 1000
    """Proposals kept at inference: per level before NMS, and per image after it. Accepts `auto`."""
    nms_threshold: Fraction = 0.7
    """IoU above which the weaker of two proposals is dropped."""


class BoxHeadConfig(Section):
    width: Count = 1024
    """Width of the box head's two hidden layers."""
    sampled_rois: Count = 512
    """Regions of interest (RoIs) sampled from each image for the box head's losses."""
    foreground_share: Annotated[Fraction, Field(gt=0)] = 0.25
    """Largest fraction of the sampled RoIs that lie on objects; the rest are background."""
    layer_norm: bool = False
    """Layer norm after each of the box head's hidden layers."""
    passes: Annotated[Count, Field(le=4)] = 1
    """How often the box head runs at inference. Each pass scores and refines the boxes of the one before it."""


class MaskHeadConfig(Section):
    kind: Literal["paper", "dynamic"] = "paper"
    """The `paper` draws 28x28 masks in boxes. `dynamic` reads the image's own detail, and draws any shape."""
    grid: Annotated[Count, Field(ge=16, le=512, multiple_of=16)] = 64
    """Points along each side of a `dynamic` mask. Accepts `auto`, which gives long and thin objects more."""
    channels: Count = 256
    """Channels of the mask head's layers."""
    layers: Natural = 4
    """The number of 3x3 convolutions in the mask head, or at the coarsest level of the `dynamic` one."""
    max_rois: Count | None = None
    """Cap on the foreground RoIs of one image in the mask loss, or on its objects under `dynamic`. Unless set, all take
    part."""

    @property
    def mask_size(self) -> int:
        return MASK_SIZE if self.kind == "paper" else self.grid


class SemanticHeadConfig(Section):
    channels: Annotated[tuple[Count, ...], Field(min_length=1)] = (256, 128, 128)
    """Output channels of each deformable convolution of the semantic head."""
    loss_weight: Weight = 0.2
    """Weight of `fcn_loss`, the semantic head's cross-entropy over all labelled pixels."""
    roi_loss: bool = True
    """Add `fcn_roi_loss`, the cross-entropy inside each object's box, at 0.2 times the weight of `fcn_loss`."""
    dice_weight: Weight = 0
    """Weight of `fcn_dice_loss`, in which every class of an image counts alike, however few pixels it has."""


class PanopticHeadConfig(Section):
    loss_weight: Weight = 0.1
    """Weight of `panoptic_loss`, the cross-entropy over stuff classes, objects and "unknown"."""
    keep_fraction: Fraction = 0.7
    """Fraction of the objects that get a channel of the panoptic head in training; the rest teach it "unknown"."""


class ModelConfig(Section):
    pixel_format: Literal["rgb", "caffe"] = "rgb"
    """How pixels are normalised: `rgb` by the backbone's statistics, or `caffe` (BGR minus its mean) as in the
    published checkpoints."""
    pixel_ranges: Annotated[tuple[Range, ...], Field(min_length=1, max_length=MAX_CHANNELS)] | None = None
    """Each channel's black and white values in 16-bit, float or multi-band images, like `[[100, 4000]]`. It is `auto`
    unless set.

    `auto` measures the training images, and gives `null` for ordinary ones. With `null` the model takes 8-bit RGB, and
    stretches any deeper image on its own.
    """
    learn_unlabelled: bool = False
    """Learn unlabelled pixels and predict them as void, instead of ignoring them. Unless set it is `auto`, which does
    so if 15% or more are unlabelled."""
    inclusive_boxes: bool = False
    """Let RoIAlign and the panoptic head end boxes at `x2 - 1`, as the published UPSNet checkpoints do."""
    head_norm: Literal["none", "group"] = "none"
    """Group norm after the convolutions of the FPN, the mask head and the semantic head."""
    class_agnostic: bool = False
    """Let all thing classes share one box refinement and one mask, so that rare classes learn from the common ones. The
    `dynamic` mask head is always shared."""
    detection_losses: Literal["paper", "balanced"] = "paper"
    """How the proposal network and the box head are trained: as in the `paper`, or `balanced`, which learns far sooner.

    `balanced` gives every object matching anchors and RoIs, weighs rare classes up, and scores boxes by their overlap.
    """
    backbone: BackboneConfig = BackboneConfig()
    fpn: FpnConfig = FpnConfig()
    rpn: RpnConfig = RpnConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig = MaskHeadConfig()
    semantic_head: SemanticHeadConfig = SemanticHeadConfig()
    panoptic_head: PanopticHeadConfig = PanopticHeadConfig()

    @property
    def image_channels(self) -> int:
        return 3 if self.pixel_ranges is None else len(self.pixel_ranges)
