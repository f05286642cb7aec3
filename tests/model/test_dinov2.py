"""The DINOv2 backbones, against timm's transformer on small random weights."""

import re

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from torchvision.models import resnet18

import upsnet
from tests.model.scenes import TINY, batch_of, tiny_model
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.weights import initial
from upsnet.weights.initial import check_start, initialise
from upsnet.weights.model_file import save_model

HYBRID = ["model.backbone.name=dinov2_hybrid", "model.backbone.width=64", "model.backbone.norm=frozen"]


def options(**values):
    values = {"width": 128, "blocks": [1, 2], **values}
    return f"model.backbone.options={values}"


def started(*settings):
    initialise(model := tiny_model(*settings), load_config(TINY, settings))
    return model


def reference(registers=False):
    """A random transformer of three blocks, and its tensors as the authors' files hold them."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    shape = {"img_size": 518, "patch_size": 14, "embed_dim": 128, "depth": 3, "num_heads": 2, "num_classes": 0}
    net = timm.models.VisionTransformer(
        **shape, init_values=1, reg_tokens=4 * registers, no_embed_class=True, dynamic_img_size=True
    )
    for parameter in net.requires_grad_(False).parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    state, first = net.state_dict(), torch.randn(1, 1, 128)
    state |= {"pos_embed": torch.cat([first, net.pos_embed], 1), "cls_token": net.cls_token - first}
    return net.eval(), {name.replace("reg_token", "register_tokens"): tensor for name, tensor in state.items()}


def with_hub_names(state):
    rules = [
        (r"^(cls_token|register_tokens)", r"embeddings.\1"),
        ("^pos_embed", "embeddings.position_embeddings"),
        ("^patch_embed.proj", "embeddings.patch_embeddings.projection"),
        ("^blocks", "encoder.layer"),
        ("^norm", "layernorm"),
        ("attn.proj", "attention.output.dense"),
        (r"ls(\d).gamma", r"layer_scale\1.lambda1"),
    ]
    result = {"embeddings.mask_token": torch.zeros(1, 128)}
    for name, tensor in state.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if "qkv" in name:
            for part, rows in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                result[name.replace("attn.qkv", f"attention.attention.{part}")] = rows.clone()
        else:
            result[name] = tensor
    return result


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_file(with_hub_names(reference()[1]), folder / "dinov2.safetensors")
    save_file(resnet18().state_dict(), folder / "resnet.safetensors")
    return folder / "dinov2.safetensors", folder / "resnet.safetensors"


@pytest.mark.parametrize(
    ("registers", "rename", "stride"), [(False, with_hub_names, 16), (True, dict, 16), (False, dict, 20)]
)
def test_the_tokens_are_those_of_the_reference(tmp_path, registers, rename, stride):
    net, state = reference(registers)
    save_file(rename(state), file := tmp_path / "weights.safetensors")
    settings = [
        "model.backbone.name=dinov2",
        options(registers=registers),
        f"model.backbone.token_stride={stride}",
        f"model.backbone.weights={file}",
    ]
    vit, images = started(*settings).backbone.vit, torch.randn(2, 3, 64, 800)  # the grid both shrinks and grows
    grid = -(-64 // stride), 800 // stride

    patches = net.patch_embed(F.interpolate(images, (14 * grid[0], 14 * grid[1]), mode="bilinear")).flatten(1, 2)
    positions = F.interpolate(net.pos_embed.mT.unflatten(2, (37, 37)), grid, mode="bicubic", antialias=registers)
    extra = torch.cat([net.cls_token, net.reg_token], 1) if registers else net.cls_token
    tokens = torch.cat([extra.expand(2, -1, -1), patches + positions.flatten(2).mT], 1)
    read = [net.norm(tokens := block(tokens))[:, extra.shape[1] :] for block in net.blocks[:2]]
    expected = F.interpolate(torch.cat(read, 2).mT.unflatten(2, grid), (4, 50), mode="bilinear")

    assert len(vit.blocks) == 2
    torch.testing.assert_close(vit(images), [expected, F.avg_pool2d(expected[:, 128:], 2)], atol=1e-4, rtol=0)


def test_the_frozen_hybrid_has_nothing_to_train_and_its_model_file_needs_no_other(files, tmp_path, monkeypatch):
    wanted = {"facebook/dinov2-small": files[0], "timm/resnet18.a1_in1k": files[1]}
    monkeypatch.setattr(initial, "locate", wanted.pop)
    settings = [*HYBRID, options(), "model.backbone.frozen_stages=5", "model.backbone.weights=auto"]
    model = started(*settings)
    assert not wanted and not any(parameter.requires_grad for parameter in model.backbone.parameters())
    assert not any(features.requires_grad for features in model.backbone(torch.ones(1, 3, 32, 32)))
    save_model(file := tmp_path / "m.safetensors", model.state_dict(), load_config(TINY, settings), model.categories)
    assert upsnet.load(file)(torch.zeros(40, 50, 3, dtype=torch.uint8).numpy()).ids.shape == (40, 50)


@pytest.mark.parametrize("channels", [1, 16])
def test_both_stems_of_the_hybrid_adapt_to_other_channels(files, tmp_path, channels):
    settings = [*HYBRID, options(), "model.backbone.frozen_stages=5", "model.backbone.weights={},{}".format(*files)]
    rgb, grey = started(*settings), torch.randn(1, 1, 32, 64)
    save_model(file := tmp_path / "m.safetensors", rgb.state_dict(), load_config(TINY, settings), rgb.categories)
    for start in ([], [f"train.init_from={file}"]):
        backbone = started(*settings, *start, f"model.pixel_ranges={[[0, 9]] * channels}").backbone
        expected = rgb.backbone(grey.expand(-1, 3, -1, -1))
        torch.testing.assert_close(backbone(grey.expand(-1, channels, -1, -1)), expected, atol=1e-3, rtol=1e-4)
        trained = [name for name, parameter in backbone.named_parameters() if parameter.requires_grad]
        assert trained == ["resnet.stem.weight"] * (channels > 3)


def test_fine_tuning_reaches_every_layer_and_decays_only_matrices():
    model = tiny_model("model.backbone.name=dinov2", options(registers=True))
    sum(model.losses(batch_of(3)).terms.values()).backward()
    assert all(parameter.grad.any() for parameter in model.backbone.parameters())
    groups = {name.removeprefix("backbone."): group for name, group in model.parameter_groups().items()}
    names = [
        "vit.pos_embed",
        "vit.patch_embed.weight",
        "vit.blocks.0.qkv.weight",
        "vit.blocks.1.scale1",
        "vit.norm.weight",
    ]
    assert [groups[name].layers_above for name in names] == [2, 2, 1, 0, 0]
    assert [groups[name].decays for name in names] == [False, True, True, False, False]
    assert not groups["vit.cls_token"].decays and not groups["vit.register_tokens"].decays
    assert all(groups[name].pretrained for name in names) and not groups["to_stride8.weight"].pretrained


@pytest.mark.parametrize(("stages", "trained"), [(0, 8), (1, 8), (2, 6), (4, 2), (5, 0)])
def test_each_frozen_stage_is_a_quarter_of_the_blocks(stages, trained):
    model = tiny_model(
        "model.backbone.name=dinov2", options(width=64, blocks=8), f"model.backbone.frozen_stages={stages}"
    )
    vit = model.backbone.vit
    assert [block.qkv.weight.requires_grad for block in vit.blocks] == [False] * (8 - trained) + [True] * trained
    assert vit.pos_embed.requires_grad == (stages == 0) and vit.norm.weight.requires_grad == (stages < 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([options(depth=3)], "`depth`: Extra inputs .* options are: size, registers"),
        ([options(blocks=[2, 1])], "rising numbers from 1 to 12"),
        ([options(blocks=13)], "rising numbers from 1 to 12"),
        ([options(width=3)], "`width`: "),
        ([options(registers=True), "model.backbone.weights={0}"], "128 channels without registers"),
        ([options(blocks=4), "model.backbone.weights={0}"], r"Missing: blocks\.3"),
        ([options(), "model.backbone.weights={1}"], "not a DINOv2.*weights=auto"),
        ([options(), "model.backbone.frozen_stages=5"], "a random backbone cannot learn"),
    ],
)
def test_bad_settings_are_named(files, settings, message):
    settings = ["model.backbone.name=dinov2", *(s.format(*files) if "weights" in s else s for s in settings)]
    with pytest.raises(InputError, match=message):
        check_start(load_config(TINY, settings))
        started(*settings)
