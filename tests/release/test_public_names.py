"""Every function, command, flag, config key and experiment of release 0.1.0 still means what it did.

Configs are compared through `load_config` under the old keys, so a key may be renamed as long as the old name works.
"""

import inspect
import json
import pkgutil
import re

import numpy as np
import pytest
import torch
import torchvision

from tests.release.conftest import expected
from upsnet.cli import main
from upsnet.config import load_config
from upsnet.nms import cpu_nms, gpu_nms, nms
from upsnet.operators import deform_conv2d, pyramid_proposal

SURFACE = expected("surface.json")
# Other values for the keys where neither `not` nor a larger number gives one.
OTHER_VALUES = {
    "auto": ["test.size"],
    "data.stuff": ["sky"],
    "data.background": True,
    "data.crowds_as_objects": True,
    "data.crop": [64, 64],
    "model.pixel_format": "caffe",
    "model.head_norm": "group",
    "model.backbone.depth": 101,
    "model.backbone.norm": "group",
    "model.backbone.deformable_from": 4,
    "model.mask_head.max_rois": 5,
    "train.minutes": 5,
    "train.optimizer": "muon",
    "train.schedule": "poly",
    "train.clip_norm": 5,
    "train.precision": "bfloat16",
    "train.checkpoint_minutes": 5,
    "test.extra_sizes": [640],
}


def words(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def other_value(key):
    match OTHER_VALUES.get(key), SURFACE["defaults"][key]:
        case None, bool(value):
            return not value
        case None, float(value):
            return value + 0.05
        case None, int(value):
            return value + 1
        case None, list(values):
            return [2 * value for value in values]
        case None, _:
            return "other"
        case value, _:
            return value


@pytest.fixture
def empty(tmp_path):
    (tmp_path / "upsnet.yaml").write_text("format_version: 1\n")
    return tmp_path / "upsnet.yaml"


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_function_takes_the_same_arguments(name):
    old = SURFACE["functions"][name]
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    by_name = {parameter.name: parameter for parameter in parameters}
    for position, (argument, kind, *default) in enumerate(old):
        assert kind == "KEYWORD_ONLY" or (parameters[position].name, by_name[argument].kind.name) == (argument, kind)
        assert not default or json.loads(json.dumps(by_name[argument].default)) == default[0]
    added = by_name.keys() - {argument for argument, *_ in old}
    assert all(by_name[argument].default is not inspect.Parameter.empty for argument in added)


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_has_the_same_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([command, "--help"])
    assert ended.value.code == 0
    assert set(SURFACE["commands"][command]) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))


def test_every_key_has_the_same_default(empty):
    # `auto` also lists newer keys, and how often a run validates does not change its model.
    free = ("format_version", "auto", "train.validate_every")
    defaults = {key: value for key, value in SURFACE["defaults"].items() if key not in free}
    for word in words(defaults):
        assert load_config(empty, [word]) == load_config(empty), word


def test_every_key_can_still_be_set(empty):
    for word in words({key: other_value(key) for key in SURFACE["defaults"].keys() - {"format_version"}}):
        assert load_config(empty, [word]) != load_config(empty), word


@pytest.mark.parametrize("name", SURFACE["experiments"])
def test_an_experiment_keeps_its_network_and_optimiser(name):
    old = SURFACE["experiments"][name]
    kept = {
        key: "auto" if key in old["auto"] else value
        for key, value in old.items()
        if key.startswith("model.") or key in ("output", "train.optimizer", "train.batch_size")
    }
    assert load_config(name, words(kept)) == load_config(name)


@pytest.mark.filterwarnings("ignore:.*GPU")
def test_nms_keeps_its_two_box_conventions():
    # The first two overlap by 1/3 as continuous boxes, and by 1/2 in inclusive pixels.
    dets = np.array([[0, 0, 2, 2, 0.8], [1, 0, 3, 2, 0.9], [9, 9, 12, 12, 0.7]], np.float32)
    assert nms(torch.tensor(dets[:, :4]), torch.tensor(dets[:, 4]), 0.4).tolist() == [1, 0, 2]
    assert cpu_nms(dets, 0.4) == gpu_nms(dets, 0.4, device_id=0) == [1, 2]


def test_proposals_come_as_five_tensors():
    logits, deltas = torch.tensor([[[[0.0, 1.0]]]]), torch.zeros(1, 4, 1, 2)
    shapes, sizes = torch.tensor([[[8.0, 4.0]]]), torch.tensor([[16, 32]])
    boxes, scores, counts, non_finite, degenerate = pyramid_proposal(
        [logits], [deltas], shapes, [16], sizes, pre_nms=2, post_nms=3, iou_threshold=0.7, min_size=0.0
    )
    assert boxes.tolist() == [[[20, 6, 28, 10], [4, 6, 12, 10], [0, 0, 0, 0]]]
    assert scores[0, 0] > scores[0, 1]
    assert (counts.tolist(), non_finite.tolist(), degenerate.tolist()) == ([2], [0], [0])


def test_deformable_convolution_equals_torchvision():
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in ([1, 3, 8, 8], [1, 18, 4, 4], [5, 3, 3, 3], [5])]
    ours, theirs = (conv(*tensors, stride=2, padding=1) for conv in (deform_conv2d, torchvision.ops.deform_conv2d))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
