"""Random changes of a training image's brightness, contrast, colour, sharpness and noise, for any channels and depth.

A setting that is off draws no random number, so it changes no sample. Each that is on leaves many samples alone, as
most images that a model meets look like those that it was given.
"""

import math

import cv2
import numpy as np

from upsnet.config import DataConfig
from upsnet.io.channels import Ranges
from upsnet.io.resizing import in_channel_groups


def vary_appearance(
    pixels: np.ndarray, ranges: Ranges | None, config: DataConfig, rng: np.random.Generator
) -> np.ndarray:
    """[H, W, C] -> the same shape and type, for pixels as a model with these ranges takes them."""
    brightness, contrast = _factor(config.brightness, rng), _factor(config.contrast, rng)
    color = config.color if config.color and rng.random() < 0.5 else 0
    blur, noise = _strength(config.blur, rng), _strength(config.noise, rng)
    if brightness == contrast == 1 and not (color or blur or noise):
        return pixels
    values = pixels.astype(np.float32) if ranges is None else _as_fractions(pixels, ranges)
    spots = values[::4, ::4].reshape(-1, values.shape[2])
    is_grey = bool((spots == spots[:, :1]).all())
    mean, std = spots.mean(axis=0), spots.std(axis=0).mean()
    mixing = np.eye(len(mean)) if is_grey or not color else _color_mixing(len(mean), color, ranges is None, rng)
    # All three changes are linear, so one pass makes them.
    matrix = brightness * mixing @ np.c_[contrast * np.eye(len(mean)), (1 - contrast) * mean]
    values = cv2.transform(values, matrix).reshape(pixels.shape)
    if blur:
        values = in_channel_groups(lambda group: cv2.GaussianBlur(group, (0, 0), blur), values)
    if noise:
        shape = (*values.shape[:2], 1) if is_grey else values.shape
        values += np.float32(noise * std * brightness * contrast) * rng.standard_normal(shape, np.float32)
    if ranges is None:
        return cv2.convertScaleAbs(np.maximum(values, 0, out=values))  # which rounds, and stops at 255
    low, high = np.array(ranges, np.float32).T
    return np.where(np.isnan(pixels), pixels, low + values * (high - low))


def _factor(limits: tuple[float, float], rng: np.random.Generator) -> float:
    """1 for half of the samples. Otherwise a factor within the limits, whose logarithm is uniform."""
    if limits == (1, 1) or rng.random() < 0.5:
        return 1
    return math.exp(rng.uniform(*np.log(limits)))


def _strength(limit: float, rng: np.random.Generator) -> float:
    """0 for three quarters of the samples, and otherwise up to `limit`."""
    return rng.uniform(0, limit) if limit and rng.random() < 0.25 else 0


def _as_fractions(pixels: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Finite values where 0 is black and 1 white. Missing and extreme ones become what the model would make of them."""
    low, high = np.array(ranges, np.float32).T
    span = high - low
    return np.nan_to_num((pixels.clip(low - span, high + span) - low) / span, copy=False)


def _color_mixing(channels: int, strength: float, is_rgb: bool, rng: np.random.Generator) -> np.ndarray:
    """[C, C]: a random gain for each channel. Only RGB has a saturation too, as other bands must not mix."""
    saturation = 1 + rng.uniform(-strength, strength) if is_rgb else 1
    gains = 1 + rng.uniform(-strength, strength, (channels, 1)) / 2
    return gains * (saturation * np.eye(channels) + (1 - saturation) / channels)
