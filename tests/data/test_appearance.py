"""Changes of brightness, contrast, colour, sharpness and noise, at every depth and number of channels."""

import numpy as np
import pytest
import tifffile

from tests.data.exports import HEIGHT, WIDTH, instances, open_train, write
from upsnet.config import DataConfig, ModelConfig
from upsnet.data.dataset.augmentation import vary_appearance
from upsnet.data.dataset.samples import TrainingSamples

EVERYTHING = {"brightness": (0.25, 1.5), "contrast": (0.5, 1.5), "color": 0.4, "blur": 2, "noise": 0.3}
KINDS = {"rgb": None, **{f"{n} deep": [(1000 * k - 500, 1100 * k + 400) for k in range(n)] for n in (1, 2, 3, 5, 16)}}
every_kind = pytest.mark.parametrize("ranges", KINDS.values(), ids=KINDS)


def limits(ranges):
    return np.array(ranges or [(0, 255)] * 3, float).T


def picture(ranges):
    low, high = limits(ranges)
    values = low + (high - low) * np.random.default_rng(0).uniform(0.3, 0.6, (HEIGHT, WIDTH, len(low)))
    return values.astype(np.float32 if ranges else np.uint8)


def changes(ranges, count=80, **settings):
    """An image and its changed copies, where 0 is black and 1 white."""
    pixels, (low, high), config = picture(ranges), limits(ranges), DataConfig(**settings)
    results = [vary_appearance(pixels, ranges, config, np.random.default_rng(seed)) for seed in range(count)]
    assert {(result.shape, result.dtype) for result in results} == {(pixels.shape, pixels.dtype)}
    assert np.array_equal(pixels, picture(ranges))
    return (pixels - low) / (high - low), [(each - low) / (high - low) for each in results if each is not pixels]


@every_kind
def test_brightness_scales_from_black_and_reaches_a_quarter(ranges):
    plain, results = changes(ranges, brightness=(0.25, 1.5))
    factors = [result.mean() / plain.mean() for result in results]
    assert 25 < len(results) < 55 and 0.249 < min(factors) < 0.3 and 1.3 < max(factors) < 1.501
    for factor, result in zip(factors, results, strict=True):
        np.testing.assert_allclose(result, factor * plain, atol=0.003)


@every_kind
def test_contrast_keeps_the_mean(ranges):
    plain, (result, *_) = changes(ranges, 8, contrast=(0.5, 0.5))
    np.testing.assert_allclose(result, (plain + plain.mean((0, 1))) / 2, atol=0.02)


@every_kind
def test_blur_smooths_and_noise_follows_the_image_s_own_contrast(ranges):
    plain, blurred = changes(ranges, blur=2)
    assert 10 < len(blurred) < 30 and min(result.std() for result in blurred) < plain.std() / 4
    assert all(result.mean() == pytest.approx(plain.mean(), abs=0.005) for result in blurred)
    assert 0.35 < max((result - plain).std() for result in changes(ranges, noise=0.5)[1]) / plain.std() < 0.6


def test_color_mixes_only_rgb():
    for ranges, mixes in ((None, True), (KINDS["3 deep"], False), (KINDS["16 deep"], False)):
        plain, results = changes(ranges, 20, color=0.8)
        gains = np.array([result / plain for result in results])
        assert (gains.std((1, 2)).max() > 0.03) == mixes
        assert gains.mean((1, 2)).std(1).mean() > 0.1 and abs(gains.mean((1, 2)) - 1).max() < 0.42


def test_grey_stays_grey_and_bytes_do_not_wrap():
    pixels = np.repeat(np.uint8([0, 255]), 8 * 16 * 3).reshape(16, 16, 3)
    config = DataConfig(**EVERYTHING | {"brightness": (1, 4), "contrast": (1, 4), "blur": 0})
    for seed in range(40):
        result = vary_appearance(pixels, None, config, np.random.default_rng(seed))
        assert (result == result[..., :1]).all() and np.median(result[:8]) < 8 and np.median(result[8:]) > 247


def test_gaps_stay_where_they_are_and_hot_pixels_spoil_no_others():
    pixels = picture(ranges := KINDS["2 deep"])
    pixels[0, :16:4, 0] = np.nan, np.inf, -np.inf, 3e38
    for seed in range(40):
        result = vary_appearance(pixels, ranges, DataConfig(**EVERYTHING), np.random.default_rng(seed))
        assert np.array_equal(np.isnan(result), np.isnan(pixels)) and np.abs(result[1:]).max() < 3000


@pytest.mark.parametrize("channels", [1, 2, 5, 16])
def test_deep_images_pass_through_every_augmentation(tmp_path, channels):
    write(tmp_path, instances(["a.tif"]))
    pixels = picture(ranges := KINDS[f"{channels} deep"])
    tifffile.imwrite(tmp_path / "train/a.tif", pixels.squeeze())
    geometry = {"scale": 1.5, "crop": (30, 20), "rotation": 180, "quarter_turns": True, "vertical_flip": True}
    config, (low, high) = DataConfig(**geometry, **EVERYTHING), limits(ranges)
    samples = TrainingSamples(open_train(tmp_path), config, 0, ModelConfig(pixel_ranges=ranges))
    for number in range(16):
        image = samples.draw(number)[0].image.numpy()
        assert (image.shape, image.dtype) == ((30, 20, channels), np.float32)
        assert ((image > low) & (image < high + (high - low) / 2)).all()  # each channel has kept its place
