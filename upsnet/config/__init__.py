"""The typed, frozen configuration: one small section per component, read from YAML."""

from upsnet.config.data import DataConfig
from upsnet.config.inference import TestConfig
from upsnet.config.loading import Overrides, load_config, override
from upsnet.config.model import ModelConfig
from upsnet.config.root import Config
from upsnet.config.train import TrainConfig

__all__ = ["Config", "DataConfig", "ModelConfig", "Overrides", "TestConfig", "TrainConfig", "load_config", "override"]
