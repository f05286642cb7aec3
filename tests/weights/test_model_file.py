import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.model.examples import TINY
from upsnet.config import load_config, override
from upsnet.errors import InputError
from upsnet.model import UPSNet
from upsnet.structures import Categories, Category
from upsnet.weights.model_file import read_model, save_model
from upsnet.weights.tensor_file import read_tensors

CATEGORIES = Categories((Category(9, "ciel étoilé", False, (1, 2, 3)), Category(0, "cat", True)))


@pytest.fixture(scope="module")
def model():
    return UPSNet(load_config(TINY).model, CATEGORIES)


@pytest.fixture
def file(model, tmp_path):
    save_model(tmp_path / "model.safetensors", model.state_dict(), load_config(TINY), CATEGORIES)
    return tmp_path / "model.safetensors"


def test_round_trip_under_any_name(model, file):
    stored = read_model(file.rename(file.with_name("weights.pth")))
    assert (stored.config, stored.categories) == (load_config(TINY), CATEGORIES)
    built = stored.build()
    torch.testing.assert_close(built.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not built.training


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "`format_version` is 2.*Upgrade"),
        ({"format_version": None}, "metadata is damaged"),
        ({"categories": [{"id": 1}]}, "metadata is damaged"),
        ({"config": 7}, "metadata is damaged"),
        ({"config": {"model": {"novelty": 1}}}, "unknown key `model.novelty`"),
    ],
)
def test_bad_metadata(model, file, change, message):
    with safe_open(file, "pt") as opened:
        description = json.loads(opened.metadata()["upsnet"])
    save_file({"w": torch.ones(1)}, file, {"upsnet": json.dumps(description | change)})
    with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
        read_model(file)


def test_tensors_that_do_not_fit_are_listed(file):
    stored = read_model(file)
    config = override(stored.config, ["model.fpn.global_context=false", "model.mask_head.layers=2"])
    with pytest.raises(
        InputError, match=r"(?s)model.safetensors: .*Missing: mask_head.convs.1.*Left over: fpn.context"
    ):
        replace(stored, config=config).build()


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path / "absent.safetensors", tmp_path):
        with pytest.raises(InputError, match=f"{path.name}: cannot be read"):
            read_model(path)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><title>Sign in</title>", b"\x89PNG\r\n\x1a\n\0\0\0\0"])
def test_other_kinds_of_file(tmp_path, content):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(InputError, match="neither a safetensors nor a PyTorch file"):
        read_model(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"encoder.weight": torch.ones(1)}, "not a UPSNet model"),
        ({"layer1.0.conv1.weight": torch.ones(1)}, "model.backbone.weights"),
        ({"model": {"backbone.body.conv1.weight": torch.ones(1)}, "epoch": 3}, "train.init_from"),
        ({"state": {}, "param_groups": []}, "holds no state dict"),
        (torch.ones(3), "holds no state dict"),
        ({"a": torch.ones(2), "b": torch.tensor([0, torch.nan])}, r"NaN or infinity.*\nIn: b\."),
        ({"a": torch.tensor([0, -torch.inf])}, "NaN or infinity"),
    ],
)
def test_other_tensors(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pth")
    with pytest.raises(InputError, match=message):
        read_model(tmp_path / "model.pth")


def test_a_pickled_object_is_never_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pth")
    with pytest.raises(InputError, match=r"Python object, torch\.nn.*Linear"):
        read_model(tmp_path / "model.pth")


WRITERS = {
    "safetensors": save_file,
    "zip": torch.save,
    "pickle": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch remarks on damaged protocol numbers
@pytest.mark.parametrize("format", WRITERS)
def test_a_cut_file_is_refused_and_a_damaged_one_never_crashes(tmp_path, format):
    WRITERS[format]({"weight": torch.ones(4, 4)}, path := tmp_path / "weights")
    whole, draw = path.read_bytes(), random.Random(0)
    assert torch.equal(read_tensors(path)[0]["weight"], torch.ones(4, 4))
    refusals = 0
    for place in draw.sample(range(len(whole)), 60):
        path.write_bytes(whole[:place])
        with pytest.raises(InputError, match="weights: "):
            read_tensors(path)
        path.write_bytes(whole[:place] + draw.randbytes(1) + whole[place + 1 :])
        try:
            read_tensors(path)
        except InputError:
            refusals += 1
    assert refusals
