"""A user's backbone with all that would make a run depend on its ranks and restarts."""

from torch import nn

from upsnet.model import Backbone, register_backbone


@register_backbone("restless")
class Restless(Backbone):
    channels, strides = (8,), (8,)

    def __init__(self, config, image_channels):
        super().__init__(config, image_channels)
        norms = nn.BatchNorm2d(8), nn.InstanceNorm2d(8, track_running_stats=True)
        self.layers = nn.Sequential(nn.Conv2d(image_channels, 8, 8, 8), *norms, nn.Dropout(0.5))

    def forward(self, images):
        return [self.layers(images)]
