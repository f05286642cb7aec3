"""The network. It knows nothing of files, ranks or logging."""

from upsnet.model.backbone import Backbone, ParameterGroup, register_backbone
from upsnet.model.dinov2 import Dinov2, Dinov2Hybrid
from upsnet.model.merging import merge, stitch
from upsnet.model.outputs import Detections, Raw, Segmentation
from upsnet.model.resnet import ResNet
from upsnet.model.timm_backbone import TimmBackbone
from upsnet.model.upsnet import UPSNet

__all__ = [
    "Backbone",
    "Detections",
    "Dinov2",
    "Dinov2Hybrid",
    "ParameterGroup",
    "Raw",
    "ResNet",
    "Segmentation",
    "TimmBackbone",
    "UPSNet",
    "merge",
    "register_backbone",
    "stitch",
]
