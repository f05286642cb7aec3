"""Label Studio's protocol, replayed against a stand-in that checks tokens as it does."""

import base64
import html
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import upsnet
from tests.serving.helpers import (
    CROSSING,
    MARKUP,
    OTHER_WEIGHTS,
    PHOTOS,
    WEIGHTS,
    Crossing,
    Known,
    image_file,
    needs_the_extra,
    read_back,
    running,
    site,
)
from upsnet.data.formats.brush import decode_brush
from upsnet.errors import InputError
from upsnet.serving import Limits

needs_the_extra()

from upsnet.serving.label_studio.client import Client  # noqa: E402

LEGACY, PERSONAL, ACCESS = "0123abcd", "a.refresh.token", "an.access.token"
UPLOAD, PHOTO = "/data/upload/1/a.png", "/data/local-files/?d=my%20photos/b.jpg"
LABELS = (
    '<Label value="Sky"/><Label value="Auto" alias="A" predicted_values="bus, car"/><Label value="=&lt;u>dog&lt;/u>"/>'
)
NAMES = {"Sky": 2, "A": 3, MARKUP: 4}  # with their segments in `Known`


def interface(tool="BrushLabels", labels=LABELS):
    tools = f'<{tool} name="mask" toName="img">{labels}</{tool}>'
    if not tool.endswith("Labels"):
        tools = f'<{tool} name="shape" toName="img"/><Labels name="mask" toName="img">{labels}</Labels>'
    return f'<View><Image name="img" value="$photo"/><View>{tools}</View><!-- a comment --></View>'


def stand_in(method, path, headers, body):
    if path.endswith("/api/token/refresh/") and json.loads(body) == {"refresh": PERSONAL}:
        return 200, {}, json.dumps({"access": ACCESS}).encode()
    if headers["authorization"] not in (f"Token {LEGACY}", f"Bearer {ACCESS}"):
        return 401, {}, b""
    if "?to=" in path:
        return 302, {"Location": path.partition("?to=")[2] or path}, b""
    files = {UPLOAD: image_file(), PHOTO: PHOTOS[0].read_bytes(), "/data/text": b"text", "/below" + UPLOAD: b"below"}
    return (200, {}, files[path]) if path in files else (404, {}, b"")


@pytest.fixture(scope="module")
def studio():
    with site(stand_in) as (address, _):
        yield address


@pytest.fixture(scope="module")
def backend(studio):
    with running(predictor=Known(), studio=Client(studio, PERSONAL, Limits.bytes)) as client:
        yield client


def set_up(backend, config, **fields):
    body = {"project": "1.17", "schema": config, "hostname": "", "access_token": "unused", "extra_params": None}
    return backend.post("/label-studio/setup", json=body | fields)


def predict(backend, config, *addresses, prompts=None):
    tasks = [{"id": id_, "project": 1, "data": {"photo": each}} for id_, each in enumerate(addresses or [UPLOAD], 1)]
    params = {"login": None, "password": None, "context": None if prompts is None else {"result": prompts}}
    body = {"tasks": tasks, "project": "1.17", "label_config": config, "params": params}
    return backend.post("/label-studio/predict", json=body)


def masks(answer):
    """Return the label and the mask of each brush region."""
    (result,) = answer.json()["results"]
    return [
        (*r["value"]["brushlabels"], decode_brush(r["value"]["rle"], r["original_height"], r["original_width"]))
        for r in result["result"]
    ]


def click(x, y, label="object", is_positive=True, size=(40, 60)):
    value = {"x": 100 * (x + 0.5) / size[1], "y": 100 * (y + 0.5) / size[0], "width": 0.3, "keypointlabels": [label]}
    return {"type": "keypointlabels", "is_positive": is_positive, "value": value}


def box(x, y, width, height):
    value = {"x": x / 0.6, "y": y / 0.4, "width": width / 0.6, "height": height / 0.4, "rectanglelabels": ["object"]}
    return {"type": "rectanglelabels", "value": value}


@pytest.mark.parametrize("tool", ["BrushLabels", "PolygonLabels", "Brush", "Polygon"])
def test_accepted_predictions_train_as_they_were_predicted(backend, tool, tmp_path):
    assert backend.get("/label-studio/health").json() == {"status": "UP"}
    version = set_up(backend, interface(tool)).json()["model_version"]
    (result,) = predict(backend, interface(tool)).json()["results"]
    assert (result["model_version"], result["score"]) == (version, 0.8)
    kinds = {("mask", tool.lower())} if tool.endswith("Labels") else {("mask", "labels"), ("shape", tool.lower())}
    assert {(r["from_name"], r["type"], r["to_name"]) for r in result["result"]} == {(*k, "img") for k in kinds}

    (tmp_path / "a.png").write_bytes(image_file())
    task = {"id": 1, "data": {"photo": UPLOAD}, "annotations": [{"result": result["result"]}]}
    (tmp_path / "export.json").write_text(json.dumps([task]))
    (segments,) = read_back(tmp_path, ["Sky"])
    segments = [(name, mask) for name, mask in segments if name != "background"]
    assert sorted(name for name, _ in segments) == sorted(NAMES)
    assert all(np.array_equal(mask, Known().ids == NAMES[name]) for name, mask in segments)


def test_each_class_goes_to_the_first_tool_that_has_it(backend):
    polygons = '<PolygonLabels name="outline" toName="img"><Label value="car"/></PolygonLabels>'
    (result,) = predict(backend, interface().replace("<View><Brush", f"<View>{polygons}<Brush")).json()["results"]
    assert [region["from_name"] for region in result["result"]] == ["mask", "outline", "mask"]


def test_a_mismatch_of_classes_is_named(backend, caplog):
    partly = interface(labels='<Label value="car"/><Label value="tram"/>')
    assert set_up(backend, partly).json() != set_up(backend, interface(labels='<Label value="sky"/>')).json()
    caplog.clear()
    partly = partly.replace("tram", "train")
    assert set_up(backend, partly).is_success and [name for name, _ in masks(predict(backend, partly))] == ["car"]
    (warning,) = caplog.messages
    assert f"model's 'sky', '{MARKUP}'." in warning and "project's 'train'." in warning
    version = set_up(backend, partly).json()["model_version"]
    assert version.startswith(warning) and predict(backend, partly).json()["results"][0]["model_version"] == version

    for config, words in [
        (interface(labels='<Label value="tram"/>'), "project's 'tram'"),
        (interface("RectangleLabels"), "`BrushLabels` or `PolygonLabels`"),
        (interface().replace('value="$photo"', 'valueList="$photos"'), "one image a task"),
        ("<View>", "not XML"),
    ]:
        for refusal in (set_up(backend, config), predict(backend, config)):
            assert refusal.status_code == 400 and words in refusal.json()["detail"] and words in caplog.messages[-1]
            assert words in refusal.reason_phrase


def test_a_refusals_status_line_has_its_cause_as_one_short_line_of_harmless_html(backend):
    labels = "".join(f'<Label value="&lt;b>{name}&#10;&#127;{"x " * 99}"/>' for name in ("Tür", "窓", *"0123456789"))
    refusal = set_up(backend, interface(labels=labels))
    line = refusal.reason_phrase
    assert line.isascii() and line.isprintable() and "<" not in line and len(line) < 1000
    assert refusal.json()["detail"].startswith(html.unescape(line)) and "and 2 more" in refusal.json()["detail"]
    assert "Tür" in html.unescape(set_up(backend, interface(labels='<Label value="Tür"/>')).reason_phrase)
    assert "`Host` must be" in backend.get("/label-studio/health", headers={"Host": "example.test"}).reason_phrase


@pytest.mark.parametrize(
    ("prompts", "label", "segment"),
    [
        ([click(5, 13)], "A", 3),
        ([click(59.5, 39.5)], MARKUP, 4),
        ([click(35, 2)], "Sky", 2),
        ([click(12, 20)], None, None),  # in the car's hole
        ([click(5, 13, MARKUP)], MARKUP, 3),  # the person knows better
        ([click(35, 2, "A")], None, None),  # but the whole sky is no car
        ([click(5, 13), click(35, 15), click(6, 14, is_positive=False)], MARKUP, 4),
        ([click(5, 13), click(6, 14), click(35, 15)], MARKUP, 4),  # the latest counts
        ([click(5, 13), click(12, 20)], None, None),
        ([box(2, 10, 28, 25)], "A", 3),
        ([box(30, 12, 30, 28)], MARKUP, 4),
        ([box(0, 35, 5, 5)], None, None),
        ([{"type": "brushlabels", "value": {"rle": [0]}}], None, None),
        ([], None, None),
    ],
)
def test_a_click_or_a_box_returns_the_object_there(backend, prompts, label, segment):
    found = masks(predict(backend, interface(), prompts=prompts))
    assert [name for name, _ in found] == [label] * bool(label)
    assert all(np.array_equal(mask, Known().ids == segment) for _, mask in found)


def test_things_that_overlap_are_whole_and_a_click_takes_the_one_on_top(studio):
    def found(*places):
        prompts = [click(x, y, size=CROSSING[0].shape) for x, y in places] or None
        return [mask for _, mask in masks(predict(backend, interface(), prompts=prompts))]

    with running(predictor=Crossing(), studio=Client(studio, LEGACY, Limits.bytes)) as backend:
        assert np.array_equal(found(), CROSSING)
        assert np.array_equal(found((11, 9)), CROSSING[:1])
        assert np.array_equal(found((11, 9), (20, 9)), CROSSING[1:2])


def test_simplified_polygons_have_fewer_points_and_another_version(studio):
    with real(studio) as (exact, _, config), running(studio=Client(studio, LEGACY, 10**6), tolerance=1) as simpler:
        config = config.replace("BrushLabels", "PolygonLabels")
        results = [predict(backend, config, PHOTO).json()["results"][0] for backend in (exact, simpler)]
    many, few = (sum(len(region["value"]["points"]) for region in result["result"]) for result in results)
    assert few < many / 2 and results[0]["model_version"] != results[1]["model_version"]


def test_a_thing_is_never_cut_into_several(backend, monkeypatch):
    monkeypatch.setattr("upsnet.inference.outlines.MAX_POINTS", 6)
    assert "too intricate" in predict(backend, interface("PolygonLabels")).json()["detail"]


@contextmanager
def real(studio, weights=WEIGHTS):
    predictor = upsnet.load(weights, "cpu")
    with running(weights, studio=Client(studio, LEGACY, Limits.bytes)) as backend:
        yield backend, predictor, interface(labels="".join(f'<Label value="{c.name}"/>' for c in predictor.categories))


def test_a_click_finds_an_object_below_the_threshold(studio):
    with real(studio) as (backend, predictor, config):
        found = predictor(PHOTOS[0], score_threshold=0.1)
        segment, mask = next((s, m) for s, m in zip(found.segments, found.masks, strict=True) if s.isthing)
        served = backend.worker.model().predictor
        served.test = served.test.model_copy(update={"score_threshold": 1})
        assert segment.name not in dict(masks(predict(backend, config, PHOTO)))
        y, x = np.argwhere(mask)[segment.area // 2].tolist()
        ((name, given),) = masks(predict(backend, config, PHOTO, prompts=[click(x, y, segment.name, size=mask.shape)]))
        assert name == segment.name and given[mask].mean() > 0.9 and given.sum() < 2 * segment.area


def test_the_version_changes_with_the_model_file_alone(studio, tmp_path):
    weights = shutil.copyfile(WEIGHTS, tmp_path / "model.safetensors")
    with real(studio, weights) as (backend, _, config):
        versions = [set_up(backend, config).json()["model_version"]]
        for source in (OTHER_WEIGHTS, WEIGHTS):
            shutil.copyfile(source, weights)
            versions.append(set_up(backend, config).json()["model_version"])
            assert predict(backend, config, PHOTO).json()["results"][0]["model_version"] == versions[-1]
        weights.write_bytes(b"half a file")
        warned = set_up(backend, config).json()["model_version"]
        assert predict(backend, config, PHOTO).json()["results"][0]["model_version"] == warned
    assert versions[0] == versions[2] != versions[1]
    assert warned.startswith("The earlier model stays in use") and versions[0] in warned


def test_a_bad_task_costs_the_others_nothing(backend, caplog):
    embedded = "data:image/png;base64," + base64.b64encode(image_file()).decode()
    results = predict(backend, interface(), "/data/gone.png", UPLOAD, "/data/text", None, embedded).json()["results"]
    assert [result and len(result["result"]) for result in results] == [[], 3, [], [], 3]
    assert all(words in caplog.text for words in ("Task 1: Label Studio answered 404", "Task 3", "under `photo`"))
    assert predict(backend, interface(), "/data/text").status_code == 400


def test_a_batch_that_would_time_out_is_handed_back(backend, monkeypatch):
    monkeypatch.setattr("upsnet.serving.label_studio.backend.BATCH_SECONDS", -1)
    assert len(predict(backend, interface(), UPLOAD, UPLOAD, UPLOAD).json()["results"]) == 1


def test_any_event_is_acknowledged(backend, caplog):
    for action in ("ANNOTATIONS_DELETED", "NEW_IN_A_LATER_RELEASE", "START_TRAINING"):
        assert backend.post("/label-studio/webhook", json={"action": action, "project": {"id": 1}}).is_success
    assert len(caplog.messages) == 1 and "upsnet train" in caplog.text


def test_without_an_address_the_backend_says_what_it_needs(studio):
    with running(predictor=Known()) as backend:
        for refusal in (set_up(backend, interface(), hostname=studio, access_token=LEGACY), predict(backend, "")):
            assert refusal.status_code == 400 and "--label-studio" in refusal.json()["detail"]


@pytest.mark.parametrize("token", [LEGACY, PERSONAL])
def test_nothing_is_sent_to_another_address(token, monkeypatch):
    with site(stand_in) as (own, _), site(stand_in) as (other, strays):
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        client = Client(own, token, Limits.bytes)
        for address in (UPLOAD, own + UPLOAD, f"/data?to={UPLOAD}", own.replace("//", "//a:b@") + UPLOAD):
            assert client.image(address) == image_file()
        elsewhere = [other, other.removeprefix("http:"), f"{own}@{other.removeprefix('http://')}"]
        elsewhere += [f"/data?to={address}" for address in elsewhere] + [own.replace("http", "https")]
        for address in elsewhere:
            with pytest.raises(InputError, match="fetched only from"):
                client.image(address + UPLOAD)
        with running(predictor=Known(), studio=client) as backend:
            assert set_up(backend, interface(), hostname=other).is_success
            assert predict(backend, interface()).is_success
            assert predict(backend, interface(), other + UPLOAD).status_code == 400
        redirect = 307, {"Location": f"{other}/api/token/refresh/"}, b""
        with site(lambda *_: redirect) as (moved, _), pytest.raises(InputError, match="fetched only from"):
            Client(moved, token, Limits.bytes).image(UPLOAD)
        assert not strays


def test_label_studio_may_lie_below_a_path(studio):
    client = Client(f"{studio}/below", PERSONAL, Limits.bytes)
    assert {client.image(start + UPLOAD) for start in ("", "/below", f"{studio}/below")} == {b"below"}
    for start in (studio, "/below/..", "/below/%2e%2e"):
        with pytest.raises(InputError, match="fetched only from"):
            client.image(start + UPLOAD)


def test_a_failure_to_fetch_names_its_cause(studio):
    for token, limit, address, words in [
        ("wrong", 1000, UPLOAD, "refused the token"),
        ("a.wrong.one", 1000, UPLOAD, "refused the token"),
        (LEGACY, 10, UPLOAD, "--max-megabytes"),
        (LEGACY, 1000, "/data/local-files/?d=gone.png", "need a storage"),
        (LEGACY, 1000, "/data?to=", "keeps redirecting"),
        (LEGACY, 1000, "/data/\n", "malformed"),
        (LEGACY, 1000, "data:image/png;base64,a", "malformed"),
    ]:
        with pytest.raises(InputError, match=words):
            Client(studio, token, limit).image(address)
