"""`make demo`: generate scenes, train on two Horovod ranks, score unseen scenes and draw them."""

import subprocess
import sys
from pathlib import Path

import torch

from upsnet.config import load_config
from upsnet.data.scenes import write_scenes

TRAIN_SCRIPT = Path(__file__).resolve().parents[1] / "upsnet/train_hvd.py"


def run(*command: str | Path) -> None:
    print("$", *command, flush=True)
    if code := subprocess.run(command, check=False).returncode:
        sys.exit(code)


def main() -> None:
    config = load_config("demo")
    scenes, pictures = config.data.root, config.output / "pictures"
    assert isinstance(scenes, Path)
    if not (scenes / "annotations/panoptic_val.json").exists():
        print(f"Generating scenes in {scenes}", flush=True)
        write_scenes(scenes, train=1000, val=40, size=256)
    # NCCL cannot put two ranks on one card.
    devices = ["env", "CUDA_VISIBLE_DEVICES="] if torch.cuda.device_count() == 1 else []
    run(*devices, "horovodrun", "--gloo", "-np", "2", "python", TRAIN_SCRIPT, "--cfg", "demo")
    run("upsnet", "predict", "--weights", config.output / "model.safetensors", "--output", pictures, scenes / "val")
    print(f"Pictures are in {pictures}, and the report is {config.output / 'report.html'}")


if __name__ == "__main__":
    main()
