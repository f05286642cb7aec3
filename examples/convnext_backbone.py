r"""A backbone of your own: a small ConvNeXt from torchvision's blocks, with a lower rate for its early stages.

export UPSNET_PLUGINS=examples/convnext_backbone.py
upsnet train --cfg small_r18 data.root=my_export model.backbone.name=convnext model.backbone.weights=null \
    'model.backbone.options={width: 32}' train.backbone_lr_factor=1
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

from upsnet.config.model import BackboneConfig
from upsnet.model import Backbone, ParameterGroup, register_backbone

DEPTHS = (1, 1, 3, 1)


@register_backbone("convnext")
class SmallConvNeXt(Backbone):
    strides = (4, 8, 16, 32)
    stem_weight = "features.0.0.weight"

    def __init__(self, config: BackboneConfig, image_channels: int) -> None:
        super().__init__(config, image_channels)
        self.channels = [config.options.get("width", 32) * 2**stage for stage in range(4)]
        stages = map(CNBlockConfig, self.channels, [*self.channels[1:], None], DEPTHS)
        self.features = ConvNeXt(list(stages)).features  # the stem, and then stages with downsampling between them
        self.features[0][0] = nn.Conv2d(image_channels, self.channels[0], 4, stride=4)

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = [images := layer(images) for layer in self.features]
        return outputs[1::2]

    def pretrained_tensors(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: tensor for name, tensor in state.items() if not name.startswith("classifier.")}

    def parameter_group(self, name: str, parameter: Tensor) -> ParameterGroup:
        group, stage = super().parameter_group(name, parameter), int(name.split(".")[1]) // 2
        return group._replace(lr_scale=0.8 ** (3 - stage), decays=group.decays and "layer_scale" not in name)
