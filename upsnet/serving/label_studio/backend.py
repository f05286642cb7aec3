"""The routes that Label Studio calls on an ML backend."""

import json
import logging
import time
import zlib
from functools import lru_cache, partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from upsnet.errors import InputError
from upsnet.inference.coco_format import Record
from upsnet.inference.prediction import Prediction, Segment
from upsnet.serving import LABEL_STUDIO_TOKEN
from upsnet.serving.label_studio.client import Client
from upsnet.serving.label_studio.project import Label, Project, read_project
from upsnet.serving.label_studio.prompts import Prompt, pick
from upsnet.serving.worker import Model, Worker
from upsnet.structures.categories import Categories

log = logging.getLogger(__name__)

BATCH_SECONDS = 30.0  # Label Studio drops a whole batch that takes over 100
_PROMPTED_SCORE = 0.1  # enough for an object that a person points at


class Setup(BaseModel):
    """The request also has an address and a token. They are not used, since any caller could make them up."""

    label_config: str = Field(alias="schema")


class Task(BaseModel):
    id: int | str | None = None
    data: dict[str, Any]


class Context(BaseModel):
    result: list[Prompt] = []


class Parameters(BaseModel):
    context: Context | None = None


class Batch(BaseModel):
    tasks: list[Task]
    label_config: str
    params: Parameters = Parameters()


class Event(BaseModel):
    action: str = ""


def backend_routes(worker: Worker, client: Client | None, tolerance: float) -> APIRouter:
    """Return the routes. `tolerance` is how many pixels polygons may stray."""
    routes, backend = APIRouter(), client and _Backend(worker, client, tolerance)

    def connected() -> _Backend:
        if not backend:
            raise InputError(f"For Label Studio, start the server with `--label-studio URL` and {LABEL_STUDIO_TOKEN}.")
        return backend

    @routes.get("/health", operation_id="label_studio_health")
    async def health() -> dict[str, str]:
        return {"status": "UP"}

    @routes.post("/setup", operation_id="label_studio_setup")
    def setup(body: Setup) -> dict[str, str]:
        """Check a labelling config. Label Studio asks again for the tasks that have no prediction of this version."""
        model = worker.model()
        return {"model_version": connected().version(model, _project(body.label_config, model.predictor.categories))}

    @routes.post("/predict", operation_id="label_studio_predict")
    async def predict(request: Request, batch: Batch) -> Response:
        """Return a prediction for each task, or the object at the clicks or the box of `params.context`."""
        with worker.place():
            text = await worker.run(request, lambda: json.dumps({"results": connected().results(batch)}))
        return Response(text, media_type="application/json")

    @routes.post("/webhook", operation_id="label_studio_webhook")
    async def webhook(event: Event) -> dict[str, str]:
        """Acknowledge an event. The server does not train."""
        if event.action == "START_TRAINING":
            log.warning("The server does not train. Export the project as JSON, and run `upsnet train` on that.")
        return {}

    return routes


@lru_cache(maxsize=16)  # so that a mismatch is logged once, and not for each task
def _project(config: str, categories: Categories) -> Project:
    project = read_project(config, categories)
    if project.mismatch:
        log.warning("%s", project.mismatch)
    return project


class _Backend:
    def __init__(self, worker: Worker, client: Client, tolerance: float) -> None:
        self._worker, self._client, self._tolerance = worker, client, tolerance
        self._recent = lru_cache(maxsize=2)(worker.predict)  # of the image that a person is clicking on

    def version(self, model: Model, project: Project) -> str:
        """Return a name that changes with all that decides the regions, such as a label added to the project.

        It also carries any warning, as it is the only text of a working backend that Label Studio shows.
        """
        terms = json.dumps([project.image_name, project.of_class, self._tolerance]).encode()
        name = f"upsnet {model.version}-{zlib.crc32(terms):08x}"
        warnings = " ".join(filter(None, [model.warning, project.mismatch]))
        return f"{warnings} ({name})" if warnings else name

    def results(self, batch: Batch) -> list[Any]:
        model, start = self._worker.model(), time.monotonic()
        project = _project(batch.label_config, model.predictor.categories)
        prompts = batch.params.context.result if batch.params.context else None
        results: list[Any] = []
        for task in batch.tasks:
            try:
                content = self._client.image(project.image_address(task.data))
                results.append(self._result(model, project, content, prompts))
            except InputError as error:
                if len(batch.tasks) == 1:
                    raise type(error)(f"Task {task.id}: {error}") from error
                log.error("Task %s: %s", task.id, error)
                results.append([])  # no prediction, so the others are kept and this one is asked for again next time
            expected = (time.monotonic() - start) / len(results) * len(batch.tasks)
            if expected > BATCH_SECONDS and len(results) < len(batch.tasks):
                return results[:1]  # which makes Label Studio ask for the tasks one at a time
        return results

    def _result(self, model: Model, project: Project, content: bytes, prompts: list[Prompt] | None) -> Record:
        if prompts is None:
            prediction = self._worker.predict(model, content, "The image")
            found = [(s, project.of_class[s.name]) for s in prediction.segments if s.name in project.of_class]
            found.sort(key=lambda pair: (pair[0].isthing, -pair[0].area))  # so that small objects lie on top
        else:
            prediction, found = self._prompted(model, project, content, prompts)
        regions = [region for pair in found for region in project.regions(prediction, *pair, self._tolerance)]
        result: Record = {"model_version": self.version(model, project), "result": regions}
        if scores := [segment.score for segment, _ in found if segment.isthing]:
            result["score"] = round(sum(scores) / len(scores), 4)  # for sorting the doubtful tasks first
        return result

    def _prompted(
        self, model: Model, project: Project, content: bytes, prompts: list[Prompt]
    ) -> tuple[Prediction, list[tuple[Segment, Label]]]:
        """Find the segment that a person points at. It gets the label that they chose, if that one can be drawn."""
        predictor, predict = model.predictor, partial(self._recent, model, content, "The image")
        chosen = next((project.labels[n] for prompt in prompts for n in prompt.labels if n in project.labels), None)
        stuff = {c.name for c in predictor.categories if not c.isthing and c.name in project.of_class}
        chosen_stuff = {name for name in stuff if project.of_class[name] == chosen}

        def suits(segment: Segment) -> bool:
            if chosen is None:
                return segment.name in project.of_class
            return segment.name in stuff if chosen_stuff else segment.isthing

        prediction = predict()
        segment = pick(prediction, filter(suits, prediction.segments), prompts)
        if segment is None and prompts and predictor.test.score_threshold > _PROMPTED_SCORE:
            try:
                prediction = predict(_PROMPTED_SCORE)
                segment = pick(prediction, filter(suits, prediction.segments), prompts)
            except InputError as error:  # an ONNX file may have its threshold built in
                log.warning("Nothing was found there, and doubtful objects cannot be tried. %s", error)
        return prediction, [(segment, chosen or project.of_class[segment.name])] if segment else []
