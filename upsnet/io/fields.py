"""Reading text and JSON files, and their values as leniently as real tools write them."""

import json
import math
import os
from pathlib import Path
from typing import Any

import pydantic_core
import webencodings
import yaml

from upsnet.config.yaml_reader import MAX_BYTES, parse_yaml
from upsnet.errors import InputError

LFS_POINTER = b"version https://git-lfs"
_FLAGS = {"": False, "false": False, "no": False, "true": True, "yes": True}


class EncodingError(InputError):
    """A file is not text in the encoding that it was read with."""


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """Return a file's text. A byte order mark overrules `encoding`."""
    try:
        content = Path(path).read_bytes()
        if content.startswith(LFS_POINTER):
            raise InputError(f"{path}: is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        return str(webencodings.decode(content, encoding, "strict")[0])
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EncodingError(
            f"{path}: line {line} is not {encoding.upper()} text. Save the file as UTF-8, or name its encoding, as in "
            "`data.encoding=cp1252`, `gbk`, `shift_jis` or `cp1251`."
        ) from error


def read_json(path: Path, encoding: str = "utf-8") -> Any:
    text = read_text(path, encoding)
    try:
        return _parse(text)
    except RecursionError as error:
        raise InputError(f"{path}: nested far too deeply to hold labels. Export it again.") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}). Mend that place, or export it again.") from error


def read_yaml_as_text(file: Path, encoding: str) -> dict[str, Any]:
    """Read a YAML file within a config's limits. Values stay text, so a class called `no` keeps its name."""
    text = read_text(file, encoding).replace("\xa0", " ")
    if len(text) > MAX_BYTES:
        raise InputError(f"{file}: over 1 MB, which is the limit for YAML. Keep only the classes and the splits in it.")
    is_mapping = isinstance(parse_yaml(text, str(file)), dict)  # this also refuses what is malformed or runs away
    return yaml.load(text, yaml.BaseLoader) if is_mapping else {}


def glimpse(file: Path, size: int = 1 << 16) -> bytes:
    """Return the first and last `size` bytes of a text file, without a BOM. They are enough to tell what it is."""
    try:
        with file.open("rb") as stream:
            head = stream.read(size)
            stream.seek(max(len(head), stream.seek(0, os.SEEK_END) - size))
            text = (head + stream.read()).replace(b"\0", b"")  # of UTF-16
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from error
    return text.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def _parse(text: str) -> Any:
    try:
        return pydantic_core.from_json(text)  # twice as fast as `json`, but it refuses control characters in strings
    except ValueError:
        return json.loads(text, strict=False)


def as_number(value: Any) -> float | None:
    """Return a finite number, whether it is written as one or as text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_integer(value: Any) -> int | None:
    number = value if type(value) is int else as_number(value)
    return int(number) if number is not None and abs(number) < 2**63 and number == int(number) else None


def as_flag(value: Any) -> bool | None:
    if value in (0, 1):
        return bool(value)
    if isinstance(value, str):
        number = as_number(value)
        return _FLAGS.get(value.strip().lower()) if number is None else as_flag(number)
    return None


def as_key(value: Any) -> str | None:
    """Return an id in a form under which 7, 7.0 and "7" are the same."""
    if isinstance(value, str):
        return value.strip().removesuffix(".0")
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    return None


def as_color(value: Any) -> tuple[int, int, int] | None:
    if isinstance(value, str) and len(value) == 7 and set(value[1:].lower()) <= set("0123456789abcdef"):
        value = list(bytes.fromhex(value[1:]))
    if isinstance(value, list) and len(value) == 3:
        red, green, blue = (as_integer(channel) for channel in value)
        if red is not None and green is not None and blue is not None:
            return (red, green, blue) if min(red, green, blue) >= 0 and max(red, green, blue) < 256 else None
    return None
