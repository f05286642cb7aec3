"""timm's models as backbones, on random weights."""

import sys

import pytest
import torch
from safetensors.torch import save_file

import upsnet
from tests.model.examples import noise
from tests.model.scenes import TINY, batch_of, tiny_model
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.structures.batch import Images
from upsnet.weights.initial import check_start, initialise
from upsnet.weights.model_file import save_model

timm = pytest.importorskip("timm")
SWIN = "swin_tiny_patch4_window7_224"
SMALL = {SWIN: {"embed_dim": 12, "depths": [2, 2, 2, 2]}}


def settings_for(name, **options):
    return [f"model.backbone.name=timm/{name}", f"model.backbone.options={SMALL.get(name, {}) | options}"]


def save_classifier(path, name):
    classifier = timm.create_model(name, **SMALL.get(name, {})).eval().requires_grad_(False)
    for tensor in classifier.state_dict().values():
        tensor.add_(0.1 * torch.rand(tensor.shape) if tensor.is_floating_point() else 7)
    save_file(classifier.state_dict(), path)
    return classifier


@pytest.mark.parametrize("name", ["test_convnext", SWIN, "test_resnet", "test_vit"])
def test_pretrained_weights_give_timms_own_maps_and_every_layer_learns(tmp_path, name):
    classifier = save_classifier(file := tmp_path / "weights.safetensors", name)
    settings = [*settings_for(name, drop_path_rate=0), f"model.backbone.weights={file}"]
    initialise(model := tiny_model(*settings).train(), load_config(TINY, settings))
    images = torch.randn(2, *classifier.pretrained_cfg["input_size"])
    expected = classifier.forward_intermediates(images, intermediates_only=True)[-1]
    if name != "test_resnet":
        expected = torch.layer_norm(expected.movedim(1, 3), expected.shape[1:2]).movedim(3, 1)
    torch.testing.assert_close(model.backbone(images)[-1], expected, atol=1e-4, rtol=1e-4)
    assert model.normalise.mean.tolist() == pytest.approx([255 * mean for mean in classifier.pretrained_cfg["mean"]])

    for size in [(20, 30), (100, 250)]:
        assert len(model.features(*Images.stack([noise(*size)])).levels) == 4
    sum(model.losses(batch_of(3)).terms.values()).backward()
    assert [name for name, parameter in model.backbone.named_parameters() if not parameter.grad.any()] == []


def test_rates_and_freezing_follow_the_blocks_and_positions_do_not_decay():
    groups = tiny_model(*settings_for(SWIN)).parameter_groups()
    groups = {name.removeprefix("backbone.net."): group for name, group in groups.items() if group.pretrained}
    assert [groups[f"layers_{i // 2}.blocks.{i % 2}.attn.qkv.weight"].layers_above for i in range(8)] == [*range(8)][
        ::-1
    ]
    assert groups["patch_embed.proj.weight"].layers_above == 8 and groups["patch_embed.proj.weight"].decays
    assert not any(group.decays for name, group in groups.items() if "position" in name or "norm" in name)
    for stages, first in [(1, ["layers_0"]), (3, ["layers_2"]), (5, [])]:
        trained = tiny_model(*settings_for(SWIN), f"model.backbone.frozen_stages={stages}").parameter_groups()
        assert [name.split(".")[2] for name in trained if name.startswith("backbone.")][:1] == first


def test_a_frozen_backbone_drops_nothing():
    backbone = tiny_model(*settings_for(SWIN, drop_path_rate=0.9), "model.backbone.frozen_stages=5").train().backbone
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(backbone(images)[-1], backbone(images)[-1])


def test_a_stem_for_more_channels_trains_in_a_frozen_backbone(tmp_path):
    save_classifier(file := tmp_path / "weights.safetensors", "test_convnext")
    settings = [*settings_for("test_convnext"), f"model.backbone.weights={file}", "model.backbone.frozen_stages=5"]
    settings.append(f"model.pixel_ranges={[[0, 9]] * 5}")
    initialise(model := tiny_model(*settings), load_config(TINY, settings))
    assert [parameter.shape[1] for parameter in model.backbone.parameters() if parameter.requires_grad] == [5]


@pytest.mark.parametrize(("name", "other"), [("test_convnext", "test_resnet"), ("test_convnext", "test_convnext2")])
def test_another_models_weights_are_refused(tmp_path, name, other):
    save_classifier(file := tmp_path / "weights.safetensors", other)
    settings = [*settings_for(name), f"model.backbone.weights={file}"]
    with pytest.raises(InputError, match=f"not weights of timm/{name}"):
        initialise(tiny_model(*settings), load_config(TINY, settings))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("local-dir:folder", {}, "does not have"),
        ("hf-hub:timm/test_resnet.r160_in1k", {}, "does not have"),
        ("test_resnet.x/../y", {}, "does not have"),
        ("test_resnet.unknown_tag", {}, "cannot build"),
        ("test_resnet", {"pretrained": True}, "`pretrained`: Extra inputs"),
        ("test_resnet", {"checkpoint_path": "file.pth"}, "`checkpoint_path`: Extra inputs"),
        ("test_resnet", {"pretrained_cfg_overlay": {"file": "file.pth"}}, "Extra inputs"),
        ("test_resnet", {"depths": "file.pth"}, "`depths`: "),
        ("test_resnet", {"embed_dim": 8}, "cannot build"),
        ("test_resnet", {"out_indices": [9]}, "cannot build"),
    ],
)
def test_a_model_file_can_name_only_a_model_of_timms_table(tmp_path, name, options, message):
    model, config = tiny_model(), load_config(TINY, settings_for(name, **options))
    save_model(file := tmp_path / "model.safetensors", model.state_dict(), config, model.categories)
    with pytest.raises(InputError, match=message):
        upsnet.load(file)


def test_a_missing_timm_and_frozen_random_weights_are_named(monkeypatch):
    with pytest.raises(InputError, match="a random backbone cannot learn"):
        check_start(load_config(TINY, [*settings_for(SWIN), "model.backbone.frozen_stages=2"]))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        tiny_model(*settings_for(SWIN))
