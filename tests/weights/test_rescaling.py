"""Pretrained convolutions of any size train alike under SGD, and compute what they did."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.model.examples import TINY
from tests.weights.examples import categories
from tools.gpu_check import write_random_resnet
from upsnet.config import load_config
from upsnet.model.upsnet.network import UPSNet
from upsnet.weights.initial import initialise
from upsnet.weights.model_file import save_model

IMAGES = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
BACKBONE = ["model.backbone.depth=50", "model.backbone.norm=frozen", "model.backbone.frozen_stages=2"]


@pytest.fixture
def start(tmp_path):
    """Starts a model from a ResNet whose filters have the given size, as if it had been trained to that."""
    write_random_resnet(file := tmp_path / "resnet.safetensors", width=8)
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}  # they map a file that is written again
    generator = torch.Generator().manual_seed(0)
    for name, tensor in state.items():
        if name.endswith(("running_mean", "bias")):
            tensor.normal_(0, 0.1, generator=generator)
    state["layer3.0.bn2.running_var"][0] = state["layer3.0.conv2.weight"][0] = 0  # a dead filter, as timm's have

    def started(size, *settings):
        def factor(name):
            return size**2 if name.endswith("_var") else size if state[name].ndim == 4 or "_mean" in name else 1

        save_file({name: tensor * factor(name) for name, tensor in state.items()}, file)
        config = load_config(TINY, [*BACKBONE, f"model.backbone.weights={file}", "train.optimizer=sgd", *settings])
        model = UPSNet(config.model, categories(["sky"], ["cat"]))
        initialise(model, config)
        return model, config

    return started


def relative_gradients(model):
    """The gradient's norm over the weights', for each trained stage. SGD's relative step is this times the rate."""
    sum(features.square().mean() for features in model.backbone(IMAGES)).backward()
    norm = torch.nn.utils.get_total_norm
    stages = [list(stage.parameters()) for stage in model.backbone.stages[1:]]
    return torch.stack([norm([weight.grad for weight in weights]) / norm(weights) for weights in stages])


@pytest.mark.parametrize("settings", [[], ["model.backbone.deformable_from=4"]], ids=["plain", "deformable"])
@torch.no_grad()
def test_the_function_is_unchanged(start, settings):
    (rescaled, _), (plain, _) = start(6, *settings), start(6, *settings, "train.optimizer=adamw")
    assert not torch.equal(rescaled.backbone.stages[3][0].convs[1].weight, plain.backbone.stages[3][0].convs[1].weight)
    for ours, wanted in zip(rescaled.backbone(IMAGES), plain.backbone(IMAGES), strict=True):
        assert (ours - wanted).abs().max() <= 1e-5 * wanted.max()


def test_large_weights_get_the_gradient_of_small_ones(start):
    small = relative_gradients(start(1)[0])
    assert (relative_gradients(start(6, "train.optimizer=adamw")[0]) < small / 30).all()
    torch.testing.assert_close(relative_gradients(start(6)[0]), small, rtol=0.05, atol=0)


def test_a_warm_start_is_rescaled_too_and_only_once(start, tmp_path):
    wanted = start(6)[0].backbone.state_dict()
    for optimizer in ("adamw", "sgd"):
        source, config = start(6, f"train.optimizer={optimizer}")
        save_model(path := tmp_path / f"{optimizer}.safetensors", source.state_dict(), config, source.categories)
        torch.testing.assert_close(start(1, f"train.init_from={path}")[0].backbone.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "setting"),
    [(0.55, "train.optimizer=sgd"), (6, "train.optimizer=muon"), (6, "model.backbone.frozen_stages=5")],
    ids=["torchvision's size", "another optimiser", "a frozen backbone"],
)
def test_other_weights_are_loaded_as_they_are(start, tmp_path, size, setting):
    loaded = start(size, setting)[0].backbone.stages[3][0].convs[1].weight
    assert torch.equal(loaded, load_file(tmp_path / "resnet.safetensors")["layer4.0.conv2.weight"])
