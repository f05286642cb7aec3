"""Running an earlier release beside this one, for the benchmarks."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def baseline_folder(baseline: str) -> Path:
    """A built checkout: the folder itself, or one made from that commit, once, in runs/baselines/."""
    if Path(baseline).is_dir():
        return Path(baseline).resolve()
    folder = ROOT / "runs/baselines" / baseline
    if not (folder / "built").exists():
        archive = subprocess.run(["git", "archive", baseline], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        python(folder, ["lib/compile.py"], threads=1)
        (folder / "built").touch()
    return folder


def python(checkout: Path, arguments: Sequence[object], threads: int, text: str = "") -> str:
    """The output of a fresh interpreter that imports upsnet from `checkout`."""
    variables = {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": str(threads), "ORT_DISABLE_TELEMETRY": "1"}
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.check_output(command, cwd=checkout, env=environment, input=text, text=True)
