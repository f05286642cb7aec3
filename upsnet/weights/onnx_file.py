"""The metadata of an exported ONNX file. Reading it needs neither torch nor ONNX.

Under the key `categories` is the list of classes, for other programs. Under `upsnet` is a JSON record with those, the
`config` that the graph follows, the `weights` that it was made from, and checksums of the graph and of itself.

The graph goes from `image` through resizing, the network and the panoptic head. The values on either side of the
network have fixed names, so that upsnet can run that part alone: on tiles, or under other settings.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from upsnet.config import Config
from upsnet.config.changes import settings
from upsnet.config.loading import config_from_tree
from upsnet.errors import InputError
from upsnet.storage.integrity import ChecksumError, parse_record, with_checksum
from upsnet.storage.migrations import check_version, current_version, migrate
from upsnet.structures.categories import Categories, Category

SUFFIX = ".onnx"
INSTALL = "Install it with `pip install 'upsnet[onnx]'`, or with `pip install '.[onnx]'` in a checkout."

RESIZED = "resized_image"  # float32 [h, w, C]
MIN_SCORE = "min_score"  # float32 []: only instances above it fill a slot
NETWORK_OUTPUTS = ("semantic_logits", "slot_boxes", "slot_scores", "slot_classes", "slot_mask_logits")
_IN_THE_NETWORK = ("model.", "test.max_instances", "test.nms_threshold", "test.precision")
_GRAPH, _METADATA, _KEY, _VALUE = 7, 14, 1, 2  # numbers of fields in onnx.proto


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    config: Config  # as in training, with the settings that the graph follows
    categories: Categories
    checksum: str  # eight hex digits that identify the graph with its weights
    is_changed: bool  # since it was exported
    has_network: bool  # whose values have the names above

    @property
    def source(self) -> str:
        return str(self.path)

    def check_settings(self, config: Config) -> None:
        """Refuse a config that differs in a key which is built into the graph."""
        built_in, fixed = settings(self.config), _IN_THE_NETWORK if self.has_network else ("model.", "test.")
        for key, value in settings(config).items():
            if key.startswith(fixed) and value != built_in[key]:
                raise InputError(
                    f"{self.source}: `{key}` is built into the file, as {built_in[key]}. Leave it out, give it to "
                    "`upsnet export`, or use the .safetensors file."
                )


def is_exported(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def metadata(graph: bytes, config: Config, categories: Categories, weights: dict[str, Any]) -> dict[str, str]:
    """The metadata for a serialised graph. `weights` states what it was made from."""
    classes = [asdict(category) for category in categories]
    record = {
        "format_version": current_version("onnx"),
        "categories": classes,
        "config": config.model_dump(mode="json"),
        "weights": weights,
        "has_network": True,
        "graph_crc32": _checksum(graph),
    }
    return {"categories": json.dumps(classes), "upsnet": json.dumps(with_checksum(record))}


def read_exported(path: Path) -> ExportedModel:
    try:
        content = memoryview(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give the path of a weights file.") from error
    try:
        fields = list(_fields(content))
        entries = [dict(_fields(value)) for number, value in fields if number == _METADATA]
        texts = [bytes(entry[_VALUE]) for entry in entries if entry.get(_KEY) == b"upsnet"]
        if not texts:
            raise InputError(f"{path}: it lacks upsnet's metadata. Give a whole file that `upsnet export` wrote.")
        check_version("onnx", json.loads(texts[0])["format_version"], path)
        record = migrate("onnx", parse_record(texts[0]) | {"content": content}, path)
        categories = Categories(TypeAdapter(tuple[Category, ...]).validate_python(record["categories"]))
        config, checksum = config_from_tree(record["config"], str(path)), _checksum(dict(fields)[_GRAPH])
        return ExportedModel(
            path, config, categories, checksum, checksum != record["graph_crc32"], record["has_network"]
        )
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        reason = error if isinstance(error, ChecksumError) else "it is cut short, or no ONNX file"
        raise InputError(f"{path}: the file is damaged ({reason}). Copy it again, or export it anew.") from error


def _checksum(graph: bytes | memoryview) -> str:
    return f"{zlib.crc32(graph):08x}"


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each text or nested message in a protocol buffer, whose other fields are integers."""
    position = 0

    def integer() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("an integer has no end")

    while position < len(message):
        (number, kind), value = divmod(integer(), 8), integer()
        if kind == 2 and position + value <= len(message):
            yield number, message[position : position + value]
            position += value
        elif kind != 0:
            raise ValueError("a field is cut short, or of an unknown kind")
