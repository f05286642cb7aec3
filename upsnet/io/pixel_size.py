"""The size of a pixel in the world: as a user types it, or as an OME, ImageJ or GeoTIFF file states it."""

import logging
import math
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple, Self
from xml.etree import ElementTree

import tifffile

from upsnet.errors import InputError
from upsnet.io.georeference import ground_size
from upsnet.io.tiff import is_tiff, open_tiff

log = logging.getLogger(__name__)

UNITS = {"um": 1e-6, "mm": 1e-3, "m": 1.0}  # those of the measurements, in metres
_SPELLINGS = {
    "\xe5|angstroms?": 1e-10,
    "nm|nanomet(er|re)s?": 1e-9,
    "[u\u03bc]m|microns?|micromet(er|re)s?": 1e-6,
    "mm|millimet(er|re)s?": 1e-3,
    "cm|centimet(er|re)s?": 1e-2,
    "in|inch(es)?": 0.0254,
    "ft|foot|feet": 0.3048,
    "m|met(er|re)s?": 1.0,
    "km|kilomet(er|re)s?": 1e3,
}
_NUMBER, _UNIT = r"((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)", r"([^\W\d_x]+)"
_TYPED = re.compile(rf"{_NUMBER}(?:{_UNIT}?[x\xd7]{_NUMBER})?{_UNIT}(?:/(?:px|pixel))?")
_USUAL_DPI = (72, 96, 300)  # what programs write when they know no size
_ORIENTATION = 274


class PixelSize(NamedTuple):
    width: float
    height: float
    unit: str  # one of `UNITS`

    @classmethod
    def of(cls, width: float, height: float, unit: str | None = None) -> Self:
        """Take the sides in metres. Unless a `unit` is given, they get the one that suits them."""
        if not all(1e-12 <= side <= 1e6 for side in (width, height)):
            raise ValueError(f"no pixel has {width:g} by {height:g} metres")
        unit = unit or ("um" if width < 1e-4 else "mm" if width < 1e-2 else "m")
        return cls(float(f"{width / UNITS[unit]:.9g}"), float(f"{height / UNITS[unit]:.9g}"), unit)


def parse_pixel_size(text: str) -> PixelSize:
    """Read a size like `0.65um`, `0,65 µm/px` or, as width by height, `0.5x2mm`."""
    try:
        plain = re.sub(r"\s*([^\d\s.,])\s*", r"\1", unicodedata.normalize("NFKC", text).strip().lower())
        if not (match := _TYPED.fullmatch(plain)):
            raise ValueError("it is not a number with a unit")
        first, first_unit, second, unit = match.groups()
        if re.search(r"(?<![\d.,])[1-9]\d{0,2},\d{3}(?!\d)", plain):
            raise ValueError("its comma may mark decimals or thousands")
        sides = [(first, first_unit or unit), (second or first, unit)]
        width, height = (float(number.replace(",", ".")) * _metres(name) for number, name in sides)
        return PixelSize.of(width, height, _own_unit(unit))
    except ValueError as error:
        raise InputError(
            f"--pixel-size cannot be `{text:.40}`: {error}. Write it like 0.65um, 2mm or 0.3m, or like 0.5x2um for "
            "pixels that are not square."
        ) from error


def read_pixel_size(path: Path, *, warns: bool = True) -> PixelSize | None:
    """Return the size that an image's file states for its upright pixels, or None.

    A TIFF's bare resolution is for printing, and does not count. If it `warns`, it names a size that cannot be used.
    """
    if not is_tiff(path):
        return None
    try:
        with path.open("rb") as file, open_tiff(file) as tiff:
            if sides := ground_size(tiff):
                return PixelSize.of(*sides, "m")
            if not (size := _of_ome(tiff) or _of_imagej(tiff)):
                return None
            is_turned = tiff.pages.first.tags.valueof(_ORIENTATION) in range(5, 9)
        for dpi in _USUAL_DPI:
            if math.isclose(size.width * UNITS[size.unit] * dpi, 0.0254, rel_tol=1e-3):
                raise ValueError(f"it is {dpi} dpi, a default for screens and printers")
        return PixelSize(size.height, size.width, size.unit) if is_turned else size
    except (ValueError, TypeError, LookupError, ZeroDivisionError, ElementTree.ParseError) as error:
        level = logging.WARNING if warns else logging.DEBUG
        log.log(level, "%s: its pixel size cannot be used (%s). Give one with --pixel-size.", path, error)
        return None


def _of_ome(tiff: tifffile.TiffFile) -> PixelSize | None:
    pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels") if tiff.ome_metadata else None
    if pixels is None or pixels.get("PhysicalSizeX") is None:
        return None
    axes = "XY" if pixels.get("PhysicalSizeY") else "XX"
    sides = [float(pixels.attrib[f"PhysicalSize{axis}"].replace(",", ".")) for axis in axes]
    return _stated(sides, [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in axes])


def _of_imagej(tiff: tifffile.TiffFile) -> PixelSize | None:
    stated, tags = tiff.imagej_metadata or {}, tiff.pages.first.tags
    if not stated.get("unit") or "XResolution" not in tags:
        return None
    resolutions = [tags.valueof(name, tags.valueof("XResolution")) for name in ("XResolution", "YResolution")]
    names = [str(stated["unit"]), str(stated.get("yunit", stated["unit"]))]
    # ImageJ spells out what is not ASCII, as Java does.
    names = [re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), name) for name in names]
    return _stated([units / pixels for pixels, units in resolutions], names)


def _stated(sides: list[float], units: list[str]) -> PixelSize | None:
    names = [unicodedata.normalize("NFKC", unit).strip().lower() for unit in units]
    if names[0] in ("pixel", "pixels", "px"):
        return None
    return PixelSize.of(sides[0] * _metres(names[0]), sides[1] * _metres(names[1]), _own_unit(names[0]))


def _metres(unit: str) -> float:
    for spelling, metres in _SPELLINGS.items():
        if re.fullmatch(spelling, unit):
            return metres
    raise ValueError(f"`{unit:.20}` is no known unit of length")


def _own_unit(unit: str) -> str | None:
    """Return the name of a unit among `UNITS`, if it is one of them."""
    return next((name for name, metres in UNITS.items() if metres == _metres(unit)), None)
