"""Servers on loopback, and a predictor whose answer is known."""

import io
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.inference.test_overlaps import CROSSING, painted
from upsnet.config import DataConfig, TestConfig
from upsnet.data.opening import open_training
from upsnet.inference.prediction import Prediction
from upsnet.serving import LABEL_STUDIO_TOKEN, TOKEN, Limits
from upsnet.structures.categories import Categories, Category

RELEASE = Path(__file__).parents[1] / "release"
WEIGHTS, OTHER_WEIGHTS = (RELEASE / version / "finished/model.safetensors" for version in ("0.1.0", "0.2.0"))
ONNX = RELEASE / "0.2.0/model.onnx"
PHOTOS = sorted((RELEASE / "0.1.0/scenes/val").iterdir())
MARKUP = "=<u>dog</u>"


def needs_the_extra():
    """Skip the calling module without the packages of `upsnet[serve]`, and return the HTTP client's."""
    return [pytest.importorskip(name) for name in ("fastapi", "uvicorn", "httpx2")][-1]


def image_file(height=40, width=60, format="PNG", **options):
    Image.new("RGB", (width, height), "grey").save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


class Known:
    """A predictor of 60x40 pixels: background, sky in two parts, a car with a hole, and a dog in two parts.

    It works only while `may_run` is set.
    """

    stuff = (Category(9, "background", False), Category(4, "sky", False))
    categories = Categories((*stuff, Category(7, "car", True), Category(0, MARKUP, True)))
    test = TestConfig(score_threshold=0.05)

    def __init__(self):
        self.ids = np.ones((40, 60), np.int32)
        self.ids[:8, :20] = self.ids[:6, 30:] = 2
        self.ids[12:32, 4:26] = 3
        self.ids[18:24, 10:16] = 1
        self.ids[14:22, 34:42] = self.ids[30:, 50:] = 4
        self.calls, self.may_run = 0, threading.Event()
        self.may_run.set()

    def __call__(self, image, score_threshold=None):
        return self.predict(np.array(image))

    def predict(self, pixels, name=None):
        self.calls += 1
        assert self.may_run.wait(120)
        return Prediction(pixels, self.ids, np.arange(4), np.float32([1, 1, 0.9, 0.7]), self.categories)


class Crossing(Known):
    """Its cars lie across each other, as `CROSSING`."""

    def predict(self, pixels, name=None):
        return painted(self.categories, *CROSSING)


@contextmanager
def running(weights=WEIGHTS, *, predictor=None, token="", limits=None, as_public=False, **options):
    """Serve on a thread, and yield a client, which has the `worker`. `as_public` guards as if beyond loopback."""
    import httpx2

    from upsnet.serving.app import create_app
    from upsnet.serving.guard import Access
    from upsnet.serving.server import create_server, listen
    from upsnet.serving.worker import Model, Worker

    with pytest.MonkeyPatch.context() as patch:
        if predictor:
            patch.setattr(Worker, "_load", lambda _: Model(predictor, "known"))
        worker = Worker(Path(weights), "cpu", [], limits or Limits())
    listener, access = listen("127.0.0.1", 0, token)
    server = create_server(create_app(worker, Access(token, None) if as_public else access, **options))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with httpx2.Client(base_url=address, timeout=120, trust_env=False) as client:
            client.worker = worker
            yield client
    finally:
        server.should_exit = True
        thread.join(120)


@contextmanager
def command(*words, before="", **variables):
    """Run `upsnet serve` after the Python statements `before`, and yield its process and its address."""
    script = f"import os, signal, sys\n{before}\nfrom upsnet.cli import main; sys.exit(main())"
    inherited = {name: value for name, value in os.environ.items() if name not in (TOKEN, LABEL_STUDIO_TOKEN)}
    words = [sys.executable, "-c", script, "serve", "--port", "0", *map(str, words)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=inherited | variables) as process:
        try:
            lines = ""
            while not (found := re.search(r"Serving .* at (\S+)", lines)):
                line = process.stderr.readline()
                assert line, lines
                lines += line
            yield process, found[1]
        finally:
            process.kill()


@contextmanager
def site(answer):
    """Serve `answer(method, path, headers, body) -> (status, headers, body)`. Yield the address and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = self.command, self.path, self.headers, self.rfile.read(int(self.headers["content-length"] or 0))
            requests.append(request)
            status, headers, body = answer(*request)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def read_back(root, stuff):
    """Return the class's name and the mask of each segment that training would see in a data set, by image."""
    split, _ = open_training(DataConfig(root=root, stuff=stuff, holdout=0))
    return [
        [(split.categories[kind].name, sample.ids == id_) for id_, kind in enumerate(sample.classes, 1)]
        for sample in map(split.read, range(len(split)))
    ]
