import math
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tests.inference.test_command import save
from tests.inference.test_writers import model_that_finds_the_scene, table  # noqa: F401
from upsnet.errors import InputError
from upsnet.io.pixel_size import parse_pixel_size, read_pixel_size

PIXELS = np.zeros((75, 100), np.uint8)


@pytest.mark.parametrize(
    "text",
    [
        *("0.65um", "0.65 \xb5m", "0,65um", " 0.65\xa0\u03bcm ", ".65UM", "0,650 microns", "650nm", "6.5e-1um"),
        *("0.65 \xb5m/px", "0.65 um / pixel", "0.65x0.65um", "0.65 um \xd7 650 nm"),
    ],
)
def test_a_size_as_people_type_it(text):
    assert parse_pixel_size(text) == (0.65, 0.65, "um")


def test_a_size_keeps_its_unit_or_gets_the_nearest():
    expected = {"2000um": (2000, "um"), "0.01mm": (0.01, "mm"), "30cm": (0.3, "m"), "1 ft": (0.3048, "m")}
    assert {text: parse_pixel_size(text)[1:] for text in expected} == expected
    assert parse_pixel_size("0,5x2mm") == (0.5, 2, "mm")


@pytest.mark.parametrize(
    "text",
    ["", "0.65", "um", "0um", "-1um", "1,234um", "1 234um", "1.2.3mm", "300dpi", "3px/um", "1e999m", "2um2", "1deg"],
)
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="--pixel-size cannot be"):
        parse_pixel_size(text)


def ome(**sizes):
    return {"ome": True, "metadata": {f"PhysicalSize{key}": value for key, value in sizes.items()}}


def imagej(unit, *resolution, **more):
    return {"imagej": True, "resolution": resolution, "metadata": {"unit": unit, **more}}


def geotiff(keys, scale=(2, 2), y=0):
    directory = [1, 1, 0, len(keys), *(n for key, value in keys.items() for n in (key, 0, 1, value))]
    tags = [(33550, "d", 3, (*scale, 0)), (33922, "d", 6, (50, 37.5, 0, 10, y, 0))]
    return {"extratags": [*tags, (34735, "H", len(directory), directory)]}


MERCATOR_60_NORTH = 6_378_137 * math.log(math.tan(math.radians(75)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (ome(X=0.65, Y=0.5), (0.65, 0.5, "um")),
        (ome(X=650, XUnit="nm", Y=0.001, YUnit="mm"), (0.65, 1, "um")),
        (ome(X=2, XUnit="\xb5m"), (2, 2, "um")),
        (ome(X=1, Y=2) | {"extratags": [(274, "H", 1, 6)]}, (2, 1, "um")),
        (imagej("micron", 2, 4), (0.5, 0.25, "um")),
        (imagej("\\u00B5m", 2, 2), (0.5, 0.5, "um")),
        (imagej("mm", 10, 0.01, yunit="um"), (0.1, 0.1, "mm")),
        (geotiff({1024: 1, 3072: 32633}, (0.5, 2)), (0.5, 2, "m")),
        (geotiff({1024: 1, 3072: 2263, 3076: 9003}), (0.6096, 0.6096, "m")),
        (geotiff({1024: 1, 3072: 3857, 3076: 9001}, y=MERCATOR_60_NORTH), (1.0025, 1.0008, "m")),
        (geotiff({1024: 2, 2048: 4326}, (1e-5, 1e-5), y=60), (0.55800, 1.11412, "m")),  # as tables of degrees have it
        ({}, None),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (500, 500), "resolutionunit": "centimeter"}, None),
        (ome(), None),
        (imagej("pixel", 1, 1), None),
        (imagej("inch", 300, 300), "300 dpi"),
        (imagej("cm", 28.346, 28.346), "72 dpi"),
        (ome(X=264.583, Y=264.583), "96 dpi"),
        (ome(X=0, Y=0), "no pixel has"),
        (imagej("furlong", 1, 1), "no known unit"),
        (geotiff({1024: 1, 3072: 2263}), "unit of its coordinates"),
        (geotiff({1024: 1, 3072: 3395, 3076: 9001}), "stretches"),
        (geotiff({1024: 2, 2048: 4326}, (0.1, 0.1), y=60), "changes across"),
        (geotiff({}), "unknown"),
    ],
)
def test_a_files_size_is_right_or_refused(tmp_path, caplog, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    size = read_pixel_size(tmp_path / "a.tif")
    if isinstance(expected, str):
        assert size is None and expected in caplog.text and "--pixel-size" in caplog.text
    elif expected:
        assert size[:2] == pytest.approx(expected[:2], rel=2e-4) and size.unit == expected[2] and not caplog.text
    else:
        assert size is None and not caplog.text


def sizes(unit):
    """Those of the 10x10 square with a hole, in each image."""
    names = [f"area_{unit}2", *(f"{name}_{unit}" for name in ("length", "width"))]
    return [[row[name] and float(row[name]) for name in names] for row in table("objects") if row["segment_id"] == "4"]


def test_one_table_has_one_unit_and_the_flag_overrules_the_files(predict, photo):
    save(photo, "p/a.png")
    tifffile.imwrite("p/b.tif", PIXELS, **imagej("mm", 2, 2))
    tifffile.imwrite("p/c.tif", PIXELS, **ome(X=2, Y=4))
    assert predict("p/a.png", "--format", "csv") == 0 and list(table("objects")[0])[-2:] == ["length", "width"]
    assert predict("p", "--format", "csv") == 0
    assert sizes("um") == [["", "", ""], [96 * 500**2, 5000, 5000], [96 * 8, 40, 20]]
    assert predict("p", "--pixel-size", "0,5 m") == 0 and sizes("m") == [[24, 5, 5]] * 3
    assert all(float(r["perimeter_m"]) == pytest.approx(float(r["perimeter"]) / 2, 1e-3) for r in table("objects"))
    assert predict("p", "--pixel-size", "0.5", output="other") == 2 and not Path("other").exists()
