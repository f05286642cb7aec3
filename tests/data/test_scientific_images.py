"""Images of any depth and number of channels, from the file to the model."""

import io
import json
import random
import warnings

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests.evaluation.helpers import category, segments, write_split
from tests.model.examples import TINY
from upsnet.commands.check_data import check_data
from upsnet.config import load_config
from upsnet.data.autoconfig import fitting
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.samples import TrainingSamples
from upsnet.data.opening import open_training
from upsnet.errors import InputError, with_remedy
from upsnet.evaluation.ranks import Alone, Skipped, map_images
from upsnet.inference.backends.pytorch import TorchBackend
from upsnet.inference.predictor import Predictor
from upsnet.io.channels import UnreadableImage, for_model, to_rgb
from upsnet.io.images import as_pixels, read_header, read_image, read_pixels
from upsnet.io.resizing import resize_image
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.batch import Batch

pytestmark = pytest.mark.filterwarnings("ignore:.*stored as RGB with contiguous samples")
SIZE = (24, 40)


def bands(channels, dtype=np.uint16, seed=0, size=SIZE):
    """Band c lies in 1000 c + (100 to 250), or as much of that as the type holds."""
    values = np.random.default_rng(seed).integers(100, 251, (*size, channels))
    return (values + 1000 * np.arange(channels) * (dtype != np.uint8)).astype(dtype)


def pages(path, pixels, **options):
    tifffile.imwrite(path, pixels.transpose(2, 0, 1), **options)


def appended(path, pixels):
    for channel in pixels.transpose(2, 0, 1):
        tifffile.imwrite(path, channel, append=True)


GREY = {"photometric": "minisblack"}
WRITERS = {
    "by default": tifffile.imwrite,
    "interleaved": lambda path, pixels: tifffile.imwrite(path, pixels, planarconfig="contig", **GREY),
    "planar": lambda path, pixels: pages(path, pixels, planarconfig="separate", compression="lzw", **GREY),
    "pages": lambda path, pixels: pages(path, pixels, metadata=None, byteorder=">", bigtiff=True, **GREY),
    "appended": appended,
    "imagej": lambda path, pixels: pages(path, pixels, imagej=True, metadata={"axes": "CYX"}),
    "ome": lambda path, pixels: pages(path, pixels, ome=True, metadata={"axes": "CYX"}, tile=(16, 16), **GREY),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_every_layout_of_tiff_gives_the_pixels_that_were_written(tmp_path, writer, dtype):
    for channels in (2, 3, 4, 5, 16):
        WRITERS[writer](path := tmp_path / f"{channels}.tif", pixels := bands(channels, dtype))
        read = read_pixels(path)
        assert read.dtype == dtype and np.array_equal(read, pixels), channels
        assert read_header(path)[:2] == SIZE
        assert (read_image(path).shape, read_image(path).dtype) == ((*SIZE, 3), np.uint8)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.uint32, np.float16, np.float64])
def test_other_types_keep_their_values(tmp_path, dtype):
    pixels = (np.arange(24 * 40).reshape(SIZE) % 200 - (0 if dtype == np.uint32 else 100)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., 0], pixels)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "jpeg", "YCbCr"])
def test_ordinary_tiffs_are_read_as_pillow_reads_them(tmp_path, mode):
    image, options = Image.fromarray(bands(3, np.uint8)), {"compression": "jpeg"} if mode in ("jpeg", "YCbCr") else {}
    image.convert(mode.replace("jpeg", "RGB")).save(tmp_path / "a.tif", **options)
    with Image.open(tmp_path / "a.tif") as written:
        assert np.array_equal(read_pixels(tmp_path / "a.tif"), written.convert("RGB"))


@pytest.mark.parametrize(("dtype", "missing"), [(np.float32, -9999), (np.int16, -9999), (np.float32, -3.4028235e38)])
def test_no_data_becomes_nan_and_does_not_set_the_range(tmp_path, dtype, missing):
    pixels = bands(1, dtype)[..., 0]
    pixels[:8] = missing
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, str(missing))])
    assert np.array_equal(np.isnan(read_pixels(tmp_path / "a.tif")[..., 0]), pixels == missing)
    assert np.ptp(read_image(tmp_path / "a.tif")[8:]) == 255


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, *SIZE), {"imagej": True, "metadata": {"axes": "ZYX"}}, "5 depth slices"),
        ((2, 3, *SIZE), {"imagej": True, "metadata": {"axes": "TCYX"}}, "2 time points"),
        ((2, *SIZE, 3), {"photometric": "rgb", "metadata": None}, "2 pages"),
        ((17, *SIZE), GREY, "17 channels or pages"),
    ],
)
def test_pages_that_are_not_channels_are_named(tmp_path, shape, options, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), **options)
    for read in (read_header, read_pixels):
        with pytest.raises(UnreadableImage, match=rf"a\.tif: .*{message}"):
            read(tmp_path / "a.tif")


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", [None, "zlib", "jpeg"])
def test_ycbcr_becomes_rgb(tmp_path, planar, compression):
    rgb = np.dstack([np.add.outer(np.arange(24) * k, np.arange(40)) + 20 * k for k in (4, 1, 2)]).astype(np.uint8)
    stored = np.array(Image.fromarray(rgb).convert("YCbCr"))
    options = {"photometric": "ycbcr", "compression": compression, "subsampling": (1, 1)}
    if planar:
        pages(tmp_path / "a.tif", stored, planarconfig="separate", **options)
    else:
        tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.abs(read_pixels(tmp_path / "a.tif").astype(int) - rgb).mean() < 2


@pytest.mark.parametrize(("dtype", "black"), [(np.uint8, 255), (np.uint16, 65535), (np.int16, -1), (np.float32, 1)])
@pytest.mark.parametrize("channels", [1, 2])
def test_white_is_zero_at_any_depth(tmp_path, dtype, black, channels):
    pages(tmp_path / "a.tif", black - (shown := bands(channels, dtype)), photometric="miniswhite")
    assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., :channels], shown)


@pytest.mark.parametrize("channels", [1, 2])
def test_bilevel_pages_are_black_and_white(tmp_path, channels):
    pages(tmp_path / "a.tif", ink := bands(channels, np.uint8) > 170, photometric="miniswhite")
    assert np.array_equal(read_pixels(tmp_path / "a.tif")[..., :channels], 255 * ~ink)


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_a_palette_colours_one_channel_and_leaves_several_as_stored(tmp_path, channels):
    stored, table = bands(channels, np.uint8), np.outer([256, 0, 0], np.arange(256)).astype(np.uint16)
    pages(tmp_path / "a.tif", stored, imagej=True, metadata={"axes": "CYX"}, colormap=table)
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), stored * [1, 0, 0] if channels == 1 else stored)


def test_a_thumbnail_is_no_channel(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(bands(1)[..., 0], metadata=None)
        file.write(np.zeros((7, 9, 3), np.uint8), subfiletype=1, metadata=None)
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), bands(1))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_tiff_is_refused_or_whole_and_a_damaged_one_never_crashes(tmp_path, writer):
    WRITERS[writer](path := tmp_path / "a.tif", bands(5))
    whole, draw = path.read_bytes(), random.Random(0)
    for length in (4, 100, len(whole) // 2):
        path.write_bytes(whole[:length])
        for read in (read_header, read_pixels):
            with pytest.raises(UnreadableImage, match=r"a\.tif: "):
                read(path)
    refusals = 0
    for place in draw.sample(range(200), 25):
        path.write_bytes(whole[:place] + draw.randbytes(1) + whole[place + 1 :])
        try:
            read_pixels(path)
        except UnreadableImage:
            refusals += 1
    assert refusals


def turned_jpeg(path):
    (tags := Image.Exif())[274] = 6
    Image.fromarray(bands(3, np.uint8)).save(path, "JPEG", exif=tags)


@pytest.mark.parametrize(
    "write",
    [
        turned_jpeg,
        lambda path: Image.fromarray(bands(3, np.uint8)).save(path, "AVIF"),
        lambda path: Image.fromarray(bands(1)[..., 0]).save(path, "PNG"),
        lambda path: path.write_bytes(cv2.imencode(".png", bands(3))[1].tobytes()),
        lambda path: tifffile.imwrite(path, bands(3)),
        lambda path: tifffile.imwrite(path, bands(1, np.float32)[..., 0]),
    ],
)
def test_path_bytes_pillow_image_and_array_give_the_same_pixels(tmp_path, write):
    write(path := tmp_path / "image")
    wanted = read_pixels(path)
    assert np.ptp(to_rgb(wanted)) > 50
    with Image.open(path) as image, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        for source in (str(path), path.read_bytes(), image, image, in_memory, wanted.squeeze()):
            pixels = as_pixels(source)
            assert pixels.dtype == wanted.dtype and np.array_equal(pixels, wanted)


def test_a_pillow_image_of_16_bits_keeps_them():
    assert np.array_equal(as_pixels(Image.fromarray(bands(1)[..., 0])), bands(1))


def test_heic_is_named(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UnreadableImage, match="HEIC images are not read"):
        read_pixels(tmp_path / "a.heic")


def test_the_faulty_samples_give_the_pixels_of_tifffile(assets):
    paths = sorted((assets / "data/faults").glob("tiff_*/images/*.tif"))
    assert len(paths) == 12
    for path in paths:
        wanted = tifffile.imread(path)
        wanted = np.moveaxis(wanted, 0, 2) if len(wanted) == 3 else np.atleast_3d(wanted)
        assert np.array_equal(np.nan_to_num(read_pixels(path), nan=-9999), wanted)


def test_a_legal_image_past_pillow_s_own_limit_gives_no_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 600)  # so that these small images stand for 100 megapixels
    for name in ("a.png", "a.jpg", "a.tif", "a.bmp"):
        Image.fromarray(bands(3, np.uint8)).save(tmp_path / name)
        with warnings.catch_warnings(action="error"):
            assert read_pixels(tmp_path / name).shape[:2] == read_header(tmp_path / name)[:2] == SIZE
    assert Image.MAX_IMAGE_PIXELS == 600


def test_running_out_of_memory_is_not_blamed_on_the_image(tmp_path, monkeypatch):
    with pytest.raises(MemoryError) as caught:
        resize_image(bands(3, np.uint8), 2**40, 2**41)
    assert "Out of memory. Lower it." in str(with_remedy(caught.value, "Lower it."))

    def fail(*_):
        raise cv2.error("(-4:Insufficient memory) Failed to allocate")

    cv2.imwrite(str(tmp_path / "a.png"), bands(3))
    monkeypatch.setattr(cv2, "imdecode", fail)
    with pytest.raises(cv2.error) as caught:
        read_pixels(tmp_path / "a.png")
    assert "Out of memory" in str(with_remedy(caught.value, ""))


@pytest.mark.parametrize("size", [7, 30])
def test_each_of_many_channels_is_resized_as_it_would_be_alone(size):
    pixels = bands(9, np.float32)
    alone = [resize_image(pixels[..., [channel]], size, 99) for channel in range(9)]
    np.testing.assert_allclose(resize_image(pixels, size, 99), np.dstack(alone), rtol=1e-5)


def fitted(root, images, *overrides):
    """The config and the split of a data set whose images are these arrays, as TIFF."""
    ids = np.ones(SIZE, np.int64)
    ids[5:15, 5:20] = 2
    entries = [(ids, segments(1, 2), {"file_name": f"{number}.tif"}) for number in range(len(images))]
    write_split(root, "train", [category(1, "ground", 0), category(2, "cell", 1)], entries)
    for number, pixels in enumerate(images):
        tifffile.imwrite(root / f"train/{number}.tif", pixels.squeeze())
    config = load_config(TINY, [f"data.root={root}", "data.holdout=0", "data.sizes=24", *overrides])
    split = open_training(config.data)[0]
    return fit_to_data(config, split), split


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint16), (2, np.uint8), (3, np.float32), (16, np.uint16)])
def test_the_data_set_s_scaling_reaches_training_and_prediction(tmp_path, channels, dtype):
    images = [bands(channels, dtype, seed) for seed in range(3)]
    images[0][:] = images[0] // 4 + 3 * images[0].min((0, 1)).astype(int) // 4  # dim, and it must stay so
    config, split = fitted(tmp_path, images, "data.flip=false", "test.size=24", "test.max_size=40")
    low, high = np.min(images, (0, 1, 2)), np.max(images, (0, 1, 2))
    np.testing.assert_allclose(config.model.pixel_ranges, np.stack([low, high], 1), atol=1)

    model, seen = UPSNet(config.model, split.categories), []
    model.normalise.register_forward_hook(lambda *call: seen.append(call[2][0, :, : SIZE[0], : SIZE[1]]))
    samples = TrainingSamples(split, config.data, 0, config.model)
    (sample,) = [sample for sample, _ in map(samples.draw, range(3)) if sample.name.endswith("0.tif")]
    assert all(loss.isfinite() for loss in model.losses(Batch.collate([sample])).terms.values())
    assert Predictor(TorchBackend(model.eval()), config.test)(sample.name).draw().shape == (*SIZE, 3)

    torch.testing.assert_close(seen[0], seen[1])
    scaled = (seen[1].permute(1, 2, 0) * model.normalise.std + model.normalise.mean) / 255
    low, high = np.array(config.model.pixel_ranges).T
    np.testing.assert_allclose(scaled, (images[0] - low) / (high - low), atol=1e-4)
    assert scaled.max() < 0.3


def test_gaps_and_hot_pixels_leave_the_input_bounded(tmp_path, caplog):
    config, split = fitted(tmp_path, [bands(1, np.float32)])
    pixels = bands(1, np.float32)
    pixels[0, :4, 0] = np.nan, np.inf, -np.inf, 1e30
    predictor = Predictor(TorchBackend(UPSNet(config.model, split.categories).eval()), config.test)
    assert predictor.forward(pixels).semantic.abs().max() < 10
    assert "is black" not in caplog.text


def test_other_units_are_refused_but_no_dark_or_half_filled_image(tmp_path, caplog):
    config, split = fitted(tmp_path, [image := (bands(1, np.float32) - 99) * 400])
    predictor = Predictor(TorchBackend(UPSNet(config.model, split.categories).eval()), config.test)
    for unfit in (image / 65535, image / 1e6, image / 257, image * 50):
        with pytest.raises(UnreadableImage, match="Convert it to the units of the training images"):
            predictor(unfit)
    mostly_outside = np.where(np.arange(SIZE[1])[:, None] < 5, image, np.float32(-1e6))
    predictor([mostly_outside, image / 10, image * 1.5])
    assert "is black" not in caplog.text
    predictor([image * 0, 100 + image / 3000])
    assert caplog.text.count("is black") == 1


@pytest.mark.parametrize(
    ("trained", "fit", "unfit", "reason"),
    [
        (
            bands(3, np.uint8),
            np.dstack([bands(3, np.uint8), np.full(SIZE, 255, np.uint8)]),
            bands(4, np.uint8),
            "fourth",
        ),
        (bands(1).repeat(3, 2) * 9, bands(1) * 9, bands(3, np.uint8), "has 8 bits"),
    ],
)
def test_prediction_converts_an_image_only_where_nothing_is_lost(tmp_path, trained, fit, unfit, reason):
    config, split = fitted(tmp_path, [trained])
    predictor = Predictor(TorchBackend(UPSNet(config.model, split.categories).eval()), config.test)
    assert predictor(fit).ids.shape == SIZE
    with pytest.raises(InputError, match=reason):
        predictor(unfit)


@pytest.mark.parametrize("mixed", [False, True])
def test_ordinary_images_are_not_scaled_and_one_deeper_among_them_is_asked_about(tmp_path, mixed):
    images = [bands(3, np.uint8), *[bands(1, np.uint8)] * 40, bands(3, np.uint16 if mixed else np.uint8)]
    if mixed:
        with pytest.raises(InputError, match=r"such as .*41.tif.*store all images alike"):
            fitted(tmp_path / "refused", images)
    config, split = fitted(tmp_path / "allowed", images, *["model.pixel_ranges=null"] * mixed)
    assert config.model.pixel_ranges is None
    samples = TrainingSamples(split, config.data, 0, config.model)
    assert {samples.draw(number)[0].image.dtype for number in range(3)} == {torch.uint8}


def test_a_stray_ordinary_image_does_not_cost_the_others_their_depth(tmp_path):
    with pytest.raises(InputError, match=r"store all images alike.*`model.pixel_ranges=null`"):
        fitted(tmp_path / "refused", images := [bands(3), bands(3), bands(3, np.uint8)])
    assert fitted(tmp_path / "allowed", images, "model.pixel_ranges=null")[0].model.pixel_ranges is None


def test_an_image_with_other_channels_than_the_rest_is_named(tmp_path):
    config, split = fitted(tmp_path, [bands(5), bands(5), bands(2)])
    samples = TrainingSamples(split, config.data, 0, config.model)
    problems = {problem for number in range(3) for problem in samples.draw(number)[1]}
    assert len(problems) == 1 and "2.tif has 2 channel(s)" in problems.pop()


def test_a_model_without_ranges_stretches_each_image_on_its_own():
    pixels = bands(3)
    low, high = np.percentile(pixels, [0.05, 99.95])
    assert np.array_equal(for_model(pixels, None), np.rint((pixels.clip(low, high) - low) / (high - low) * 255))
    with pytest.raises(InputError, match="has 5 channel"):
        for_model(bands(5), None)


@pytest.mark.parametrize(
    ("usual", "odd", "reason"),
    [
        (bands(1) * 100, bands(1, np.uint8), "has 8 bits"),
        (bands(1) + 200, bands(1, np.uint8), "has 8 bits"),
        (bands(3, np.float32) / 3000, bands(3, np.uint8), "has 8 bits"),
        (bands(5), bands(5, np.uint8), "has 8 bits"),
        (bands(3, np.uint8), bands(4, np.uint8), "has a fourth band"),
        (bands(5), bands(6), "has 6 channel(s)"),
        (bands(3, np.uint8), bands(6), "has 6 channel(s)"),
    ],
)
def test_training_scoring_and_the_check_name_the_same_unfit_images(tmp_path, monkeypatch, capsys, usual, odd, reason):
    monkeypatch.setattr(fitting, "spread", lambda images, _: images[:2])  # so that the odd ones are not measured
    config, split = fitted(root := tmp_path / "data", [usual, usual, odd, odd], "test.size=24", "test.max_size=40")
    samples = TrainingSamples(split, config.data, 0, config.model)
    in_training = {problem for number in range(4) for problem in samples.draw(number)[1]}

    predictor = Predictor(TorchBackend(UPSNet(config.model, split.categories).eval()), config.test)
    outcomes = map_images(lambda _, truth: predictor.segment(truth.image), split, range(4), Alone())
    in_scoring = [outcome.reason for outcome in outcomes if isinstance(outcome, Skipped)]

    assert check_data([root], ["data.holdout=0"], True, tmp_path / "sheet.png") == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    in_check = [problem["message"] for problem in problems if problem["kind"] == "unreadable_image"]
    for messages in (in_training, in_scoring, in_check):
        for message, name in zip(sorted(messages), ("2.tif", "3.tif"), strict=True):
            assert message.startswith(str(root / "train" / name)) and reason in message


def test_8_bit_images_fit_the_ranges_that_were_measured_on_them(tmp_path):
    pixels = bands(5, np.uint8)
    pixels[..., 4] = 255
    ranges = fitted(tmp_path, [pixels])[0].model.pixel_ranges
    for image in (pixels, pixels * 0):
        assert np.array_equal(for_model(image, ranges), image)
    assert for_model(bands(3, np.uint8), [(0, 256)] * 3).shape == (*SIZE, 3)


def test_the_check_follows_the_ranges_that_are_set(tmp_path):
    fitted(root := tmp_path / "data", [bands(5)] * 3)
    for ranges, code in {"auto": 0, "null": 1, "[[0,9],[0,9]]": 1}.items():
        assert check_data([root], [f"model.pixel_ranges={ranges}"], True, tmp_path / "sheet.png") == code
