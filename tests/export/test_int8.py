"""`upsnet export --int8`."""

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from onnx import numpy_helper

import upsnet
from tests.export.examples import BACKBONES, FEW_NODES, save_lively_model
from tests.export.test_models import assert_portable
from upsnet.cli import main
from upsnet.errors import InputError
from upsnet.export import exporter, int8
from upsnet.export.check import CheckFailedError, agreeing_pixels, check_int8_file, trial_images
from upsnet.export.graph import FLOAT, OPSET
from upsnet.io.images import read_pixels
from upsnet.weights.model_file import read_model
from upsnet.weights.onnx_file import Session, file_content, read_exported


@pytest.fixture(scope="module")
def quantised(tmp_path_factory, photos):
    """A model with both a transformer and convolutions, and its int8 file."""
    file = tmp_path_factory.mktemp("int8") / "model.onnx"
    settings = [*BACKBONES["hybrid"], FEW_NODES, "model.backbone.width=16"]
    weights = save_lively_model(file.with_suffix(".safetensors"), *settings, stuff=3, things=0)
    assert main(["export", "--int8", "--weights", str(weights), "--output", str(file), *map(str, photos)]) == 0
    return file


def test_the_file_is_ours_and_portable_and_its_sums_cannot_saturate(quantised):
    assert not read_exported(quantised).is_changed
    assert_portable(model := onnx.load(quantised))
    weights = [numpy_helper.to_array(each) for each in model.graph.initializer if len(each.dims) > 1]
    integers = [each.astype(int) for each in weights if each.dtype == np.int8]
    assert sorted(each.ndim for each in integers) == [2] * 8 + [4] * 9  # two blocks; res2 and res3
    assert all(2**14 < 2 * 255 * np.abs(each).max() < 2**15 for each in integers)
    assert not [each for each in model.graph.initializer if ".stages." in each.name and len(each.dims) > 1]


@pytest.fixture(scope="module")
def stored(quantised):
    return read_model(quantised.with_suffix(".safetensors"))


@pytest.fixture(scope="module")
def exact(stored):
    return exporter.assemble(stored.build(), stored.config.test)


def backbone_maps(model, pixels):
    names = [node.input[0] for node in model.graph.node if "/laterals" in node.name and node.op_type == "Conv"]
    probe = onnx.ModelProto(graph={"output": list(map(onnx.helper.make_empty_tensor_value_info, names))})
    return Session(model.SerializeToString() + probe.SerializeToString())(image=pixels)[-len(names) :]


def test_the_backbones_maps_are_near_the_models_on_an_image_that_did_not_calibrate_it(quantised, exact, photos):
    found, wanted = (backbone_maps(model, read_pixels(photos[1])) for model in (onnx.load(quantised), exact))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)]
    assert len(errors) == 4 and min(errors) > 0 and max(errors) < 0.05


def test_it_runs_in_tiles(quantised, photos):
    files, settings = (quantised, quantised.with_suffix(".safetensors")), ["test.scale=1", "test.tile=48"]
    found, wanted = (upsnet.load(file, "cpu", settings)(photos[1]) for file in files)
    assert len(wanted.segments) > 1 and agreeing_pixels(wanted, found) > 0.9 * found.ids.size


def test_a_file_that_was_calibrated_on_a_blank_image_fails_the_check(stored, exact, photos, tmp_path):
    images = trial_images(stored, photos, tmp_path / "m.onnx")[:2]
    graph = int8.quantised(exact, [images[0].pixels * 0 + 115])
    (file := tmp_path / "m.onnx").write_bytes(file_content(graph, stored.config, stored.categories, {}))
    with pytest.raises(CheckFailedError, match="against the model's"):
        check_int8_file(file, stored, images)


def test_each_filter_keeps_its_sum_so_that_a_smooth_image_sees_little_of_the_rounding():
    weight = np.random.default_rng(0).normal(size=(8, 16, 3, 3)).astype(np.float32)
    integers, steps = int8._integers(weight)
    errors = integers - weight / steps[:, None, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum((2, 3))).max() < 0.501


@pytest.mark.parametrize(("ending", "lowest"), [("Relu", -2), ("Neg", -100)])
def test_no_range_is_spent_on_what_the_relu_after_a_sum_erases(ending, lowest):
    make, pixels = onnx.helper.make_node, np.float32([0, 2]).repeat(16).reshape(2, 16, 1, 1)
    weights = [numpy_helper.from_array(-50 * np.eye(16, dtype=np.float32)[..., None, None], "weight")]
    nodes = [make("Conv", ["image", "weight"], ["branch"]), make("Add", ["branch", "image"], ["sum"])]
    nodes.append(make(ending, ["sum"], ["output"]))
    image, output = (onnx.helper.make_tensor_value_info(name, FLOAT, pixels.shape) for name in ("image", "output"))
    graph = onnx.helper.make_graph(nodes, "block", [image], [output], weights)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=9)
    _, rounded, partners = int8._convolutions(nodes, {"weight": weights[0]})
    step, zero = int8._calibrated(model, rounded, partners, [pixels])["branch"]
    assert -step * zero == pytest.approx(lowest, rel=1e-3)


def test_a_dead_filter_keeps_its_bias():
    graph, weight = int8.Graph(), np.full((2, 16, 1, 1), [[[[0]]], [[[1e-20]]]], np.float32)
    node = onnx.helper.make_node("Conv", ["input", "weight", "bias"], ["output"])
    int8._add_convolution(graph, node, np.float32(0.01), weight, np.float32([3, -2]))
    _, _, _, bias, step, _ = map(numpy_helper.to_array, graph.weights)
    np.testing.assert_allclose(bias * step, [3, -2], rtol=1e-5)


def test_it_needs_real_images_and_something_to_quantise(stub, tmp_path):
    weights = save_lively_model(tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="Name a folder"):
        exporter.export_model(weights, tmp_path / "m.onnx", int8=True)
    with pytest.raises(InputError, match="no layer that gains"):
        int8.quantised(onnx.load(stub), [])
    assert list(tmp_path.iterdir()) == [weights]
