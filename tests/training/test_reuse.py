"""`train.sample_reuse`: which samples come back, and that keeping their maps changes nothing."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from tests.training.jobs import assert_identical
from upsnet.config import TrainConfig, load_config
from upsnet.data.autoconfig.fitting import fit_to_data
from upsnet.data.dataset.reuse import Reuse
from upsnet.data.opening import open_training
from upsnet.model.upsnet.network import UPSNet
from upsnet.training.step import ReuseCache
from upsnet.weights.convert.classes import numbered

FROZEN = ("model.backbone.frozen_stages=5", "train.sample_reuse=3", "train.steps=9", "train.validate_every=null")


@pytest.mark.parametrize("batch_size", [1, 2, 7, 200])
@pytest.mark.parametrize("times", [1, 2, 3, 16])
def test_each_sample_comes_back_as_often_as_asked_in_its_own_place(times, batch_size):
    reuse = Reuse(TrainConfig(sample_reuse=times, batch_size=batch_size))
    fresh_steps = 3 + 400 // batch_size
    sources = [reuse.source(number) for number in range(fresh_steps * times * batch_size)]
    assert set(sources) == set(range(fresh_steps * batch_size))
    assert all(source % batch_size == number % batch_size for number, source in enumerate(sources))
    assert all(reuse.oldest_source(number) <= source for number, source in enumerate(sources))
    assert max(sources) - reuse.oldest_source(len(sources) - 1) < 100 + 2 * batch_size
    uses, margin = Counter(sources), max(100, batch_size)
    assert {uses[source] for source in range(margin, fresh_steps * batch_size - margin)} == {times}


@pytest.fixture
def frozen_run(train, monkeypatch):
    """Trains on a frozen random backbone, and returns the weights and the number of the backbone's passes."""
    monkeypatch.setattr("upsnet.training.run.check_start", lambda config: None)
    passes, backbone_maps = [], UPSNet.backbone_maps
    monkeypatch.setattr(UPSNet, "backbone_maps", lambda *a, **k: passes.append(1) or backbone_maps(*a, **k))

    def run(*settings, **options):
        passes.clear()
        return load_file(train(*FROZEN, *settings, **options).weights), len(passes)

    return run


def test_kept_maps_save_passes_and_change_no_weight(frozen_run, monkeypatch, tmp_path):
    kept, passes = frozen_run()
    assert passes == 6

    class Stop:
        def on_step(self, step, metrics):
            if step == 4:
                (tmp_path / "resumed/STOP").touch()

    stopped, _ = frozen_run("output=resumed", callbacks=[Stop()])
    assert any(not tensor.equal(kept[name]) for name, tensor in stopped.items())
    assert_identical(frozen_run("output=resumed")[0], kept)

    monkeypatch.setattr(ReuseCache, "of", lambda *_: None)
    computed, passes = frozen_run("output=plain")
    assert passes == 18
    assert_identical(computed, kept)


def test_a_backbone_that_learns_runs_in_every_pass(frozen_run):
    assert frozen_run("model.backbone.frozen_stages=4")[1] == 18


@pytest.mark.parametrize(
    "setting",
    [
        *("model.backbone.name=dinov2_hybrid", "model.backbone.name=dinov2", "model.backbone.name=resnet"),
        *("model.backbone.frozen_stages=4", "model.pixel_ranges=[[0,1]]", f"model.pixel_ranges={[[0, 1]] * 4}"),
    ],
)
def test_auto_repeats_samples_just_where_maps_can_be_kept(scenes, setting):
    config = load_config("small", [f"data.root={scenes}", setting])
    config = fit_to_data(config, open_training(config.data)[0])
    with torch.device("meta"):
        learns = any(each.requires_grad for each in UPSNet(config.model, numbered(1, 1)).backbone.parameters())
    assert config.train.sample_reuse == (1 if learns else 2)
