"""The backbones. Importing this package registers the built-in ones."""

from upsnet.model.backbones.base import Backbone, ParameterGroup, register_backbone
from upsnet.model.backbones.dinov2 import Dinov2, Dinov2Hybrid
from upsnet.model.backbones.resnet import ResNet
from upsnet.model.backbones.timm_backbone import TimmBackbone

__all__ = ["Backbone", "Dinov2", "Dinov2Hybrid", "ParameterGroup", "ResNet", "TimmBackbone", "register_backbone"]
