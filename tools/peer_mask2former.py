"""Train transformers' Mask2Former on an ImageNet ResNet-50 for some minutes on the CPU, and predict the val split.

    pip install transformers scipy
    python tools/peer_mask2former.py --data COCO_PANOPTIC_ROOT --output OUT

At its published size it would take only some dozens of steps in that time. So by default the backbone is frozen, the
decoders are narrow and shallow, and the mask loss samples fewer points.
"""

import argparse
from typing import Any

import peer_harness as harness  # beside this file
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, ResNetBackbone

SIZE_MULTIPLE = 32
KEPT_FRACTION = 0.5  # of its mask, that a segment must win; the paper's 0.8 suits the sharper masks of a long run


def build(options: argparse.Namespace, classes: int) -> Any:
    resnet: Any = ResNetBackbone.from_pretrained("microsoft/resnet-50", out_indices=[1, 2, 3, 4])
    for stage in [resnet.embedder, *resnet.encoder.stages][: options.frozen_stages]:
        stage.requires_grad_(False)
    settings = {
        "num_labels": classes,
        "num_queries": options.queries,
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], options.width),
        **dict.fromkeys(["encoder_feedforward_dim", "dim_feedforward"], 4 * options.width),
        "num_attention_heads": 4,
        "encoder_layers": options.encoder_layers,
        "decoder_layers": 1 + options.decoder_layers,  # it counts the prediction before the first layer
        "train_num_points": options.points,
    }
    model: Any = Mask2FormerForUniversalSegmentation(Mask2FormerConfig(backbone_config=resnet.config, **settings))
    model.model.pixel_level_module.encoder = resnet
    model.train()
    resnet.eval()  # batch norm keeps its statistics, as in the paper
    return model.to(memory_format=torch.channels_last)


def padded(tensors: list[Tensor]) -> list[Tensor]:
    """Extend [C, h, w] tensors with zeros to one size that the backbone takes."""
    height, width = (max(each.shape[axis] + -each.shape[axis] % SIZE_MULTIPLE for each in tensors) for axis in (1, 2))
    return [F.pad(each, (0, width - each.shape[2], 0, height - each.shape[1])) for each in tensors]


def as_input(images: list[Tensor]) -> Tensor:
    mean, std = torch.tensor([harness.MEAN, harness.STD])[..., None, None]
    return torch.stack(padded([(image - mean) / std for image in images])).contiguous(memory_format=torch.channels_last)


def fuse(scores: Tensor, categories: list[int], masks: Tensor, stuff: list[int]) -> harness.Prediction:
    """The paper's panoptic inference, on [Q] scores and [Q, H, W] mask probabilities.

    Transformers' own resizes all masks to 384x384 first, and gives out an id twice after it has merged stuff.
    """
    ids, found = torch.zeros(masks.shape[1:], dtype=torch.long), {}
    winner = (scores[:, None, None] * masks).max(0).indices if categories else ids
    for query, category in enumerate(categories):
        inside = masks[query] >= 0.5
        if (won := inside & (winner == query)).sum() > KEPT_FRACTION * inside.sum():
            segment = 1 + (stuff.index(category) if category in stuff else len(stuff) + query)
            ids.masked_fill_(won, segment)
            found[segment] = category
    return harness.Prediction(ids, found)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--width", type=int, default=64, help="channels of both decoders, a multiple of 32")
    parser.add_argument("--encoder-layers", type=int, default=1, help="of deformable attention in the pixel decoder")
    parser.add_argument("--decoder-layers", type=int, default=3)
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--points", type=int, default=2048, help="sampled for each mask's loss")
    parser.set_defaults(size=320, crop=288, lr=2e-3, thresholds=[0.0, 0.5, 0.7])
    options = parser.parse_args()
    harness.set_up(options)
    split = harness.Split(options.data, "train")
    categories = [*split.stuff, *split.things]
    model = build(options, len(categories))

    def loss_of(samples: list[harness.Sample]) -> Tensor:
        masks = [each.float() for each in padded([sample.masks for sample in samples])]
        classes = [torch.tensor([*map(categories.index, sample.categories)], dtype=torch.long) for sample in samples]
        return model(as_input([sample.pixels for sample in samples]), mask_labels=masks, class_labels=classes).loss

    def predict(pixels: Tensor, size: tuple[int, int]) -> list[harness.Prediction]:
        result = model(as_input([pixels]))
        scores, classes = result.class_queries_logits[0].softmax(1).max(1)
        logits = result.masks_queries_logits[:, :, : -(-pixels.shape[1] // 4), : -(-pixels.shape[2] // 4)]
        masks = F.interpolate(logits, size, mode="bilinear")[0].sigmoid_()
        kept = [(classes < len(categories)) & (scores > threshold) for threshold in options.thresholds]
        return [fuse(scores[each], [categories[i] for i in classes[each]], masks[each], split.stuff) for each in kept]

    backbone = model.model.pixel_level_module.encoder
    last = ("class_predictor", "sampling_offsets", "attention_weights")
    outputs = [layer for name, layer in model.named_modules() if name.endswith(last)]
    harness.train(options, split, loss_of, model, backbone=backbone, output_layers=outputs, clip_norm=1)
    model.eval()
    harness.write_predictions(options, predict)


if __name__ == "__main__":
    main()
