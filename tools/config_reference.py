"""Write docs/config.md from the config classes. A test fails while the page is out of step."""

import json
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from upsnet.config import Config, yaml_reader
from upsnet.config.loading import fields, flatten

PAGE = Path(__file__).resolve().parents[1] / "docs/config.md"
INTRODUCTION = f"""\
# Config reference

<!-- Written by tools/config_reference.py from the docstrings in upsnet/config/. -->

`--cfg` takes a YAML file or the name of a shipped experiment. `base` names a file or an experiment to start from, and
`key=value` words on the command line come last. An unknown key or a bad value is refused before any work. Paths are
relative to the working folder, except `base`, which is relative to its file.

```yaml
base: small
data: {{root: my_export, stuff: [sky, road]}}
train: {{minutes: 30}}
```

| Experiment | For |
|---|---|
| `small`, `large` | [Your own data](recipes.md): on a CPU in minutes, or on a GPU in an hour |
| `small_r18` | Your own data with a ResNet-18 and the paper's losses, which predicts sooner than `small` |
| `r50_coco`, `r101_dcn_coco`, `r50_cityscapes`, `r101_cityscapes` | The paper's recipes |
| `r50_coco_adamw` | `r50_coco` with AdamW in place of SGD |
| `r101_coco` | The model that `r101_cityscapes` starts from |
| `demo` | Generated scenes, with nothing to download |

Some keys follow others, unless the same file or command line sets them too. The log says when they do.

| When you change | These scale with it |
|---|---|
| `train.batch_size` | `train.lr` (linearly for SGD, by square root otherwise); `train.steps`, `train.warmup_steps` and `train.decay_steps` (inversely) |
| `train.steps` | `train.decay_steps` |
| `test.size` | `test.max_size` |

A file may hold 1 MB, {yaml_reader.MAX_DEPTH} levels of nesting, {yaml_reader.MAX_ALIASES} aliases and {yaml_reader.MAX_VALUES:,} values with its aliases expanded.
The defaults below apply where the experiment is silent.
"""  # noqa: E501


def reference() -> str:
    defaults = dict(flatten(Config().model_dump(mode="json")))
    lines = [INTRODUCTION]
    for section, entries in groupby(fields().items(), key=lambda entry: entry[0].partition(".")[0] * ("." in entry[0])):
        lines += [f"## {section or 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in entries:
            meaning = " ".join(str(field.description).split())
            if get_origin(field.annotation) is Literal:
                meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
            default = json.dumps(defaults[key]).replace('"', "")
            lines.append(f"| `{key}` | `{default}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
