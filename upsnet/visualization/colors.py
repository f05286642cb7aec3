"""The colours of classes.

A class has the colour that its labels or its model state. Any other draws one by its name, and passes over those that
are too like a colour already taken. Low ids draw first, so a class that is added at the end changes no other.
"""

import colorsys
import hashlib
import itertools
import re
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from upsnet.structures.categories import Categories, Category

Color = tuple[int, int, int]

_GREEN = "2fb84f"  # left to plants while there is a choice
# Stuff covers much of a picture, where warm tints turn muddy. The quiet colours are for when those of a kind are gone.
_THING_COLORS = ("ff3b3b", "ff9a1f", "ffee1f", "ff47b8", "5cffd6")
_STUFF_COLORS = ("2f6bff", "17b8e0", "c48cff", _GREEN)
_QUIET_COLORS = ("8dff3d", "e0c3a0", "0b7f78", "8f4a1c", "7a1fa8", "8a8f1f", "9c1f4f")
_CODES = _THING_COLORS + _STUFF_COLORS + _QUIET_COLORS
_PLANTS = re.compile(r"vegetation|grass|forest|lawn|crop|(?<![a-z])(tree|plant|bush)", re.IGNORECASE)
_FAR_ENOUGH = 17  # in the space of `_perceived`, where about 1 can just be seen
_SHADES = ((0, 0), (0.07, 0.2), (-0.07, -0.2), (-0.09, 0.2), (0.09, -0.16), (0.15, 0), (-0.16, 0))  # hue and lightness


@lru_cache(maxsize=8)
def class_colors(categories: Categories) -> tuple[Color, ...]:
    """Return the colour of each class."""
    spare = [color for color in itertools.product(range(30, 256, 25), repeat=3) if max(color) - min(color) >= 75]
    candidates = [*(tuple(bytes.fromhex(code)) for code in _CODES), *spare]
    places, clearance = _perceived(candidates), np.full(len(candidates), np.inf)
    colors: dict[int, Color] = {}
    for index in sorted(range(len(categories)), key=lambda n: (categories[n].color is None, categories[n].id)):
        color = categories[index].color
        if color is None:
            wishes = _wishes(categories[index])
            red, green, blue = candidates[next((n for n in wishes if clearance[n] >= _FAR_ENOUGH), clearance.argmax())]
            color = red, green, blue
        colors[index] = color
        clearance = np.minimum(clearance, np.linalg.norm(places - _perceived([color]), axis=1))
    return tuple(colors[index] for index in range(len(categories)))


@lru_cache(maxsize=1024)
def shade(color: Color, number: int) -> Color:
    """Return the `number`th shade of a class's colour, from 0, which is the colour itself. Any two are easily told."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*(part / 255 for part in color))
    turn, lift = _SHADES[number % len(_SHADES)]
    lifted = lightness + (lift if 0.2 <= lightness + lift <= 0.85 else -1.6 * lift)
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb((hue + turn) % 1, lifted, saturation))
    return red, green, blue


def _wishes(category: Category) -> list[int]:
    """Return positions in `_CODES`, in the order in which a class would like them."""
    own = _THING_COLORS if category.isthing else _STUFF_COLORS
    is_plant = bool(_PLANTS.search(category.name))

    def rank(code: str) -> tuple[bool, bool, bool, bytes]:
        lot = hashlib.sha256(f"{code} {category.name}".encode(errors="backslashreplace")).digest()
        return code not in own, code not in _QUIET_COLORS, (code == _GREEN) != is_plant, lot

    return [_CODES.index(code) for code in sorted(_CODES, key=rank)]


def _perceived(colors: Sequence[Sequence[int]]) -> np.ndarray:
    """Convert to [N, 3] CIELAB, with chroma compressed as in DIN 99 so that two strong pinks count as near."""
    lab = cv2.cvtColor(np.array([colors], np.float32) / 255, cv2.COLOR_RGB2Lab)[0].astype(float)
    chroma = 0.045 * np.hypot(lab[:, 1:2], lab[:, 2:]) + 1e-9
    lab[:, 1:] *= np.log1p(chroma) / chroma
    return lab.round(1)  # so that no processor's rounding changes a choice
