"""Starting ONNX Runtime, with its telemetry off and on the cores that this process may use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from upsnet.errors import InputError
from upsnet.weights.onnx_file import INSTALL

if TYPE_CHECKING:
    from upsnet.inference.predictor import Device

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """Runs a graph whose input is `image`, from a file or from its bytes. Threads may share it."""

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

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        with _explained(None):
            return self._session.run(None, {"image": image})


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
