"""ResNet, laid out as torchvision does, with each norm inside its convolution."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from upsnet.config.model import BackboneConfig
from upsnet.model.backbones.base import Backbone, ParameterGroup, register_backbone
from upsnet.model.layers import Conv

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class Block(nn.Module):
    """A residual block: two 3x3 convolutions up to depth 34, and a bottleneck from depth 50."""

    def __init__(self, config: BackboneConfig, inputs: int, width: int, stride: int, deformable: bool) -> None:
        super().__init__()
        conv = partial(Conv, norm=config.norm)
        if config.depth < 50:
            convs = [conv(inputs, width, 3, stride), conv(width, width, 3, deformable=deformable)]
        else:
            first, second = (stride, 1) if config.stride_in_1x1 else (1, stride)
            convs = [
                conv(inputs, width, 1, first),
                conv(width, width, 3, second, deformable=deformable),
                conv(width, 4 * width, 1),
            ]
        if isinstance(convs[-1].norm, nn.GroupNorm):
            nn.init.constant_(convs[-1].norm.weight, 0.1)  # a fresh net trains best from near the identity
        self.convs = nn.ModuleList(convs)
        self.outputs = convs[-1].out_channels
        self.shortcut = conv(inputs, self.outputs, 1, stride) if (inputs, stride) != (self.outputs, 1) else None

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self.convs
        residual = features
        for conv in hidden:
            residual = conv(residual).relu_()
        return last(residual).add_(features if self.shortcut is None else self.shortcut(features)).relu_()


@register_backbone("resnet")
class ResNet(Backbone):
    stem_weight = "stem.weight"

    def __init__(self, config: BackboneConfig, image_channels: int = 3, stages: int = 4) -> None:
        """Build the stem and the first `stages` of res2 to res5."""
        super().__init__(config, image_channels)
        self.strides, self.default_weights = self.strides[:stages], f"timm/resnet{config.depth}.a1_in1k"
        self.stem = Conv(image_channels, config.width, 7, 2, norm=config.norm)
        self.stages = nn.ModuleList()
        self.channels: list[int] = []
        inputs = config.width
        for index, count in enumerate(BLOCKS[config.depth][:stages]):
            deformable = config.deformable_from is not None and index + 2 >= config.deformable_from
            blocks = []
            for stride in [2 if index else 1] + [1] * (count - 1):
                blocks.append(Block(config, inputs, config.width << index, stride, deformable))
                inputs = blocks[-1].outputs
            self.stages.append(nn.Sequential(*blocks))
            self.channels.append(inputs)
        for stage in [self.stem, *self.stages][: config.frozen_stages]:
            stage.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Turn [B, C, H, W] images into res2 to res5, at strides 4 to 32."""
        # ReLU commutes with the maximum, and has a quarter of the pixels after it.
        features = F.max_pool2d(self.stem(images), 3, stride=2, padding=1).relu_()
        return [features := stage(features) for stage in self.stages]

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        stage = int(name.split(".")[1]) + 1 if name.startswith("stages.") else 0
        return super().parameter_group(name, parameter)._replace(layers_above=len(self.stages) - stage)
