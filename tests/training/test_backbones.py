"""Every kind of backbone resumes exactly, and learns the same however a batch is divided."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.model.scenes import tiny_model
from tests.training import restless_backbone
from tests.training.jobs import assert_identical
from upsnet.errors import InputError
from upsnet.model.backbones.base import seeded_maps

# SGD, because AdamW turns the rounding of a gradient near zero into a full step.
RECIPE = ["train.batch_size=2", "train.optimizer=sgd", "train.lr=0.01", "train.steps=2", "train.checkpoint_every=1"]
RECIPE += ["train.backbone_layer_decay=0.9", "train.validate_every=null"]
BACKBONES = {
    "dinov2": {"width": 64, "blocks": [1, 2]},
    "dinov2_hybrid": {"width": 64, "blocks": 1},
    "timm/test_convnext": {"drop_path_rate": 0.5},
    "timm/swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": [2, 2, 2, 2], "drop_path_rate": 0.5},
    "timm/test_resnet": {},
    "restless": {},
}


def weights_at(run, step):
    return {name: t.clone() for name, t in load_file(sorted(run.glob("checkpoints/step-*.safetensors"))[step]).items()}


@pytest.mark.parametrize("name", BACKBONES)
def test_resuming_is_exact_and_two_ranks_train_as_one_micro_batch_does(train, new_workplace, name):
    if name.startswith("timm/"):
        timm = pytest.importorskip("timm")
    settings = [*RECIPE, f"model.backbone.name={name}", f"model.backbone.options={BACKBONES[name]}"]
    settings.append("train.images_per_pass=2")
    if name in ("timm/test_resnet", "restless"):
        with pytest.raises(InputError, match="cannot learn well with batch norm"):
            train(*settings)
        net = tiny_model(*settings).backbone if name == "restless" else timm.create_model("test_resnet")
        save_file({key: tensor.contiguous() for key, tensor in net.state_dict().items()}, "backbone.safetensors")
        settings.append(f"model.backbone.weights={Path('backbone.safetensors').resolve()}")
    found = torch.get_rng_state()
    unbroken = weights_at(train(*settings).folder, -1)
    assert torch.equal(torch.get_rng_state(), found)

    Path("again/checkpoints").mkdir(parents=True)
    shutil.copy(sorted(Path("run/checkpoints").glob("step-*.safetensors"))[-2], "again/checkpoints")
    torch.rand(1)
    assert_identical(weights_at(train(*settings, "output=again").folder, -1), unbroken)
    assert "Resuming after step 1" in Path("again/train.log").read_text()

    place = new_workplace("torch")
    result = place.train(*settings, ranks=2, environment={"UPSNET_PLUGINS": restless_backbone.__name__})
    result.expect().says("identical on all 2 ranks")
    # After the first step: from then on the weights differ by rounding, which on some processors tips a ReLU.
    torch.testing.assert_close(weights_at(place.run, -2), weights_at(Path("run"), -2), rtol=1e-3, atol=1e-4)


def test_dropout_follows_each_images_seed():
    backbone, images = tiny_model("model.backbone.name=restless").train().backbone, torch.ones(3, 3, 32, 32)
    first, again, other = seeded_maps(backbone, images, seeds=[1, 1, 2])[0]
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_backbone_waits_for_the_heads(train):
    folder = train(*RECIPE, "train.steps=4", "train.keep_checkpoints=9", "train.backbone_delay=0.25").folder
    stem, head = (
        [weights_at(folder, step)[f"model.{name}.weight"] for step in (-4, -3, -2)]
        for name in ("backbone.stem", "rpn.conv")
    )
    assert torch.equal(stem[0], stem[1]) and not torch.equal(stem[1], stem[2]) and not torch.equal(head[0], head[1])
