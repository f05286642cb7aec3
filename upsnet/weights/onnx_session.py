"""A session of ONNX Runtime, with telemetry off, on the device that was asked for and the cores that we may use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from upsnet.errors import InputError

INSTALL = "Install it with `pip install 'upsnet[onnx]'`, or with `pip install '.[onnx]'` in a checkout."

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """Loads a graph from a file or from its bytes. Call it with the graph's inputs by name."""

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
