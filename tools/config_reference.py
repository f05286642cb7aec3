"""Write docs/config.md from the config classes. A test fails while the page is out of step."""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from upsnet.config import Config, yaml_reader
from upsnet.config.root import fields, flatten

PAGE = Path(__file__).resolve().parents[1] / "docs/config.md"
INTRODUCTION = """\
# Settings

<!-- Written by tools/config_reference.py from the docstrings in upsnet/config/. -->

Give settings as `key=value` on the command line, or keep them in a YAML file and pass it as `--cfg`:

```yaml
base: small
data: {root: my_export, stuff: [sky, road]}
train: {minutes: 30}
```

`base` names a [recipe](recipes.md), or another file relative to this one. Other paths are relative to the working
folder. The command line has the last word. Put quotes around a value with brackets or spaces.

## The twenty keys that most people need

| Example | What it does |
|---|---|"""
# Each example starts with its key, which `reference` checks.
COMMON = {
    "data.root=my_export": "Names the labelled data",
    "data.stuff=[sky,road]": "Names the classes that are regions",
    "data.rename={puppy: dog}": "Renames or merges classes",
    "data.drop=[sign]": "Leaves classes out",
    "data.val_split=test": "Chooses the split to score",
    "data.skip_empty_images=true": "Leaves out images that have no labels",
    "data.object_size=32": "Enlarges images with small objects",
    "data.flip=false": "Never mirrors images",
    "data.workers=4": "Loads images in parallel",
    "output=runs/first": "Names the run's folder",
    "train.minutes=30": "Trains for a fixed time",
    "train.steps=3000": "Trains for a fixed number of steps",
    "train.init_from=model.safetensors": "Starts from a trained model",
    "train.batch_size=8": "Sets the images in a step",
    "train.lr=0.004": "Sets the learning rate",
    "train.precision=auto": "Trains in 16 bits on a GPU",
    "model.backbone.frozen_stages=2": "Fine-tunes most of the backbone",
    "test.score_threshold=0.3": "Keeps less certain objects",
    "test.scale=trained": "Predicts large images in tiles",
    "test.size=512": "Sets the size that images are predicted at",
}
ALL_KEYS = f"""
## All keys

These defaults apply where the recipe sets nothing. A run's `config.yaml` shows the values that it used.

Keys under `model` that decide what the weights mean, such as the layers and the anchors, cannot change after training.
Keys under `test` always can.

Some keys follow others unless you set them too. `train.lr` grows with `train.batch_size` (by its square root, except
for SGD), and the schedule shortens to match. `train.decay_steps` follows `train.steps`.

A file may hold 1 MB, {yaml_reader.MAX_DEPTH} levels, {yaml_reader.MAX_ALIASES} aliases and \
{yaml_reader.MAX_VALUES:,} values.
"""


def reference() -> str:
    """Return the page. A key's meaning is the first paragraph of its docstring."""
    if unknown := {example.partition("=")[0] for example in COMMON} - fields().keys():
        raise KeyError(f"COMMON names keys that do not exist: {sorted(unknown)}")
    defaults = dict(flatten(Config().model_dump(mode="json")))
    lines = [INTRODUCTION, *(f"| `{example}` | {effect} |" for example, effect in COMMON.items()), ALL_KEYS]
    for section, entries in groupby(fields().items(), key=lambda entry: entry[0].partition(".")[0] * ("." in entry[0])):
        lines += [f"### {section or 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in entries:
            meaning = " ".join(str(field.description).partition("\n\n")[0].split())
            if get_origin(field.annotation) is Literal:
                meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
            default = json.dumps(defaults[key]).replace('"', "")
            lines.append(f"| `{key}` | `{default}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
