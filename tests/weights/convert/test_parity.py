"""The imported model against what the published implementation computes with the same weights."""

import json
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from upsnet.config import override
from upsnet.structures.batch import Images
from upsnet.weights.model_file import import_checkpoint, read_model

PUBLISHED_VOID = 255


@pytest.fixture(scope="module", params=["r50_cityscapes", "r101_dcn_coco"])
def case(request, assets, tmp_path_factory):
    """`wanted` holds the published outputs, and the rest are ours, from one pass of the imported model file."""
    stem, folder = assets / "parity" / request.param, tmp_path_factory.mktemp("parity")
    make_state = runpy.run_path(str(stem.with_name("make_checkpoint.py")))["state_dict"]
    checkpoint, imported = folder / "published.pth", folder / "model.safetensors"
    state = make_state(json.loads(stem.with_suffix(".json").read_text()))
    torch.save(state, checkpoint, _use_new_zipfile_serialization=False)
    import_checkpoint(checkpoint, imported)
    stored = read_model(imported)
    model, test = stored.build(), override(stored.config, ["test.stuff_area_limit=256"]).test
    checkpoint.unlink()
    imported.unlink()

    image = torch.from_numpy(np.array(Image.open(stem.with_suffix(".png")).convert("RGB")))
    size = tuple(image.shape[:2])
    with torch.no_grad():
        images = Images.stack([image])
        pyramid = model.features(*images)
        proposals = model.rpn.propose(pyramid, images.sizes, model.config.rpn.test_proposals)
        raw = model(*images, test, for_ap=True)
        return SimpleNamespace(
            wanted=np.load(stem.with_suffix(".npz")),
            logits=raw.semantic[0].numpy(),
            proposals=proposals.boxes[0, : proposals.counts[0]].numpy(),
            found=raw.for_ap[0].above(),
            result=model.fuse(raw, test, [size])[0],
            num_stuff=stored.categories.num_stuff,
        )


def near(wanted, boxes):
    return np.abs(wanted[:, None] - boxes[None]).max(2) <= 0.1


def detection_matches(case):
    wanted, found = case.wanted, case.found
    return (
        near(wanted["boxes"], found.boxes.numpy())
        & (wanted["classes"][:, None] == found.classes.numpy())
        & (np.abs(wanted["scores"][:, None] - found.scores.numpy()) <= 1e-3)
    )


def test_semantic_logits(case):
    np.testing.assert_allclose(case.logits[:, ::4, ::4], case.wanted["semantic_logits"], atol=5e-4, rtol=0)


def test_proposals(case):
    assert len(case.proposals) == len(case.wanted["proposals"])
    assert near(case.wanted["proposals"], case.proposals).any(1).mean() >= 0.99


def test_detections(case):
    assert len(case.found.boxes) == len(case.wanted["boxes"])
    assert detection_matches(case).any(1).mean() >= 0.99


def test_masks(case):
    wanted = case.wanted["mask_probabilities"]
    theirs, ours = detection_matches(case)[: len(wanted)].nonzero()
    assert len(theirs) >= len(wanted) - 1
    np.testing.assert_allclose(case.found.mask_logits[ours].sigmoid(), wanted[theirs], atol=1e-3, rtol=0)


def test_semantic_classes(case):
    assert (case.result.semantic.numpy() == case.wanted["semantic"]).mean() >= 0.999


def test_panoptic_segmentation(case):
    ids = case.result.ids.numpy()
    classes = np.array([PUBLISHED_VOID, *case.result.classes.tolist()])[ids]
    instances = np.where((classes >= case.num_stuff) & (classes != PUBLISHED_VOID), ids, 0)
    wanted = case.wanted["panoptic_instance"]

    pairs, areas = np.unique([instances.ravel(), wanted.ravel()], axis=1, return_counts=True)
    partners = {0: 0}
    for ours, theirs in pairs.T[np.argsort(-areas)]:
        if ours not in partners and theirs not in partners.values():
            partners[ours] = theirs
    paired = np.array([partners.get(number, -1) for number in range(ids.max() + 1)])[instances]
    assert len(partners) > 5
    assert ((classes == case.wanted["panoptic_class"]) & (paired == wanted)).mean() >= 0.999
