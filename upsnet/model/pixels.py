"""From bytes to the backbone's input. It happens on the device, so loaders pass a quarter of the data."""

from typing import Literal

import torch
from torch import Tensor, nn

from upsnet.structures import Images

# Mean and deviation of each input channel, on the scale 0-255.
STATISTICS = {
    "rgb": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((102.9801, 115.9465, 122.7717), (1.0, 1.0, 1.0)),
}


class Normalise(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, pixel_format: Literal["rgb", "caffe"]) -> None:
        super().__init__()
        self.bgr = pixel_format == "caffe"
        for name, values in zip(("mean", "deviation"), STATISTICS[pixel_format], strict=True):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, images: Images) -> Tensor:
        """float32 [B, 3, H, W], channels-last, with zeros in the padding."""
        pixels = (images.pixels.flip(3) if self.bgr else images.pixels).float().sub_(self.mean).div_(self.deviation)
        for image, (height, width) in zip(pixels, images.sizes, strict=True):
            image[height:].zero_()
            image[:, width:].zero_()
        return pixels.permute(0, 3, 1, 2)
