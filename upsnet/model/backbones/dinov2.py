"""The two backbones on DINOv2. Its tokens lie 16 pixels apart, so each has its own source of finer maps."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BackboneConfig
from upsnet.model.backbones.base import Backbone, ParameterGroup, default_group, register_backbone
from upsnet.model.backbones.resnet import ResNet
from upsnet.model.backbones.vit import ViT


@register_backbone("dinov2")
class Dinov2(Backbone):
    """Learns the maps at strides 8 and 4 from the tokens, by transposed convolutions, as ViTDet does."""

    stem_weight = f"vit.{ViT.stem_weight}"

    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        super().__init__(config, image_channels)
        self.vit = ViT(config, image_channels)
        tokens, width = self.vit.channels
        self.to_stride8 = nn.ConvTranspose2d(tokens, width // 2, 2, 2)
        self.norm = nn.LayerNorm(width // 2)
        self.to_stride4 = nn.ConvTranspose2d(width // 2, width // 4, 2, 2)
        self.channels = (width // 4, width // 2, tokens, width)

    def forward(self, images: Tensor) -> list[Tensor]:
        stride16, stride32 = self.vit(images)
        stride8 = self.norm(self.to_stride8(stride16).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return [self.to_stride4(F.gelu(stride8)), stride8, stride16, stride32]

    def pretrained_parts(self) -> Sequence[Backbone]:
        return [self.vit]

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        if name.startswith("vit."):
            return self.vit.parameter_group(name.removeprefix("vit."), parameter)
        return default_group(name, parameter)


@register_backbone("dinov2_hybrid")
class Dinov2Hybrid(Backbone):
    """Takes the maps at strides 4 and 8 from a ResNet's res2 and res3, so that every weight is pretrained."""

    stem_weight = f"resnet.{ResNet.stem_weight}"  # extra channels are learnt here, which keeps the transformer frozen

    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        super().__init__(config, image_channels)
        self.resnet = ResNet(config, image_channels, stages=2)
        self.vit = ViT(config, image_channels)
        self.channels = (*self.resnet.channels, *self.vit.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        return [*self.resnet(images), *self.vit(images)]

    def pretrained_parts(self) -> Sequence[Backbone]:
        return [self.vit, self.resnet]

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        part, _, inside = name.partition(".")
        return (self.vit if part == "vit" else self.resnet).parameter_group(inside, parameter)
