import shutil

import numpy as np
import pytest
from PIL import ImageDraw

from upsnet.structures.categories import Categories, Category
from upsnet.visualization import captions
from upsnet.visualization.drawing import draw

CAT = "\U000f732b"  # of private use, so that no font of this machine has it


@pytest.fixture
def font(tmp_path, monkeypatch):
    """A generated font, whose `CAT` is a square."""
    builder = pytest.importorskip("fontTools.fontBuilder").FontBuilder(100)
    pen = pytest.importorskip("fontTools.pens.ttGlyphPen").TTGlyphPen(None)
    empty = pen.glyph()
    pen.moveTo((0, 0))
    for point in ((0, 80), (80, 80), (80, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, f"0%{CAT}"), "square"))
    builder.setupGlyf({".notdef": empty, "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (100, 0), "square": (100, 0)})
    builder.setupHorizontalHeader(ascent=80, descent=-20)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    builder.save(tmp_path / "squares.ttf")
    monkeypatch.delenv(captions.FONT_VARIABLE, raising=False)
    captions._font_file.cache_clear()
    return tmp_path / "squares.ttf"


def label_of(name, monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, place, text, font, **style: written.append((text, font)))
    categories = Categories((Category(7, name, False),))
    draw(np.zeros((99, 299, 3), np.uint8), np.ones((99, 299), np.int32), np.array([0]), categories)
    return written[0]


@pytest.mark.parametrize("how", ["installed", "set"])
def test_a_font_with_the_names_letters_is_used(font, monkeypatch, how):
    if how == "set":
        monkeypatch.setenv(captions.FONT_VARIABLE, str(font))
    elif shutil.which("fc-match"):
        folders = f"<dir>/usr/share/fonts</dir><dir>{font.parent}</dir><cachedir>{font.parent}/cache</cachedir>"
        font.with_name("fonts.conf").write_text(f"<fontconfig>{folders}</fontconfig>")
        monkeypatch.setenv("FONTCONFIG_FILE", str(font.with_name("fonts.conf")))
    else:
        pytest.skip("fontconfig is not installed")
    text, used = label_of(CAT, monkeypatch)
    assert (text, used.getname()[0]) == (CAT, "Squares")
    assert label_of("car", monkeypatch)[1].getname()[0] != "Squares"


def test_without_one_the_id_is_shown_and_one_warning_says_why(font, monkeypatch, caplog):
    monkeypatch.setenv(captions.FONT_VARIABLE, str(font.with_name("missing.ttf")))
    assert [label_of(CAT, monkeypatch)[0] for _ in range(2)] == ["class 7"] * 2
    assert (caplog.text.count("No installed font"), caplog.text.count("missing.ttf")) == (1, 1)


def test_a_name_with_escapes_and_stray_bytes_is_spelt_out(monkeypatch):
    assert label_of("a\x1b\udcff\nb", monkeypatch)[0] == "a\\x1b\\xff b"
