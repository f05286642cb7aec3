"""From pixels to the backbone's input. It happens on the device, so loaders pass 8-bit images as bytes."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from upsnet.config import ModelConfig

_CAFFE_MEAN, _CAFFE_STD = (102.9801, 115.9465, 122.7717), (1.0, 1.0, 1.0)  # of blue, green and red
_LIMITS = (-255, 510)  # a whole range beyond either end: rare values keep their contrast, and hot pixels do no harm


class Normalise(nn.Module):
    """Maps each channel's range in `model.pixel_ranges` to 0-255, and then applies the backbone's statistics."""

    mean: Tensor
    std: Tensor
    ranges: Tensor | None

    def __init__(self, config: ModelConfig, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.bgr = config.pixel_format == "caffe" and config.image_channels == 3
        if config.pixel_format == "caffe":
            mean, std = _CAFFE_MEAN, _CAFFE_STD
        for name, values in {"mean": mean, "std": std}.items():
            values = values if len(values) == config.image_channels else [fmean(values)] * config.image_channels
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        ranges = None if config.pixel_ranges is None else torch.tensor(config.pixel_ranges, dtype=torch.float32)
        self.register_buffer("ranges", ranges, persistent=False)

    def forward(self, pixels: Tensor, sizes: Tensor) -> Tensor:
        """Turn [B, H, W, C] pixels into float32 [B, C, H, W], with zeros beyond each of the [B, 2] sizes."""
        values = pixels.permute(0, 3, 1, 2)  # only a view here, but an exported graph is far quicker in this order
        if self.ranges is not None:
            low, high = self.ranges[:, :, None, None].unbind(1)
            values = (values - low).mul_(255 / (high - low)).nan_to_num_(0).clamp_(*_LIMITS)
        values = (values.flip(1) if self.bgr else values).float()
        values = values.sub(self.mean[:, None, None]).div_(self.std[:, None, None])
        rows, columns = (torch.arange(side, device=values.device) for side in values.shape[2:])
        heights, widths = sizes[:, :, None, None, None].unbind(1)
        return values.mul_((rows[:, None] < heights) & (columns < widths))
