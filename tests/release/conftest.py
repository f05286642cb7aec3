import json
import shutil
from pathlib import Path

import pytest

from upsnet.config import Config
from upsnet.config.loading import updated

HERE = Path(__file__).parent
VERSIONS = ("0.1.0", "0.2.0")
RELEASE = HERE / VERSIONS[0]  # which also holds the inputs of the later ones
SURFACE = json.loads((HERE / "0.2.0/expected/surface.json").read_text())  # it includes all that 0.1 documented
# Other values for the keys where neither `not`, a larger number nor the word "other" gives one.
OTHER_VALUES = {
    "auto": ["test.size"],
    "data.label_values": "classes",
    "data.label_frame": "stored",
    "data.rename": {"a": "b"},
    "data.background": True,
    "data.crowds_as_objects": True,
    "data.skip_empty_images": True,
    "data.scale": 0.5,
    "data.crop": [64, 64],
    "model.pixel_format": "caffe",
    "model.pixel_ranges": [[0, 9]],
    "model.head_norm": "group",
    "model.detection_losses": "balanced",
    "model.backbone.options": {"size": "base"},
    "model.backbone.depth": 101,
    "model.backbone.norm": "group",
    "model.backbone.deformable_from": 4,
    "model.fpn.hidden_channels": 5,
    "model.fpn.upsampling": "bilinear",
    "model.mask_head.max_rois": 5,
    "train.minutes": 5,
    "train.optimizer": "muon",
    "train.backbone_layer_decay": 0.5,
    "train.schedule": "poly",
    "train.clip_norm": 5,
    "train.precision": "bfloat16",
    "train.trackers": ["mlflow"],
    "train.checkpoint_minutes": 5,
    "train.validate_every": 3,
    "train.patience": 1,
    "test.scale": 0.5,
    "test.trained_scale": 0.5,
    "test.tile": 48,
    "test.class_thresholds": {"other": 0.5},
    "test.extra_sizes": [640],
    "test.precision": "bfloat16",
}


def other_value(key, value):
    """Return a valid value of the key that differs from its default, `value`."""
    match OTHER_VALUES.get(key), value:
        case None, bool():
            return not value
        case None, float():
            return value + 0.05
        case None, int():
            return value + 1
        case None, [_, *_]:
            return [2 * item for item in value]
        case None, _:
            return "other"
        case other, _:
            return other


@pytest.fixture(params=VERSIONS)
def release(request, tmp_path, monkeypatch):
    """Work in a copy of what a release wrote, as a user does who upgrades. Return the original's folder."""
    work = shutil.copytree(HERE / request.param, tmp_path / "work")
    shutil.copytree(RELEASE / "scenes", work / "scenes", dirs_exist_ok=True)
    shutil.copy(RELEASE / "resnet.safetensors", work)
    monkeypatch.chdir(work)
    return HERE / request.param


@pytest.fixture
def change_defaults():
    """Return a function that makes the given values the defaults, as a later release might."""
    with pytest.MonkeyPatch.context() as patch:

        def change(values):
            changed = updated(Config(), values)
            for name, field in Config.model_fields.items():
                patch.setattr(field, "default", getattr(changed, name))
            Config.model_rebuild(force=True)
            assert Config() == changed

        yield change
    Config.model_rebuild(force=True)
