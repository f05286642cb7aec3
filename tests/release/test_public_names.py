"""Every import, function, command, flag, config key and recipe that a release documented still works."""

import inspect
import json
import pkgutil
import re

import numpy as np
import pytest
import torch
import torchvision

from tests.release.conftest import SURFACE, other_value
from upsnet.cli import main
from upsnet.config import load_config
from upsnet.config.root import settings
from upsnet.nms import cpu_nms, gpu_nms, nms
from upsnet.operators import deform_conv2d, pyramid_proposal


def test_the_imports_of_the_docs_and_examples_work():
    assert "upsnet.config.model.BackboneConfig" in SURFACE["imports"]
    for name in SURFACE["imports"]:
        assert callable(pkgutil.resolve_name(":".join(name.rsplit(".", 1)))), name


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


def test_every_key_can_still_be_set(tmp_path):
    (empty := tmp_path / "empty.yaml").write_text("format_version: 1\n")
    for key in SURFACE["defaults"].keys() - {"format_version"}:
        old = SURFACE["defaults"][key]
        words = [f"{key}={v if isinstance(v, str) else json.dumps(v)}" for v in (old, other_value(key, old))]
        assert load_config(empty, words[:1]) != load_config(empty, words[1:]), key
    for key in SURFACE["defaults"]["auto"]:
        assert settings(load_config(empty, [f"{key}=auto"])) == settings(load_config(empty))


@pytest.mark.parametrize("name", SURFACE["experiments"])
def test_a_recipe_keeps_its_name_and_its_folder(name):
    assert load_config(name).output.as_posix() == f"runs/{name}"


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
