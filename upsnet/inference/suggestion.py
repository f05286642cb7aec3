"""Choosing the images to label next.

The backbone's tokens are clustered into K kinds of patches, and an image is described by how many it has of each. A set
of images is worth the sum over the kinds of `sqrt(count x contrast of the kind) x log(1 + patches of it in the set)`.
So it pays to show what is common, unless it is blank, and it pays less and less to show it again. Images are taken
greedily, which comes within 63% of the best set (Nemhauser et al., 1978).

Shapes: N images of T tokens with C channels. An image takes K bytes of memory, and its path.
"""

import heapq
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from upsnet.config.model import BackboneConfig
from upsnet.console import progress
from upsnet.data.copies import find_copies, image_hash
from upsnet.data.learnt import recorded_hashes
from upsnet.data.opening import Opener
from upsnet.data.records import read_each, spread
from upsnet.errors import InputError
from upsnet.inference.backends import Device
from upsnet.inference.backends.pytorch import TorchBackend, choose_device
from upsnet.inference.inputs import find_inputs
from upsnet.inference.predictor import Predictor
from upsnet.io.channels import UnreadableImage, to_rgb
from upsnet.io.images import read_pixels
from upsnet.io.resizing import resize
from upsnet.model.backbones.vit import MAP_STRIDE, ViT
from upsnet.storage import cache_folder
from upsnet.structures.arrays import spans
from upsnet.weights.convert.backbones import convert_dinov2
from upsnet.weights.initial import locate
from upsnet.weights.model_file import StoredModel, read_model, read_tensors

log = logging.getLogger(__name__)

SIDE = 240  # at which the backbone sees an image: 225 tokens, so that a count of them fits a byte
KINDS = 256
_CLUSTERED_IMAGES, _ROUNDS = 128, 10  # of k-means
_BATCH = 8
_SHORTLIST = 5  # images that are looked at closely, for each that is wanted
_MOST_LABELLED = 2000  # images of the model's own data that are described
_DOUBTFUL_SCORE = 0.15  # objects count from here


def suggest(
    folders: Sequence[Path], count: int, backbone: BackboneConfig, weights: Path | None = None, device: Device = None
) -> list[str]:
    """Return the paths of up to `count` images under these folders, the most useful first."""
    model, pool = read_model(weights.expanduser()) if weights else None, _images_in(folders)
    own = _labelled_by(model) if model else []
    paths = [*spread(own, _MOST_LABELLED), *pool]
    histograms, contrasts, hashes = describe(paths, Tokens(backbone, choose_device(device)))
    is_first = np.zeros(len(paths), bool)
    is_first[np.unique(hashes, return_index=True)[1]] = True
    is_labelled = np.isin(hashes, recorded_hashes(model.learnt if model else ""))
    is_labelled[: len(paths) - len(pool)] = True
    usable = is_first & histograms.any(1)
    labelled = histograms[usable & is_labelled].sum(0, dtype=float)
    worth = np.sqrt(contrasts * histograms.sum(0, dtype=float, where=usable[:, None]))

    candidates = np.flatnonzero(usable & ~is_labelled)
    shortlist, length = candidates[:0], 0
    while len(shortlist) < count and length < len(candidates):  # again if most of it proves to be copies
        length = _SHORTLIST * max(length, count)
        shortlist = candidates[cover(histograms[candidates], length, worth, labelled)]
        shortlist = shortlist[_are_new([paths[i] for i in shortlist], own)]
    doubts = _doubts(model, [paths[i] for i in shortlist], device) if model else None
    chosen = [paths[i] for i in shortlist[cover(histograms[shortlist], count, worth, labelled, doubts)]]
    if not chosen:
        raise InputError(f"{folders[0]}: all its images are unreadable or labelled already. Give a folder with others.")
    if len(chosen) < count:
        log.warning("Only %d images are left without the copies, and the unreadable or labelled ones.", len(chosen))
    return chosen


class Tokens:
    """The frozen DINOv2 of a recipe."""

    def __init__(self, config: BackboneConfig, device: torch.device) -> None:
        self._vit, self._device = ViT(config, 3).eval(), device
        source = (config.weights or "auto").partition(",")[0].strip()
        source = str(self._vit.default_weights) if source == "auto" else source
        self._vit.load_state_dict(convert_dinov2(read_tensors(locate(source))[0], self._vit, source))
        self._vit.to(device)

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """Turn B uint8 [SIDE, SIDE, 3] images into unit vectors [B, T, C]."""
        pixels = ((np.stack(images) - self._vit.pixel_mean) / self._vit.pixel_std).astype(np.float32)
        features = self._vit(torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2))[0]
        return F.normalize(features.flatten(2).mT, dim=2)


def describe(paths: Sequence[str], tokens: Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return how many patches of each kind the images have, uint8 [N, K], each kind's contrast [K], and the hashes [N].

    An unreadable image is named, and has no patches.
    """
    histograms, hashes = np.zeros((len(paths), KINDS), np.uint8), np.zeros(len(paths), np.int64)
    contrasts, of_patches = np.zeros(KINDS), dict[int, np.ndarray]()

    def read(i: int) -> np.ndarray:
        pixels, hashes[i] = read_pixels(paths[i]), image_hash(paths[i])
        return resize(to_rgb(pixels), SIDE, SIDE)

    def encoded(positions: np.ndarray) -> dict[int, Tensor]:
        images = {}
        for i, image in zip(positions.tolist(), read_each(read, positions.tolist()), strict=True):
            if isinstance(image, UnreadableImage):
                log.warning("Leaving out %s", image)
            else:
                images[i], of_patches[i] = image, _contrasts(image)
        bar.advance(len(positions))
        return dict(zip(images, tokens(list(images.values())), strict=True)) if images else {}

    # The first images, from all over the folder, wait until the kinds have been found in them.
    order, waiting, centres = np.random.default_rng(0).permutation(len(paths)), dict[int, Tensor](), None
    with progress(len(paths), "Describing the images") as bar:
        for span in spans(len(paths), _BATCH):
            waiting |= encoded(order[span])
            if centres is None and waiting and (len(waiting) >= _CLUSTERED_IMAGES or span.stop >= len(paths)):
                centres = k_means(torch.cat(list(waiting.values())), KINDS)
            while centres is not None and waiting:
                i, own = waiting.popitem()
                kinds = (own @ centres.T).argmax(1).cpu().numpy()
                histograms[i] = np.bincount(kinds, minlength=KINDS)
                contrasts += np.bincount(kinds, of_patches.pop(i), KINDS)
    return histograms, contrasts / histograms.sum(0).clip(min=1), hashes


def _contrasts(image: np.ndarray) -> np.ndarray:
    """Return [T]: the standard deviation of each patch's pixels, in grey levels."""
    return image.reshape(SIDE // MAP_STRIDE, MAP_STRIDE, -1, MAP_STRIDE, 3).std((1, 3)).mean(2).ravel()


def k_means(vectors: Tensor, count: int) -> Tensor:
    """Return at most `count` centres [K, C] of unit vectors [V, C], as unit vectors."""
    centres = vectors[torch.from_numpy(np.random.default_rng(0).permutation(len(vectors))[:count])]
    for _ in range(_ROUNDS):
        members = F.one_hot((vectors @ centres.T).argmax(1), len(centres)).to(vectors)
        centres = F.normalize(members.T @ vectors)
    return centres


def cover(
    histograms: np.ndarray, count: int, worth: np.ndarray, labelled: np.ndarray, factors: np.ndarray | None = None
) -> list[int]:
    """Choose `count` rows of [N, K], each adding the most to the set, and return their positions in that order.

    `worth` [K] weighs the kinds, `labelled` [K] counts the patches that the set starts with, and `factors` [N] multiply
    the images' gains. A gain only ever falls, so few are computed again.
    """
    seen, chosen = 1 + labelled.astype(float), list[int]()

    def loss(i: int) -> float:
        return -float(np.log1p(histograms[i] / seen) @ worth * (1 if factors is None else factors[i]))

    heap = [(loss(i), i) for i in range(len(histograms))]
    heapq.heapify(heap)
    while heap and len(chosen) < count:
        _, i = heapq.heappop(heap)
        if heap and (now := (loss(i), i)) > heap[0]:
            heapq.heappush(heap, now)
        else:
            chosen.append(i)
            seen += histograms[i]
    return chosen


def _images_in(folders: Sequence[Path]) -> list[str]:
    inputs = find_inputs([folder.expanduser() for folder in folders], cache_folder())
    if inputs.problems and not all(folder.expanduser().exists() for folder in folders):
        raise InputError("\n".join(inputs.problems))
    for problem in inputs.problems:
        log.warning("%s", problem)
    paths = []
    for each in inputs.media:
        if each.is_video or "\n" in str(each.path):
            log.warning("Leaving out %r, which is a video or has a line break in its name.", str(each.path))
        else:
            paths.append(str(each.path))
    inputs.warn_of_skipped()
    if not paths:
        raise InputError(f"{folders[0]}: holds no images. Give a folder of JPEG, PNG or TIFF files.")
    return paths


def _labelled_by(model: StoredModel) -> list[str]:
    """Return the files of a model's training and validation images, if they are still there."""
    try:
        opener = Opener(model.config.data)
        opener.notes.logged = False
        return [path for split in opener.training(model.categories) if split for path in split.paths()]
    except InputError as error:
        log.debug("%s", error)
        log.warning("The model's own data cannot be opened, so only exact copies of its training images are skipped.")
        return []


def _are_new(paths: list[str], labelled: list[str]) -> np.ndarray:
    """Return bool [N]: the images that are no copy of an earlier one, nor of a labelled one."""
    original = find_copies(labelled + paths, cache_folder()).original
    return (original == np.arange(len(original)))[len(labelled) :]


def _doubts(model: StoredModel, paths: list[str], device: Device) -> np.ndarray:
    """Return [N]: 0.5 for the image of which the model is surest, up to 1.5 for the one that it doubts most.

    Its doubt is the mean of `score x (1 - score)` over an image's objects. An image with none gets 1.
    """
    test = model.config.test.model_copy(update={"score_threshold": _DOUBTFUL_SCORE, "class_thresholds": {}})
    predictor = Predictor(TorchBackend(model.build().to(choose_device(device))), test, warns=False)
    doubts = np.zeros(len(paths))
    with progress(len(paths), "Asking the model") as bar:
        for i, path in enumerate(paths):
            found = predictor.predict(read_pixels(path), path)
            scores = found.scores[found.classes >= model.categories.num_stuff]
            doubts[i] = np.mean(scores * (1 - scores)) if len(scores) else np.nan
            bar.advance()
    known = np.sort(doubts[~np.isnan(doubts)])
    return np.where(np.isnan(doubts), 1, 0.5 + np.searchsorted(known, doubts) / max(1, len(known) - 1))
