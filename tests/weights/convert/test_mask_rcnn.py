"""A warm start from torchvision's Mask R-CNN computes what that model computes."""

import re
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import pytest
import torch
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights, maskrcnn_resnet50_fpn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers

from tests.model.examples import noise
from tests.weights.examples import categories, vary
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.model.upsnet.geometry import ANCHOR_STRIDES
from upsnet.model.upsnet.mask_head import MaskRois
from upsnet.model.upsnet.network import UPSNet
from upsnet.operators.boxes import centres, decode, grid_anchors, sides
from upsnet.structures.batch import Images
from upsnet.weights.convert.mask_rcnn import convert_mask_rcnn
from upsnet.weights.initial import adopt_conventions, initialise

SIZE = (128, 192)
THINGS = ["toothbrush", "dragon", "person", "stop sign"]
KNOWN = [0, 2, 3]
SLOTS = [MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"].index(THINGS[i]) for i in KNOWN]
THEIR_BOXES = torch.tensor([[3.5, 7.25, 60, 50], [20, 1, 180.5, 120], [100, 90, 115, 127]])
OUR_BOXES = THEIR_BOXES + torch.tensor([0, 0, 1, 1])  # `inclusive_boxes` takes that pixel off again


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    theirs = vary(maskrcnn_resnet50_fpn(weights=None, weights_backbone=None))
    torch.save(theirs.state_dict(), file := tmp_path_factory.mktemp("mask_rcnn") / "maskrcnn.pth")
    config = adopt_conventions(load_config("r50_coco", [f"train.init_from={file}", "model.fpn.global_context=false"]))
    ours = UPSNet(config.model, categories(["sky"], THINGS))
    initialise(ours, config)
    file.unlink()
    image = noise(*SIZE)
    pixels = theirs.transform.normalize(image.permute(2, 0, 1) / 255)[None]
    with torch.no_grad():
        features, pyramid = theirs.backbone(pixels), ours.features(*Images.stack([image]))
    return SimpleNamespace(theirs=theirs, ours=ours, pixels=pixels, features=features, pyramid=pyramid)


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def test_features(pair):
    for level, ours in enumerate(pair.pyramid.levels):
        assert_close(ours, pair.features[str(level)])


def test_rpn_scores_and_boxes(pair):
    levels, rpn = list(pair.features.values()), pair.theirs.rpn
    logits, deltas = concat_box_prediction_layers(*rpn.head(levels))
    anchors = rpn.anchor_generator(ImageList(pair.pixels, [SIZE]), levels)
    wanted = rpn.box_coder.decode(deltas, anchors)[:, 0]

    our_logits, our_deltas = concat_box_prediction_layers(*zip(*map(pair.ours.rpn, levels), strict=True))
    our_anchors = grid_anchors(pair.ours.rpn.shapes, [level.shape[2:] for level in levels], ANCHOR_STRIDES)
    boxes = decode(our_deltas, our_anchors)
    assert_close(our_logits, logits)
    # torchvision rounds its anchors' corners, which changes a side by up to 3%. Half a cell would be 4 to 9%.
    assert ((centres(boxes) - centres(wanted)).abs() / sides(our_anchors)).max() < 0.01
    torch.testing.assert_close(sides(boxes), sides(wanted), rtol=0.03, atol=0)


def test_box_head(pair):
    heads = pair.theirs.roi_heads
    logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(pair.features, [THEIR_BOXES], [SIZE])))
    our_logits, our_deltas = pair.ours.box_head(pair.pyramid, OUR_BOXES[None])
    assert_close(our_logits[0][:, [0, *(1 + i for i in KNOWN)]], logits[:, [0, *SLOTS]])
    assert_close(our_deltas[0][:, KNOWN], deltas.unflatten(1, (-1, 4))[:, SLOTS])


def test_mask_head(pair):
    heads = pair.theirs.roi_heads
    logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(pair.features, [THEIR_BOXES], [SIZE])))
    (ours,) = pair.ours.mask_head(pair.pyramid, [MaskRois(0, OUR_BOXES, torch.tensor(KNOWN))])
    assert_close(ours, logits[range(3), SLOTS])


def current_state(pair):
    return {name: tensor for name, tensor in pair.theirs.state_dict().items() if "num_batches" not in name}


def test_the_coco_file_has_older_names_and_no_epsilon(pair):
    def old_name(name):
        name = re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", name)
        return re.sub(r"mask_head\.(\d)\.0", lambda found: f"mask_head.mask_fcn{int(found[1]) + 1}", name)

    state = current_state(pair) | {"backbone.body.bn1.running_var": torch.full((64,), 1e-5)}
    old_state = {old_name(name): tensor for name, tensor in state.items()}
    pair.theirs.rpn.load_state_dict({name[4:]: tensor for name, tensor in old_state.items() if name[:4] == "rpn."})
    new, old = (convert_mask_rcnn(each, "maskrcnn.pth")[0] for each in (state, old_state))
    assert all(torch.equal(new[name], old[name]) for name in new if not name.endswith("norm.weight"))
    assert_close(old["backbone.stem.norm.weight"], new["backbone.stem.norm.weight"] * 2**0.5)


def test_other_layers_are_refused(pair):
    with pytest.raises(InputError, match=r"(?s)_v2.*Left over: rpn.head.conv.1.0.bias"):
        convert_mask_rcnn(current_state(pair) | {"rpn.head.conv.1.0.bias": torch.zeros(256)}, "maskrcnn.pth")


@pytest.fixture
def cached_file(tmp_path, monkeypatch):
    """Where torchvision keeps its COCO file, in an empty cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path / "hub/checkpoints" / Path(MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url).name


def test_the_name_is_downloaded_once_and_then_found_in_the_cache(pair, cached_file, monkeypatch, capsys):
    def download(url, file, hash_prefix, **_):
        downloads.append((url, hash_prefix))
        torch.save(pair.theirs.state_dict(), file)

    downloads = []
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    adopt_conventions(load_config("r50_coco", ["train.init_from=torchvision/maskrcnn_resnet50_fpn"]))
    config = adopt_conventions(load_config("r50_coco", ["train.init_from=maskrcnn_resnet50_fpn"]))
    initialise(model := UPSNet(config.model, pair.ours.categories), config)
    cached_file.unlink()
    assert downloads == [(MaskRCNN_ResNet50_FPN_Weights.COCO_V1.url, cached_file.stem.rpartition("-")[2])]
    assert torch.equal(model.box_head.fc2.weight, pair.ours.box_head.fc2.weight) and not capsys.readouterr().out


def test_the_name_gets_one_message_offline_or_from_a_damaged_cache(cached_file, monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    config = load_config("r50_coco", ["train.init_from=maskrcnn_resnet50_fpn"])
    with pytest.raises(InputError, match=rf"no route.*fetch https://\S+{cached_file.name} elsewhere"):
        adopt_conventions(config)
    cached_file.write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(InputError, match=rf"{cached_file.name}: .*damaged"):
        adopt_conventions(config)
