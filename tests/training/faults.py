"""Faults that `driver.py` patches into a real training process, from a list like

    [{"do": "nan_output", "samples": [5]}, {"do": "hang", "at": "loader", "samples": [9], "once": true}]

A fault strikes whichever process meets one of its sample numbers: `at` the forward `pass` (the default), in the
`loader`, or while the next `checkpoint` or `model` is written. With no samples, it strikes the `ranks` that it lists:
`at` the `worker_start`, the engine's `first_sum` or its `shutdown`. `limits` shortens the waits of `cluster.py`.
`once` holds over all processes and restarts in the working directory.
"""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from upsnet.data.dataset.samples import TrainingSamples
from upsnet.distributed import cluster
from upsnet.distributed.engine import Transfer
from upsnet.distributed.failure import RankLost
from upsnet.distributed.horovod_engine import HorovodEngine
from upsnet.distributed.launcher import Launcher
from upsnet.distributed.torch_engine import TorchEngine
from upsnet.model.upsnet.network import UPSNet
from upsnet.structures.categories import VOID

NAN = float("nan")


@cache
def install():
    faults = json.loads(os.environ.get("FAULTS", "[]"))
    draw, losses, write_bytes = TrainingSamples.draw, UPSNet.losses, Path.write_bytes
    met = set()

    def striking(place, numbers):
        for index, fault in enumerate(faults):
            if fault.get("at", "pass") == place and set(fault.get("samples") or fault["ranks"]) & set(numbers):
                marker = Path(f"struck-{index}-{fault['do']}")
                if not (fault.get("once") and marker.exists()):
                    marker.write_text(str(time.time()))
                    yield fault

    def faulty_draw(self, number):
        for fault in striking("loader", [number]):
            _act(fault, path=Path(self.name(number)))
        sample, problems = draw(self, number)
        for fault in striking("labels", [number]):
            sample = replace(sample, target=LABELS[fault["do"]](sample.target, self.split.categories.num_stuff))
        return replace(sample, name=f"{sample.name}#{number}"), problems

    def faulty_losses(self, batch, *maps):
        numbers = [int(name.rpartition("#")[2]) for name in batch.names]
        met.update(numbers)
        with open("samples.log", "a") as log:
            log.write("".join(f"{os.getpid()} {number}\n" for number in numbers))
        with ExitStack() as hooks:
            for fault in striking("pass", numbers):
                if fault["do"] in HOOKS:
                    module, hook = HOOKS[fault["do"]]
                    hooks.callback(self.get_submodule(module).register_forward_hook(hook, prepend=True).remove)
                else:
                    _act(fault, model=self)
            return losses(self, batch, *maps)

    def faulty_write(path, content):
        write_bytes(path, content)
        place = "checkpoint" if path.parent.name == "checkpoints" else path.name.lstrip(".").partition(".")[0]
        for fault in striking(place, met):
            os.truncate(path, len(content) // 2)
            _act(fault)

    def with_faults(method, place, when=lambda *arguments: True):
        def faulty(engine, *arguments):
            for fault in striking(place, [engine.rank]) if when(*arguments) else ():
                _act(fault)
            return method(engine, *arguments)

        return faulty

    TrainingSamples.draw, UPSNet.losses, Path.write_bytes = faulty_draw, faulty_losses, faulty_write
    for engine in (HorovodEngine, TorchEngine):
        engine.start_sum = with_faults(engine.start_sum, "first_sum", lambda _, name: name == "first")
        engine.disconnect, engine.abort = (with_faults(each, "shutdown") for each in (engine.disconnect, engine.abort))
    for fault in faults:
        for name, seconds in fault.get("limits", {}).items():
            setattr(cluster, name, seconds)
    for fault in striking("worker_start", [Launcher.detect().rank]) if sys.argv[0] == "-c" else ():
        _act(fault)


def _act(fault, model=None, path=None):
    match fault["do"]:
        case "raise":
            raise ZeroDivisionError("the injected error")
        case "engine_error":
            raise RankLost from RuntimeError("ncclSystemError")
        case "endless_sums":
            HorovodEngine.start_sum = TorchEngine.start_sum = lambda *_: Transfer(lambda: False, None)
        case "signal":
            os.kill(os.getpid(), signal.Signals[fault["name"]])
        case "signal_group":
            os.killpg(0, signal.Signals[fault["name"]])
        case "bad_free":  # the abort inside malloc that a corrupted heap ends in
            ctypes.CDLL(None).free(ctypes.c_void_p(ctypes.addressof(ctypes.create_string_buffer(64)) + 1))
        case "hang":  # inside C, holding the interpreter
            while True:
                ctypes.PyDLL(None).sleep(1000)
        case "sleep":
            time.sleep(fault["seconds"])
        case "out_of_memory":
            torch.empty(1 << 50)
        case "full_disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault["bytes"], fault["bytes"]))
        case "write":
            Path(fault["path"]).write_text(fault.get("text", ""))
        case "run":
            subprocess.run(fault["command"], check=True)
        case "wait_for":
            while not Path(fault["path"]).exists():
                time.sleep(0.02)
        case "wait_for_hosts":
            from horovod.common.elastic import notification_manager

            while not any(engine.hosts_changed for engine in notification_manager._listeners):
                time.sleep(0.02)
        case "truncate_image":
            path.write_bytes(path.read_bytes()[:100])
        case "scale_weights":
            model.get_parameter(fault["name"]).data.mul_(fault["factor"])
        case other:
            raise ValueError(other)


def _nan_gradient(module, inputs, output):
    output.register_hook(lambda gradient: gradient * NAN)


HOOKS = {
    "nan_output": ("backbone.stages.1", lambda module, inputs, output: output * NAN),
    "nan_gradient": ("backbone.stages.1", _nan_gradient),
    # Proposals are made without gradients, so the RPN's losses stay finite.
    "nan_proposals": ("rpn.deltas", lambda module, inputs, output: output if output.requires_grad else output * NAN),
}


def _no_things(target, num_stuff):
    ids = torch.ones_like(target.ids)
    return replace(
        target, ids=ids, classes=torch.tensor([VOID, 0]), boxes=target.boxes[:0], crowd_boxes=target.boxes[:0]
    )


def _only_crowds(target, num_stuff):
    whole = torch.tensor([[0.0, 0.0, target.ids.shape[1], target.ids.shape[0]]])
    return replace(_no_things(target, num_stuff), classes=torch.tensor([VOID, num_stuff]), crowd_boxes=whole)


def _only_void(target, num_stuff):
    return replace(_no_things(target, num_stuff), ids=torch.zeros_like(target.ids), classes=torch.tensor([VOID]))


LABELS = {
    "no_things": _no_things,
    "only_crowds": _only_crowds,
    "only_void": _only_void,
    "negative_widths": lambda target, _: replace(target, boxes=target.boxes[:, [2, 1, 0, 3]]),
}
