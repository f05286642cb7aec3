"""The network. It knows nothing of files, ranks or logging."""

from upsnet.model.backbone import Backbone, ParameterGroup, register_backbone
from upsnet.model.merging import merge
from upsnet.model.outputs import Detections, Raw, Segmentation
from upsnet.model.resnet import ResNet
from upsnet.model.upsnet import UPSNet

__all__ = [
    "Backbone",
    "Detections",
    "ParameterGroup",
    "Raw",
    "ResNet",
    "Segmentation",
    "UPSNet",
    "merge",
    "register_backbone",
]
