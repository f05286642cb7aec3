"""Outlining the object in each box of an image with SAM 2, and checking the outcome.

Ravi et al., "SAM 2: Segment Anything in Images and Videos", 2024. Boxes are continuous `x1 y1 x2 y2` in pixels.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from upsnet.data import shapes
from upsnet.errors import InputError
from upsnet.io.resizing import resize

# A fixed revision, so that a new upload cannot change a run. Any other model is taken from its main branch.
REVISIONS = {"facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5"}
SIDE = 512  # of the model's input, in pixels; its own 1024 takes five times as long, for masks that are little better
_LEAST_FIT = 0.5  # the IoU of a mask's own box with the labelled one, below which the mask is rejected
_LEAST_LENGTH = 20  # of a box in the model's input; a shorter one gets a closer view
_LEAST_VIEW = 256  # the side of the closest view, in pixels of the image
_BOXES_AT_ONCE = 16
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)

View = tuple[int, int, int, int]


class Sam:
    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is a model of the Hugging Face hub, which is downloaded once, or a folder."""
        self._model, self._device = _load(name).to(device), device

    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> list[bytes]:
        """Return a packed shape for each of [N, 4] boxes in uint8 RGB [H, W, 3]. It is empty if it fails the check."""
        height, width = image.shape[:2]
        found = [b""] * len(boxes)
        for (left, top, right, bottom), members in views(boxes, height, width):
            scale = SIDE / np.array([right - left, bottom - top] * 2)
            prompts = (boxes[members] - [left, top, left, top]) * scale
            masks = self._logits(resize(image[top:bottom, left:right], SIDE, SIDE), prompts)
            for member, prompt, logits in zip(members, prompts, masks, strict=True):
                found[member] = _checked_shape(logits, prompt / SIDE, boxes[member], height, width)
        return found

    @torch.no_grad()
    def _logits(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
        """Yield for each box a mask's logits [S, S], which span the whole image."""
        embeddings = self._model.get_image_embeddings(self._tensor((image - _MEAN) / _STD).permute(2, 0, 1)[None])
        for prompts in self._tensor(boxes).split(_BOXES_AT_ONCE):
            output = self._model(image_embeddings=embeddings, input_boxes=prompts[None], multimask_output=False)
            yield from output.pred_masks[0, :, 0].cpu().numpy()

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def _load(name: str) -> Any:
    from transformers import Sam2Config, Sam2Model
    from transformers.utils import logging

    folder, verbosity = Path(name).expanduser(), logging.get_verbosity()
    source, revision = str(folder) if folder.is_dir() else name, REVISIONS.get(name)
    logging.set_verbosity_error()  # it would list the layers for video, which the file has too
    logging.disable_progress_bar()
    try:
        config = Sam2Config.from_pretrained(source, revision=revision)
        config.mask_decoder_config.dynamic_multimask_via_stability = False  # its other masks fit a box less well
        config.prompt_encoder_config.image_size = SIDE
        config.vision_config.backbone_feature_sizes = [[SIDE // stride] * 2 for stride in (4, 8, 16)]
        model, report = Sam2Model.from_pretrained(
            source,
            revision=revision,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # each version of the client raises its own HTTP library's errors
        raise InputError(
            f"{name}: cannot be loaded as SAM 2 ({str(error).strip().partition(chr(10))[0]}). Check the connection, or "
            "fetch its config.json and model.safetensors elsewhere and set `data.masks_from_boxes` to their folder."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise InputError(f"{name}: is no SAM 2 model. Set `data.masks_from_boxes` to one like {next(iter(REVISIONS))}.")
    return model.eval()


def views(boxes: np.ndarray, height: int, width: int) -> Iterator[tuple[View, np.ndarray]]:
    """Yield parts of an image that show each of [N, 4] boxes whole and large enough, each with its boxes' positions.

    The first is the whole image, and the sides halve from there. A view takes every waiting box that it holds.
    """
    lengths, longest = (boxes[:, 2:] - boxes[:, :2]).max(1), max(height, width)
    most = max(0, math.floor(math.log2(longest / _LEAST_VIEW)))
    levels = np.ceil(np.log2(_LEAST_LENGTH * longest / (SIDE * lengths))).clip(0, most)
    for level in np.unique(levels):
        sides = np.minimum(math.ceil(longest / 2**level), [width, height])
        waiting = np.flatnonzero(levels == level)
        while len(waiting):
            highest = boxes[waiting[boxes[waiting, 1].argmin()]]
            near = (boxes[waiting, 3] <= highest[1] + sides[1] * 0.9) & (
                boxes[waiting, 0] >= highest[2] - sides[0] * 0.9
            )
            corner = np.array([boxes[waiting[near], 0].min(initial=highest[0]), highest[1]])
            start = np.floor(corner - sides * 0.05).clip(0, [width, height] - sides).astype(int)
            inside = (boxes[waiting, :2] >= start).all(1) & (boxes[waiting, 2:] <= start + sides).all(1)
            yield (*start.tolist(), *(start + sides).tolist()), waiting[inside]
            waiting = waiting[~inside]


def _checked_shape(logits: np.ndarray, place: np.ndarray, box: np.ndarray, height: int, width: int) -> bytes:
    """Cut a mask to its box and pack it, unless it falls far short of the box's sides.

    `place` is the box as fractions of the view that `logits` [S, S] span.
    """
    corner = np.minimum(np.rint(box[:2]), [width - 1, height - 1])
    sides = np.maximum(np.rint(box[2:]) - corner, 1).astype(int)
    step = (place[2:] - place[:2]) * len(logits) / (box[2:] - box[:2])  # cells for each pixel
    matrix = np.c_[np.diag(step), place[:2] * len(logits) + (corner + 0.5 - box[:2]) * step - 0.5]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    mask = cv2.warpAffine(logits, matrix, sides.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0
    if math.prod(cv2.boundingRect(mask.view(np.uint8))[2:]) < _LEAST_FIT * mask.size:
        return b""
    runs = shapes.mask_runs(mask, (int(corner[0]), int(corner[1])), height, width)
    return shapes.pack({"counts": runs}, None, height, width).shape
