"""The colours of classes through fine-tuning."""

from dataclasses import replace

from tests.training.watching import stop_at
from upsnet.structures.categories import Categories
from upsnet.visualization.colors import class_colors
from upsnet.weights.model_file import read_model


def colors(weights):
    categories = read_model(weights).categories
    return dict(zip((category.name for category in categories), class_colors(categories), strict=True))


def test_a_class_keeps_its_colour_when_others_come_and_go(train, scenes, tmp_path):
    (plain := tmp_path / "plain/annotations").mkdir(parents=True)
    for path in [*scenes.glob("[tv]*"), *scenes.glob("annotations/*")]:
        copy = plain.parent / path.relative_to(scenes)
        if path.is_dir():
            copy.symlink_to(path)
        else:
            copy.write_text(path.read_text().replace('"color"', '"unused"'))
    first = train("data.root=plain", "train.steps=1", "output=first")
    before = colors(first.weights)
    things = [category.name for category in read_model(first.weights).categories if category.isthing]
    for number in range(50):  # a new class that wants the colour of an old one
        changed = ["data.root=plain", f"data.rename={{{things[0]}: new{number}}}"]
        members = [
            c if c.name != things[0] else replace(c, name=f"new{number}") for c in read_model(first.weights).categories
        ]
        if class_colors(Categories(tuple(members)))[-1] != before[things[-1]]:
            break
    else:
        raise AssertionError("no name displaces an old class")
    settings = [*changed, "train.steps=3", "train.final_eval=true", f"train.init_from={first.weights}"]
    train(*settings, callbacks=[stop_at(2)])
    first.weights.write_bytes(b"")  # a resumed run does not need it
    result = train(*settings)
    after = colors(result.weights)
    assert all(after[name] == color for name, color in before.items() if name != things[0])
    assert len(set(after.values())) == len(after)
    assert {name: tuple(row["color"]) for name, row in result.metrics["per_class"].items()} == after
