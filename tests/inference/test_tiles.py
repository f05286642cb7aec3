"""Stitching, with a perfect network in place of the real one: it reports just what each tile shows of a scene."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.operators.test_fusion import as_tensors
from upsnet.config import TestConfig
from upsnet.inference.tiling import blending, stitch
from upsnet.inference.tiling.blending import Blend
from upsnet.inference.tiling.grid import Tiling
from upsnet.inference.tiling.joining import join
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.structures.arrays import to_numpy
from upsnet.structures.outputs import Detections, ModelOutput, TopLogits, semantic_grid
from upsnet.weights.convert.classes import numbered

tilings = st.builds(
    Tiling.over, st.tuples(st.integers(1, 150), st.integers(1, 150)), st.integers(32, 70), st.floats(0.05, 0.5)
)


def cells(window):
    return tuple(slice(span.start // 4, -(-span.stop // 4)) for span in window)


def seen_in(ids, thing=1, score=0.9):
    """The detections of the objects in an id map."""
    boxes, masks = [torch.zeros(0, 4)], [torch.zeros(0, 28, 28)]
    for id_ in ids[ids > 0].unique():
        rows, columns = (ids == id_).nonzero().T
        boxes.append(torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1.0]]))
        crop = (ids == id_)[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        masks.append(F.interpolate(crop[None, None] * 10.0 - 5, (28, 28), mode="bilinear", antialias=True)[0])
    count = len(boxes) - 1
    return Detections(torch.cat(boxes), torch.full((count,), score), torch.full((count,), thing), torch.cat(masks))


def joined(by_tile, tiling, per_class):
    """`by_tile` has a list of detections for each tile."""
    columns = zip(*(found.columns for tile in by_tile for found in tile), strict=True)
    counts = [sum(map(len, tile)) for tile in by_tile]
    return join(Detections(*map(torch.cat, columns)).map(to_numpy), counts, tiling, per_class)


def segmented(raw, size, num_stuff=1, num_things=1, limit=0):
    head = PanopticHead(numbered(num_stuff, num_things), inclusive_boxes=False)
    return as_tensors(head(raw, TestConfig(stuff_area_limit=limit), [size])[0])


def stitched(tiling, logits, ids=None):
    ids = torch.zeros(tiling.size) if ids is None else ids
    sizes = torch.tensor([[tiling.side] * 2])
    return stitch(
        (ModelOutput(logits[None, :, *cells(w)], sizes, seen_in(ids[w])[None]) for w in tiling.windows), tiling
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 5000), st.integers(32, 600), st.floats(0.05, 0.5))
def test_tiles_cover_the_input_and_overlap_enough(length, side, overlap):
    tiling = Tiling.over((length, 1), side, overlap)
    assert (tiling.rows[0].start, tiling.size) == (0, (length, 1))
    for own, following in zip(tiling.rows, tiling.rows[1:], strict=False):
        assert own.stop - following.start >= overlap * side
        assert following.start % 4 == 0 and tiling.side - 4 < following.stop - following.start <= tiling.side
    assert len(tiling.rows) <= 1 + length / (side * (1 - overlap) - 4)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(tilings)
def test_blending_gives_back_what_all_tiles_agree_on(tiling):
    logits = torch.randn(3, *semantic_grid(tiling.size), generator=torch.Generator().manual_seed(0))
    blend = Blend(tiling, 3, may_thin=True)
    for window in tiling.windows:
        blend.add(F.pad(logits[:, *cells(window)], (0, 2, 0, 3), value=99).numpy())
    torch.testing.assert_close(blend.logits, logits.numpy())


def test_blending_leaves_no_seam_where_tiles_disagree():
    blend = Blend(Tiling.over((8, 224), 128, 0.25), 1, may_thin=True)
    for value in (0.0, 1.0):
        blend.add(np.full((1, 2, 32), value, np.float32))
    row = blend.logits[0, 0]
    assert (row[0], row[-1]) == (0, 1)
    assert 0 <= np.diff(row).min() <= np.diff(row).max() < 0.25


@pytest.mark.parametrize("shift", [0, 11, 23])
def test_each_object_is_found_once_and_whole(shift):
    y, x = torch.meshgrid(torch.arange(200) - shift, torch.arange(260) - shift, indexing="ij")
    ids = torch.zeros(200, 260, dtype=torch.long)
    ids[(y >= 2) & (y < 38) & (x >= 0)] = (
        100 + (x // 12 + 50 * ((y - 2) // 12))[(y >= 2) & (y < 38) & (x >= 0)]
    )  # touching
    ids[(y - 110) ** 2 + (x - 70) ** 2 < 62**2] = 1  # twice as wide as a tile
    ids[((y - 110 - (x - 190)).abs() < 12) & ((x - 190).abs() < 42)] = 2  # slanted
    ids[(y - 70) ** 2 + (x - 210) ** 2 < 13**2] = 3  # wider than the overlap
    logits = torch.stack([torch.zeros(50, 65), F.avg_pool2d((ids > 0).float()[None], 4)[0] * 4 - 1])
    result = segmented(stitched(Tiling.over((200, 260), 64, 0.25), logits, ids), (200, 260))
    assert (result.classes == 1).sum() == len(ids.unique()) - 1
    for id_ in ids.unique()[1:]:
        mask = result.ids == result.ids[ids == id_].mode().values
        assert (mask & (ids == id_)).sum() / (mask | (ids == id_)).sum() > 0.85, id_


def test_what_one_tile_sees_counts_only_on_its_own_side():
    tiling, ids = Tiling.over((64, 96), 64, 0.5), torch.zeros(64, 64)
    ids[10:20, 40:46], ids[30:40, 50:56] = 1, 2
    assert joined([[seen_in(ids)], [seen_in(0 * ids)]], tiling, per_class=False).boxes.tolist() == [[40, 10, 46, 20]]


@pytest.mark.parametrize(("per_class", "classes"), [(False, [1]), (True, [1, 2, 3])])
def test_tiles_may_disagree_on_the_class(per_class, classes):
    tiling, ids = Tiling.over((64, 96), 64, 0.5), torch.zeros(64, 96)
    ids[10:20, 43:52] = 1
    first = [seen_in(ids[:, :64], 1), seen_in(ids[:, :64], 3, 0.5)][: 1 + per_class]
    second = [seen_in(ids[:, 32:].roll(1, 1), 2, 0.8), seen_in(ids[:, 32:], 1, 0.7)][: 1 + per_class]
    assert joined([first, second], tiling, per_class).classes.tolist() == classes


def test_no_instance_wins_pixels_far_from_its_box():
    ids = torch.zeros(64, 200)
    ids[8:24, 8:24] = 1
    logits = torch.tensor([-3.0, -5])[:, None, None].repeat(1, 16, 50)
    logits[1, 2:6, 2:6] = 5
    assert torch.equal(segmented(stitched(Tiling.over((64, 200), 64, 0.25), logits, ids), (64, 200)).ids == 2, ids == 1)


def test_a_model_without_stuff_works_in_tiles():
    ids = torch.zeros(64, 100)
    ids[8:24, 40:60] = 1
    raw = stitched(Tiling.over((64, 100), 64, 0.25), torch.ones(2, 16, 25), ids)
    assert torch.equal(segmented(raw, (64, 100), num_stuff=0, num_things=2).ids, ids.int())


def test_specks_of_stuff_do_not_add_up_and_a_patch_stays():
    logits = torch.tensor([1.0, 0, 0])[:, None, None].repeat(1, 96, 96)
    logits[1, ::16, ::16] = logits[2, 20:28, 44:52] = 2
    raw = stitched(Tiling.over((384, 384), 64, 0.25), logits)
    areas = segmented(raw, (384, 384), 3, 0).ids.flatten().bincount()[1:]
    assert areas.min() > 200
    assert segmented(raw, (384, 384), 3, 0, limit=200).classes.tolist() == [0, 2]


@pytest.mark.parametrize(("classes", "cell_bytes"), [(40, 24), (11, 22)])
def test_a_huge_map_is_kept_in_little_memory(monkeypatch, classes, cell_bytes):
    torch.manual_seed(0)
    tiling, logits = (
        Tiling.over((150, 170), 64, 0.25),
        F.interpolate(4 * torch.randn(1, classes, 4, 4), (38, 43), mode="bicubic")[0],
    )
    dense = stitched(tiling, logits)
    monkeypatch.setattr(blending, "_HUGE_VALUES", 1000)
    thin = stitched(tiling, logits)
    arrays = thin.semantic[0][:2] if isinstance(thin.semantic[0], TopLogits) else thin.semantic
    assert sum(part.nbytes for part in arrays) == cell_bytes * 38 * 43
    ours, wanted = (segmented(raw, tiling.size, classes - 3, 3) for raw in (thin, dense))
    assert np.mean((ours.semantic == wanted.semantic).numpy()) > 0.999
    assert np.mean((ours.ids == wanted.ids).numpy()) > 0.999
