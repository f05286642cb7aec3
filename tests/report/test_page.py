import json
import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.evaluation.helpers import category, copy_labels, save_untrained_model, segments, validation, write_split
from upsnet.report import write_report
from upsnet.report.charts import line_chart
from upsnet.storage.integrity import tensor_checksum
from upsnet.weights.model_file import read_model

MARKUP = "<u>a & b</u>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def report(folder):
    return Page(write_report(folder).read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    image = (np.kron([[1, 2]], np.ones((32, 24), int)), segments(1, 2))
    categories = [category(1, MARKUP, 1), category(2, "road", 0), category(3, "unicorn", 1)]
    write_split(folder / "data", "val", categories, [image, image, (*image, {"file_name": '"><u>.png'})])
    split = validation(folder / "data", val_split="val")
    checksum = tensor_checksum(read_model(save_untrained_model(folder / "model.safetensors", split.categories)).state)
    metrics = copy_labels(split, folder / "eval", sloppy=True, checksum=checksum)
    steps = [{"step": n, "loss": 9 / n, "lr": 1e-4 * n, "mask_loss": 1 / n} for n in range(1, 100)]
    write_lines(folder / "metrics.jsonl", steps)
    events = [{"step": 5, "kind": kind, "message": f"{kind} {MARKUP}"} for kind in ("skipped_step", "data_repair")]
    write_lines(folder / "events.jsonl", [*events, {"step": 50, "kind": "validation", "message": "", "pq": 12.5}])
    (folder / "config.yaml").write_text(f"output: {MARKUP}")
    return folder, metrics


def test_the_page_shows_the_whole_run(run):
    folder, metrics = run
    page = report(folder)
    titles = ["Loss", "Learning rate", "Validation PQ", "mask_loss"]
    assert page.values("aria-label") == [f"{title} by step" for title in titles]
    assert page.values("id") == [
        *("scores", "training", "classes", "lost", "errors", "confusion", "sizes", "thresholds", "areas", "images"),
        *("events", "best", "worst", "origin", "config"),
    ]
    for figure in (metrics["pq"], metrics["mask_ap"], metrics["per_class"]["road"]["pq"]):
        assert f"{figure:.2f}" in page.text
    assert all(text in page.text for text in ("Trained to step 99", "Skipped steps 1", "Data repairs 1", "unicorn"))


def test_the_page_needs_no_other_file_and_users_text_stays_text(run):
    page = report(run[0])
    assert len(page.values("src")) == len(list(run[0].glob("eval/*/*.jpg"))) > 9
    assert all(address.startswith("data:") for address in page.values("src") + page.values("href"))
    assert "url(" not in page.text
    assert not {"u", "script"} & {tag for tag, _ in page.tags}
    assert page.text.count(MARKUP) >= 9 and page.text.count('"><u>.png') >= 2


def test_a_browser_shows_the_pictures_and_curves(run, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    shutil.copy(write_report(run[0]), tmp_path)
    (tmp_path / "probe.html").write_text(
        """<iframe src="report.html" width="400" onload="const d = this.contentDocument; document.title = [
        [...d.images].filter(i => i.naturalWidth).length,
        [...d.querySelectorAll('polyline:not(.raw)')].filter(p => p.getBBox().width > 100).length,
        d.documentElement.scrollWidth <= 400]"></iframe>"""
    )
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    flags += " allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    done = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert f"<title>{len(list(run[0].glob('eval/*/*.jpg')))},3,true</title>" in done.stdout, done.stderr


def test_a_run_that_never_took_a_step_has_a_page(tmp_path):
    page = report(tmp_path)
    assert "No step has been logged" in page.text
    assert "no evaluation yet" in page.text


def test_a_run_that_died_in_mid_line_has_a_page(tmp_path, caplog):
    losses = [1, None, math.nan, math.inf, 1e38]
    write_lines(tmp_path / "metrics.jsonl", [{"step": n, "loss": loss, "lr": 0} for n, loss in enumerate(losses)])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 1, "crc32": 1}\n{"step": 6, "lo')
    page = report(tmp_path)
    assert "Trained to step 4" in page.text and "unfinished" in page.text
    assert [len(points.split()) for points in page.values("points")] == [2, 5]
    assert "metrics.jsonl, line 6" in caplog.text


def test_the_validation_curve_keeps_to_the_latest_data(tmp_path):
    events = [{"step": n, "kind": "validation", "pq": n, "data": data, "images": 7} for n, data in enumerate("aabbb")]
    write_lines(tmp_path / "events.jsonl", events)
    page = report(tmp_path)
    assert page.values("aria-label") == ["Validation PQ on 7 images by step"]
    assert len(page.values("cx")) == 3


def test_the_page_of_a_long_run_stays_small(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": n, "loss": 1 / n} for n in range(1, 10_000)])
    write_lines(tmp_path / "events.jsonl", [{"step": n, "kind": "skipped_step", "message": "x"} for n in range(5000)])
    assert "Skipped steps 5000" in report(tmp_path).text
    assert (tmp_path / "report.html").stat().st_size < 100_000


def test_a_point_lies_where_the_axes_say():
    chart = line_chart("PQ", [(0, 3), (400, 20), (1000, 37)], 540)
    x, y = ({text: place for place, text in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert chart.dots[1] == (x["400"], y["20"])
    assert (x["1k"], y["0"], y["40"]) == (chart.right, chart.bottom, chart.top)
