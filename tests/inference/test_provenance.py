"""A result names every setting that could have made it differ."""

from functools import cache

import pytest
import torch

from tests.model.examples import TINY, lively_model, noise
from upsnet.config import TestConfig, load_config
from upsnet.config.root import ADJUSTABLE_MODEL_KEYS, settings
from upsnet.inference.provenance import inference_settings
from upsnet.structures.batch import Images

WORDS = {"model.backbone.weights": "other", "model.detection_losses": "balanced", "model.mask_head.max_rois": 1}


@cache
@torch.no_grad()
def outputs(*overrides):
    output = lively_model(*overrides)(*Images.stack([noise(64, 96)]), TestConfig(score_threshold=0))
    return [output.semantic, *output.instances.columns]


@pytest.mark.parametrize("key", ADJUSTABLE_MODEL_KEYS)
def test_a_key_that_may_change_after_training_is_named_if_it_changes_the_outputs(key):
    config = load_config(TINY)
    value = settings(config)[key]
    if key in WORDS:
        other = WORDS[key]
    else:
        other = (not value) if isinstance(value, bool) else value / 4 if isinstance(value, float) else 2
    is_same = all(map(torch.equal, outputs(), outputs(f"{key}={other}")))
    assert is_same == (key not in inference_settings(config))
