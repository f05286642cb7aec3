"""Working out a published checkpoint's model from its tensors. Their values are the subject of the parity tests."""

import json

import pytest
import torch

from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.weights.convert.checkpoints import convert_published
from upsnet.weights.convert.classes import COCO
from upsnet.weights.initial import adopt_conventions
from upsnet.weights.model_file import import_checkpoint, read_model


def blank(*shape):
    return torch.zeros(()).expand(shape)  # takes no room, in memory or in a file


@pytest.fixture
def published(assets):
    def state(case="r50_cityscapes"):
        tensors = json.loads((assets / "parity" / f"{case}.json").read_text())["tensors"]
        shapes = {name: spec.get("shape") or torch.tensor(spec["values"]).shape for name, spec in tensors.items()}
        return {name: blank(*shape) for name, shape in shapes.items() if "num_batches" not in name}

    return state


def test_cityscapes_checkpoint_is_read_directly_with_a_module_prefix(published, tmp_path):
    torch.save({f"module.{name}": tensor for name, tensor in published().items()}, tmp_path / "upsnet.pth")
    stored = read_model(tmp_path / "upsnet.pth")
    model, test = stored.config.model, stored.config.test
    assert (model.backbone.depth, model.backbone.deformable_from, model.fpn.global_context) == (50, None, False)
    assert model.semantic_head.channels == (128, 128)
    assert (test.size, test.max_size, test.stuff_area_limit, test.smooth_outlines) == (1024, 2048, 2048, False)
    assert [(stored.categories[i].id, stored.categories[i].name) for i in (0, 11)] == [(7, "road"), (24, "person")]


def test_coco_checkpoint(published):
    _, config, categories = convert_published(published("r101_dcn_coco"), "theirs.pth")
    model = config.model
    assert (model.backbone.depth, model.backbone.deformable_from, model.fpn.global_context) == (101, 3, True)
    assert model.semantic_head.channels == (256, 128, 128)
    assert (config.test.size, categories) == (800, COCO)
    assert config.output.as_posix() == "runs/theirs"


def test_coco_classes_are_its_stuff_then_its_things_by_id(assets):
    listed = json.loads((assets / "data/coco/annotations/panoptic_val2017.json").read_text())["categories"]
    assert [(c.isthing, c.id, c.name) for c in COCO] == sorted((c["isthing"], c["id"], c["name"]) for c in listed)


def test_other_classes_are_numbered(published, caplog):
    state = published() | {"fcn_head.score.weight": blank(10, 512, 1, 1), "fcn_head.score.bias": blank(10)}
    _, _, categories = convert_published(state, "upsnet.pth")
    assert (categories.num_stuff, categories.num_things, categories[0].name) == (2, 8, "class 1")
    assert "neither COCO's nor Cityscapes'" in caplog.text


@pytest.mark.parametrize(
    "name", ["resnet_backbone.res4.layers.5.conv3.weight", "rcnn.cls_score.weight", "fcn_head.score.bias"]
)
def test_a_missing_tensor_is_named(published, name):
    state = published()
    del state[name]
    with pytest.raises(InputError, match=rf"(?s)^upsnet.pth: .*\nMissing: {name}\.$"):
        convert_published(state, "upsnet.pth")


def test_left_over_and_misshapen_tensors_are_named(published):
    stray = {"resnet_backbone.res4.layers.22.conv1.weight": blank(3), "extra": blank(1), "rpn.cls_score.bias": blank(9)}
    with pytest.raises(InputError) as refusal:
        convert_published(published() | stray, "upsnet.pth")
    assert str(refusal.value).splitlines()[1:] == [
        "Left over: resnet_backbone.res4.layers.22.conv1.weight; extra.",
        "Of another shape: rpn.cls_score.bias is [9], not [3].",
    ]


def test_import_never_overwrites_its_input(published, tmp_path):
    torch.save(published(), checkpoint := tmp_path / "upsnet.pth")
    before = checkpoint.read_bytes()
    with pytest.raises(InputError, match="the checkpoint itself"):
        import_checkpoint(checkpoint, checkpoint)
    with pytest.raises(InputError, match="cannot be written"):
        import_checkpoint(checkpoint, checkpoint / "model.safetensors")
    assert checkpoint.read_bytes() == before


def test_a_warm_start_takes_over_the_conventions(published, tmp_path):
    torch.save(published(), checkpoint := tmp_path / "upsnet.pth")
    model = adopt_conventions(load_config("r50_coco", [f"train.init_from={checkpoint}"])).model
    assert model.pixel_format == "caffe"
    assert model.inclusive_boxes and model.backbone.stride_in_1x1 and model.rpn.round_anchors
