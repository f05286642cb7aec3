import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import upsnet
from upsnet.errors import InputError


@pytest.fixture(scope="module")
def predictor(weights):
    return upsnet.load(str(weights), device="cpu")


def test_segments_describe_the_id_map(predictor, photo, categories):
    prediction = predictor(photo)
    assert prediction.ids.shape == photo.shape[:2]
    assert [segment.id for segment in prediction.segments] == sorted(set(np.unique(prediction.ids)) - {0})
    assert {segment.isthing for segment in prediction.segments} == {False, True}
    for segment in prediction.segments:
        rows, columns = np.nonzero(prediction.ids == segment.id)
        assert segment.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert segment.area == len(rows)
        assert 0 <= segment.score <= 1
        assert (segment.category_id, segment.name, segment.isthing) in [(c.id, c.name, c.isthing) for c in categories]
    assert (prediction.draw().shape, prediction.draw().dtype) == (photo.shape, np.uint8)


def test_every_form_of_an_image_gives_one_result(predictor, photo, tmp_path):
    Image.fromarray(photo).save(tmp_path / "a.png")
    bgr, rgba = photo[..., ::-1].copy(), np.dstack([photo, np.full_like(photo[..., 0], 255)])
    expected = predictor(photo).ids
    for form in (tmp_path / "a.png", str(tmp_path / "a.png"), bgr[..., ::-1], rgba, Image.fromarray(photo)):
        assert np.array_equal(predictor(form).ids, expected)
    assert np.array_equal(predictor(photo[..., 0]).ids, predictor(photo[..., [0, 0, 0]]).ids)


def test_a_prediction_outlives_a_reused_buffer(predictor, photo):
    prediction = predictor(photo)
    expected = prediction.draw()
    photo[:] = 0
    assert np.array_equal(prediction.draw(), expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2)])
def test_extreme_shapes_work(predictor, shape):
    assert predictor(np.zeros((*shape, 3), np.uint8)).draw().shape == (*shape, 3)


@pytest.mark.parametrize(
    "image",
    [np.zeros((8, 8, 3), bool), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), None, "nowhere.jpg"],
)
def test_what_is_no_image_is_refused(predictor, image):
    with pytest.raises(InputError, match=r"uint8 array|channels last|nowhere\.jpg"):
        predictor(image)


def test_augmentation_covers_each_size_and_flip_once(weights, photo):
    predictor = upsnet.load(weights, "cpu", ["test.extra_sizes=[30, 64, 150]", "test.flip=true"])
    seen = []
    predictor.backend.model.normalise.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    predictor.segment(photo)
    views = [pixels[0, :height, :width] for pixels, ((height, width),) in seen]
    assert [tuple(view.shape[:2]) for view in views] == [(64, 90), (30, 42), (150, 210)] * 2
    assert all(torch.equal(plain.flip(1), mirrored) for plain, mirrored in zip(views[:3], views[3:], strict=True))


def test_averaging_over_flips_makes_the_semantic_map_symmetric(weights, predictor):
    photo = np.kron(np.random.default_rng(0).integers(0, 256, (4, 6, 3)), np.ones((16, 16, 1))).astype(np.uint8)

    def symmetry(predictor):
        semantic, mirrored = (predictor.segment(image).semantic for image in (photo, photo[:, ::-1].copy()))
        return (semantic == mirrored[:, ::-1]).mean()

    assert symmetry(predictor) < 0.95
    assert symmetry(upsnet.load(weights, "cpu", ["test.flip=true", "test.extra_sizes=128"])) > 0.995


@pytest.mark.parametrize("overrides", [{}, {"test.flip": True, "test.extra_sizes": [40]}])
def test_a_list_runs_in_batches_and_gives_the_single_results(weights, photo, overrides):
    predictor, batches = upsnet.load(weights, "cpu", overrides), []
    images = [photo, photo[:40, :40], photo[::-1, :100], photo.transpose(1, 0, 2), 255 - photo]
    singles = [predictor(image) for image in images]
    predictor.backend.model.box_head.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[1])))
    together = predictor(images)
    assert sorted(batches) == [1, 1, 3]
    for prediction, single in zip(together, singles, strict=True):
        assert (prediction.ids == single.ids).mean() > 0.999  # a batch may round differently
        np.testing.assert_allclose(prediction.scores, single.scores, atol=1e-4)
    assert predictor([]) == []


def test_loading_and_predicting_leave_the_random_state(weights, photo):
    before = torch.get_rng_state()
    upsnet.load(weights, "cpu")(photo)
    assert torch.equal(torch.get_rng_state(), before)


def test_only_adjustable_keys_may_change(weights):
    assert upsnet.load(weights, "cpu", {"model.rpn.test_proposals": 5}).backend.model.config.rpn.test_proposals == 5
    for key, value in {"pixel_format": "caffe", "pixel_ranges": [[0, 9]] * 3, "learn_unlabelled": True}.items():
        with pytest.raises(InputError, match=f"`model.{key}` is .* in the weights, and cannot change"):
            upsnet.load(weights, "cpu", {f"model.{key}": value})


def test_boxes_are_classified_in_the_original_pixels(predictor, photo, categories):
    doubled, boxes = photo.repeat(2, 0).repeat(2, 1), np.array([[5.0, 5, 40, 50], [50, 10, 100, 70]])
    probabilities, logits = predictor.classify(photo, boxes)
    assert (probabilities.shape, logits.shape) == ((2, 1 + categories.num_things), (len(categories), 16, 23))
    right, wrong = (np.abs(predictor.classify(doubled, factor * boxes)[0] - probabilities).max() for factor in (2, 1))
    assert right < wrong / 3
    assert predictor.classify(photo, boxes[:0])[0].shape == (0, 3)


@pytest.mark.parametrize("dtype", [int, np.int8, np.int16, np.int32, np.uint32])
def test_whole_numbers_of_8_bits_are_not_stretched(predictor, photo, dtype):
    dull = 60 + photo // 5
    for pixels in (dull, dull[..., 0]):
        assert np.array_equal(predictor(pixels.astype(dtype)).image, predictor(pixels).image)


def test_an_8_bit_model_refuses_float_arrays_but_stretches_float_files(predictor, photo, tmp_path):
    dull = 60 + photo[..., 0] // 5
    for array in (dull.astype(np.float32), dull / 255, [photo, photo / 255]):
        with pytest.raises(InputError, match=r"float\d+ of shape.*uint8 array"):
            predictor(array)
    Image.fromarray(dull.astype(np.float32)).save(tmp_path / "a.tif")
    for deep in (tmp_path / "a.tif", dull.astype(np.uint16)):
        assert np.ptp(predictor(deep).image) == 255


FORKED = """
import multiprocessing, sys, numpy, torch, upsnet
torch.set_num_threads(2)
segment, image = upsnet.load(sys.argv[1], "cpu"), numpy.zeros((300, 300, 3), numpy.uint8)
def count(_):
    return len(segment(image).segments)
wanted = count(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(count, [0]).get(120) == [wanted]
"""


@pytest.mark.parametrize("file", ["finished/model.safetensors", "model.onnx"])
def test_a_process_that_has_predicted_may_fork(file):
    if file.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    command = [sys.executable, "-c", FORKED, Path(__file__).parents[1] / "release/0.2.0" / file]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
