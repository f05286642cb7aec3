"""The whole loop with a real Label Studio, which is installed into an environment of its own.

`UPSNET_TEST_LABEL_STUDIO` may name the `label-studio` program of such an environment, which saves the download.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import upsnet
from tests.serving.helpers import RELEASE, WEIGHTS, command, needs_the_extra, read_back, running, wait_for
from upsnet.cli import main
from upsnet.data.formats.brush import decode_brush
from upsnet.serving import LABEL_STUDIO_TOKEN, TOKEN, Limits

httpx2 = needs_the_extra()
pytestmark = pytest.mark.slow

REQUIREMENT = "label-studio==1.23.2"
PHOTOS = sorted((RELEASE / "0.1.0/scenes/train").iterdir())[:5]
LEGACY = secrets.token_hex(20)
ENVIRONMENT = {
    **dict.fromkeys(("COLLECT_ANALYTICS", "LATEST_VERSION_CHECK"), "false"),
    **dict.fromkeys(("SENTRY_DSN", "FRONTEND_SENTRY_DSN"), ""),
    **dict.fromkeys(("ML_BLOCK_LOCAL_IP", "SSRF_PROTECTION_ENABLED"), "false"),  # for a backend on loopback
    "LOCAL_FILES_SERVING_ENABLED": "true",
    "LOCAL_FILES_DOCUMENT_ROOT": str(PHOTOS[0].parents[1]),
}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A client of Label Studio's API, which raises on any refusal."""
    folder = tmp_path_factory.mktemp("label-studio")
    if not (program := os.environ.get("UPSNET_TEST_LABEL_STUDIO")):
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        subprocess.run([folder / "venv/bin/pip", "install", "-q", "--no-compile", REQUIREMENT], check=True)
        program = folder / "venv/bin/label-studio"
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = f"start --no-browser --internal-host 127.0.0.1 -p {port} --username a@example.com --user-token {LEGACY}"
    words += f" --password {secrets.token_hex(8)} --enable-legacy-api-token --data-dir"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | ENVIRONMENT
    variables |= {"XDG_DATA_HOME": str(folder), "XDG_CONFIG_HOME": str(folder)}
    with (folder / "log.txt").open("w") as log:
        process = psutil.Popen([program, *words.split(), folder / "data"], stdout=log, stderr=log, env=variables)

    def is_up():
        assert process.poll() is None, (folder / "log.txt").read_text()
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in process.net_connections())

    def check(response):
        assert response.is_success, (response.url, response.read())

    try:
        wait_for(is_up, 900)
        options = {"headers": {"Authorization": f"Token {LEGACY}"}, "event_hooks": {"response": [check]}}
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False, **options) as client:
            yield client
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def new_project(studio, tool, categories):
    """Return the id of a project that has `PHOTOS`: the last as a local file, and the others uploaded."""
    labels = "".join(f'<Label value="{category.name.title()}"/>' for category in categories)
    config = f"""<View><Image name="picture" value="$photo"/><{tool} name="mask" toName="picture">{labels}</{tool}>
        <KeyPoint name="click" toName="picture" smart="true"/></View>"""
    project = studio.post("/api/projects/", json={"title": tool, "label_config": config}).json()["id"]
    for photo in PHOTOS[:-1]:
        studio.post(f"/api/projects/{project}/import", files={"file": (photo.name, photo.read_bytes())})
    studio.post("/api/storages/localfiles/", json={"project": project, "path": str(PHOTOS[-1].parent)})
    studio.post(f"/api/projects/{project}/import", json=[{"photo": f"/data/local-files/?d=train/{PHOTOS[-1].name}"}])
    return project


def retrieve(studio, project):
    """Press "Retrieve Predictions" for all tasks, and return all that the project then has, by task."""
    action = {"id": "retrieve_tasks_predictions", "project": project}
    studio.post("/api/dm/actions/", params=action, json={"selectedItems": {"all": True, "excluded": []}})
    return sorted(studio.get("/api/predictions/", params={"project": project}).json(), key=lambda each: each["task"])


def things(prediction):
    pairs = zip(prediction.segments, prediction.masks, strict=True)
    return [(segment.name.title(), mask) for segment, mask in pairs if segment.isthing]


@pytest.mark.parametrize(("tool", "kind"), [("BrushLabels", "legacy"), ("PolygonLabels", "personal")])
def test_predict_accept_export_train_and_predict_again(studio, tool, kind, tmp_path):
    weights, predictor = shutil.copyfile(WEIGHTS, tmp_path / "model.safetensors"), upsnet.load(WEIGHTS, "cpu")
    expected, project = predictor(PHOTOS), new_project(studio, tool, predictor.categories)
    token = LEGACY if kind == "legacy" else studio.post("/api/token/").json()["token"]
    assert token.count(".") == 2 * (kind == "personal")
    variables = {LABEL_STUDIO_TOKEN: token, TOKEN: "of the server"}
    with command("--weights", weights, "--label-studio", studio.base_url, **variables) as (_, address):
        model = {"project": project, "url": f"{address}/label-studio", "title": "upsnet", "is_interactive": True}
        model |= {"auth_method": "BASIC_AUTH", "basic_auth_user": "anyone", "basic_auth_pass": variables[TOKEN]}
        backend = studio.post("/api/ml/", json=model).json()["id"]
        predictions = retrieve(studio, project)
        assert len(predictions) == len(PHOTOS) and retrieve(studio, project) == predictions

        name, mask = max(things(expected[0]), key=lambda thing: thing[1].sum())
        y, x = (100 * (np.argwhere(mask)[mask.sum() // 2] + 0.5) / mask.shape).tolist()
        click = {"type": "keypoint", "is_positive": True, "value": {"x": x, "y": y, "width": 0.3}}
        asked = {"task": predictions[0]["task"], "context": {"result": [click]}}
        (region,) = studio.post(f"/api/ml/{backend}/interactive-annotating", json=asked).json()["data"]["result"]
        assert region["value"][tool.lower()] == [name]
        assert tool != "BrushLabels" or np.array_equal(decode_brush(region["value"]["rle"], *mask.shape), mask)
        studio.post(f"/api/ml/{backend}/train")

        for prediction in predictions:
            studio.post(f"/api/tasks/{prediction['task']}/annotations/", json={"result": prediction["result"]})
        (root := tmp_path / "export").mkdir()
        tasks = studio.get(f"/api/projects/{project}/export", params={"exportType": "JSON"}).json()
        (root / "project.json").write_text(json.dumps(tasks))
        for photo in PHOTOS:
            shutil.copy(photo, root)
        stuff = [category.name.title() for category in predictor.categories if not category.isthing]
        seen = [(name, mask.tobytes()) for image in read_back(root, stuff) for name, mask in image]
        predicted = [(name, mask.tobytes()) for prediction in expected for name, mask in things(prediction)]
        assert sorted(pair for pair in seen if pair[0] not in (*stuff, "background")) == sorted(predicted)

        settings = [f"data.root={root}", f"data.stuff={stuff}", f"output={tmp_path / 'run'}"]
        assert main(["train", "--cfg", str(Path(__file__).parents[1] / "tiny.yaml"), *settings]) == 0
        shutil.copyfile(tmp_path / "run/model.safetensors", weights)
        wait_for(lambda: len(retrieve(studio, project)) == 2 * len(PHOTOS))
        assert len({prediction["model_version"] for prediction in retrieve(studio, project)}) == 2


def test_a_long_batch_is_asked_for_task_by_task_and_a_bad_task_is_left(studio, monkeypatch):
    from upsnet.serving.label_studio.client import Client

    with running(studio=Client(str(studio.base_url), LEGACY, Limits.bytes)) as server:
        for seconds, tool in [(-1, "BrushLabels"), (1000, "PolygonLabels")]:
            monkeypatch.setattr("upsnet.serving.label_studio.backend.BATCH_SECONDS", seconds)
            project = new_project(studio, tool, server.worker.model().predictor.categories)
            studio.post(f"/api/projects/{project}/import", json=[{"photo": "/data/local-files/?d=train/gone.jpg"}])
            studio.post("/api/ml/", json={"project": project, "url": str(server.base_url.join("/label-studio"))})
            assert len(retrieve(studio, project)) == len(PHOTOS)


def test_people_are_shown_a_mismatch_of_classes(studio):
    from upsnet.serving.label_studio.client import Client

    with running(studio=Client(str(studio.base_url), LEGACY, Limits.bytes)) as server:
        first, *others = server.worker.model().predictor.categories
        model = {"url": str(server.base_url.join("/label-studio"))}
        project = new_project(studio, "BrushLabels", [replace(first, name="tram")])
        with pytest.raises(AssertionError, match=r"No label of the project is a class of the model.*Tram"):
            studio.post("/api/ml/", json=model | {"project": project})
        project = new_project(studio, "BrushLabels", others)
        studio.post("/api/ml/", json=model | {"project": project})
        (version,) = {prediction["model_version"] for prediction in retrieve(studio, project)}
        assert f"no label for the model's {first.name!r}" in version and len(retrieve(studio, project)) == len(PHOTOS)
