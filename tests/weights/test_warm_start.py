import logging
import re

import pytest
import torch

from tests.model.examples import BALANCED, PUBLISHED, TINY
from tests.weights.examples import categories, vary
from upsnet.config import load_config
from upsnet.errors import InputError
from upsnet.model.upsnet.network import UPSNet
from upsnet.weights.initial import adopt_conventions, initialise
from upsnet.weights.model_file import save_model

OLD = categories(["sky", "road", "tree"], ["cat", "dog", "bus"])
NEW = categories(["road", "bus", "sea"], ["Dog", "tree", "fox", "cat"])


@pytest.fixture
def start(tmp_path, caplog):
    """Start one tiny model from another. Returns the source's state, and the new model's before and after."""
    caplog.set_level(logging.INFO, "upsnet")

    def start(source=(), target=(), old=OLD, new=NEW, adopt=adopt_conventions):
        config = load_config(TINY, source)
        trained = vary(UPSNet(config.model, old)).state_dict()
        save_model(tmp_path / "old.safetensors", trained, config, old)
        config = adopt(load_config(TINY, [*target, f"train.init_from={tmp_path / 'old.safetensors'}"]))
        model = UPSNet(config.model, new)
        fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        initialise(model, config)
        return trained, fresh, model.state_dict()

    return start


def test_rows_of_classes_with_the_same_name_carry_over(start, caplog):
    trained, wanted, state = start()
    rows = {  # new row: old row. A class that turns from thing to stuff, or back, keeps only its semantic row.
        "semantic_head.logits": {0: 1, 1: 5, 3: 4, 4: 2, 6: 3},
        "box_head.scores": {0: 0, 1: 2, 4: 1},
        "box_head.deltas": {0: 4, 1: 5, 2: 6, 3: 7, 12: 0, 13: 1, 14: 2, 15: 3},
        "mask_head.logits": {0: 1, 3: 0},
    }
    for name in wanted:
        if moves := rows.get(name.rpartition(".")[0]):
            wanted[name][list(moves)] = trained[name][list(moves.values())]
        else:
            wanted[name] = trained[name]
    torch.testing.assert_close(state, wanted, rtol=0, atol=0)
    assert "Classes starting afresh: sea, fox" in caplog.messages
    assert "unused" not in caplog.text


@pytest.mark.parametrize("old", [categories(["road"], []), categories([], ["cat"]), categories(["a"], ["b"])])
def test_sources_with_few_or_no_classes_in_common(start, old):
    trained, fresh, state = start(old=old)
    assert torch.equal(state["box_head.scores.weight"][0], trained["box_head.scores.weight"][0])
    assert torch.equal(state["mask_head.logits.weight"][:3], fresh["mask_head.logits.weight"][:3])


def test_layers_of_another_shape_start_afresh_whole_and_are_listed(start, caplog):
    source = ["model.backbone.deformable_from=3", "model.semantic_head.channels=[16,8,8]", "model.box_head.width=12"]
    trained, fresh, state = start(
        source, ["model.fpn.global_context=false", "model.semantic_head.channels=[8,8]"], OLD, OLD
    )
    for name, tensor in state.items():
        is_fresh = re.match(r"box_head|semantic_head\.convs", name)
        assert torch.equal(tensor, (fresh if is_fresh else trained)[name]), name
    assert "Starting afresh: box_head, semantic_head (convs.0, convs.1)" in caplog.messages
    assert "backbone (offsets), box_head, fpn (context)" in caplog.messages[-1]
    assert "model.backbone.deformable_from=3 model.fpn.global_context=true model.box_head.width=12`" in caplog.text


def test_another_backbone_is_refused_with_settings_that_work(start):
    source = ["model.backbone.depth=34", "model.backbone.norm=frozen", "model.fpn.channels=8"]
    with pytest.raises(InputError, match="its backbone is not this config's") as refusal:
        start(source)
    trained, _, state = start(source, str(refusal.value).split("`")[1].split(), new=OLD)
    torch.testing.assert_close(state, trained, rtol=0, atol=0)


def test_conventions_are_taken_over_in_both_directions_and_never_ignored(start, caplog):
    start(source=PUBLISHED)
    assert "model.pixel_format=caffe" in caplog.text
    start(target=PUBLISHED)
    assert "model.pixel_format=rgb" in caplog.text
    with pytest.raises(InputError, match="other conventions"):
        start(source=PUBLISHED, adopt=lambda config: config)


def test_layers_that_all_classes_share_carry_over_whole(start, caplog):
    trained, _, state = start(BALANCED, BALANCED)
    changed = {name.rpartition(".")[0] for name in state if not torch.equal(state[name], trained[name])}
    assert changed == {"box_head.scores", "semantic_head.logits"}
    start(BALANCED)
    assert "model.class_agnostic=true model.fpn.hidden_channels=24 model.fpn.upsampling=bilinear" in caplog.text
