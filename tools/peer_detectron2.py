"""Train Detectron2's Panoptic FPN on an ImageNet ResNet-18 for some minutes on the CPU, and predict the val split.

    micromamba create -p PEER -c conda-forge python=3.12 'detectron2=*=cpu*'
    PEER/bin/python -m pip install safetensors huggingface_hub
    PEER/bin/python tools/peer_detectron2.py --data COCO_PANOPTIC_ROOT --output OUT

The defaults are our own recipe's: a frozen backbone, crops, narrow heads with group norm, and Muon. A usual one is
`--frozen-stages 2 --backbone-lr-factor 1 --size 384 --crop 0 --norm none --optimizer adamw --lr 1e-3`.
"""

import argparse
import re
from typing import Any

import peer_harness as harness  # beside this file; Detectron2 installs a `tools` package of its own
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs
from detectron2.structures import BitMasks, Instances
from detectron2.utils.events import EventStorage
from detectron2.utils.file_io import PathManager
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

IGNORED = 255
STUFF_AREA_LIMIT = 2048  # pixels


def build(options: argparse.Namespace, split: harness.Split) -> Any:
    norm = {"group": "GN", "none": ""}[options.norm]
    settings = {
        "DEVICE": "cpu",
        "PIXEL_MEAN": list(harness.MEAN),
        "PIXEL_STD": list(harness.STD),
        "BACKBONE": {"FREEZE_AT": options.frozen_stages},
        "RESNETS": {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "STRIDE_IN_1X1": False},
        "FPN": {"OUT_CHANNELS": 64, "NORM": norm},
        "ANCHOR_GENERATOR": {"SIZES": [[options.smallest_anchor << level] for level in range(5)]},
        "RPN": {"PRE_NMS_TOPK_TRAIN": 500, "POST_NMS_TOPK_TRAIN": 400, "POST_NMS_TOPK_TEST": 500},
        "ROI_HEADS": {
            "NUM_CLASSES": len(split.things),
            "BATCH_SIZE_PER_IMAGE": 128,
            "SCORE_THRESH_TEST": min(options.thresholds),
        },
        "ROI_BOX_HEAD": {"FC_DIM": 128},
        "ROI_MASK_HEAD": {"CONV_DIM": 64, "NUM_CONV": 2, "NORM": norm},
        "SEM_SEG_HEAD": {"NUM_CLASSES": 1 + len(split.stuff), "CONVS_DIM": 64, "LOSS_WEIGHT": 1.0},
    }
    config = model_zoo.get_config("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml")
    config.MODEL.merge_from_other_cfg(type(config)(settings))
    model = build_model(config)
    resnet, imagenet = (
        model.backbone.bottom_up,
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")),
    )
    resnet.load_state_dict({name: imagenet[torchvision_name(name)] for name in resnet.state_dict()})
    return model.to(memory_format=torch.channels_last)


def torchvision_name(name: str) -> str:
    """The name that torchvision and timm give to a tensor of Detectron2's ResNet."""
    name = re.sub(r"^res(\d)", lambda stage: f"layer{int(stage[1]) - 1}", name.removeprefix("stem."))
    name = re.sub(r"conv(\d)\.norm", r"bn\1", name)
    return name.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")


def as_input(sample: harness.Sample, split: harness.Split) -> dict[str, Any]:
    """In Detectron2's semantic map, all things are class 0 and the stuff classes follow."""
    semantic = torch.full(sample.pixels.shape[1:], IGNORED)
    for mask, category in zip(sample.masks, sample.categories, strict=True):
        semantic.masked_fill_(mask, 1 + split.stuff.index(category) if category in split.stuff else 0)
    rows = [row for row, category in enumerate(sample.categories) if category in split.things]
    instances = Instances(tuple(semantic.shape), gt_masks=BitMasks(sample.masks[rows]))
    instances.gt_boxes = instances.gt_masks.get_bounding_boxes()
    instances.gt_classes = torch.tensor([split.things.index(sample.categories[row]) for row in rows], dtype=torch.long)
    return {"image": sample.pixels, "sem_seg": semantic, "instances": instances}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--norm", choices=["group", "none"], default="group", help="of the FPN and the mask head")
    parser.add_argument("--smallest-anchor", type=int, default=16, help="in pixels; each level doubles it")
    parser.set_defaults(size=512, crop=320, lr=6e-3, thresholds=[0.3, 0.4, 0.5])
    options = parser.parse_args()
    harness.set_up(options)
    PathManager.set_logging(False)  # its telemetry
    split = harness.Split(options.data, "train")
    model = build(options, split)

    def loss_of(samples: list[harness.Sample]) -> Tensor:
        return torch.stack(list(model([as_input(sample, split) for sample in samples]).values())).sum()

    def category_of(segment: dict[str, Any]) -> int:
        return split.things[segment["category_id"]] if segment["isthing"] else split.stuff[segment["category_id"] - 1]

    def predict(pixels: Tensor, size: tuple[int, int]) -> list[harness.Prediction]:
        (result,) = model([{"image": pixels, "height": size[0], "width": size[1]}])
        found = result["instances"], result["sem_seg"].max(0).indices, model.combine_overlap_thresh, STUFF_AREA_LIMIT
        fused = [combine_semantic_and_instance_outputs(*found, threshold) for threshold in options.thresholds]
        return [
            harness.Prediction(ids, {each["id"]: category_of(each) for each in segments}) for ids, segments in fused
        ]

    rpn, heads = model.proposal_generator.rpn_head, model.roi_heads
    outputs = [rpn.objectness_logits, rpn.anchor_deltas, heads.box_predictor, heads.mask_head.predictor]
    outputs.append(model.sem_seg_head.predictor)
    with EventStorage():
        harness.train(
            options, split, loss_of, model, backbone=model.backbone.bottom_up, output_layers=outputs, clip_norm=10
        )
    model.eval()
    harness.write_predictions(options, predict)


if __name__ == "__main__":
    main()
