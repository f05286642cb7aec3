"""`upsnet suggest`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import upsnet
from tests.data.exports import save_image
from tests.training.jobs import TINY
from upsnet import cli
from upsnet.data.scenes import write_scenes
from upsnet.inference import suggestion
from upsnet.inference.suggestion import cover

COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def colors(images):
    """Stands in for the backbone: a token is a patch's colour."""
    return F.normalize(
        F.avg_pool2d(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) + 1.0, 16).flatten(2).mT, dim=2
    )


@pytest.fixture
def suggest(monkeypatch, capsys):
    monkeypatch.setattr("upsnet.console.configure_logging", lambda: None)

    def run(*words, code=0, tokens=lambda *_: colors):
        monkeypatch.setattr(suggestion, "Tokens", tokens)
        capsys.readouterr()
        assert cli.main(["suggest", *map(str, words)]) == code
        return capsys.readouterr().out.splitlines()

    return run


def write_photos(folder, counts):
    rng = np.random.default_rng(0)
    for (name, color), count in zip(COLORS.items(), counts, strict=True):
        for n in range(count):
            save_image(folder / f"{name} {n}.png", (color + rng.integers(-25, 25, (64, 64, 1))).astype(np.uint8))


def test_it_chooses_varied_images_and_no_copies(tmp_path, suggest, caplog, monkeypatch):
    monkeypatch.setattr(suggestion, "KINDS", 12)
    write_photos(tmp_path, [6, 4, 4])
    chosen = suggest(tmp_path, "--count", 3)
    assert {path.rpartition("/")[2].split()[0] for path in chosen} == set(COLORS)
    assert suggest(tmp_path, "--count", 3) == chosen
    shutil.copy(chosen[0], tmp_path / "copy.png")
    Image.open(chosen[1]).resize((128, 128), Image.BICUBIC).save(tmp_path / "larger.png")
    (tmp_path / "broken.jpg").write_text("no image")
    assert len(suggest(tmp_path, "--count", 99)) == 14 and "broken.jpg" in caplog.text and "Only 14" in caplog.text


def test_a_blank_background_counts_for_little_however_common_it_is(tmp_path, suggest, monkeypatch):
    monkeypatch.setattr(suggestion, "KINDS", 8)
    rng = np.random.default_rng(0)
    for n in range(12):
        image = np.zeros((240, 240, 3), np.uint8) + np.linspace(0, 1, 240)[:, None, None] * [9, 0, -9] + 20
        if n >= 10:
            image += rng.integers(0, 200, (240, 240, 1)) * [0, 1, 0]
        save_image(tmp_path / f"{'busy' if n >= 10 else 'blank'} {n}.png", image.astype(np.uint8) + np.uint8(n))
    assert "busy" in suggest(tmp_path, "--count", 1)[0].rpartition("/")[2]


def test_folders_of_no_use(tmp_path, suggest, caplog):
    assert suggest(tmp_path / "missing", "--count", 1, code=2) == [] and "no such file" in caplog.text
    assert suggest(tmp_path, "--count", 1, code=2) == [] and "holds no images" in caplog.text
    (tmp_path / "a.png").write_text("no image")
    assert suggest(tmp_path, "--count", 1, code=2) == [] and "unreadable" in caplog.text


def test_with_a_model_it_skips_what_is_labelled(tmp_path, suggest):
    write_scenes(tmp_path / "data", train=3, val=1, size=64)
    settings = [f"data.root={tmp_path / 'data'}", f"output={tmp_path / 'run'}", "train.final_eval=false"]
    weights = upsnet.train(TINY, [*settings, "train.steps=1", "train.warmup_steps=0"]).weights
    write_photos(pool := tmp_path / "pool", [1, 1, 0])
    new = set(map(str, pool.iterdir()))
    for split in "train", "val":
        shutil.copytree(tmp_path / "data" / split, pool / split)
    assert set(suggest(pool, "--count", 9, "--weights", weights)) == new
    shutil.rmtree(tmp_path / "data")  # the model still knows its training images
    assert set(suggest(pool, "--count", 9, "--weights", weights)) == new | set(map(str, (pool / "val").iterdir()))


def test_cover_is_the_plain_greedy_choice():
    rng = np.random.default_rng(0)
    histograms, worth, labelled, factors = rng.poisson(1, (60, 16)), rng.random(16), rng.poisson(3, 16), rng.random(60)
    expected = []
    for _ in range(20):
        seen = 1 + labelled + histograms[expected].sum(0)
        gains = (np.log(seen + histograms) - np.log(seen)) @ worth * factors
        gains[expected] = -1
        expected.append(int(gains.argmax()))
    assert cover(histograms, 20, worth, labelled, factors) == expected


@pytest.mark.slow
def test_the_real_backbone_tells_micrographs_from_photos(tmp_path, suggest, assets):
    for name, folder in {"street": "facade/train", "nuclei": "nuclei/train/images"}.items():
        for n, file in enumerate(sorted((assets / "data" / folder).iterdir())[:60:20]):
            shutil.copy(file, tmp_path / f"{name}-{n}{file.suffix}")
    chosen = suggest(tmp_path, "--count", 2, tokens=suggestion.Tokens)
    assert {path.rpartition("/")[2][:6] for path in chosen} == {"street", "nuclei"}
