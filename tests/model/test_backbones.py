"""Backbones of a user's own, and pretrained ones on images that are not RGB."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet18

import upsnet
from tests.model.examples import TINY, noise
from tests.model.scenes import batch_of, tiny_model
from upsnet.cli import main
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.model import Backbone, register_backbone
from upsnet.model.backbones import base as backbone
from upsnet.structures.batch import Images
from upsnet.weights.adapting import adapted
from upsnet.weights.initial import initialise
from upsnet.weights.model_file import read_model, save_model

EXAMPLE = Path(__file__).parents[2] / "examples/convnext_backbone.py"
SCENES = Path(__file__).parents[1] / "release/0.1.0/scenes"
CONVNEXT = ["model.backbone.name=convnext", "model.backbone.options={width: 4}"]


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch):
    """A function that leaves only the ResNet known, as in a new process."""

    def forget():
        monkeypatch.setattr(backbone, "_BACKBONES", {"resnet": backbone._BACKBONES["resnet"]})
        monkeypatch.delenv("UPSNET_PLUGINS", raising=False)
        sys.modules.pop(EXAMPLE.stem, None)

    forget()
    yield forget
    forget()


def test_the_example_trains_and_every_command_opens_its_model(tmp_path, monkeypatch, forget_plugins):
    monkeypatch.setenv("UPSNET_PLUGINS", str(EXAMPLE))
    short = ["train.steps=2", "train.final_eval=false"]
    weights = upsnet.train(TINY, [*CONVNEXT, *short, f"data.root={SCENES}", f"output={tmp_path / 'run'}"]).weights
    assert read_model(weights).state["backbone.features.0.0.weight"].shape == (4, 3, 4, 4)
    for command in (["eval"], ["predict", "--output", str(tmp_path / "predicted"), str(SCENES / "val/val_00000.jpg")]):
        forget_plugins()
        assert main([*command, "--weights", str(weights)]) == 2
        monkeypatch.setenv("UPSNET_PLUGINS", str(EXAMPLE))
        assert main([*command, "--weights", str(weights)]) == 0


def test_a_model_file_cannot_have_a_module_imported(tmp_path, monkeypatch):
    (tmp_path / "bystander.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    model = tiny_model()
    for name in ("bystander", "bystander:Net", "bystander.Net", str(tmp_path / "bystander.py")):
        config = load_config(TINY, {"model.backbone.name": name})
        save_model(tmp_path / "model.safetensors", model.state_dict(), config, model.categories)
        with pytest.raises(InputError, match=r"none of: resnet\. .*UPSNET_PLUGINS"):
            upsnet.load(tmp_path / "model.safetensors")


def test_the_example_states_its_groups_and_takes_pretrained_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("UPSNET_PLUGINS", str(EXAMPLE))
    pretrained = {name: torch.rand(t.shape) for name, t in tiny_model(*CONVNEXT).backbone.state_dict().items()}
    save_file(pretrained | {"classifier.2.weight": torch.ones(1)}, file := tmp_path / "convnext.safetensors")
    settings = [*CONVNEXT, f"model.backbone.weights={file}", "model.pixel_ranges=[[0, 9]]"]
    initialise(model := tiny_model(*settings), load_config(TINY, settings))
    grey_stem = {"features.0.0.weight": pretrained["features.0.0.weight"].sum(1, keepdim=True)}
    torch.testing.assert_close(model.backbone.state_dict(), pretrained | grey_stem)
    scales = [group.lr_scale for group in model.parameter_groups().values() if group.pretrained]
    assert scales == sorted(scales) and (scales[0], scales[-1]) == (0.8**3, 1)

    save_file({"conv1.weight": torch.ones(1)}, file)
    with pytest.raises(InputError, match=r"(?s)do not fit the backbone `convnext`.*Left over: conv1\.weight"):
        initialise(model, load_config(TINY, settings))


def register_patches(stated, real=None):
    @register_backbone("patches")
    class Patches(Backbone):
        channels, strides, pixel_mean, pixel_std = [6] * len(stated), stated, (10, 20, 30), (2, 2, 2)

        def __init__(self, config, image_channels):
            super().__init__(config, image_channels)
            self.layers = nn.ModuleList(nn.Conv2d(image_channels, 6, stride, stride) for stride in real or stated)
            self.norm = nn.BatchNorm2d(6).eval()

        def forward(self, images):
            return [self.norm(layer(images)) for layer in self.layers]


@pytest.mark.parametrize(("strides", "multiple"), [((14,), 224), ((8, 16, 32), 32), ((16,) * 4, 32), ((4, 64), 64)])
def test_a_backbone_may_have_any_strides(tmp_path, strides, multiple):
    register_patches(strides)
    model, seen = tiny_model("model.backbone.name=patches"), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    levels = model.features(*Images.stack([image := noise(20, 30)])).levels
    assert [level.shape[2:] for level in levels] == [(multiple // stride,) * 2 for stride in (4, 8, 16, 32)]
    assert torch.equal(seen[0][0, :, 0, 0], (image[0, 0] - torch.tensor([10, 20, 30])) / 2)
    sum(model.losses(batch_of(3)).terms.values()).backward()
    assert all(parameter.grad.any() for parameter in model.backbone.layers.parameters() if parameter.ndim > 1)

    config = load_config(TINY, ["model.backbone.name=patches"])
    save_model(tmp_path / "model.safetensors", model.state_dict(), config, model.categories)
    torch.testing.assert_close(read_model(tmp_path / "model.safetensors").build().state_dict(), model.state_dict())


def test_a_backbone_that_misstates_its_maps_is_named():
    register_patches((8, 16), real=(8, 32))
    with pytest.raises(InputError, match=r"`patches` turned 96x96 pixels into maps of \[\[6, 12, 12\], \[6, 3, 3\]\]"):
        tiny_model("model.backbone.name=patches").losses(batch_of(1))


def test_a_name_cannot_be_taken_over():
    with pytest.raises(InputError, match="`resnet` is taken"):
        register_backbone("resnet")(type("Other", (Backbone,), {}))


@pytest.mark.parametrize(("old", "new"), [(3, 1), (3, 2), (3, 4), (3, 16), (1, 3), (5, 3)])
def test_an_adapted_stem_sees_a_grey_image_as_before(old, new):
    weight = torch.randn(4, old, 3, 3, generator=torch.Generator().manual_seed(0))
    assert adapted(weight, new).shape == (4, new, 3, 3)
    torch.testing.assert_close(adapted(weight, new).sum(1), weight.sum(1))


@pytest.mark.parametrize("channels", [1, 5])
def test_imagenet_weights_adapt_and_a_widened_stem_trains(tmp_path, channels):
    save_file(state := resnet18().state_dict(), file := tmp_path / "resnet.safetensors")
    frozen = ["model.backbone.width=64", "model.backbone.norm=frozen", "model.backbone.frozen_stages=5"]
    settings = [*frozen, f"model.backbone.weights={file}", f"model.pixel_ranges={[[0, 9]] * channels}"]
    initialise(model := tiny_model(*settings), load_config(TINY, settings))
    assert torch.equal(model.backbone.stem.weight, adapted(state["conv1.weight"], channels))
    trained = {name: group.pretrained for name, group in model.parameter_groups().items() if "backbone" in name}
    assert trained == ({"backbone.stem.weight": False} if channels > 3 else {})


def test_a_warm_start_adapts_the_stem_and_keeps_what_was_learnt_of_unlabelled(tmp_path):
    source = tiny_model(learns := "model.learn_unlabelled=true")
    source.semantic_head.logits.bias.data = torch.arange(6.0)
    save_model(file := tmp_path / "m.safetensors", source.state_dict(), load_config(TINY, [learns]), source.categories)
    for settings, rows in [([learns, "model.pixel_ranges=[[0, 9]]"], 6), ([], 5)]:
        initialise(model := tiny_model(*settings), load_config(TINY, [*settings, f"train.init_from={file}"]))
        assert model.semantic_head.logits.bias.tolist() == list(range(rows))
        torch.testing.assert_close(model.backbone.stem.weight.sum(1), source.backbone.stem.weight.sum(1))
