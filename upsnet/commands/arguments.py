"""The arguments that several commands share."""

import logging
import os
import re
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

SETTINGS_HELP = "settings, such as data.root=my_export or test.size=512; they may come anywhere"


def add_settings(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help=SETTINGS_HELP)


def add_paths_and_settings(parser: ArgumentParser, metavar: str, meaning: str, required: bool = True) -> None:
    """Take paths and settings in any order. They arrive as `args.paths` and `args.settings`."""
    count = "+" if required else "*"
    parser.add_argument("words", nargs=count, default=[], metavar=metavar, help=f"{meaning}; and {SETTINGS_HELP}")


def add_weights(parser: ArgumentParser, meaning: str) -> None:
    parser.add_argument("--weights", "--weight_path", required=True, type=Path, metavar="W", help=meaning)


def add_model(parser: ArgumentParser) -> None:
    add_weights(parser, "a model.safetensors, an exported .onnx file, or a published .pth checkpoint")
    parser.add_argument("--device", help="such as cpu or cuda:1; unless given, a GPU where there is one, but for ONNX")


def check_settings(settings: Sequence[str], experiment: str | Path | None = None) -> None:
    """Refuse a mistyped key at once, before the seconds that importing torch takes.

    With an experiment, its file and all values are checked too. Without one, values wait for the stored config.
    """
    from upsnet.config.loading import command_line, load_config

    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the command loads the config again, and its notes should come once
    try:
        if experiment is None:
            command_line(settings)
        else:
            load_config(experiment, settings)
    finally:
        logging.disable(disabled)


def paths_and_settings(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Tell `key=value` words from paths. A file whose name looks like a setting is a path."""
    settings = [word for word in words if re.match(r"[A-Za-z_][\w.]*=", word) and not os.path.exists(word)]
    return [Path(word) for word in words if word not in settings], settings
