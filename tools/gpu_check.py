"""`make gpu-check`: the first day on a GPU machine, offline, ending in one table.

It checks the kernels, compares a pass with the CPU's, trains `r50_coco` on every card with each installed engine, and
then resumes, evaluates and predicts. Last, it times `small` and `large` in training and in prediction. The data is
generated, and the backbones' weights are random.
`--device cpu` rehearses every stage with a narrow network on two CPU ranks.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from safetensors.torch import save_file

from upsnet.config import load_config
from upsnet.data.scenes import write_scenes
from upsnet.model.backbones.vit import ViT

ROOT = Path(__file__).resolve().parents[1]
UPSNET = [sys.executable, "-m", "upsnet"]
STEPS, MORE_STEPS, VAL_IMAGES = 20, 4, 4
SIDE = 1024  # of the square scenes, which then have as many pixels as COCO's largest, 800x1333
NARROW_SIDE, NARROW_WIDTH = 64, 8
TIMED_STEPS, TIMED_IMAGES, PHOTO_SIDE = 60, 200, 512  # for `small` and `large`
NARROW = [
    *(f"model.backbone.width={NARROW_WIDTH}", "model.fpn.channels=16", "model.semantic_head.channels=[8,8]"),
    *("model.rpn.anchor_sizes=[12,24,48,96,192]", "model.rpn.train_proposals=32", "model.rpn.test_proposals=32"),
    *("model.box_head.width=16", "model.box_head.sampled_rois=16", "model.mask_head.channels=8"),
    *("test.stuff_area_limit=16", "data.workers=0"),
]
NARROW_VIT = "model.backbone.options={width: 64, blocks: [1]}"


class StageFailed(Exception):
    """A stage's result is wrong. The message goes into the table."""


class Stage(NamedTuple):
    name: str
    run: Callable[[], str]  # returns a note for the table, or raises `StageFailed`
    needs: str | None = None  # the stage whose files it uses


class Row(NamedTuple):
    name: str
    passed: bool
    seconds: float
    note: str


def write_random_resnet(path: Path, width: int, depth: int = 50) -> None:
    """A ResNet whose blocks start near the identity, so that it trains stably although its norms are frozen."""
    generator, state = torch.Generator().manual_seed(0), {}
    with torch.device("meta"):
        layout = torchvision.models.get_model(f"resnet{depth}").state_dict()
    for name, tensor in layout.items():
        shape = [side * width // 64 if side >= 64 else side for side in tensor.shape]
        if tensor.ndim == 4:
            state[name] = torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
        elif tensor.ndim == 1 and not name.startswith("fc."):
            value = 0.25 if name.endswith("bn3.weight") else float(name.endswith(("weight", "var")))
            state[name] = torch.full(shape, value)
    save_file(state, path)


def write_random_dinov2(path: Path, recipe: str, settings: list[str]) -> None:
    """The ViT that a recipe names, laid out as DINOv2's files are. Its blocks start near the identity."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        state = ViT(load_config(recipe, settings).model.backbone, 3).state_dict()
    state |= {name: 0.1 * tensor for name, tensor in state.items() if ".scale" in name}
    state["pos_embed"] = torch.cat([state["cls_token"], state["pos_embed"].flatten(0, 1)])[None]
    save_file(state, path)


@dataclass
class Check:
    """The stages. Each runs the commands that a user would, in `folder`."""

    folder: Path
    device: str
    ranks: int
    timeout: float  # seconds for one command

    @property
    def rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def settings(self) -> list[str]:
        side = NARROW_SIDE if self.rehearsal else SIDE
        return [
            *(f"data.root={self.folder / 'scenes'}", f"data.sizes=[{side}]", f"test.size={side}"),
            f"model.backbone.weights={self.folder / 'resnet.safetensors'}",
            *(f"train.batch_size={self.ranks}", "train.lr=0.002", "train.warmup_steps=5", "train.decay_steps=[1000]"),
            *("train.log_every=1", "train.validate_every=null", "train.final_eval=false", "train.keep_checkpoints=1"),
            *(NARROW if self.rehearsal else []),
        ]

    def stages(self) -> list[Stage]:
        engines = ["torch", *(["Horovod"] if importlib.util.find_spec("horovod") else [])]
        first = "train with torch"
        return [
            Stage("doctor", self.doctor),
            Stage("kernels", self.kernels),
            Stage("generate data and weights", self.generate),
            Stage("losses and gradients", self.against_cpu, "generate data and weights"),
            *(Stage(f"train with {name}", partial(self.train, name), "generate data and weights") for name in engines),
            Stage("evaluate", self.evaluate, first),
            Stage("predict", self.predict, first),
            Stage(f"resume with {engines[-1]} in float16", partial(self.resume, engines[-1], "float16"), first),
            Stage("resume with torch in bfloat16", partial(self.resume, "torch", "bfloat16"), first),
            Stage("resume compiled", self.compiled, first),
            *(
                stage
                for recipe in ("small", "large")
                for stage in (
                    Stage(f"time {recipe}", partial(self.time_training, recipe), "generate data and weights"),
                    Stage(f"time {recipe}'s prediction", partial(self.time_prediction, recipe), f"time {recipe}"),
                )
            ),
        ]

    def doctor(self) -> str:
        output = self._run([*UPSNET, "doctor"])
        print(output, flush=True)
        return "no GPU was asked for" if self.rehearsal else self._find(r"GPU 0 +(.*)", output, "GPU")

    def kernels(self) -> str:
        """The tests that put tensors on the GPU. Those of the CPU's instruction sets and the emulation are left out."""
        files = [
            "tests/nms/test_suppression.py",
            *(
                []
                if self.rehearsal
                else ["tests/operators", "tests/nms/test_choice.py::test_on_a_card_each_kernel_passes_and_is_timed"]
            ),
        ]
        chosen = "torch" if self.rehearsal else "not (emulated or portable or avx)"
        output = self._run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files], ROOT)
        return f"{self._find(r'([0-9]+) passed', output, 'passed test')} tests against slow references"

    def generate(self) -> str:
        side = NARROW_SIDE if self.rehearsal else SIDE
        write_scenes(self.folder / "scenes", train=32, val=VAL_IMAGES, size=side)
        write_random_resnet(self.folder / "resnet.safetensors", NARROW_WIDTH if self.rehearsal else 64)
        write_random_resnet(self.folder / "resnet18.safetensors", NARROW_WIDTH if self.rehearsal else 64, depth=18)
        train, val, size = (8, 8, NARROW_SIDE) if self.rehearsal else (32, TIMED_IMAGES, PHOTO_SIDE)
        write_scenes(self.folder / "photos", train=train, val=val, size=size)
        return f"scenes of {side}x{side} and {size}x{size} pixels"

    def against_cpu(self) -> str:
        smaller = [] if self.rehearsal else ["data.sizes=[384]"]  # for the CPU's sake
        script = [sys.executable, str(ROOT / "tools/compare_devices.py"), "--device", self.device, "r50_coco"]
        return self._find(r"(worst: .*)", self._run([*script, *self.settings, *smaller]), "comparison")

    def train(self, engine: str) -> str:
        note, losses = self._train(engine, engine, STEPS)
        first, last = statistics.mean(losses[:5]), statistics.mean(losses[-5:])
        if not last < first:
            raise StageFailed(f"the loss did not fall: {first:.2f} to {last:.2f}")
        return f"loss {first:.2f} to {last:.2f}, {note}"

    def resume(self, engine: str, precision: str, *settings: str) -> str:
        """Go on with the torch engine's run."""
        if precision == "bfloat16" and not self.rehearsal and torch.cuda.get_device_capability() < (8, 0):
            return "not run: this card has no bfloat16"
        before = self._losses("torch")
        note, losses = self._train(engine, "torch", len(before) + MORE_STEPS, f"train.precision={precision}", *settings)
        if losses[: len(before)] != before or not statistics.mean(losses[len(before) :]) < statistics.mean(before[:5]):
            raise StageFailed("it did not go on from where the run was")
        return note

    def compiled(self) -> str:
        if self.rehearsal:
            return "not run: the tests have the CPU's compiler"
        return replace(self, timeout=3 * self.timeout).resume("torch", "float16", "train.compile=true")

    def evaluate(self) -> str:
        self._run([*UPSNET, "eval", "--weights", "torch/model.safetensors", "--device", self.device, "output=scores"])
        metrics = json.loads((self.folder / "scores/eval/metrics.json").read_text())
        if metrics["images"] != VAL_IMAGES or not metrics["miou"] > 0:
            raise StageFailed(f"mIoU is {metrics['miou']} on {metrics['images']} of {VAL_IMAGES} images")
        return f"mIoU {metrics['miou']:.1f} after {STEPS} steps"

    def predict(self) -> str:
        options = ["--weights", "torch/model.safetensors", "--device", self.device, "--output", "pictures"]
        self._run([*UPSNET, "predict", *options, "scenes/val"])
        annotations = json.loads((self.folder / "pictures/panoptic.json").read_text())["annotations"]
        if (count := sum(bool(each["segments_info"]) for each in annotations)) != VAL_IMAGES:
            raise StageFailed(f"{count} of {VAL_IMAGES} images have segments")
        return f"{count} images"

    def time_training(self, recipe: str) -> str:
        """Time a recipe on one card. Its first third of the steps, which tune the kernels, do not count."""
        narrow = [*NARROW, NARROW_VIT] if self.rehearsal else []
        write_random_dinov2(vit := self.folder / f"{recipe}.safetensors", recipe, narrow)
        steps = 6 if self.rehearsal else TIMED_STEPS
        settings = [
            *("data.root=photos", f"output={recipe}", f"model.backbone.weights={vit.name},resnet18.safetensors"),
            *(f"train.steps={steps}", f"train.log_every={steps // 3}", "train.validate_every=null"),
            *("train.final_eval=false", "tune.score_threshold=false", "tune.stuff_area_limit=false"),
        ]
        output = self._run([*UPSNET, "train", "--cfg", recipe, *settings, *narrow])
        if not self.rehearsal:
            self._find("with a GPU each", output, "GPU")
        if len(losses := self._losses(recipe)) != 3 or not all(map(math.isfinite, losses)):
            raise StageFailed(f"its losses were {losses}")
        lines = re.findall(r"([0-9.]+) images/s +waiting for data ([0-9]+)%", output)[-2:]
        speed, waiting = (statistics.mean(map(float, column)) for column in zip(*lines, strict=True))
        memory = self._find(r"peak memory ([0-9.]+ GB)", output, "peak memory")
        return f"{speed:.1f} images/s, waiting for data {waiting:.0f}%, peak memory {memory}"

    def time_prediction(self, recipe: str) -> str:
        """Time `upsnet predict` with overlays, from the first quarter of its id maps to the last."""
        options = ["--weights", f"{recipe}/model.safetensors", "--device", self.device, "--output", f"{recipe}-out"]
        self._run([*UPSNET, "predict", *options, "photos/val"])
        times = sorted(path.stat().st_mtime for path in (self.folder / f"{recipe}-out/panoptic").glob("*.png"))
        if len(times) != (count := len([*(self.folder / "photos/val").iterdir()])):
            raise StageFailed(f"{len(times)} of {count} images have an id map")
        times = times[count // 4 :]
        return f"{(len(times) - 1) / (times[-1] - times[0]):.1f} images/s, from file to file"

    def _train(self, engine: str, run: str, steps: int, *settings: str) -> tuple[str, list[float]]:
        """Train the run up to `steps`. Returns a note on speed and memory, and the loss of each step."""
        if engine == "Horovod":
            script = [sys.executable, str(ROOT / "upsnet/train_hvd.py")]
            command = [sys.executable, "-m", "horovod.runner.launch", "-np", str(self.ranks), *script]
        else:
            command = [*UPSNET, "train", "--devices", str(self.ranks)]
        start = len(self._losses(run))
        command += ["--cfg", "r50_coco", *self.settings, f"output={run}", f"train.steps={steps}", *settings]
        output = self._run(command)
        self._find(
            rf"Training from step {start} .* on {self.ranks} rank", output, f"start at step {start} on all ranks"
        )
        if not self.rehearsal:
            self._find("with a GPU each", output, "GPU")
        if self.rehearsal or self.ranks == 1:
            link = "no NCCL"
        else:
            link = f"NCCL {self._find(r'NCCL version ([0-9.]+)', output, 'use of NCCL')}"
        losses = self._losses(run)
        if len(losses) != steps or not all(map(math.isfinite, losses)):
            raise StageFailed(f"{sum(map(math.isfinite, losses))} of {steps} steps had a finite loss")
        speed = statistics.median(map(float, re.findall(r"([0-9.]+) images/s", output)))
        memory = self._find(r"peak memory ([0-9.]+ GB)", output, "peak memory")
        return f"{self.ranks} rank(s), {link}, {speed:.1f} images/s, peak memory {memory}", losses

    def _losses(self, run: str) -> list[float]:
        path = self.folder / run / "metrics.jsonl"
        return [json.loads(line)["loss"] for line in path.read_text().splitlines()] if path.exists() else []

    def _run(self, command: list[str], cwd: Path | None = None) -> str:
        """What the command printed. If it fails, all of that is shown."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "NCCL_DEBUG": "WARN", "COLUMNS": "1000"}
        environment["UPSNET_CACHE"] = str(self.folder / "cache")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        if self.rehearsal:
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        code, output = run_with_timeout(command, cwd or self.folder, environment, self.timeout)
        if code != 0 or "slower torch path" in output:
            print(f"$ {shlex.join(command)}\n{output}", flush=True)
            ended = f"no end within {self.timeout:g} s" if code is None else f"exit code {code}"
            raise StageFailed(f"{'the CUDA kernels were not used' if code == 0 else ended}; its output is above")
        return output

    @staticmethod
    def _find(pattern: str, output: str, what: str) -> str:
        if not (found := re.search(pattern, output)):
            print(output, flush=True)
            raise StageFailed(f"its output, which is above, shows no {what}")
        return found[found.lastindex or 0]


def run_with_timeout(command: list[str], cwd: Path, env: dict[str, str], timeout: float) -> tuple[int | None, str]:
    """The exit code, or None if the command had to be ended, and its output."""
    with tempfile.TemporaryFile() as log:  # a pipe would stay open for as long as any stuck rank lives
        job = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log, start_new_session=True)
        code = None
        try:
            with suppress(subprocess.TimeoutExpired):
                code = job.wait(timeout)
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                if job.poll() is None:
                    os.killpg(job.pid, number)
                    with suppress(subprocess.TimeoutExpired):
                        job.wait(10)
        log.seek(0)
        return code, log.read().decode(errors="replace")


def run_stages(stages: Sequence[Stage]) -> list[Row]:
    """Run every stage that can run, whatever has failed before it."""
    rows: dict[str, Row] = {}
    for name, run, needs in stages:
        print(f"== {name}", flush=True)
        started = time.monotonic()
        try:
            if needs and not rows[needs].passed:
                raise StageFailed(f"not run, as `{needs}` failed")
            passed, note = True, run()
        except StageFailed as failure:
            passed, note = False, str(failure)
        except Exception as error:  # the table must still be shown
            sys.excepthook(type(error), error, error.__traceback__)
            passed, note = False, f"{type(error).__name__}; its traceback is above"
        rows[name] = Row(name, passed, time.monotonic() - started, note)
    return list(rows.values())


def show_table(rows: Sequence[Row]) -> int:
    """Print the table, and return the exit code."""
    width, failed = max(len(row.name) for row in rows), sum(not row.passed for row in rows)
    print()
    for row in rows:
        print(f"{'pass' if row.passed else 'FAIL'}  {row.name:<{width}}  {row.seconds:4.0f} s  {row.note}")
    print(f"\n{f'FAILED: {failed} of' if failed else 'Passed all'} {len(rows)} stages.")
    return int(bool(failed))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--timeout", type=float, default=240, help="seconds after which one command counts as hung")
    args = parser.parse_args(argv)
    ranks = 2 if args.device == "cpu" else torch.cuda.device_count()
    if not ranks:
        sys.exit(
            "torch sees no GPU here. `upsnet doctor` says why, and `make gpu-check DEVICE=cpu` rehearses the check."
        )
    with tempfile.TemporaryDirectory(prefix="upsnet-gpu-check-") as folder:
        return show_table(run_stages(Check(Path(folder), args.device, ranks, args.timeout).stages()))


if __name__ == "__main__":
    sys.exit(main())
