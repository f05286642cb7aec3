import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

from tests.model.examples import TINY
from upsnet.config import load_config, override
from upsnet.errors import InputError
from upsnet.model.upsnet.network import UPSNet
from upsnet.storage.integrity import with_checksum
from upsnet.structures.categories import Categories, Category
from upsnet.weights.model_file import DamagedModelError, import_checkpoint, read_model, read_tensors, save_model

CATEGORIES = Categories((Category(9, "ciel étoilé", False, (1, 2, 3)), Category(0, "cat", True)))


@pytest.fixture(scope="module")
def model():
    return UPSNet(load_config(TINY).model, CATEGORIES)


@pytest.fixture
def file(model, tmp_path):
    save_model(tmp_path / "model.safetensors", model.state_dict(), load_config(TINY), CATEGORIES)
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ["weights.pth", "w\udcff.safetensors"], ids=["another suffix", "not UTF-8"])
def test_round_trip_under_any_name(model, file, name):
    stored = read_model(file.rename(file.with_name(name)))
    assert (stored.config, stored.categories) == (load_config(TINY), CATEGORIES)
    built = stored.build()
    torch.testing.assert_close(built.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not built.training


def rewrite(file, change):
    """Change the record in a model file, as another release might have written it."""
    state, metadata = read_tensors(file)
    change(record := json.loads(metadata["upsnet"]))
    file.write_bytes(save(state, {"upsnet": json.dumps(with_checksum(record))}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format_version=99), "`format_version` is 99.*Upgrade"),
        (lambda record: record.update(format_version=None), "`format_version` cannot be None"),
        (lambda record: record.update(config=7), "is damaged"),
        (lambda record: record["spec"].update(categories=[{"id": 1}]), "is damaged"),
        (lambda record: record["spec"]["network"].update({"model.novelty": 1}), "`model.novelty`.*Upgrade"),
        (lambda record: record["spec"]["network"].update({"model.fpn.channels": 0}), "`model.fpn.channels` cannot"),
    ],
)
def test_the_spec_is_read_strictly(file, change, message):
    rewrite(file, change)
    with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
        read_model(file)


def test_the_training_config_is_read_leniently(file, caplog):
    def change(record):
        config = record["config"]
        config |= {"gone": {"section": 1}, "auto": [*config["auto"], "train.gone"], "format_version": 99}
        config["train"] |= {"dropped": 3, "precision": "int4"}
        config["model"] |= {"novelty": 1, "fpn": {"channels": 99}}  # the spec decides
        del config["data"]["flip"]

    rewrite(file, change)
    stored = read_model(file)
    assert stored.config == load_config(TINY)
    assert all(key in caplog.text for key in ("gone.section", "train.dropped", "train.precision", "model.novelty"))
    stored.build()


def test_damage_anywhere_in_a_model_is_noticed(file):
    whole, draw = file.read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    record = range(whole.index(b"format_version"), whole.index(b"tensors_crc32"))
    for place in [*draw.sample(record, 8), *draw.sample(range(header), 4), *draw.sample(range(header, len(whole)), 8)]:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match=r"model\.safetensors: "):
            read_model(file)
    file.write_bytes(whole[:-9000] + bytes(8000) + whole[-1000:])
    with pytest.raises(DamagedModelError, match="checksum does not match"):
        read_model(file)


def test_a_model_of_the_first_release_keeps_its_identity_in_today_s_format(file):
    old = read_model(Path(__file__).parents[1] / "release/0.1.0/finished/model.safetensors")
    assert (old.step, old.unfinished, old.config.model.pixel_ranges) == (None, False, None)
    assert old.checksum != read_model(file).checksum
    save_model(file, old.state, old.config, old.categories)
    new = read_model(file)
    assert (new.checksum, new.categories, new.config) == (old.checksum, old.categories, old.config)


@pytest.mark.parametrize("unfinished", [False, True])
def test_an_unfinished_model_says_so(model, file, caplog, unfinished):
    save_model(file, model.state_dict(), load_config(TINY), CATEGORIES, step=5, unfinished=unfinished)
    stored = read_model(file)
    stored.build()
    assert (stored.step, stored.unfinished) == (5, unfinished)
    assert ("is unfinished: its run was stopped after step 5" in caplog.text) == unfinished


def test_import_replaces_no_other_file(file):
    output = file.with_name("imported.safetensors")
    import_checkpoint(file, output)
    import_checkpoint(file, output)
    whole = output.read_bytes()
    for content in (b"", b"my notes", whole[:-1] + bytes([whole[-1] ^ 1])):
        output.write_bytes(content)
        with pytest.raises(InputError, match="exists, and is not this model"):
            import_checkpoint(file, output)
        assert output.read_bytes() == content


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
