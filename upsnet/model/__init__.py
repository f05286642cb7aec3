"""The network. It knows nothing of files, ranks or logging."""

from upsnet.model.backbones.base import Backbone, ParameterGroup, register_backbone
from upsnet.model.backbones.dinov2 import Dinov2, Dinov2Hybrid
from upsnet.model.backbones.resnet import ResNet
from upsnet.model.backbones.timm_backbone import TimmBackbone
from upsnet.model.merging import merge, stitch
from upsnet.model.outputs import Detections, ModelOutput, Segmentation
from upsnet.model.upsnet.network import UPSNet

__all__ = [
    "Backbone",
    "Detections",
    "Dinov2",
    "Dinov2Hybrid",
    "ModelOutput",
    "ParameterGroup",
    "ResNet",
    "Segmentation",
    "TimmBackbone",
    "UPSNet",
    "merge",
    "register_backbone",
    "stitch",
]
