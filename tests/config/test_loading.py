import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.weights.examples import categories
from tools.config_reference import PAGE, reference
from upsnet.config import Config, load_config, loading, override
from upsnet.config.loading import EXPERIMENTS, given_keys
from upsnet.config.root import fields, flatten
from upsnet.config.root import settings as settings_of
from upsnet.errors import InputError


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_experiments_load_by_name_and_survive_being_written(path, load):
    config = load_config(path.stem)
    assert config == load_config(path) == load(config.to_yaml())
    assert config.output == Path("runs") / path.stem


@pytest.mark.parametrize(
    ("name", "steps", "decays", "warmup", "layers", "context", "weights", "limit"),
    [
        ("r50_coco", 90_000, (60_000, 80_000), 1500, (256, 128, 128), True, (0.2, 0.1), 4096),
        ("r101_dcn_coco", 270_000, (210_000, 250_000), 1500, (256, 128, 128), True, (0.2, 0.1), 4096),
        ("r50_cityscapes", 12_000, (9000,), 1500, (128, 128), False, (1, 0.5), 2048),
        ("r101_cityscapes", 3000, (2000,), 0, (128, 128), False, (1, 0.5), 2048),
    ],
)
def test_the_papers_recipes(name, steps, decays, warmup, layers, context, weights, limit):
    config = load_config(name)
    train, semantic = config.train, config.model.semantic_head
    assert (train.batch_size, train.lr, train.momentum, train.weight_decay) == (16, 0.02, 0.9, 1e-4)
    assert (train.steps, train.decay_steps, train.warmup_steps) == (steps, decays, warmup)
    assert (semantic.channels, semantic.roi_loss, config.model.fpn.global_context) == (layers, context, context)
    assert (semantic.loss_weight, config.model.panoptic_head.loss_weight) == weights
    assert (config.test.stuff_area_limit, config.test.smooth_outlines) == (limit, False)


@pytest.mark.parametrize(
    "content",
    [
        "train:\n  lr: 1e-3\n",
        "\ufefftrain:\r\n  lr: 0.001\r\n",
        "train: {lr: '1e-3'}\nmodel:\n",
        "train.lr: .001",
        "train:\n\xa0\xa0lr:\xa00.001",
        "train:\n  lr: 1E-3\n".encode("utf-16"),
    ],
)
def test_yaml_as_people_save_it(content, load):
    assert load(content).train.lr == 0.001


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n  batchsize: 4", "unknown key `train.batchsize`. Did you mean `train.batch_size`"),
        ("lr: 0.1", "Did you mean `train.lr`"),
        ("train:\n  lr: 1\n  lr: 2", "line 3: cannot be read as YAML: the key `lr` is repeated"),
        ("train: {lr: 1}\ntrain.lr: 2", "`train.lr` is repeated"),
        ("train: 4", "`train` is a section"),
        ("train: {lr: -1}", "`train.lr` cannot be -1"),
        ("train: {lr: .nan}", "`train.lr` cannot be"),
        ("train: {steps: yes}", "`train.steps` cannot be True"),
        ("train: {steps: 1.5}", "`train.steps` cannot be 1.5"),
        ("train: {steps: auto}", "`train.steps` cannot be 'auto'"),
        ("data: {sizes: []}", "`data.sizes` cannot be []"),
        ("model: {backbone: {depth: 20}}", "18, 34, 50 or 101"),
        ("train:\n\tlr: 1", "Indent with spaces"),
        ("a: !!python/object/apply:os.getcwd []", "cannot be read as YAML"),
        ("a: !!int x", "cannot be read as YAML"),
        ("base: mine", "leads back to this file"),
        ("base: nothing", "`base`"),
        ("format_version: 99", "Upgrade"),
        ("", "holds no keys"),
        (b"data: {root: caf\xe9}", "Save it as UTF-8"),
        ("a: " + "[" * 5000, "past the limit"),
        ("a: &a [*a]", "past the limit"),
        ("k0: &k0 [1, 1]\n" + "".join(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]\n" for i in range(30)), "past the limit"),
        ("#" * 2**21, "over 1 MB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_refused_by_name(content, message, load):
    with pytest.raises(InputError, match=f"mine.yaml.*{re.escape(message)}"):
        load(content)


def test_overrides_keep_text_as_text():
    config = load_config("small_r18", ["output=1.10", "data.val_split=no", "data.stuff=[sky,7]", "data.sizes=010"])
    assert (config.output, config.data.val_split) == (Path("1.10"), "no")
    assert (config.data.stuff, config.data.sizes) == (("sky", "7"), (10,))


def test_a_value_replaces_auto_and_auto_a_value():
    assert "test.max_instances" in load_config("small_r18").auto
    assert "test.max_instances" not in load_config("small_r18", ["test.max_instances=7"]).auto
    assert load_config("r50_coco", ["test.max_instances=auto"]).auto == tuple(
        sorted([*load_config("r50_coco").auto, "test.max_instances"])
    )


@pytest.mark.parametrize(
    ("key", "value", "word"),
    [
        ("test.scale", 0.5, "test.size=512"),
        ("test.scale", "auto", "test.size=512"),
        ("test.class_thresholds", {"car": 0.2}, "test.score_threshold=0.6"),
        ("tune.score_threshold", True, "test.score_threshold=0.7"),
        ("tune.stuff_area_limit", True, "test.stuff_area_limit=9"),
    ],
)
def test_what_the_user_sets_is_not_hidden_by_another_key(key, value, word):
    stored = override(Config(), {key: value})
    assert override(stored, [word]) == override(Config(), [word])
    assert override(stored, [word, f"{key}={value}"]) != override(Config(), [word])
    assert override(stored, ["test.size=auto", "test.flip=true"]).test == stored.test.model_copy(update={"flip": True})


def test_the_trained_scale_is_used_or_asked_for():
    assert override(Config(), ["test.scale=trained", "test.trained_scale=0.75"]).test.resize_factor == 0.75
    with pytest.raises(InputError, match=r"`test\.scale=0\.8`"):
        _ = override(Config(), ["test.scale=trained"]).test.resize_factor


def test_thresholds_go_by_the_names_of_things():
    test = override(Config(), ["test.class_thresholds={car: 0.2, 7: 0.9}"]).test
    assert (test.thresholds(categories(["sky"], ["7", "bus", "car"])), test.lowest_threshold) == (
        [1, 0.9, 0.6, 0.2],
        0.2,
    )
    with pytest.raises(InputError, match=r"no thing class 'car'\. Did you mean 'cars'"):
        test.thresholds(categories(["car"], ["7", "cars"]))


def test_the_recipe_scales_with_its_batch_and_says_so(caplog):
    with caplog.at_level(logging.INFO):
        train = load_config("r50_coco", ["train.batch_size=4"]).train
    assert (train.lr, train.steps, train.decay_steps, train.warmup_steps) == (0.005, 360_000, (240_000, 320_000), 6000)
    assert "train.lr=0.005" in caplog.text
    small = load_config("small_r18").train
    assert load_config("small_r18", [f"train.batch_size={4 * small.batch_size}"]).train.lr == 2 * small.lr


def test_what_the_user_sets_is_not_scaled(load):
    train = load("base: r50_coco\ntrain: {batch_size: 4, lr: 0.03, steps: 900}").train
    assert (train.lr, train.steps, train.decay_steps) == (0.03, 900, (600, 800))


@pytest.mark.parametrize(
    "overrides", [[], ["train.batch_size=4"], ["train.steps=9"], ["test.size=400"], ["test.score_threshold=0.1"]]
)
def test_the_given_keys_cover_all_that_a_command_changes(overrides, tmp_path):
    (path := tmp_path / "mine.yaml").write_text("train: {batch_size: 8, steps: 50}\ntest: {size: 600}")
    keys, defaults = given_keys(path, overrides), settings_of(Config())
    assert {key for key, value in settings_of(load_config(path, overrides)).items() if value != defaults[key]} <= keys
    assert ("train.lr" in keys) == ("train.batch_size=4" in overrides)
    assert "test.smooth_outlines" not in keys


def test_the_cap_follows_the_test_size():
    assert override(load_config("r50_cityscapes"), ["test.size=512"]).test.max_size == 1024


VALUES = st.text("0123456789.-e[]{},: autonl&*!", max_size=8) | st.sampled_from(["null", "true", "1e999", "9" * 400])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(fields())), VALUES)
def test_any_override_gives_a_config_or_a_message(key, value):
    try:
        assert isinstance(override(Config(), [f"{key}={value}"]), Config)
    except InputError as error:
        assert key in str(error)


def test_the_reference_is_in_step_with_the_code():
    assert all(field.description for field in fields().values())
    assert PAGE.read_text() == reference(), "run `python tools/config_reference.py`"


def test_a_mistyped_key_is_refused_without_importing_torch():
    script = """
import sys
from upsnet.config import load_config
try:
    load_config("small_r18", {"train.stepz": 1})
except ValueError as error:
    print(error, {"torch", "numpy"} & sys.modules.keys())
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.endswith("Did you mean `train.steps`? set()\n")


def test_a_stored_config_outlives_any_of_its_keys(monkeypatch):
    stored = load_config("small_r18", ["train.lr=0.5", "data.crop=[9,9]"])
    tree, today = stored.model_dump(mode="json"), dict(fields())
    for dropped in ("train.lr", "data.crop", "model.rpn.train_proposals"):
        monkeypatch.setattr(loading, "fields", lambda dropped=dropped: {k: today[k] for k in today if k != dropped})
        read = dict(flatten(loading.config_from_tree(tree, "a file").model_dump()))
        assert {key for key, value in flatten(stored.model_dump()) if read[key] != value} <= {dropped}


def test_a_key_that_is_auto_does_not_follow_another():
    assert "test.max_size" in load_config("small", ["test.size=512"]).auto
    assert load_config("small_r18", ["test.size=400"]).test.max_size == 666


def test_bfloat16_is_the_default_only_for_the_recipe_whose_scores_are_known_to_hold():
    mixed = {path.stem for path in EXPERIMENTS.glob("*.yaml") if load_config(path).test.precision != "float32"}
    assert mixed == {"small", "fast"}  # which has no transformer for it to change
