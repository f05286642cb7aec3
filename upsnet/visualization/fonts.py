"""Finding a font that has the letters of a class's name."""

import logging
import os
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

VARIABLE = "UPSNET_FONT"
USUAL_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
FONT_FOLDERS = (
    *("~/.fonts", "~/.local/share/fonts", "/usr/local/share/fonts", "/usr/share/fonts"),
    *("~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts"),
)
_PROBE_SIZE = 16
_NO_LETTER = "\U0010ffff"  # no font has it, so each draws its sign for a missing letter


def font_for(text: str, size: int) -> tuple[Font, bool]:
    """A font of `size` pixels, and whether it can show the text. If none can, it is one for plain ASCII."""
    chosen = os.environ.get(VARIABLE)
    file = _file_for(text, chosen)
    font = _load(file or _file_for("class 0123456789", chosen), size) or ImageFont.load_default(size)
    return font, file is not None or text.isascii()


@cache
def _file_for(text: str, chosen: str | None) -> str | None:
    letters = sorted({*text, *"0%"} - {" "})  # a score follows the name
    for file in _candidates(chosen):
        if all(_has_letter(file, letter) for letter in reversed(letters)):
            return file
    if not text.isascii():  # Pillow's own font has little else
        log.warning(
            "No installed font has the letters of `%s`, so pictures show the class's id. "
            "Install one, such as Noto Sans CJK, or set %s to a font file.",
            text,
            VARIABLE,
        )
    return None


def _candidates(chosen: str | None) -> Iterator[str]:
    if chosen and _is_usable(chosen):
        yield chosen
    yield from USUAL_FONTS
    files = [path for folder in FONT_FOLDERS for path in Path(os.path.expanduser(folder)).rglob("*.[otOT][tT][fcFC]")]
    # Of one family, the upright and regular face comes first.
    yield from map(str, sorted(files, key=lambda path: ("Regular" not in path.name, len(path.name), path)))


@cache
def _is_usable(chosen: str) -> bool:
    if _load(chosen, _PROBE_SIZE) is None:
        log.warning("%s is `%s`, which is not a TrueType or OpenType font. It is ignored.", VARIABLE, chosen)
        return False
    return True


def _has_letter(file: str, letter: str) -> bool:
    font = _load(file, _PROBE_SIZE)
    if font is None:
        return False
    drawn, missing = ((font.getlength(sign), bytes(font.getmask(sign))) for sign in (letter, _NO_LETTER))
    return drawn != missing


@lru_cache(maxsize=32)
def _load(file: str | None, size: int) -> Font | None:
    try:
        return None if file is None else ImageFont.truetype(os.path.expanduser(file), size)
    except OSError:  # not installed, or not a font that scales
        return None
