"""Label Studio's run-length code for brush masks.

It packs the bytes of an RGBA image, row by row, into a stream of bits. The header holds the number of values (32
bits), the bits of a value (5), and four choices for the bits of a block's length (4 each). A block holds whether it
repeats one value (1 bit), its choice (2), its length, and then its value or values. Bit counts and lengths are stored
less one. The mask is the alpha channel.
"""

from typing import Any

import numpy as np

from upsnet.data.shapes import BadShape
from upsnet.io.fields import as_integer

_LENGTH_BITS = (3, 4, 8, 16)  # the choices that Label Studio itself writes
_LONGEST = 1 << _LENGTH_BITS[-1]


def encode_brush(mask: np.ndarray, corner: tuple[int, int] = (0, 0), size: tuple[int, ...] | None = None) -> list[int]:
    """The `rle` field of a bool mask, which fills the image or lies at (x, y) in one of `size` (height, width)."""
    height, width = size or mask.shape
    rows, columns = np.nonzero(np.diff(np.asarray(mask, bool), axis=1, prepend=False, append=False))
    changes, repeats = np.unique((corner[1] + rows) * width + corner[0] + columns, return_counts=True)
    changes = changes[(repeats == 1) & (changes < height * width)]  # a run may go on in the next row
    starts = np.union1d(changes, np.arange(0, height * width, _LONGEST // 4))
    lengths, values = 4 * np.diff(starts, append=height * width), 255 * (changes.searchsorted(starts, "right") % 2)
    blocks = 0b111 << 24 | (lengths - 1) << 8 | values  # each repeats a value, with the widest length
    header = [_bits([4 * height * width], 32), _bits([8 - 1], 5), _bits(np.subtract(_LENGTH_BITS, 1), 4)]
    return list(np.packbits(np.concatenate([*header, _bits(blocks, 27)])).tobytes())


def decode_brush(rle: Any, height: int, width: int) -> np.ndarray:
    """The mask, bool [H, W], of an `rle` field. Raises `BadShape`.

    Strokes have soft edges, so a pixel counts if it is at least half as opaque as the most opaque one.
    """
    stream = _BitStream(rle)
    count, value_bits = stream.take(32), stream.take(5) + 1
    length_bits = [stream.take(4) + 1 for _ in range(4)]
    if count != 4 * height * width or value_bits > 8:
        raise BadShape(f"has a brush mask that is not one of {width}x{height} pixels")
    alphas, repeats, position = [], [], 0
    while position < count:
        is_repeat, choice = divmod(stream.take(3), 4)
        end = min(position + stream.take(length_bits[choice]) + 1, count)
        pixels = end // 4 - position // 4  # whose alpha lies in this block
        if is_repeat:
            alphas.append(stream.take(value_bits))
            repeats.append(pixels)
        else:
            alphas += [stream.take(value_bits) for _ in range(end - position)][3 - position % 4 :: 4]
            repeats += [1] * pixels
        position = end
    alpha, runs = np.array(alphas), np.array(repeats)
    return np.repeat(2 * alpha >= max(alpha[runs > 0].max(), 1), runs).reshape(height, width)


def _bits(numbers: Any, count: int) -> np.ndarray:
    """The lowest `count` bits of each number, the highest first."""
    as_bytes = np.asarray(numbers).astype(">u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(as_bytes, axis=1)[:, 32 - count :].ravel()


class _BitStream:
    def __init__(self, numbers: Any) -> None:
        try:
            self._bytes = bytes(n if type(n) is int else as_integer(n) for n in numbers)  # type: ignore[misc]
        except (TypeError, ValueError) as error:
            raise BadShape("has a brush mask whose `rle` is not a list of numbers from 0 to 255") from error
        self._position = 0

    def take(self, count: int) -> int:
        first = self._position >> 3
        self._position += count
        end = (self._position + 7) >> 3
        if end > len(self._bytes):
            raise BadShape("has a brush mask whose `rle` is cut short")
        return int.from_bytes(self._bytes[first:end]) >> (-self._position & 7) & ((1 << count) - 1)
