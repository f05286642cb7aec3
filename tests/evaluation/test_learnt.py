"""A model recognises its training images in the split that it is scored on."""

import base64
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.test_copies import export, photo
from tests.evaluation.helpers import TINY, read_json
from upsnet.cli import main
from upsnet.config import DataConfig, load_config
from upsnet.data.learnt import record_of
from upsnet.data.opening import open_training
from upsnet.errors import InputError
from upsnet.evaluation.evaluate import Evaluation
from upsnet.model import build_model
from upsnet.weights.model_file import read_model, save_model


@pytest.fixture
def weights(tmp_path):
    """A model of the images in `own`. `other` has two new images, and three copies of those: one of them is resized."""
    export(tmp_path / "own", {f"{name}.png": photo(seed) for seed, name in enumerate("abc")})
    export(tmp_path / "own", {"d.png": photo(3)}, "val")
    smaller = np.array(Image.fromarray(photo(2)).resize((96, 72), Image.LANCZOS))
    copies = {"same.png": photo(0), "turned.png": photo(1).swapaxes(0, 1)[::-1].copy(), "smaller.png": smaller}
    export(tmp_path / "other", {"new.png": photo(3), "newer.png": photo(4), **copies}, "val")
    config = load_config(TINY, [f"data.root={tmp_path / 'own'}", "data.copies=together"])
    train, path = open_training(config.data)[0], tmp_path / "model.safetensors"
    state = build_model(config.model, train.categories).state_dict()
    save_model(path, state, config, train.categories, learnt=record_of(train))
    return path


def scored(weights, *settings):
    split = Evaluation(weights, settings).split
    return {split.info(i).path.stem for i in range(len(split))}


def test_copies_of_training_images_are_named_and_left_out_even_once_the_training_data_is_gone(weights, tmp_path):
    other = f"data.root={tmp_path / 'other'}"
    assert scored(weights, other) == {"new", "newer"}
    assert len(scored(weights, other, "data.copies=scored")) == 5
    shutil.rmtree(tmp_path / "own")
    assert main(["eval", "--weights", str(weights), other]) == 0
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert metrics["images"] == 3 and "trained on 2 of the 5 images" in metrics["notes"][-1]
    assert "same.png" in metrics["notes"][-1] and "turned.png" in metrics["notes"][-1]


def test_training_images_are_scored_only_as_the_training_split(weights, tmp_path, caplog):
    assert scored(weights) == {"d"} and "trained on" not in caplog.text
    assert scored(weights, "data.val_split=train") == set("abc") and "trained on 3 of the 3" in caplog.text
    export(tmp_path / "copied", {"x.png": photo(0), "y.png": photo(1)}, "val")
    with pytest.raises(InputError, match="No image is left"):
        scored(weights, f"data.root={tmp_path / 'copied'}")


def test_a_record_takes_eight_bytes_an_image_and_adds_to_earlier_ones(weights, tmp_path):
    val, earlier = open_training(DataConfig(root=tmp_path / "own"))[1], read_model(weights).learnt
    assert len(base64.b64decode(record_of(val, [earlier, earlier]))) == 8 * 4


def test_training_writes_the_record(weights, tmp_path):
    settings = [f"data.root={tmp_path / 'own'}", f"output={tmp_path / 'run'}", "data.copies=together"]
    assert main(["train", "--cfg", str(TINY), *settings, "train.steps=1", "train.final_eval=false"]) == 0
    assert read_model(tmp_path / "run/model.safetensors").learnt == read_model(weights).learnt
