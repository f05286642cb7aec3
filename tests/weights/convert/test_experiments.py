"""Experiment files in the published layout."""

import logging
from pathlib import Path

import pytest
import yaml

from upsnet.config import load_config
from upsnet.config.loading import flatten, updated
from upsnet.config.published import CONVENTIONS
from upsnet.errors import InputError

COCO = """
output_path: ./output/coco
model_prefix: upsnet_
symbol: resnet_101_upsnet
gpus: '0,1,2,3'
dataset: {dataset: coco, dataset_path: ./sets/coco/, root_path: ./sets/, image_set: train2017+val2017,
  test_image_set: test-dev2017, num_classes: 81, num_seg_classes: 133}
network: {pretrained: ./resnet-101-caffe.pth, has_rpn: true, has_rcnn: true, has_mask_head: true, has_fcn_head: true,
  has_panoptic_head: true, fcn_head: FCNHead, fcn_num_layers: 4, fpn_with_gap: true, backbone_with_dconv: 4}
train: {use_horovod: false, scales: [640, 672], max_size: 1200, batch_size: 2, lr: 5e-3, wd: 0.0002, momentum: 0.8,
  max_iteration: 36000, decay_iteration: [21000, 32000], warmup_iteration: 700, begin_iteration: 0, resume: false,
  display_iter: 30, snapshot_step: 900, eval_data: true, fcn_loss_weight: 0.3, fcn_with_roi_loss: false,
  panoptic_loss_weight: 0.4, panoptic_box_keep_fraction: 0.6}
test: {scales: [700, 900], max_size: 1100, batch_size: 1, test_iteration: 36000, panoptic_stuff_area_limit: 99,
  vis_mask: false}
"""
CITYSCAPES = """
symbol: resnet_50_upsnet
dataset: {dataset: Cityscapes, image_set: leftImg8bit_train+leftImg8bit_val, test_image_set: leftImg8bit_test}
network: {fcn_num_layers: 2, backbone_with_dconv: 100}
train: {use_horovod: true, batch_size: 1, lr: 0.02, max_iteration: 12000, decay_iteration: [9000],
  warmup_iteration: 1500, eval_data: false}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, changes=None, overrides=()):
        tree = yaml.safe_load(text)
        for key, value in (changes or {}).items():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = value
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(tree))
        return load_config(tmp_path / "mine.yaml", overrides)

    return load


def test_every_key_is_translated(load):
    wanted = {
        "output": Path("output/coco/mine"),
        "data": {
            "root": "sets/coco",
            "train_split": "train2017+val2017",
            "val_split": "test-dev2017",
            "sizes": [640, 672],
            "max_size": 1200,
        },
        "model": {
            "backbone": {"depth": 101, "weights": "./resnet-101-caffe.pth", "deformable_from": 4},
            "fpn": {"global_context": True},
            "semantic_head": {"channels": [256, 256, 128, 128], "loss_weight": 0.3, "roi_loss": False},
            "panoptic_head": {"loss_weight": 0.4, "keep_fraction": 0.6},
        },
        "train": {
            "batch_size": 8,
            "images_per_pass": 2,
            "lr": 0.005,
            "weight_decay": 0.0002,
            "momentum": 0.8,
            "steps": 36000,
            "decay_steps": [21000, 32000],
            "warmup_steps": 700,
            "log_every": 30,
            "checkpoint_every": 900,
            "validate_every": 900,
        },
        "test": {"size": 700, "extra_sizes": [900], "max_size": 1100, "stuff_area_limit": 99},
    }
    assert load(COCO) == updated(load_config("r50_coco"), dict(flatten(wanted)) | CONVENTIONS)


@pytest.mark.parametrize("variable", ["HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_the_papers_recipe_on_sixteen_ranks_is_ours(load, monkeypatch, variable):
    monkeypatch.setenv(variable, "16")
    config, ours = load(CITYSCAPES, {"gpus": "0,1"}), load_config("r50_cityscapes", ["train.validate_every=null"])
    assert (config.model, config.train, config.test) == (ours.model, ours.train, ours.test)
    assert (config.data.train_split, config.data.val_split) == ("train+val", "test")


def test_rate_and_steps_stand_on_any_number_of_ranks_but_follow_an_override(load):
    train = load(CITYSCAPES).train
    assert (train.batch_size, train.lr, train.steps) == (1, 0.02, 12000)
    train = load(COCO, overrides=["train.batch_size=16"]).train
    assert (train.lr, train.steps, train.decay_steps) == (0.01, 18000, (10500, 16000))


def test_the_printed_config_is_equivalent(load, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "upsnet"):
        config = load(COCO)
    printed = next(message for message in caplog.messages if "equivalent" in message).split("\n", 1)[1]
    (tmp_path / "printed.yaml").write_text(printed)
    assert load_config(tmp_path / "printed.yaml") == config
    assert "# model_prefix is not needed" in printed


def test_a_published_file_can_be_a_base(load, tmp_path):
    config = load(COCO)
    (tmp_path / "child.yaml").write_text("base: mine\ntrain: {seed: 3}")
    assert load_config(tmp_path / "child.yaml") == updated(config, {"train.seed": 3})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("symbol", "resnet_152_upsnet"),
        ("gpus", "all"),
        ("debug_mode", True),
        ("train", 3),
        ("dataset.dataset", "ade20k"),
        ("dataset.num_classes", 9),
        ("dataset.num_seg_classes", 19),
        ("network.has_mask_head", False),
        ("network.fcn_head", "PSPHead"),
        ("network.fcn_num_layers", 1),
        ("network.backbone_with_dconv", 2),
        ("network.backbone_with_dilation", True),
        ("train.begin_iteration", 4000),
        ("train.lr", "fast"),
        ("train.lr", float("nan")),
        ("train.scales", []),
        ("train.steps", 10),
        ("test.vis_mask", True),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, key, value):
    with pytest.raises(InputError, match=f"mine.yaml: .*`{key}`"):
        load(COCO, {key: value})


def test_the_model_must_be_named(load):
    with pytest.raises(InputError, match="needs `symbol`"):
        load("dataset: {dataset: coco}")


def test_a_stray_section_in_a_file_of_ours_is_an_unknown_key(load):
    with pytest.raises(InputError, match=r"unknown key `dataset\.root`. Did you mean `data\.root`"):
        load("{base: small_r18, dataset: {root: here}}")
