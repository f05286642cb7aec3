"""An exported ONNX file: its metadata, and opening it. Opening takes ONNX Runtime, but neither torch nor `onnx`.

Under the key `categories` is the list of classes, for other programs. Under `upsnet`, at the end of the file, is a JSON
record with those, the `config` that the graph follows, the `weights` that it was made from, and checksums of the bytes
before it and of itself.

The graph goes from `image` through resizing, the network and the panoptic head. The values on either side of the
network have fixed names, so that upsnet can run that part alone: on tiles, or under other settings.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from upsnet import __version__
from upsnet.config import Config, Overrides
from upsnet.config.loading import command_line, config_from_tree
from upsnet.config.root import settings
from upsnet.errors import InputError
from upsnet.storage.integrity import ChecksumError, with_checksum
from upsnet.storage.migrations import current_version, read_record
from upsnet.structures.categories import Categories, Category
from upsnet.weights.onnx_session import Session

if TYPE_CHECKING:
    import onnx

SUFFIX = ".onnx"
RESIZED = "resized_image"  # float32 [h, w, C]
MIN_SCORE = "min_score"  # float32 []: only instances above it fill a slot
NETWORK_OUTPUTS = ("semantic_logits", "slot_boxes", "slot_scores", "slot_classes", "slot_mask_logits")

_IN_THE_NETWORK = ("model.", "test.max_instances", "test.nms_threshold", "test.precision")
_PRODUCER = "upsnet"


@dataclass(frozen=True)
class ExportedModel:
    path: Path
    session: Session  # of the whole graph
    config: Config  # as in training, with the settings that the graph follows
    categories: Categories
    checksum: str  # eight hex digits that identify the graph with its weights
    checked_bytes: slice  # the part of the file that `checksum` covers
    is_changed: bool  # by another tool, such as a quantiser
    has_network: bool  # whose values have the names above

    @property
    def source(self) -> str:
        return str(self.path)

    def check_settings(self, config: Config, overrides: Overrides = ()) -> None:
        """Refuse a config that differs in a key which is built into the graph. `overrides` are what the user gave."""
        built_in, fixed = settings(self.config), _IN_THE_NETWORK if self.has_network else ("model.", "test.")
        changed = [key for key, value in settings(config).items() if key.startswith(fixed) and value != built_in[key]]
        if not changed:
            return
        given = [key for key in command_line(overrides).values if key.startswith(fixed)]
        key = next((key for key in changed if key in given), changed[0])  # one setting can bring others along
        subject = f"`{key}`" if key in given or not given else f"`{given[0]}` also changes `{key}`, which"
        remedy = "give it to `upsnet export`" if key.startswith(_IN_THE_NETWORK) else "export the model again"
        raise InputError(
            f"{self.source}: {subject} is built into the file, as {built_in[key]}. Leave it out, {remedy}, or use the "
            ".safetensors file."
        )

    def check_in_place(self) -> None:
        """Refuse to go back to a file that has been replaced since it was opened."""
        if _checksum(_read(self.path), self.checked_bytes) != self.checksum:
            raise InputError(f"{self.source}: the file has been replaced since it was loaded. Load it again.")


def is_exported(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def file_content(model: "onnx.ModelProto", config: Config, categories: Categories, weights: dict[str, Any]) -> bytes:
    """Add the metadata to a model, and return the bytes of its file. `weights` states what it was made from."""
    classes = [asdict(category) for category in categories]
    model.producer_name, model.producer_version = _PRODUCER, __version__
    model.metadata_props.add(key="categories", value=json.dumps(classes))
    checked = model.SerializeToString()
    record = {
        "format_version": current_version("onnx"),
        "categories": classes,
        "config": config.model_dump(mode="json"),
        "weights": weights,
        "has_network": True,
        "checked_bytes": [0, len(checked)],
        "graph_crc32": _checksum(checked),
    }
    last = type(model)(metadata_props=[{"key": "upsnet", "value": json.dumps(with_checksum(record))}])
    return checked + last.SerializeToString()  # protocol buffers that follow each other are read as one


def read_exported(path: Path, device: object = None) -> ExportedModel:
    """Open a file on `device`, or else on the CPU. A changed file is refused, unless another tool has signed it."""
    _read(path, size=0)  # ONNX Runtime does not say why it cannot open a file
    session = Session(path, device)
    if (text := session.metadata.get("upsnet")) is None:
        raise InputError(f"{path}: it lacks upsnet's metadata. Give a whole file that `upsnet export` wrote.")
    content = _read(path)
    try:
        record = read_record("onnx", text, path, content=content)
        categories = Categories(TypeAdapter(tuple[Category, ...]).validate_python(record["categories"]))
        config, has_network = config_from_tree(record["config"], str(path)), record["has_network"]
        checked, checksum = slice(*record["checked_bytes"]), record["graph_crc32"]
        is_changed = _checksum(content, checked) != checksum
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        reason = error if isinstance(error, ChecksumError) else "its metadata cannot be read"
        raise InputError(f"{path}: the file is damaged ({reason}). Copy it again, or export it anew.") from error
    if is_changed and session.producer == _PRODUCER:
        raise InputError(
            f"{path}: the file is damaged ({ChecksumError()}). Copy it again, or export it anew. If you changed the "
            "graph on purpose, give the model a `producer_name` of your own."
        )
    if is_changed:
        checked, checksum = slice(None), _checksum(content)
    return ExportedModel(path.absolute(), session, config, categories, checksum, checked, is_changed, has_network)


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give the path of a weights file.") from error


def _checksum(content: bytes, part: slice = slice(None)) -> str:
    return f"{zlib.crc32(memoryview(content)[part]):08x}"
