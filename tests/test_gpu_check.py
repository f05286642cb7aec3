import re
import sys

import pytest
import torch
from torch.nn import functional as F

from tools import compare_devices, gpu_check
from tools.gpu_check import Check, Stage
from upsnet.nms import backends


@pytest.mark.slow
def test_the_rehearsal_passes_every_stage(capsys):
    pytest.importorskip("horovod")
    code = gpu_check.main(["--device", "cpu", "--timeout", "900"])
    table = capsys.readouterr().out
    assert code == 0, table
    for engine in ("torch", "Horovod"):
        assert re.search(rf"pass  train with {engine} .* 2 rank.* images/s, peak memory \d", table)
    assert len(re.findall(r"pass  time (small|large).* [\d.]+ images/s", table)) == 4
    assert table.endswith("Passed all 15 stages.\n")


def test_each_kind_of_failure_fails_the_table_and_later_stages_still_run(tmp_path, capsys):
    def script(source, timeout=300):
        return lambda: Check(tmp_path, "cpu", 2, timeout)._run([sys.executable, "-c", source]).strip()

    stages = [
        Stage("crashes", script("raise SystemExit('the reason')")),
        Stage("needs it", script("pass"), needs="crashes"),
        Stage("hangs", script("import time; time.sleep(600)", timeout=0.2)),
        Stage("falls back", script("print('the operators use a slower torch path')")),
        Stage("leaves no file", (tmp_path / "metrics.json").read_text),
        Stage("works", script("print('a note')")),
    ]
    assert gpu_check.show_table(gpu_check.run_stages(stages)) == 1
    shown = capsys.readouterr().out
    assert re.findall(r"^(pass|FAIL)  ", shown, re.MULTILINE) == [*["FAIL"] * 5, "pass"]
    for text in ("\nthe reason", "not run, as `crashes` failed", "no end within", "a note", "FAILED: 5 of 6 stages."):
        assert text in shown


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_wrong_gradient_on_the_gpus_branch_fails_the_comparison(tmp_path, monkeypatch, capsys, factor):
    check, interpolate = Check(tmp_path, "cpu", 2, 300), F.interpolate
    check.generate()

    def faulty(*arguments, **options):
        output = interpolate(*arguments, **options)
        if not backends.takes_cpu_kernel(output.device, output.dtype) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)
        return output

    monkeypatch.setattr(F, "interpolate", faulty)
    monkeypatch.setattr(sys, "argv", ["compare_devices.py", "--device", "cpu", "r50_coco", *check.settings])
    with torch.random.fork_rng(devices=[]):
        assert compare_devices.main() == 1
    assert re.search(r"the gradient of \w+ by (inf|\d\.\de-0[12])", capsys.readouterr().out)
