"""The font for a class's name: `UPSNET_FONT`, a usual one, or whichever installed font has its letters."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache, lru_cache

from PIL import ImageFont

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

VARIABLE = "UPSNET_FONT"
# Pillow finds these by name, also where there is no fontconfig, as on macOS and in slim containers.
USUAL_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "NotoSansCJK-Regular.ttc")
_PROBE_SIZE = 16
_NO_LETTER = "\U0010ffff"  # no font has it, so each draws its sign for a missing letter


def font_for(text: str, size: int) -> tuple[Font, bool]:
    """Return a font of `size` pixels, and whether it can show the text. If none can, it is one for plain ASCII."""
    chosen = os.environ.get(VARIABLE)
    file = _file_for(text, chosen)
    font = _load(file or _file_for("class 0123456789", chosen), size) or ImageFont.load_default(size)
    return font, file is not None or text.isascii()


@cache
def _file_for(text: str, chosen: str | None) -> str | None:
    letters = {*text, *"0%"} - {" "}  # a score follows the name
    for file in _candidates(letters, chosen):
        if (font := _load(file, _PROBE_SIZE)) and _look(font, _NO_LETTER) not in (_look(font, x) for x in letters):
            return file
    if not text.isascii():  # Pillow's own font has little else
        log.warning(
            "No installed font has the letters of `%s`, so pictures show the class's id. "
            "Install fontconfig and a font such as Noto Sans CJK, or set %s to a font file.",
            *(text, VARIABLE),
        )
    return None


def _candidates(letters: set[str], chosen: str | None) -> Iterator[str]:
    if chosen and _is_usable(chosen):
        yield chosen
    yield from USUAL_FONTS
    if shutil.which("fc-match"):
        pattern = "sans-serif:scalable=true:charset=" + " ".join(f"{ord(letter):x}" for letter in letters)
        yield os.fsdecode(subprocess.run(["fc-match", "--format=%{file}", pattern], stdout=subprocess.PIPE).stdout)


@cache
def _is_usable(chosen: str) -> bool:
    if not (font := _load(chosen, _PROBE_SIZE)):
        log.warning("%s is `%s`, which is not a TrueType or OpenType font. It is ignored.", VARIABLE, chosen)
    return font is not None


def _look(font: Font, letter: str) -> tuple[float, bytes]:
    return font.getlength(letter), bytes(font.getmask(letter))


@lru_cache(maxsize=32)
def _load(file: str | None, size: int) -> Font | None:
    try:
        return ImageFont.truetype(os.path.expanduser(file), size) if file else None
    except OSError:  # not installed, or not a font that scales
        return None
