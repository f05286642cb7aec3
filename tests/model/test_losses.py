"""Each loss, its gradient and the rules of sampling, against the slow reference."""

from dataclasses import replace

import pytest
import torch
from torchvision.ops import box_area, box_iou

from tests.model import reference
from tests.model.examples import PUBLISHED, lively_model, noise, scene
from upsnet.model.upsnet.panoptic_loss import kept_count, shuffled_objects
from upsnet.model.upsnet.sampling import Picks
from upsnet.model.upsnet.targets import Targets
from upsnet.operators import Proposals
from upsnet.operators.boxes import grid_anchors
from upsnet.structures.batch import Batch, Images

# Classes 0 and 1 are stuff. No side of an object is a multiple of 8, which would put label samples on pixel borders.
STREET = scene(
    61,
    90,
    objects=[(2, 5, 6, 30, 35), (2, 20, 15, 47, 50), (4, 44, 40, 71, 61), (3, 63, 5, 64, 6), (3, 70, 2, 90, 13)],
    crowds=[(3, 50, 12, 88, 45)],
    stuff=[(0, 0, 0, 80, 25), (1, 0, 31, 90, 61)],
    seed=1,
)
PORTRAIT = scene(94, 51, objects=[(4, 7, 11, 44, 80), (3, 1, 70, 12, 93)], stuff=[(1, 0, 0, 51, 60)], seed=2)
NO_THINGS = scene(40, 70, stuff=[(0, 0, 0, 70, 22), (1, 9, 22, 70, 40)], seed=3)
ONLY_CROWDS = scene(64, 64, crowds=[(2, 3, 3, 60, 50)], seed=4)
ALL_VOID = scene(33, 47, seed=5)
ONLY_THINGS = scene(50, 60, objects=[(0, 3, 3, 30, 40), (1, 20, 9, 55, 30), (0, 33, 28, 52, 49)], seed=6)
EVERY_LEVEL = scene(
    460, 470, objects=[(2, 9, 9, 60, 70), (3, 99, 30, 240, 165), (4, 150, 160, 420, 430), (2, 0, 0, 470, 460)], seed=7
)
CASES = {
    "one image": ([STREET], {}),
    "padded images": ([STREET, NO_THINGS, PORTRAIT, ALL_VOID], {}),
    "no things": ([NO_THINGS], {}),
    "only crowds": ([ONLY_CROWDS], {}),
    "all void": ([ALL_VOID], {}),
    "no thing classes": ([NO_THINGS], {"things": 0}),
    "no stuff classes": ([ONLY_THINGS], {"stuff": 0}),
}
SETTINGS = ["model.semantic_head.channels=[8,8]", "model.semantic_head.loss_weight=0.3"]
LOSSES = "rpn_cls_loss rpn_bbox_loss cls_loss bbox_loss mask_loss fcn_loss fcn_roi_loss panoptic_loss".split()  # noqa: SIM905


def chosen_objects(target):
    return torch.from_numpy(shuffled_objects(Targets([target])))[0, : len(target.boxes)][
        : kept_count(len(target.boxes), 0.7)
    ]


def sampled_anchors(model, pyramid, target):
    grids = [level.shape[2:] for level in pyramid.with_p6()]
    picks, _ = model.rpn.sample(grid_anchors(model.rpn.shapes, grids, reference.STRIDES), Targets([target]))
    return Picks(*(column[0] for column in picks))


def reference_losses(model, batch):
    pyramid = model.features(*batch.images)
    proposals = model.rpn.propose(pyramid, batch.images.sizes, model.config.rpn.train_proposals)
    rois = model.box_head.sample(proposals, Targets(batch.targets), model.categories.num_stuff)
    images = []
    for i, target in enumerate(batch.targets):
        anchors = sampled_anchors(model, pyramid, target)
        instances = chosen_objects(target)
        own = [level[i : i + 1].contiguous() for level in pyramid.levels]
        drawn = anchors.chosen[anchors.used], rois.boxes[i][rois.used[i]], instances
        images.append(reference.losses(model, own, target, *drawn))
    return {name: sum(losses[name] for losses in images) for name in LOSSES}


def gradients(loss, model):
    # The pyramid's last layers stand for all below them: what reaches those passes through the same code.
    names = [name for name, _ in model.named_parameters() if not name.startswith(("backbone.", "fpn.lat", "fpn.con"))]
    parameters = [model.get_parameter(name) for name in names]
    if not loss.requires_grad:
        return dict(zip(names, map(torch.zeros_like, parameters), strict=True))
    return dict(
        zip(names, torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True), strict=True)
    )


def compare(model, samples):
    batch = Batch.collate(samples)
    ours, wanted = model.losses(batch).terms, reference_losses(model, batch)
    assert sorted(ours) == sorted(LOSSES)
    for name in LOSSES:
        assert ours[name].item() == pytest.approx(wanted[name].item(), rel=2e-5, abs=1e-7), name
        found = gradients(ours[name], model)
        for parameter, gradient in gradients(wanted[name], model).items():
            assert (found[parameter] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-7, f"{name} by {parameter}"
    return wanted


@pytest.mark.parametrize("conventions", [[], PUBLISHED], ids=["continuous", "published"])
@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients(case, conventions):
    samples, classes = CASES[case]
    wanted = compare(lively_model(*SETTINGS, *conventions, **classes), samples)
    if any(len(sample.target.boxes) for sample in samples):
        assert all(loss > 0 for loss in wanted.values())


def test_losses_and_gradients_with_rois_on_every_level():
    assert [reference.roi_level(box) for box in EVERY_LEVEL.target.boxes] == [2, 3, 4, 5]
    model = lively_model("model.rpn.anchor_sizes=[32,64,128,256,400]", "model.box_head.sampled_rois=40")
    compare(model, [EVERY_LEVEL])


@pytest.mark.parametrize(
    "option", ["model.head_norm=group", "model.rpn.ignore_border_anchors=false", "model.mask_head.max_rois=2"]
)
def test_losses_and_gradients_under_the_options_of_small_r18(option):
    wanted = compare(lively_model(*SETTINGS, option), [STREET, PORTRAIT])
    without = lively_model(*SETTINGS).losses(Batch.collate([STREET, PORTRAIT])).terms
    assert any(abs(wanted[name] - without[name]) > 1e-3 for name in LOSSES)


@pytest.mark.parametrize("norm", ["none", "group"])
def test_the_pyramid(norm):
    model, images = lively_model(f"model.head_norm={norm}"), Images.stack([noise(64, 96)])
    wanted = reference.fpn(model, model.backbone(model.normalise(*images)))
    torch.testing.assert_close(model.features(*images).levels, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("sample", "classes"), [(STREET, {}), (ONLY_THINGS, {"stuff": 0}), (NO_THINGS, {"things": 0})])
def test_losses_and_gradients_with_unlabelled_pixels(sample, classes):
    model, target = lively_model(*SETTINGS, "model.learn_unlabelled=true", **classes), sample.target
    ids = target.ids.clone()
    ids[:, 4:][ids[:, 4:] == 0] = len(target.classes)  # the first columns stay ignored
    assert (ids != target.ids).any()
    target = replace(target, ids=ids, classes=torch.cat([target.classes, torch.tensor([len(model.categories)])]))
    compare(model, [replace(sample, target=target)])


def test_an_ignored_object_is_neither_foreground_nor_background():
    model = lively_model("model.rpn.sampled_anchors=4096", "model.box_head.sampled_rois=1024")
    ignored = STREET.target.boxes[2:3]
    pyramid, (_, proposals) = model.features(*Images.stack([STREET.image])), jittered_proposals(STREET.target)
    anchors = torch.cat(reference.all_anchors(model.config.rpn, pyramid.levels)).float()
    unaware = replace(STREET.target, boxes=STREET.target.boxes[:2])
    for target, is_drawn in [(unaware, True), (replace(unaware, ignored_boxes=ignored), False)]:
        picks, rois = sampled_anchors(model, pyramid, target), model.box_head.sample(proposals, Targets([target]), 2)
        assert (box_iou(ignored, anchors[picks.chosen[picks.used]]).max() > 0.3) == is_drawn
        assert (box_iou(ignored, rois.boxes[rois.used]).max() > 0.5) == is_drawn


def test_padding_is_zero_after_normalisation():
    model, seen = lively_model(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.features(*Images.stack([STREET.image, PORTRAIT.image]))
    wanted = torch.zeros(2, 96, 96, 3)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    wanted[0, :61, :90], wanted[1, :94, :51] = ((s.image / 255 - mean) / std for s in (STREET, PORTRAIT))
    torch.testing.assert_close(seen[0].permute(0, 2, 3, 1), wanted)


@pytest.mark.parametrize("slots", [8, 256, 4096])
@pytest.mark.parametrize("sample", [STREET, PORTRAIT, ALL_VOID], ids=["street", "portrait", "void"])
@pytest.mark.parametrize("ignore_border", [True, False])
def test_anchors_are_sampled_by_the_rules(sample, slots, ignore_border):
    model = lively_model(f"model.rpn.sampled_anchors={slots}", f"model.rpn.ignore_border_anchors={ignore_border}")
    pyramid = model.features(*Images.stack([sample.image]))
    anchors = torch.cat(reference.all_anchors(model.config.rpn, pyramid.levels))
    labels, _ = reference.anchor_labels(anchors, sample.target, ignore_border)
    picks = sampled_anchors(model, pyramid, sample.target)
    index, positives = picks.chosen[picks.used], min(int((labels == 1).sum()), slots // 2)
    assert len(index.unique()) == len(index) == min(slots, positives + int((labels == 0).sum()))
    assert picks.positive.sum() == positives
    assert torch.equal(labels[index], picks.positive[picks.used].long())


def jittered_proposals(target, padding=20):
    """Boxes around the objects and the crowds, followed by the operator's padding."""
    around = torch.cat([target.boxes, target.crowd_boxes]).repeat(30, 1)
    shifts = torch.rand(len(around), 4, generator=torch.Generator().manual_seed(0)) * 0.8 - 0.4
    boxes = around + shifts * (around[:, 2:] - around[:, :2]).repeat(1, 2)
    padded, none = torch.cat([boxes, torch.zeros(padding, 4)])[None], torch.zeros(1, dtype=torch.long)
    return boxes, Proposals(padded, torch.zeros(padded.shape[:2]), none + len(boxes), none, none)


@pytest.mark.parametrize("slots", [16, 128, 1024])
def test_rois_are_sampled_by_the_rules(slots):
    target = STREET.target
    boxes, proposals = jittered_proposals(target)
    (crowd,) = target.crowd_boxes
    in_crowd = box_area(boxes.clamp(crowd[:2].repeat(2), crowd[2:].repeat(2))) > 0.7 * box_area(boxes)
    allowed = torch.cat([target.boxes, boxes[~in_crowd]])
    positive = box_iou(target.boxes, allowed).amax(0) >= 0.5
    assert in_crowd.any()

    rois = lively_model(f"model.box_head.sampled_rois={slots}").box_head.sample(proposals, Targets([target]), 2)
    drawn, index = (rois.boxes[rois.used][:, None] == allowed).all(2).nonzero(as_tuple=True)
    foreground = min(int(positive.sum()), slots // 4)
    assert len(drawn) == len(index.unique()) == rois.used.sum() == min(slots, foreground + int((~positive).sum()))
    assert rois.foreground.sum() == foreground
    assert torch.equal(positive[index], rois.foreground[rois.used])


@pytest.mark.parametrize(("objects", "kept"), [(0, 0), (1, 1), (2, 1), (3, 2), (10, 7), (90, 63)])
def test_seven_tenths_of_the_instances_get_a_channel(objects, kept):
    target = scene(4, 200, objects=[(2, 2 * i, 0, 2 * i + 2, 4) for i in range(objects)]).target
    chosen = chosen_objects(target)
    assert len(chosen) == len(chosen.unique()) == kept


def test_every_instance_is_chosen_equally_often():
    chosen = [chosen_objects(replace(STREET.target, seed=seed)) for seed in range(500)]
    fractions = torch.cat(chosen).bincount() / 500
    torch.testing.assert_close(fractions, torch.full((5,), 3 / 5), atol=0.08, rtol=0)
