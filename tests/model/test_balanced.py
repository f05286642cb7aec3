"""The balanced detection losses and the Dice loss, against slow and obvious versions."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou

from tests.model import reference
from tests.model.examples import BALANCED, DYNAMIC, lively_model, scene
from tests.model.test_losses import CASES, PORTRAIT, STREET
from upsnet.config import TestConfig
from upsnet.model.upsnet import balanced
from upsnet.model.upsnet.targets import Targets
from upsnet.operators.boxes import clip, decode, grid_anchors
from upsnet.structures.batch import Batch
from upsnet.structures.categories import VOID


def parts(model, sample):
    """The batch of one sample, its pyramid, its anchors, and the logits and deltas of them all."""
    batch = Batch.collate([sample])
    pyramid = model.features(*batch.images)
    levels = pyramid.with_p6()
    anchors = grid_anchors(model.rpn.shapes, [level.shape[2:] for level in levels], reference.STRIDES)
    logits, deltas = (
        torch.cat([level[0].permute(1, 2, 0).reshape(-1, width) for level in outputs])
        for outputs, width in zip(zip(*map(model.rpn, levels), strict=True), (1, 4), strict=True)
    )
    return batch, pyramid, anchors, logits[:, 0], deltas


def object_weights(target):
    counts = Counter(target.object_classes.tolist())
    return [counts[class_] ** -0.5 for class_ in target.object_classes.tolist()]


def test_paired_iou_is_torchvisions():
    corners = torch.rand(2, 200, 2, generator=torch.Generator().manual_seed(0)) * 50
    first, second = torch.cat([corners, corners + 1 + corners.flip(1)], dim=2)
    overlap, generalised = balanced.paired_iou(first, second)
    assert torch.allclose(overlap, box_iou(first, second).diag(), atol=1e-6) and 0 < (overlap == 0).sum() < 200
    assert torch.allclose(generalised, generalized_box_iou(first, second).diag(), atol=1e-6)


@pytest.mark.parametrize("sample", [STREET, PORTRAIT], ids=["street", "portrait"])
def test_the_proposal_losses(sample):
    model = lively_model(*BALANCED, "model.rpn.sampled_anchors=256", "model.rpn.ignore_border_anchors=false")
    batch, _, anchors, logits, deltas = parts(model, sample)
    picks, boxes, _ = model.rpn.mine(anchors, Targets([sample.target]), logits.detach()[None])
    positive, negative = picks.chosen[picks.positive], picks.chosen[picks.used & ~picks.positive]
    objects = box_iou(boxes[picks.positive], sample.target.boxes).argmax(1).tolist()
    assert set(objects) == set(range(len(sample.target.boxes)))  # also the one of a single pixel
    weights = torch.tensor([object_weights(sample.target)[each] / objects.count(each) for each in objects])
    weights, moved = weights / weights.mean(), decode(deltas[positive], anchors[positive])
    wanted = (1 + box_iou(moved, boxes[picks.positive]).diag()) / 2
    on_objects = (weights * F.binary_cross_entropy_with_logits(logits[positive], wanted, reduction="none")).sum()
    ours = model.losses(batch).terms
    assert ours["rpn_cls_loss"].item() == pytest.approx(
        (on_objects + F.softplus(logits[negative]).sum()).item() / 256, 1e-4
    )
    distance = 1 - generalized_box_iou(moved, boxes[picks.positive]).diag()
    assert ours["rpn_bbox_loss"].item() == pytest.approx((weights * distance).mean().item(), 1e-4)


def test_the_hardest_negatives_are_taken_but_none_on_an_object_a_crowd_or_an_ignored_box():
    model = lively_model(*BALANCED, "model.rpn.sampled_anchors=128", "model.rpn.ignore_border_anchors=false")
    target = replace(STREET.target, ignored_boxes=torch.tensor([[0.0, 38, 20, 61]]))
    anchors = parts(model, STREET)[2]
    objectness = torch.randn(len(anchors), generator=torch.Generator().manual_seed(0))
    picks, _, _ = model.rpn.mine(anchors, Targets([target]), objectness[None])
    centre, unlearnt = (anchors[:, :2] + anchors[:, 2:]) / 2, torch.cat([target.crowd_boxes, target.ignored_boxes])
    low, high = anchors[:, None, :2].maximum(unlearnt[:, :2]), anchors[:, None, 2:].minimum(unlearnt[:, 2:])
    covered = (high - low).clamp(min=0).prod(2).amax(1) / (anchors[:, 2:] - anchors[:, :2]).prod(1)
    allowed = (box_iou(anchors, torch.cat([target.boxes, target.ignored_boxes])).amax(1) < 0.3) & (covered <= 0.7)
    allowed &= (centre <= torch.tensor([90, 61])).all(1)
    allowed[picks.chosen[picks.positive]] = False
    negative = picks.chosen[picks.used & ~picks.positive]
    assert allowed[negative].all()
    assert set(objectness.where(allowed, -9).topk(32).indices.tolist()) < set(negative.tolist())


@pytest.mark.parametrize("agnostic", [True, False])
def test_the_box_losses(agnostic):
    model = lively_model(*BALANCED, "model.box_head.sampled_rois=64", f"model.class_agnostic={agnostic}")
    (batch, pyramid, *_), target = parts(model, STREET), STREET.target
    rois = model.box_head.sample(model.rpn.propose(pyramid, batch.images.sizes, 32), Targets(batch.targets), 2)
    boxes = rois.boxes[0][rois.used[0]]
    (logits,), (deltas,) = model.box_head(pyramid, boxes[None])
    overlaps, objects = box_iou(boxes, target.boxes).max(1)
    weights = torch.tensor(object_weights(target))[objects]
    weights = torch.where(overlaps >= 0.5, weights / weights[overlaps >= 0.5].mean(), 1)
    cross_entropies, distances = [], []
    for box, logit, delta, overlap, each, weight in zip(boxes, logits, deltas, overlaps, objects, weights, strict=True):
        thing, wanted = target.object_classes[each] - 2, torch.zeros(4)
        wanted[1 + thing] = min(max((overlap - 0.3) / 0.5, 0), 1)
        wanted[0] = 1 - wanted.sum()
        cross_entropies.append(weight * F.cross_entropy(logit, wanted))
        if overlap >= 0.35:
            moved = decode(delta[thing], box, (10, 5))
            distances.append(weight * (1 - generalized_box_iou(moved[None], target.boxes[each, None])))
    ours = model.losses(batch).terms
    assert ours["cls_loss"].item() == pytest.approx(torch.stack(cross_entropies).mean().item(), 1e-4)
    assert ours["bbox_loss"].item() == pytest.approx(2 * torch.stack(distances).mean().item(), 1e-4)


def test_a_rare_object_is_drawn_first_as_often_as_its_weight_says():
    common = [(2, 8 * x + 1, 8 * y + 1, 8 * x + 8, 8 * y + 8) for x in range(4) for y in range(4)]
    sample, model = scene(64, 64, objects=[*common, (3, 40, 40, 61, 61)]), lively_model(*BALANCED)
    batch, pyramid, *_ = parts(model, sample)
    proposals = model.rpn.propose(pyramid, batch.images.sizes, 32)
    draws = (Targets([replace(sample.target, seed=n)]) for n in range(300))
    firsts = [model.box_head.sample(proposals, targets, 2).things[0, 0] for targets in draws]
    assert torch.stack(firsts).float().mean() == pytest.approx(1 / (1 + 16**0.5), abs=0.06)  # not 1 / 17


def test_the_dice_loss():
    model = lively_model(*BALANCED)
    batch, pyramid, *_ = parts(model, STREET)
    labels = STREET.target.classes[STREET.target.ids.long()][2::4, 2::4]
    found = model.semantic_head(pyramid)[0, :, : len(labels), : labels.shape[1]].softmax(0)
    present = [class_ for class_ in labels.unique().tolist() if class_ != VOID]
    dice = [2 * found[k][labels == k].sum() / (found[k][labels != VOID].sum() + (labels == k).sum()) for k in present]
    wanted = 0.7 * (1 - torch.stack(dice).mean())
    assert model.losses(batch).terms["fcn_dice_loss"].item() == pytest.approx(wanted.item(), 1e-4)


@pytest.mark.parametrize("case", [*CASES, "two pixels", "empty and inverted boxes"])
def test_losses_and_gradients_are_finite_whatever_the_labels(case):
    inverted = replace(STREET, target=replace(STREET.target, boxes=STREET.target.boxes[:, [2, 1, 0, 1]]))
    more = {"two pixels": ([scene(1, 2, objects=[(2, 0, 0, 1, 1)])], {}), "empty and inverted boxes": ([inverted], {})}
    samples, classes = (CASES | more)[case]
    model = lively_model(*BALANCED, **classes)
    losses = model.losses(Batch.collate(samples))
    assert tuple(losses.terms | losses.stats) == model.metric_names
    sum(losses.terms.values()).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert gradients and all(tensor.isfinite().all() for tensor in [*losses.terms.values(), *gradients])


@pytest.mark.parametrize("settings", [(), (*BALANCED, *DYNAMIC, "model.mask_head.max_rois=3")], ids=["paper", "small"])
def test_a_micro_batch_learns_what_its_images_do_one_by_one(settings, monkeypatch):
    """The images pad to one size, and differ in all else that `Targets` pads. Together they are matched in chunks."""
    pair = scene(50, 70, objects=[(4, 7, 11, 44, 40), (3, 9, 12, 46, 43)], stuff=[(1, 0, 0, 51, 30)], seed=2)
    covered = F.pad(torch.ones(1, 28, 35, dtype=torch.int32), (9, 26, 12, 10))
    pair = replace(pair, target=replace(pair.target, covered=covered, ignored_boxes=torch.tensor([[48.0, 2, 69, 30]])))
    model, samples = lively_model(*settings), [pair, scene(33, 66, stuff=[(0, 0, 0, 66, 22)], seed=3), STREET]

    def learnt(*micro_batches):
        model.zero_grad()
        sums = Counter()
        for losses in (model.losses(Batch.collate(each)) for each in micro_batches):
            sum(losses.terms.values()).backward()
            sums.update({name: value.item() for name, value in (losses.terms | losses.stats).items()})
        return sums, {name: parameter.grad for name, parameter in model.named_parameters()}

    wanted, wanted_gradients = learnt(*([sample] for sample in samples))
    monkeypatch.setattr("upsnet.model.upsnet.sampling._PAIRS_AT_ONCE", 1)
    found, gradients = learnt(samples)
    assert found == pytest.approx(wanted, rel=1e-4)
    for name, gradient in wanted_gradients.items():
        assert (gradients[name] - gradient).norm() <= 5e-3 * gradient.norm() + 1e-6, name


@torch.no_grad()
def test_a_second_pass_starts_from_the_boxes_of_the_first():
    once, twice = (lively_model(f"model.box_head.passes={passes}") for passes in (1, 2))
    batch, pyramid, *_ = parts(once, STREET)
    sizes = batch.images.sizes
    proposals = once.rpn.propose(pyramid, sizes, 8)
    first = once.box_head.candidates(pyramid, proposals, sizes)
    moved = torch.stack([boxes[scores.argmax()] for boxes, scores in zip(first.boxes[0], first.scores[0], strict=True)])
    wanted = once.box_head.candidates(pyramid, proposals._replace(boxes=clip(moved, sizes)[None]), sizes)
    found = twice.box_head.candidates(pyramid, proposals, sizes)
    assert not torch.allclose(found.boxes, first.boxes) and all(map(torch.allclose, found, wanted))


@torch.no_grad()
def test_agnostic_heads_give_every_class_the_same_box_and_mask():
    model = lively_model(*BALANCED)
    batch, pyramid, *_ = parts(model, STREET)
    boxes = STREET.target.boxes[None, [0, 0, 0]]
    deltas = model.box_head(pyramid, boxes)[1]
    masks = model.mask_head.fill_slots(pyramid, boxes, torch.arange(3)[None], torch.tensor([3]))
    assert deltas.abs().min() > 0 and (deltas == deltas[:, :, :1]).all() and torch.allclose(masks, masks[:, :1])
    assert model(*batch.images, TestConfig(score_threshold=0.1)).instances.scores.any()
