"""An exported ONNX file: its metadata, and opening it. Opening takes ONNX Runtime, but neither torch nor `onnx`.

Under the key `categories` is the list of classes, for other programs. Under `upsnet`, at the end of the file, is a JSON
record with those, the `config` that the graph follows, the `weights` that it was made from, the hashes of the images
that those have `learnt`, and checksums of the bytes before it and of itself.

The graph goes from `image` through resizing, the network and the panoptic head. The values on either side of the
network have fixed names, so that upsnet can run that part alone: on tiles, or under other settings.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter

from upsnet import __version__
from upsnet.config import Config, Overrides
from upsnet.config.loading import command_line, config_from_tree
from upsnet.config.root import settings
from upsnet.errors import InputError
from upsnet.storage.integrity import ChecksumError, with_checksum
from upsnet.storage.migrations import current_version, read_record
from upsnet.structures.categories import Categories, Category

if TYPE_CHECKING:
    import onnx

INSTALL = "Install it with `pip install onnx onnxruntime`."
SUFFIX = ".onnx"
RESIZED = "resized_image"  # float32 [h, w, C]
MIN_SCORE = "min_score"  # float32 []: only instances above it fill a slot
NETWORK_OUTPUTS = ("semantic_logits", "slot_boxes", "slot_scores", "slot_classes", "slot_mask_logits")

_IN_THE_NETWORK = ("model.", "test.max_instances", "test.nms_threshold", "test.precision")
_PRODUCER = "upsnet"
_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """Runs a graph, from a file or from its bytes, on `device` with telemetry off. Call it with the inputs by name."""

    def __init__(self, graph: Path | bytes, device: object = None) -> None:
        self.gpu = gpu_index(device)
        with _telemetry_off():
            try:
                import onnxruntime
            except ModuleNotFoundError as error:
                raise InputError(f"An ONNX file needs `onnxruntime` to run. {INSTALL}") from error
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = _threads()
            options.enable_mem_pattern = False  # it would keep a plan, and its memory, for each size of image
            options.log_severity_level = 4  # its errors are raised too
            providers = _providers(onnxruntime, self.gpu)
            with _explained(graph if isinstance(graph, Path) else "The exported graph"):
                self._session = onnxruntime.InferenceSession(_openable(graph), options, providers, enable_fallback=0)
                described = self._session.get_modelmeta()
                self.producer: str = described.producer_name
                self.metadata: dict[str, str] = described.custom_metadata_map
        if self.gpu is not None and _CUDA not in self._session.get_providers():  # it drops a provider without an error
            raise InputError(
                f"ONNX Runtime could not start on `{device}`. Check the GPU's driver, and install CUDA and cuDNN with "
                "`pip install 'onnxruntime-gpu[cuda,cudnn]'`. Or choose `cpu`."
            )

    def __call__(self, **inputs: np.ndarray) -> list[np.ndarray]:
        with _explained(None):
            return self._session.run(None, inputs)


def gpu_index(device: object) -> int | None:
    """Return the number of the GPU that a device names, or None for the CPU, which is also the default."""
    if device is None or str(device) in ("cpu", "cpu:0"):
        return None
    if not (gpu := re.fullmatch("cuda(?::([0-9]+))?", str(device))):
        raise InputError(f"ONNX Runtime has no device `{device}` here. Choose `cpu` or `cuda`.")
    return int(gpu[1] or 0)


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
    learnt: str  # the record of the model's training images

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


def file_content(
    model: "onnx.ModelProto", config: Config, categories: Categories, weights: dict[str, Any], learnt: str = ""
) -> bytes:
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
        "learnt": learnt,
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
        config, has_network, learnt = (
            config_from_tree(record["config"], str(path)),
            record["has_network"],
            record["learnt"],
        )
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
    return ExportedModel(
        path.absolute(), session, config, categories, checksum, checked, is_changed, has_network, learnt
    )


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give the path of a weights file.") from error


def _checksum(content: bytes, part: slice = slice(None)) -> str:
    return f"{zlib.crc32(memoryview(content)[part]):08x}"


def _providers(onnxruntime: ModuleType, gpu: int | None) -> list[object]:
    if gpu is None:
        return [_CPU]
    if _CUDA not in onnxruntime.get_available_providers():
        raise InputError("ONNX Runtime has no device `cuda` here. Choose `cpu`, or install `onnxruntime-gpu`.")
    onnxruntime.preload_dlls()  # or it does not find the CUDA libraries that pip has installed
    return [(_CUDA, {"device_id": gpu}), _CPU]


@contextmanager
def _telemetry_off() -> Iterator[None]:
    """Turn telemetry off, unless the user has chosen. ONNX Runtime reads the variable once, as it starts."""
    is_ours = _NO_TELEMETRY not in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NO_TELEMETRY, None)


@contextmanager
def _explained(loading: object) -> Iterator[None]:
    """Turn a lack of memory into `MemoryError`, and any other failure while `loading` a graph into `InputError`."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common class
        if re.search("Failed to allocate|bad_alloc", str(error)):
            raise MemoryError("ONNX Runtime could not allocate it") from error
        if loading is None or isinstance(error, MemoryError):
            raise
        raise InputError(
            f"{loading}: ONNX Runtime cannot load it ({' '.join(str(error).split())[:400]}). If it is cut short, "
            "damaged or no ONNX file, copy it again or export it anew. Otherwise upgrade ONNX Runtime."
        ) from error


def _openable(graph: Path | bytes) -> str | bytes:
    """Return the path where ONNX Runtime can take it, which saves a copy of the weights. It must be UTF-8."""
    if isinstance(graph, bytes):
        return graph
    return graph.read_bytes() if re.search("[\ud800-\udfff]", str(graph)) else str(graph)


def _threads() -> int:
    """Return as many threads as PyTorch would take. With 0, ONNX Runtime ignores `OMP_NUM_THREADS` and `taskset`."""
    if re.fullmatch("[0-9]+", wanted := os.environ.get("OMP_NUM_THREADS", "")):
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if cores == os.cpu_count() else cores
