"""The whole config."""

from pathlib import Path

import yaml

from upsnet.config.data import DataConfig
from upsnet.config.inference import TestConfig
from upsnet.config.model import ModelConfig
from upsnet.config.section import Count, Section
from upsnet.config.train import TrainConfig
from upsnet.config.tuning import TuneConfig
from upsnet.storage.migrations import current_version

# Keys that accept `auto`. The loader lists them in `Config.auto`, so that the fields keep their plain types.
FITTED_KEYS = (
    *("data.sizes", "data.max_size", "data.scale", "data.crop", "data.object_crops", "data.crops_per_image"),
    *("data.vertical_flip", "data.quarter_turns", "data.rotation"),
    "model.backbone.token_stride",
    "model.learn_unlabelled",
    "model.pixel_ranges",
    "model.rpn.anchor_sizes",
    "model.rpn.train_proposals",
    "model.rpn.test_proposals",
    "train.sample_reuse",
    "test.size",
    "test.max_size",
    "test.scale",
    "test.trained_scale",
    "test.tile",
    "test.max_instances",
)


class Config(Section):
    format_version: Count = current_version("config")
    """The version of this file format."""
    output: Path = Path("runs/upsnet")
    """The run's folder. Unless set, `runs/` and the experiment file's name."""
    auto: tuple[str, ...] = ("model.pixel_ranges", "test.trained_scale")
    """The keys whose value is `auto`, which training derives from the data. To add one, set that key to `auto`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    test: TestConfig = TestConfig()
    tune: TuneConfig = TuneConfig()

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
