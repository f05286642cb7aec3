"""Pixel arrays of any depth: their one form, their 8-bit view for pictures, and what a model takes of them.

The form is [H, W, C] with 1 to 16 channels of uint8, uint16 or float32, where NaN marks a missing value. An ordinary
image is uint8 RGB, and 8-bit grey counts as one.
"""

from collections.abc import Sequence

import numpy as np

from upsnet.errors import InputError

Ranges = Sequence[tuple[float, float]]  # `model.pixel_ranges`
_PERCENTILES = (0.05, 99.95)  # of a range in use; a few hot pixels must not set it


class UnreadableImage(InputError):
    """An image or its label is missing or damaged, or they do not fit each other or the model."""


def is_ordinary(pixels: np.ndarray) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3


def is_alpha(channel: np.ndarray) -> bool:
    """Return whether a channel looks like transparency: nearly all of it is clear or opaque, and some is opaque."""
    opaque = channel == (1 if channel.dtype.kind == "f" else np.iinfo(channel.dtype).max)
    return bool(opaque.any() and np.mean(opaque | (channel == 0)) >= 0.9)


def in_standard_form(values: np.ndarray) -> np.ndarray:
    """Convert [H, W] or [H, W, C] numbers of any type to the form above."""
    pixels = values[..., None] if values.ndim == 2 else values
    if pixels.dtype == np.uint8:
        return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
    if pixels.dtype == np.uint16 or (pixels.dtype.kind != "f" and pixels.min() >= 0 and pixels.max() <= 0xFFFF):
        return pixels.astype(np.uint16, copy=False)
    with np.errstate(over="ignore"):
        return pixels.astype(np.float32, copy=False)


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Return uint8 [H, W, 3]: an ordinary image, or the first three channels of another, stretched if deeper."""
    if is_ordinary(pixels):
        return pixels
    shown = pixels[..., :3] if pixels.dtype == np.uint8 else _stretched(pixels[..., :3])
    return np.ascontiguousarray(shown[..., [(0, 0, 0), (0, 1, 1), (0, 1, 2)][shown.shape[2] - 1]])


def for_model(pixels: np.ndarray, ranges: Ranges | None, name: object = "the image") -> np.ndarray:
    """Return the pixels as a model with these ranges takes them: 8-bit RGB if it has none, and else unscaled float32.

    Raises `UnreadableImage` if that would lose a band, or if the ranges would make 8 bits all black or all white.
    """
    taken = _with_channels(pixels, ranges, name)
    if ranges is None or pixels.dtype != np.uint8:
        return taken
    low, high = np.array(ranges).T
    is_deeper = low.max() > 255 or high.max() > 2 * 255  # the range of a constant channel ends at twice its value
    if is_deeper or (is_ordinary(pixels) and _is_mostly_cut_off(_sample(pixels, ranges)[1])):
        raise UnreadableImage(
            f"{name} has 8 bits, and the model takes values from {low.min():g} to {high.max():g} "
            "(`model.pixel_ranges`). Give images of that depth, or train on 8 bits with `model.pixel_ranges=null`."
        )
    return taken


def _with_channels(pixels: np.ndarray, ranges: Ranges | None, name: object = "the image") -> np.ndarray:
    """Give the pixels a model's channels where that loses nothing: grey is repeated, and transparency is dropped."""
    channels = pixels.shape[2]
    if ranges is None:
        if channels in (1, 3) or (channels == 4 and is_alpha(pixels[..., 3])):
            return to_rgb(pixels)
        if channels == 4:
            raise UnreadableImage(
                f"{name} has a fourth band that is not transparency, and the model takes RGB. Give it the three bands "
                "that it should see, or train on images that all have four, with `model.pixel_ranges=auto`."
            )
    elif channels == len(ranges):
        return pixels.astype(np.float32, copy=False)
    elif channels == 1 and len(ranges) == 3:
        return pixels.astype(np.float32).repeat(3, axis=2)
    elif channels == 3 and len(ranges) == 1 and (pixels == pixels[..., :1]).all():
        return pixels[..., :1].astype(np.float32)
    elif (channels, len(ranges)) in ((2, 1), (4, 3)) and is_alpha(pixels[..., -1]):
        return pixels[..., :-1].astype(np.float32)
    wanted = "grey or RGB images" if ranges is None else len(ranges)
    raise UnreadableImage(
        f"{name} has {channels} channel(s), in the shape {list(pixels.shape)}, and the model takes {wanted} "
        "(`model.pixel_ranges`). Give images like those that it is trained on, with the channels last."
    )


def range_in_use(values: np.ndarray) -> tuple[float, float]:
    """Return the ends of the finite values, but for outliers. They are equal only if all values are."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 0
    low, high = np.percentile(finite, _PERCENTILES)
    return (low, high) if low < high else (finite.min(), finite.max())


def check_units(pixels: np.ndarray, ranges: Ranges, name: object) -> None:
    """Raise `UnreadableImage` if an image is plainly in other units than the ranges. A dark or blank one passes."""
    values, fractions = _sample(pixels, ranges)
    if not values.size:
        return
    distinct, counts = np.unique(values, return_counts=True)
    is_content = values != distinct[counts.argmax()]  # the commonest value may fill the outside of a scan
    is_beyond = is_content.any() and _is_mostly_cut_off(fractions) and _is_mostly_cut_off(fractions[is_content])
    least, most = distinct[[0, -1]].tolist()
    low, high = np.array(ranges).T
    is_unit, is_8_bits = most <= 1 and high.min() > 20, 192 < most <= 255 and least < most / 2
    if is_beyond or ((is_unit or is_8_bits) and len(distinct) > 16 and fractions.max() < 0.01):
        raise UnreadableImage(
            f"{name} has values from {least:g} to {most:g}, and the model takes {low.min():g} to {high.max():g} "
            "(`model.pixel_ranges`). Convert it to the units of the training images."
        )


def is_nearly_black(pixels: np.ndarray, ranges: Ranges) -> bool:
    """Return whether all of an image lies in the lowest hundredth of the ranges, or below."""
    return bool((_sample(pixels, ranges)[1] < 0.01).all())


def _sample(pixels: np.ndarray, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """Return a spread of the finite values, and the same where 0 and 1 are the ends of their channel's range."""
    (low, high), pixels = np.array(ranges).T, _with_channels(pixels, ranges)
    sample = pixels[:: -(-pixels.shape[0] // 64), :: -(-pixels.shape[1] // 64)]
    return sample[finite := np.isfinite(sample)], ((sample - low) / (high - low))[finite]


def _is_mostly_cut_off(fractions: np.ndarray) -> bool:
    return bool(np.mean(np.abs(fractions - 0.5) > 1.5) > 0.5)


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """Stretch the range in use over 0-255, as sensors often fill a small part of 16 bits."""
    if pixels.dtype == np.uint16:
        high_byte, low_byte = pixels >> 8, pixels & 0xFF
        if not low_byte.any() or np.array_equal(high_byte, low_byte):  # an 8-bit image, widened
            return high_byte.astype(np.uint8)
    values = pixels.astype(np.float32)
    low, high = range_in_use(values)
    fraction = (np.nan_to_num(values, nan=low).clip(low, high) - low) / (high - low or 1)
    return np.rint(fraction * 255).astype(np.uint8)
