"""From random weights, a narrow model learns a few tiny objects in large images, and finds them in a far larger one."""

import numpy as np
import pytest

import upsnet
from tests.data.exports import open_train
from upsnet.data.scenes.aerial import write_aerial_scenes

EXPERIMENT = """
base: demo
data: {scale: auto, sizes: auto, object_size: 12, crop: auto, max_crop: 128, object_crops: auto, crops_per_image: auto,
  min_visible: 0.25, cache_megabytes: 256, vertical_flip: true, quarter_turns: true, rotation: 45,
  rename: {car: vehicle, truck: vehicle, bus: vehicle}}
model:
  detection_losses: balanced
  rpn: {sampled_anchors: 64, train_proposals: 50, test_proposals: 50}
  box_head: {sampled_rois: 24}
  mask_head: {channels: 16, max_rois: 4}
  semantic_head: {channels: [16]}
train: {minutes: null, steps: 400, batch_size: 4, images_per_pass: 4, validate_every: null, final_eval: false}
test: {size: auto, scale: auto, tile: auto, tile_overlap: 0.2}
"""


@pytest.mark.slow
def test_vehicles_are_learnt_at_512_pixels_and_found_at_4000(tmp_path):
    # Bushes and rocks outnumber the vehicles 27 to 1. Telling sheds from them too takes far longer to learn.
    write_aerial_scenes(tmp_path / "data", 32, 0, 512, sheds=0)
    write_aerial_scenes(tmp_path / "large", 1, 0, 4000, seed=1, vehicles=90, sheds=0)
    (tmp_path / "sparse.yaml").write_text(EXPERIMENT)
    result = upsnet.train(tmp_path / "sparse.yaml", [f"data.root={tmp_path / 'data'}", f"output={tmp_path / 'run'}"])

    split = open_train(tmp_path / "large")
    truth = split.read(0)
    found = upsnet.load(result.weights)(truth.image)

    true_ids = np.where(np.append(False, truth.classes >= split.categories.num_stuff)[truth.ids], truth.ids, 0)
    found_ids = np.where(np.append(False, found.classes >= found.categories.num_stuff)[found.ids], found.ids, 0)
    both = (true_ids > 0) & (found_ids > 0)
    (trues, founds), shared = np.unique([true_ids[both], found_ids[both]], axis=1, return_counts=True)
    true_areas, found_areas = (np.bincount(ids[ids > 0]) for ids in (true_ids, found_ids))
    hits = np.sum(shared / (true_areas[trues] + found_areas[founds] - shared) > 0.5)
    recall, precision = hits / np.count_nonzero(true_areas), hits / np.count_nonzero(found_areas)
    assert recall > 0.3 and precision > 0.2  # taking every bush and rock for a vehicle would give under 0.04
