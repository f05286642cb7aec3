"""Running an exported file with ONNX Runtime, without torch."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from upsnet.config import TestConfig
from upsnet.errors import InputError
from upsnet.inference.backends import Backend, Device
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.structures.arrays import Size
from upsnet.structures.outputs import Detections, ModelOutput, Segmentation
from upsnet.weights.onnx_file import INSTALL, MIN_SCORE, NETWORK_OUTPUTS, RESIZED, ExportedModel

log = logging.getLogger(__name__)

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxBackend(Backend):
    """A whole image under the file's own settings goes through the whole graph, as it would in any other program.

    For tiles and other settings, the network is cut out of the graph on first use.
    """

    is_exported = True

    def __init__(self, exported: ExportedModel, device: Device = None) -> None:
        self.config, self.categories, self.can_tile = exported.config.model, exported.categories, exported.has_network
        self._exported, self._device, self._whole = exported, device, Session(exported.path, device)
        self._classes = {category.id: index for index, category in enumerate(self.categories)}
        self._head = PanopticHead(self.categories, self.config.inclusive_boxes)
        if exported.is_changed:
            log.warning(
                "%s has changed since it was exported and checked. Unless you changed it, as by quantising, it is "
                "damaged: copy it again.",
                exported.source,
            )

    def check(self, test: TestConfig) -> None:
        if test != self._exported.config.test:
            self._exported.check_settings(self._exported.config.model_copy(update={"test": test}))

    def segment_whole(self, image: np.ndarray, test: TestConfig) -> Segmentation | None:
        if test != self._exported.config.test:
            return None
        ids, category_ids, scores = self._whole(image=np.ascontiguousarray(image))
        return Segmentation(ids, np.array([self._classes[id_] for id_ in category_ids.tolist()], np.int64), scores)

    def forward(
        self, images: Sequence[np.ndarray], test: TestConfig, for_ap: bool = False, with_instances: bool = True
    ) -> ModelOutput:
        (image,), min_score = images, np.array(test.lowest_threshold if with_instances else 1, np.float32)
        inputs = {RESIZED: image.astype(np.float32)} | ({MIN_SCORE: min_score} if self.categories.num_things else {})
        semantic, *columns = self._network(**inputs)
        slots = Detections(*columns) if columns else Detections.none(0)
        return ModelOutput(semantic[None], np.array([image.shape[:2]]), slots[None])

    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool
    ) -> list[Segmentation]:
        return self._head(output, test, sizes, with_semantic)

    @cached_property
    def _network(self) -> "Session":
        return Session(_cut_network(self._exported), self._device)


def _cut_network(exported: ExportedModel) -> bytes:
    """Return the part of a file's graph that lies between the resizing and the panoptic head, as a model."""
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise InputError(f"{exported.source}: tiles and other `test` settings need `onnx`. {INSTALL}") from error
    model, has_things = onnx.load(exported.path, "protobuf"), exported.categories.num_things > 0
    inputs = {RESIZED: (None, None, exported.config.model.image_channels)} | ({MIN_SCORE: ()} if has_things else {})
    outputs, graph = NETWORK_OUTPUTS[: None if has_things else 1], model.graph
    if missing := {*inputs, *outputs} - {name for node in graph.node for name in node.output}:
        raise InputError(f"{exported.source}: its graph has lost the value `{min(missing)}`. Export it anew.")
    needed = set(outputs)  # `onnx.utils.Extractor` misses what the body of a loop reads
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(set(graph.node[index].output) - inputs.keys()):
            del graph.node[index]
        else:
            needed.update(_values_read(graph.node[index]))
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in inputs.items())
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    return model.SerializeToString()


def _values_read(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _values_read(inner)


class Session:
    """Runs a graph from a file or from its bytes, with telemetry off and on the cores that this process may use."""

    def __init__(self, graph: Path | bytes, device: Device = None) -> None:
        with _telemetry_off():
            try:
                import onnxruntime
            except ModuleNotFoundError as error:
                raise InputError(f"An ONNX file needs `onnxruntime` to run. {INSTALL}") from error
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = _threads()
            options.enable_mem_pattern = False  # it would keep a plan, and its memory, for each size of image
            options.log_severity_level = 4  # its errors are raised too
            providers = _providers(device, onnxruntime.get_available_providers())
            with _explained(graph if isinstance(graph, Path) else "The exported graph"):
                self._session = onnxruntime.InferenceSession(_openable(graph), options, providers, enable_fallback=0)

    def __call__(self, **inputs: np.ndarray) -> list[np.ndarray]:
        with _explained(None):
            return self._session.run(None, inputs)


@contextmanager
def _telemetry_off() -> Iterator[None]:
    """ONNX Runtime reads the variable once, as it starts. A user's own choice stands."""
    is_ours = _NO_TELEMETRY not in os.environ
    os.environ.setdefault(_NO_TELEMETRY, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NO_TELEMETRY, None)


@contextmanager
def _explained(loading: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common class
        if re.search("Failed to allocate|bad_alloc", str(error)):
            raise MemoryError("ONNX Runtime could not allocate it") from error
        if loading is None or isinstance(error, MemoryError):
            raise
        raise InputError(f"{loading}: ONNX Runtime cannot load it ({error}). Upgrade it, or export anew.") from error


def _openable(graph: Path | bytes) -> str | bytes:
    """A path saves a copy of the weights, but must be UTF-8."""
    if isinstance(graph, bytes):
        return graph
    return graph.read_bytes() if re.search("[\ud800-\udfff]", str(graph)) else str(graph)


def _threads() -> int:
    """As many as PyTorch would take. Left alone, ONNX Runtime ignores `OMP_NUM_THREADS` and `taskset`; 0 leaves it."""
    if re.fullmatch("[0-9]+", wanted := os.environ.get("OMP_NUM_THREADS", "")):
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if cores == os.cpu_count() else cores


def _providers(device: Device, available: list[str]) -> list[object]:
    name = "cpu" if device is None else str(device)
    if name in ("cpu", "cpu:0"):
        return [_CPU]
    if not (gpu := re.fullmatch("cuda(?::([0-9]+))?", name)) or _CUDA not in available:
        raise InputError(f"ONNX Runtime has no device `{name}` here. Choose `cpu`; for `cuda`, get `onnxruntime-gpu`.")
    return [(_CUDA, {"device_id": int(gpu[1] or 0)}), _CPU]
