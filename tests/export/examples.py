"""Small models whose outputs all vary, saved and exported."""

from dataclasses import replace

import torch

from tests.model.examples import BALANCED, DYNAMIC, PUBLISHED, TINY, lively_model
from upsnet.config import load_config
from upsnet.weights.model_file import save_model

RELEASE = TINY.parent / "release/0.1.0"  # with a small trained model and its scenes

FEW_NODES = "model.backbone.norm=frozen"  # it is folded away, where each group norm takes a dozen
NOT_SMOOTH = "test.smooth_outlines=false"
BANDS = [[100 * band, 4000] for band in range(16)]
DEFORMABLE = ["norm=frozen", "depth=50", "width=4", "deformable_from=5", "stride_in_1x1=true", "frozen_stages=0"]
DINO = "model.backbone.options={width: 64, blocks: [1, 2], registers: true}"
SWIN = "model.backbone.options={embed_dim: 12, depths: [2, 1, 1, 2]}"
CROWDED = [
    *("test.max_instances=400", "model.rpn.test_proposals=1500", "test.overlap_limit=1", "test.nms_threshold=0.7"),
    *("model.rpn.anchor_sizes=[4, 6, 8, 12, 16]", "test.size=128", "test.max_size=256", "test.smooth_outlines=true"),
]
MODELS = {
    "published": [*PUBLISHED, NOT_SMOOTH, *(f"model.backbone.{setting}" for setting in DEFORMABLE)],
    "balanced": [
        *(*BALANCED, "model.head_norm=group", "test.keep_overlaps=true"),
        *("test.smooth_outlines=true", "test.class_thresholds={class 3: 0.9}"),
    ],
    "stuff only": [
        *("model.pixel_ranges=[[-5, 5]]", "model.learn_unlabelled=true", "test.scale=0.7", NOT_SMOOTH),
        *("model.backbone.name=dinov2", DINO),
    ],
    "dynamic": [*DYNAMIC, FEW_NODES, "model.head_norm=group", "test.keep_overlaps=true", "test.nms_threshold=0.75"],
    "crowded things": [*CROWDED, f"model.pixel_ranges={BANDS}", FEW_NODES, "test.keep_overlaps=true"],
}
# The heads read only the pyramid, so a backbone is tried with the semantic head alone, which is quicker.
BACKBONES = {
    "hybrid": ["model.backbone.name=dinov2_hybrid", "model.backbone.options={width: 128, blocks: [1, 2]}"],
    "timm convnext": ["model.backbone.name=timm/test_convnext"],
    "timm vit": ["model.backbone.name=timm/test_vit"],
    "timm batch norm": ["model.backbone.name=timm/test_efficientnet", "model.head_norm=group"],
    "timm swin": ["model.backbone.name=timm/swin_tiny_patch4_window7_224", SWIN],
}
MODELS |= BACKBONES
CLASSES = {"crowded things": {"stuff": 0, "things": 5}}
CLASSES |= {name: {"stuff": 8, "things": 0} for name in ("stuff only", *BACKBONES)}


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
