"""Pixel formats, EXIF, and damaged files."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.data.exports import HEIGHT, WIDTH, id_map, instances, names, open_train, panoptic, save_image, write
from upsnet.config import DataConfig
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.errors import InputError
from upsnet.io.channels import UnreadableImage
from upsnet.io.images import MAX_SIDE, encode_ids, read_header, read_ids, read_image

RAMP = np.add.outer(3 * np.arange(HEIGHT), 5 * np.arange(WIDTH)).astype(np.uint8)
COLOUR = np.dstack([RAMP, 255 - RAMP, np.full_like(RAMP, 90)])


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_exif_rotation_agrees_with_pillow(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    save_image(path, COLOUR, exif=exif(orientation))
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(read_image(path), expected)
    assert read_header(path)[:2] == expected.shape[:2]


@pytest.mark.parametrize("make", [instances, panoptic])
@pytest.mark.parametrize("labelled_upright", [True, False])
def test_a_rotated_photo_lines_up_with_its_labels(tmp_path, make, labelled_upright):
    write(tmp_path, make())
    save_image(tmp_path / "train/a.jpg", np.rot90(COLOUR) if labelled_upright else COLOUR, exif=exif(6), quality=98)
    assert np.abs(open_train(tmp_path).read(0).image.astype(int) - COLOUR).mean() < 3


@pytest.mark.parametrize("make", [instances, panoptic])
def test_labels_of_another_size_are_named(tmp_path, make):
    write(tmp_path, make())
    save_image(tmp_path / "train/a.jpg", COLOUR[:12, :16])
    with pytest.raises(InputError, match=r"a\.jpg: the image is 16x12, but its labels are 32x24"):
        open_train(tmp_path)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".jpg"),
        ("LA", ".png"),
        ("P", ".png"),
        ("RGBA", ".png"),
        ("CMYK", ".jpg"),
        ("CMYK", ".tif"),
        ("RGB", ".bmp"),
    ],
)
def test_pixel_formats_become_rgb(tmp_path, mode, suffix):
    source = np.dstack([RAMP] * 3) if mode[0] == "L" else COLOUR
    Image.fromarray(source).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a{suffix}", quality=98)
    image = read_image(tmp_path / f"a{suffix}")
    assert image.dtype == np.uint8 and image.flags.writeable
    assert np.abs(image.astype(int) - source).mean() < 3


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_images_keep_their_contrast(tmp_path, suffix, channels):
    path, ramp = str(tmp_path / f"a{suffix}"), np.tile(np.arange(256, dtype=np.uint16), (32, 1))
    dim = 100 + ramp // 2
    dim[0, 0] = 65535  # a hot pixel
    for pixels, tolerance in [(dim, 2), (ramp * 257, 0)]:
        cv2.imwrite(path, np.dstack([pixels] * min(channels, 3) + [np.full_like(ramp, 65535)] * (channels == 4)))
        assert np.abs(read_image(path)[1:].astype(int) - ramp[1:, :, None]).max() <= tolerance


def test_16_bit_colour_keeps_its_channel_order(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), COLOUR[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "a.png"), COLOUR)


def test_float_images_with_gaps(tmp_path):
    pixels = RAMP / np.float32(1e4)
    pixels[3, 3] = np.nan
    save_image(tmp_path / "a.tif", pixels)
    image = read_image(tmp_path / "a.tif")
    assert (image[0, 0, 0], image[3, 3, 0], image[-1, -1, 0]) == (0, 0, 255)


def test_ids_survive_a_png(tmp_path):
    ids = np.random.default_rng(0).integers(0, 2**24, (5, 7)).T
    (tmp_path / "a.png").write_bytes(encode_ids(ids))
    assert np.array_equal(read_ids(tmp_path / "a.png"), ids)
    assert np.array_equal(np.array(Image.open(tmp_path / "a.png")) @ [1, 256, 65536], ids)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"icc_profile": bytes(20_000)}, {"comment": b"\xff\xc0"}]
)
def test_headers_give_the_size_without_decoding(tmp_path, options):
    for name in ("a.jpg", "a.png", "a.bmp"):
        save_image(tmp_path / name, **options)
        assert read_header(tmp_path / name) == (HEIGHT, WIDTH, 1, (tmp_path / name).stat().st_size)


@pytest.mark.parametrize("size", [(MAX_SIDE + 1, 1), (20_000, 20_000)])
def test_images_past_the_limits_are_refused_unread(tmp_path, size):
    png = bytearray(encode_ids(id_map()))
    png[16:24] = struct.pack(">II", *size)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    for read in (read_header, read_image, read_ids):
        with pytest.raises(UnreadableImage, match="Cut this one into tiles"):
            read(tmp_path / "a.png")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


@pytest.mark.parametrize("file", ["train/3.jpg", "annotations/panoptic_train/3.png"])
@pytest.mark.parametrize("damage", [truncate, lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_damaged_files_are_named_up_front_and_skipped_mid_run(tmp_path, caplog, file, damage):
    write(tmp_path, panoptic(names(5)))
    running = TrainingSamples(open_train(tmp_path), DataConfig(sizes=HEIGHT), seed=0)
    damage(tmp_path / file)
    draws = [running.draw(number) for number in range(5)]
    (problem,) = [problem for _, problems in draws for problem in problems]
    assert str(tmp_path / file) in problem and not any(sample.name.endswith("3.jpg") for sample, _ in draws)

    restarted = open_train(tmp_path)
    assert (len(restarted), restarted.repairs) == (4, {"unreadable_image": 1})
    assert file.rpartition("/")[2] in caplog.text


def test_a_jpeg_with_bytes_after_its_end_is_whole(tmp_path):
    write(tmp_path, instances())
    with (tmp_path / "train/a.jpg").open("ab") as file:
        file.write(b"a phone's own trailer")
    assert open_train(tmp_path).repairs == {}


def test_too_many_unreadable_images_stop_the_start(tmp_path):
    write(tmp_path, instances(names(5)), files=names(3))
    with pytest.raises(InputError, match=r"2 of its 5 images .*`data.max_unreadable`(.|\n)*3\.jpg(.|\n)*4\.jpg"):
        open_train(tmp_path)
    assert len(open_train(tmp_path, max_unreadable=0.4)) == 3


def test_a_vanished_disk_stops_the_stream(tmp_path):
    write(tmp_path, instances(names(3)))
    samples = TrainingSamples(open_train(tmp_path), DataConfig(), seed=0)
    (tmp_path / "train").rename(tmp_path / "gone")
    with pytest.raises(InputError, match="3 training images in a row cannot be read"):
        samples.draw(0)
