"""Training from Python: in this process, in a script, on several ranks and in a notebook."""

import faulthandler
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading

import cv2
import numpy as np
import psutil
import pytest
import torch

import upsnet
from tests.training.jobs import ENVIRONMENT, ROOT, TINY
from tests.training.watching import RUN, At, Recorder
from upsnet.errors import DivergedError, InputError
from upsnet.storage.integrity import read_json_lines
from upsnet.weights.model_file import read_model


def process_state():
    logger = logging.getLogger("upsnet")
    return {
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "faulthandler": faulthandler.is_enabled(),
        "threads": ({thread.ident for thread in threading.enumerate()}, torch.get_num_threads(), cv2.getNumThreads()),
        "children": {child.pid for child in psutil.Process().children()},
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        ),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "logging": (
            logger.level,
            logger.propagate,
            [*logger.handlers],
            [*logging.root.handlers],
            logging.root.manager.disable,
        ),
        "others": (dict(os.environ), torch.is_grad_enabled(), sys.excepthook, sys.stdout, sys.stderr),
    }


def test_the_process_is_left_as_it_was_found(train, scenes, monkeypatch):
    monkeypatch.setattr("upsnet.training.api.keep_freed_memory", pytest.fail)
    train("train.steps=1", "output=first")  # importing torch's compiler sets an environment variable
    before = process_state()
    result = train("train.steps=2", "train.final_eval=true")
    train("train.steps=2", "output=workers", "data.workers=1")
    assert upsnet.evaluate(result.weights)["pq"] == result.metrics["pq"]
    upsnet.load(result.weights)(next((scenes / "val").iterdir()))
    with pytest.raises(DivergedError):
        train(
            "output=diverged", "train.optimizer=sgd", "train.lr=1e30", "train.max_bad_steps=1", "train.max_rollbacks=0"
        )
    with pytest.raises(ZeroDivisionError):
        train("output=failed", callbacks=[At(1, lambda: 1 / 0)])
    with pytest.raises(KeyboardInterrupt, match="after step 2, which is saved"):
        train("output=failed", callbacks=[At(1, lambda: signal.raise_signal(signal.SIGINT))])
    with pytest.raises(KeyboardInterrupt, match="after the last step"):
        train("output=failed", callbacks=[At(8, lambda: signal.raise_signal(signal.SIGINT))])
    assert process_state() == before


def test_callbacks_get_named_metrics_and_the_result(train, scenes):
    seen, settings = Recorder(), {"data.root": scenes, "output": RUN, "train.steps": 4, "train.validate_every": 2}
    result = upsnet.train(TINY, settings, [seen])
    assert seen.results == [result] and (result.folder, result.weights) == (RUN, RUN / "model.safetensors")
    assert result.metrics.items() <= json.loads((RUN / "eval/metrics.json").read_text()).items()
    assert list(seen.validations) == [2, 4] and seen.validations[4]["pq"] == result.metrics["pq"]
    lines = read_json_lines(RUN / "metrics.jsonl")
    assert [line.pop("step") for line in lines] == list(seen.steps) == [1, 2, 3, 4]
    assert all(line.items() < metrics.items() for line, metrics in zip(lines, seen.steps.values(), strict=True))


def test_a_callback_ends_the_run_at_its_step(train):
    result = train("train.log_every=2", "train.final_eval=true", callbacks=[At(3, lambda: True)])
    model = read_model(result.weights)
    assert (model.step, model.unfinished, result.finished, result.metrics["images"]) == (3, False, True, 3)
    assert [line["step"] for line in read_json_lines(RUN / "metrics.jsonl")] == [2, 3]
    assert train("train.log_every=2", "train.final_eval=true") == result


@pytest.mark.parametrize("callback", [Recorder, print, object()], ids=["class", "function", "object"])
def test_what_is_no_callback_is_refused(train, callback):
    with pytest.raises(InputError, match="on_step, on_validation, on_end"):
        train(callbacks=[callback])


@pytest.mark.parametrize(
    "call", ["upsnet.train('demo', {'train.stepz': 1})", "upsnet.cli.main(['train', '--cfg', 'demo', 'train.stepz=1'])"]
)
def test_a_mistyped_key_is_refused_before_torch_is_imported(call):
    program = f"import sys, upsnet.cli; sys.modules['torch'] = sys.modules['numpy'] = None; {call}"
    assert (
        "Did you mean `train.steps`"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


SCRIPT = """
import upsnet

class Enough:
    def on_validation(self, step, metrics):
        print("the callback is called at step", step, flush=True)
        return True

settings = {{"data.root": "{data}", "train.validate_every": 2, "train.final_eval": False}}
for name in ("failing", "run"):
    try:
        result = upsnet.train("{cfg}", settings | {{"output": name}}, [Enough()])
        print("returned", result.weights, result.weights.exists(), flush=True)
    except Exception as error:
        print("raised", str(error).splitlines()[-1], flush=True)
"""


def test_several_ranks_raise_and_return_together(ranks_place):
    """Each meets the others twice in one process."""
    (ranks_place.folder / "script.py").write_text(SCRIPT.format(data=ranks_place.data, cfg=TINY))
    faults = [{"do": "raise", "samples": [3], "once": True}]
    result = ranks_place.train(arguments=["--script", "script.py"], ranks=2, faults=faults).expect()
    result.says("the injected error", "returned run/model.safetensors True", times=2).says("the callback is called")
    assert read_model(ranks_place.run / "model.safetensors").step == 2


def test_the_example_notebook_trains_sweeps_and_predicts(scenes, tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "examples/sweep.ipynb", as_version=4)
    # Its first cell sets what to train. Workers too must do without a `__main__` guard.
    (settings,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source = f"experiment, settings = {str(TINY)!r}, {{'train.steps': 3, 'data.workers': 1}}"
    for name, value in (ENVIRONMENT | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 2
    assert any("Training" in output.get("data", {}).get("text/plain", "") for output in outputs)  # the bar
    assert any("image/png" in output.get("data", {}) for output in outputs)
