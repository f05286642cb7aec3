"""ImageNet weights, from a file and from the hub."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torchvision import models

from tests.model.examples import TINY, noise
from tests.training import restless_backbone  # noqa: F401
from tests.weights.examples import categories, vary
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.batch import Images
from upsnet.weights.initial import check_start, initialise, locate

IMAGE = noise(64, 96)
RGB = (IMAGE / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
BGR = IMAGE.flip(2) - torch.tensor([102.9801, 115.9465, 122.7717])


def started(weights, *overrides):
    backbone = [f"model.backbone.weights={weights}", "model.backbone.width=64", "model.backbone.norm=frozen"]
    config = load_config(TINY, [*backbone, *overrides])
    model = UPSNet(config.model, categories(["sky"], ["cat"]))
    initialise(model, config)
    return model


@torch.no_grad()
def assert_same_features(model, resnet, pixels):
    wanted = torch.nn.Sequential(*list(resnet.children())[:-2])(pixels.permute(2, 0, 1)[None])
    ours = model.backbone(model.normalise(*Images.stack([IMAGE])))[-1]
    assert (ours - wanted).abs().max() <= 1e-4 * wanted.max()


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    resnet, file = vary(models.resnet18()), tmp_path_factory.mktemp("resnet18") / "model.safetensors"
    save_file(resnet.state_dict(), file)
    return resnet, file


def test_a_folder_from_the_hub_fills_a_deformable_backbone(resnet18):
    resnet, file = resnet18
    assert_same_features(started(file.parent, "model.backbone.deformable_from=3"), resnet, RGB)


def test_a_published_pretrained_file(tmp_path):
    resnet = vary(models.resnet50())
    for stage in (resnet.layer2, resnet.layer3, resnet.layer4):
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    resnet.bn1.running_var *= 58**2
    torch.save(resnet.state_dict(), file := tmp_path / "resnet-50-caffe.pth", _use_new_zipfile_serialization=False)
    conventions = ["model.pixel_format=caffe", "model.backbone.stride_in_1x1=true"]
    assert_same_features(started(file, "model.backbone.depth=50", *conventions), resnet, BGR)
    with pytest.raises(InputError, match=" ".join(conventions)):
        started(file, "model.backbone.depth=50")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.depth=34", "a ResNet-18, and `model.backbone.depth` is 34"),
        ("model.backbone.width=8", r"conv1.weight is \[64, 3, 7, 7\], not \[8, 3, 7, 7\]"),
    ],
)
def test_another_resnet_is_refused(resnet18, override, message):
    with pytest.raises(InputError, match=message):
        started(resnet18[1], override)


def test_another_network_is_refused(tmp_path):
    save_file({"features.0.weight": torch.ones(1)}, tmp_path / "vgg.safetensors")
    with pytest.raises(InputError, match="not a ResNet"):
        started(tmp_path / "vgg.safetensors", "model.backbone.width=8")


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("model.backbone.norm=frozen", "model.backbone.norm=group"),
        ("model.backbone.frozen_stages=1", "model.backbone.frozen_stages=0"),
        ("model.backbone.weights=timm/resnet18.a1_in1k", "model.backbone.norm=frozen"),
    ],
)
def test_a_start_that_cannot_work_is_refused(override, remedy):
    with pytest.raises(InputError, match=remedy):
        check_start(load_config(TINY, [override]))
    check_start(load_config(TINY, [override, "train.init_from=model.safetensors"]))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback that has one model, and an empty cache. Yields the paths that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            known = self.path == "/timm/tiny.a1/resolve/main/model.safetensors"
            self.send_response(200 if known else 404)
            headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40} if known else {"X-Error-Code": "RepoNotFound"}
            for name, value in (headers | {"Content-Length": "7"}).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield asked
        server.shutdown()


def test_a_hub_name_is_downloaded_once(hub):
    assert locate("timm/tiny.a1").read_bytes() == b"weights"
    hub.clear()
    assert locate("timm/tiny.a1").read_bytes() == b"weights"
    assert not hub


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small", "facebook/dinov2-base"]
)
def test_a_recipes_weights_are_asked_for_by_their_revision(hub, name):
    with pytest.raises(InputError):
        locate(name)
    assert re.search(f"{name}/resolve/[0-9a-f]{{40}}/", hub[0])


def test_an_unknown_hub_name(hub):
    with pytest.raises(InputError, match=r"timm/absent: .*404.*model\.backbone\.weights"):
        locate("timm/absent")


def test_offline_with_an_empty_cache(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"timm/tiny\.a1: not in the cache.*offline"):
        locate("timm/tiny.a1")


@pytest.mark.parametrize("name", ["model/resnet-50-caffe.pth", "./model/resnet", "resnet50", "/absent/resnet"])
def test_a_missing_file_is_not_taken_for_a_hub_name(hub, name):
    with pytest.raises(InputError, match="no such file"):
        locate(name)
    assert not hub


@pytest.mark.parametrize(("dropped", "frozen", "refused"), [(1, False, False), (1, True, True), (-1, False, True)])
def test_weights_may_lack_only_a_few_layers_that_learn(tmp_path, dropped, frozen, refused):
    file = tmp_path / "part.safetensors"
    config = load_config(TINY, ["model.backbone.name=restless", f"model.backbone.weights={file}"])
    model = UPSNet(config.model, categories(["sky"], ["cat"]))
    kept = {name: torch.rand(p.shape) for name, p in list(model.backbone.named_parameters())[dropped:]}
    save_file(kept, file)
    model.backbone.requires_grad_(not frozen)
    if refused:
        with pytest.raises(InputError, match="lacks most of the backbone, or frozen parts"):
            initialise(model, config)
    else:
        initialise(model, config)
        torch.testing.assert_close({name: model.backbone.state_dict()[name] for name in kept}, kept)
