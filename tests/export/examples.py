"""Small models whose outputs all vary, saved and exported."""

from dataclasses import replace

import torch

from tests.model.examples import TINY, lively_model
from upsnet.config import load_config
from upsnet.weights.model_file import save_model

RELEASE = TINY.parent / "release/0.1.0"  # with a small trained model and its scenes


def save_lively_model(path, *settings, stuff=2, things=3):
    settings = ["test.score_threshold=0.05", *settings]
    model = lively_model(*settings, stuff=stuff, things=things)
    with torch.no_grad():
        for name, tensor in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                tensor.add_(0.2 * torch.rand_like(tensor))
        if model.config.pixel_format == "caffe":
            model.backbone.stem.weight /= 255
        model.semantic_head.logits.bias[stuff : stuff + things] += 1  # or most instances would yield to stuff
    members = tuple(replace(category, id=900 - 7 * index) for index, category in enumerate(model.categories))
    save_model(path, model.state_dict(), load_config(TINY, settings), replace(model.categories, members=members))
    return path
