"""The API, its limits and its guards, over real connections."""

import io
import json
import os
import shutil
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

import upsnet
from tests.serving.helpers import (
    ONNX,
    OTHER_WEIGHTS,
    PHOTOS,
    WEIGHTS,
    Crossing,
    Known,
    command,
    image_file,
    needs_the_extra,
    running,
    wait_for,
)
from upsnet.cli import main
from upsnet.serving import LABEL_STUDIO_TOKEN, TOKEN, Limits

httpx2 = needs_the_extra()

SEGMENT = "/v1/segment"
BEYOND_LINUX = """sys.modules["torch"] = sys.modules["resource"] = None
del os.fork, os.sched_getaffinity, signal.SIGUSR1"""


@pytest.fixture(scope="module")
def server():
    with running(limits=Limits(bytes=1_000_000, pixels=100_000)) as client:
        yield client


@pytest.fixture(scope="module")
def predictor():
    return upsnet.load(WEIGHTS, "cpu")


def begin(address, length, *headers):
    """Open a connection, and send only the head of a request."""
    url = httpx2.URL(address)
    connection = socket.create_connection((url.host, url.port), 120)
    lines = [f"POST {SEGMENT} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers, "", ""]
    connection.sendall("\r\n".join(lines).encode())
    return connection


def test_each_of_many_clients_gets_the_predictors_answer(server, predictor):
    files = [photo.read_bytes() for photo in PHOTOS]
    (exif := Image.Exif())[274] = 6
    Image.open(PHOTOS[0]).save(turned := io.BytesIO(), "JPEG", exif=exif)
    tifffile.imwrite(deep := io.BytesIO(), np.array(Image.open(PHOTOS[1]).convert("L")).astype(np.uint16) * 200)
    files += [turned.getvalue(), deep.getvalue()]
    expected = [predictor(content).to_json() for content in files]
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda content: server.post(SEGMENT, content=content).text, files * 3))
    assert answers == expected * 3 and len(set(expected)) == len(files)


def test_parameters_apply_to_one_request(server, predictor):
    def post(**parameters):
        return server.post(SEGMENT, content=PHOTOS[0].read_bytes(), params=parameters)

    usual, strict = predictor(PHOTOS[0]), predictor(PHOTOS[0], score_threshold=1)
    assert post(score_threshold=1, shapes="rle").text == strict.to_json("rle") != usual.to_json("rle")
    assert post(shapes="none").text == usual.to_json(None)
    for name, value in [("shapes", "boxes"), ("score_threshold", 50), ("score_threshold", "nan"), ("threshold", 1)]:
        refusal = post(**{name: value})
        assert refusal.status_code == 422 and name in refusal.json()["detail"]


def test_the_description_fits_the_answers(server, predictor):
    validate, description = pytest.importorskip("jsonschema").validate, server.get("/openapi.json").json()
    photo = PHOTOS[0].read_bytes()
    answers = [server.post(SEGMENT, content=photo, params={"shapes": s}) for s in ("polygons", "rle", "none", "bad")]
    with running(predictor=Crossing()) as other:
        answers.append(other.post(SEGMENT, content=photo))
        assert "whole" in answers[-1].text
    for answer in [*answers, server.post(SEGMENT, content=b"?"), server.get("/health"), server.get("/v1/model")]:
        operation = description["paths"][answer.url.path][answer.request.method.lower()]
        schema = operation["responses"][str(answer.status_code)]["content"]["application/json"]["schema"]
        assert "$ref" in schema
        validate(answer.json(), schema | {"components": description["components"]})
    assert "application/octet-stream" in description["paths"][SEGMENT]["post"]["requestBody"]["content"]
    assert [c["name"] for c in answer.json()["categories"]] == [c.name for c in predictor.categories]


def test_a_bad_image_gets_400_with_the_cause(server):
    tifffile.imwrite(bands := io.BytesIO(), np.ones((5, 20, 30), np.uint8))
    for request, cause in [
        ({"content": b""}, "--data-binary"),
        ({"files": {"image": image_file()}}, "--data-binary"),
        ({"content": b"not a picture"}, "not an image in a known format"),
        ({"content": PHOTOS[0].read_bytes()[:1200]}, "truncated"),
        ({"content": bands.getvalue()}, "5 channel"),
    ]:
        refusal = server.post(SEGMENT, **request)
        assert refusal.status_code == 400 and cause in refusal.json()["detail"]
    assert server.post(SEGMENT, content=image_file(1, 1)).json()["width"] == 1


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "GIF"])
def test_too_many_pixels_get_413_before_they_are_decoded(server, monkeypatch, format):
    assert server.post(SEGMENT, content=image_file(250, 400, format)).status_code == 200
    monkeypatch.setattr("upsnet.io.images._decoded", None)
    for readers_limit in (10**6, 1000):  # the server's is the one to name
        monkeypatch.setattr("upsnet.io.images._check_size.__defaults__", (readers_limit,))
        refusal = server.post(SEGMENT, content=image_file(251, 400, format))
        assert refusal.status_code == 413 and "100,000 pixels" in refusal.json()["detail"]


def test_too_many_bytes_get_413_however_they_are_sent(server):
    for path in (SEGMENT, "/label-studio/predict"):
        for content in (bytes(1_000_001), iter([bytes(600_000)] * 2)):
            refusal = server.post(path, content=content)
            assert refusal.status_code == 413 and "1,000,000 bytes" in refusal.json()["detail"]
    with begin(server.base_url, 10**12) as connection:
        assert b" 413 " in connection.recv(100)
    with pytest.raises(urllib.error.HTTPError, match="413"):  # it sends all before it reads, and has us close
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            str(server.base_url.join(SEGMENT)), bytes(20_000_000)
        )
    assert server.post(SEGMENT, content=bytes(1_000_000)).status_code == 400


def test_on_loopback_foreign_hosts_and_origins_are_refused(server):
    port = server.base_url.port
    for host in (f"localhost:{port}", "LOCALHOST", "[::1]:9000", "127.0.0.1"):
        assert server.get("/health", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
    hosts = [{"Host": host} for host in ("example.test", f"127.0.0.1.example.test:{port}", "localhost.test", "[", "")]
    origins = [{"Origin": origin} for origin in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}")]
    for headers in hosts + origins:
        for path in ("/", "/health", SEGMENT, "/label-studio/setup"):
            refusal = server.request("GET" if len(path) < 8 else "POST", path, headers=headers)
            assert refusal.status_code == 403 and next(iter(headers)) in refusal.json()["detail"]


def test_a_token_guards_all_but_the_page_and_the_health():
    with running(predictor=Known(), token="s3cr\xe9t", as_public=True) as server:
        server.headers["Host"], bearer = "models.example.test", {"Authorization": "Bearer s3cr\xe9t".encode()}
        paths = server.get("/openapi.json", headers=bearer).json()["paths"]
        assert paths[SEGMENT]["post"]["security"]
        routes = [(method, path) for path in paths for method in paths[path]]
        routes += [("post", "/page/segment"), ("get", "/openapi.json"), ("get", "/"), ("get", "/page.js")]
        assert {path for how, path in routes if server.request(how, path).status_code != 401} == {
            *("/health", "/", "/page.js")
        }
        for wrong in ("Bearer s3cr", "Bearer", "Basic ?", "Basic \xe9", "s3cr\xe9t", "Token s3cr\xe9t"):
            assert server.get("/v1/model", headers={"Authorization": wrong.encode()}).status_code == 401
        assert server.post(SEGMENT, content=image_file(), headers=bearer).status_code == 200
        assert server.get("/label-studio/health", auth=("anyone", "s3cr\xe9t")).status_code == 200
        assert server.get("/v1/model", headers=bearer | {"Origin": "http://example.test"}).status_code == 403


def test_a_full_queue_gets_503_while_the_health_is_answered():
    (known := Known()).may_run.clear()
    with running(predictor=known, limits=Limits(queue=5)) as server, ThreadPoolExecutor(4) as clients:
        waiting = [clients.submit(server.post, SEGMENT, content=image_file()) for _ in range(4)]
        wait_for(lambda: server.worker._queued == 4 and server.worker._turns.locked())
        with begin(server.base_url, len(image_file())) as leaving:
            leaving.sendall(image_file())
            wait_for(lambda: server.worker._queued == 5)
            refusal = server.post(SEGMENT, content=image_file())
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert [server.get(path).status_code for path in ("/health", "/label-studio/health", "/v1/model")] == [200] * 3
        known.may_run.set()
        assert [each.result().status_code for each in waiting] == [200] * 4
        wait_for(lambda: not server.worker._queued)
        assert known.calls == 4  # none for the client that left


def test_no_failure_keeps_its_place_in_the_queue(monkeypatch, caplog):
    monkeypatch.setattr("upsnet.serving.guard.STALLED_SECONDS", 0.05)
    with running(predictor=(known := Known()), limits=Limits(queue=1)) as server:
        with begin(server.base_url, 100) as stalled:
            assert b" 408 " in stalled.recv(100)
        monkeypatch.undo()
        with begin(server.base_url, 100):
            wait_for(lambda: server.worker._queued)
        wait_for(lambda: not server.worker._queued)
        assert not caplog.text
        for error, words in [(MemoryError(), "Out of memory"), (KeyError("a bug"), "Internal Server Error")]:
            monkeypatch.setattr(known, "predict", lambda *_, error=error: (_ for _ in ()).throw(error))
            failure = server.post(SEGMENT, content=image_file(), headers={"Connection": "close"})
            assert failure.status_code == 500 and words in failure.text
        monkeypatch.undo()
        assert server.post(SEGMENT, content=image_file()).status_code == 200
    assert "a bug" in caplog.text


def test_a_replaced_file_is_served_and_a_broken_one_is_not(tmp_path, predictor, caplog):
    weights = shutil.copyfile(WEIGHTS, tmp_path / "model.safetensors")
    with running(weights) as server:

        def state():
            return server.get("/v1/model").json()["version"], server.post(SEGMENT, content=PHOTOS[0].read_bytes()).text

        first = state()
        weights.write_bytes(OTHER_WEIGHTS.read_bytes()[:5000])
        assert state() == first and "The earlier model stays" in caplog.text
        assert "The earlier model stays" in server.get("/v1/model").json()["warning"]
        weights.unlink()
        assert state() == first
        shutil.copyfile(OTHER_WEIGHTS, weights)
        version, answer = state()
        assert version != first[0] and answer == upsnet.load(weights, "cpu")(PHOTOS[0]).to_json() != first[1]
        assert not server.get("/v1/model").json()["warning"]


def test_an_onnx_file_is_served_without_torch_and_sigterm_finishes_the_request_in_flight():
    pytest.importorskip("onnxruntime")
    photo = PHOTOS[0].read_bytes()
    with command("--weights", ONNX, before=BEYOND_LINUX) as (process, address):
        with begin(address, len(photo), "Expect: 100-continue") as connection:
            assert b" 100 " in connection.recv(100)
            process.send_signal(signal.SIGTERM)
            watched = psutil.Process(process.pid)
            wait_for(lambda: all(each.status != psutil.CONN_LISTEN for each in watched.net_connections()))
            connection.sendall(photo)
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
        assert b" 200 " in head and json.loads(body) == json.loads(upsnet.load(ONNX)(photo).to_json())
        assert (process.wait(120), process.stderr.read()) == (0, "")


def test_mistakes_are_refused_before_the_model_is_read(server, monkeypatch, capsys):
    monkeypatch.setenv(TOKEN, " ")
    monkeypatch.delenv(LABEL_STUDIO_TOKEN, raising=False)

    def refusal(*words):
        assert main(["serve", "--weights", "missing.safetensors", "--port", "0", *words]) == 2
        return capsys.readouterr().err

    assert "--port" in refusal("--port", str(server.base_url.port))
    assert "missing.safetensors" in refusal()
    monkeypatch.setattr(socket, "create_server", None)  # none of these may get as far as listening
    assert TOKEN in refusal("--host", "0.0.0.0") and TOKEN in refusal("--host", "::")
    assert "http://" in refusal("--label-studio", "localhost:8080")
    assert LABEL_STUDIO_TOKEN in refusal("--label-studio", str(server.base_url))
    monkeypatch.setattr("upsnet.commands.serve.find_spec", lambda name: None)
    assert "upsnet[serve]" in refusal()


@pytest.mark.slow
def test_memory_is_flat_over_2000_requests():
    files = [photo.read_bytes() for photo in PHOTOS] + [image_file(90, 70), b"not a picture"]
    with (
        command("--weights", WEIGHTS) as (process, address),
        httpx2.Client(base_url=address, timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(8) as clients,
    ):
        first, megabytes = [client.post(SEGMENT, content=content).text for content in files], []
        for _ in range(10):
            assert list(clients.map(lambda file: client.post(SEGMENT, content=file).text, files * 40)) == first * 40
            megabytes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    print("Megabytes after each 200 images:", *(f"{value:.1f}" for value in megabytes))
    assert megabytes[-1] - megabytes[1] < 10  # keeping the images or the predictions would take far more


def test_one_thread_loads_reloads_and_runs_the_model(tmp_path, monkeypatch):
    """A second one would have a second pool of OpenMP threads, which slows the first."""
    from upsnet.serving import worker

    def noting(function):
        return lambda *given: threads.append(threading.get_ident()) or function(*given)

    threads, weights = [], shutil.copyfile(WEIGHTS, tmp_path / "model.safetensors")
    monkeypatch.setattr(worker, "build_predictor", noting(worker.build_predictor))
    monkeypatch.setattr(worker.Predictor, "predict", noting(worker.Predictor.predict))
    with running(weights) as server:
        os.replace(shutil.copyfile(OTHER_WEIGHTS, tmp_path / "new"), weights)
        assert server.post(SEGMENT, content=image_file()).is_success
    assert len(threads) == 3 and len(set(threads)) == 1
