"""The routes: the API, the page and the ML backend."""

import asyncio
import base64
import csv
import io
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from upsnet import __version__
from upsnet.data.classes import is_background
from upsnet.errors import InputError, UpsnetError
from upsnet.inference.coco_format import category_records
from upsnet.inference.prediction import Prediction
from upsnet.inference.writers.tables import OBJECT_COLUMNS, as_text, object_row
from upsnet.io.images import ImageTooLarge
from upsnet.serving import TOKEN, schemas
from upsnet.serving.guard import LABEL_STUDIO, Access, Guard, refusal
from upsnet.serving.label_studio.backend import backend_routes
from upsnet.serving.label_studio.client import Client
from upsnet.serving.worker import Worker
from upsnet.visualization.drawing import encode

log = logging.getLogger(__name__)

_WATCH_SECONDS = 2.0
_PAGE_FILES = {  # the type of each, and the files of the package that it is made of
    "/": ("html", "serving/page.html"),
    "/page.js": ("javascript", "serving/page.js"),
    "/page.css": ("css", "report/theme.css", "serving/page.css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def create_app(worker: Worker, access: Access, studio: Client | None = None, tolerance: float = 0) -> FastAPI:
    """Return the application. `tolerance` is how many pixels the polygons for Label Studio may stray."""

    async def watch() -> None:
        while True:  # Label Studio waits only 3 seconds for the version, so a new file is loaded ahead of that
            await asyncio.sleep(_WATCH_SECONDS)
            await asyncio.to_thread(worker.model)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watching = asyncio.create_task(watch())
        yield
        watching.cancel()

    # FastAPI's own pages of documentation would load their scripts from the internet.
    app = FastAPI(title="upsnet", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(Guard, access=access, max_bytes=worker.limits.bytes)
    for kind in (UpsnetError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)

    @app.get("/health", operation_id="health")
    async def health() -> schemas.Health:
        """Check that the server is up. It answers while the model is busy, and needs no token."""
        return schemas.Health()

    bearer = HTTPBearer(auto_error=False, description=f"The server's {TOKEN}")  # only describes what `Guard` checks
    app.include_router(_api_routes(worker), prefix="/v1", dependencies=[Depends(bearer)] if access.token else [])
    app.include_router(_page_routes(worker), include_in_schema=False)
    app.include_router(backend_routes(worker, studio, tolerance), prefix=LABEL_STUDIO, tags=["Label Studio"])
    return app


def _api_routes(worker: Worker) -> APIRouter:
    routes = APIRouter()

    @routes.post(
        "/segment",
        operation_id="segment",
        response_model=schemas.Prediction,
        responses=schemas.ERRORS,
        openapi_extra=schemas.IMAGE_BODY,
    )
    async def segment(request: Request, options: Annotated[schemas.Options, Query()]) -> Response:
        """Segment the image file that is the body."""
        shapes = None if options.shapes == "none" else options.shapes
        return await _answer(worker, request, lambda found: found.to_json(shapes), options.score_threshold)

    @routes.get("/model", operation_id="model", response_model=schemas.ModelInfo)
    def model() -> dict[str, Any]:
        """Describe the model's classes and the server's limits."""
        model = worker.model()
        categories = category_records(model.predictor.categories)
        return {"version": model.version, "warning": model.warning, "categories": categories, "limits": worker.limits}

    return routes


def _page_routes(worker: Worker) -> APIRouter:
    routes = APIRouter()

    def add_file(path: str, kind: str, *names: str) -> None:
        content = b"".join((Path(__file__).parents[1] / name).read_bytes() for name in names)
        routes.add_api_route(path, lambda: Response(content, headers=_PAGE_HEADERS, media_type=f"text/{kind}"))

    for path, parts in _PAGE_FILES.items():
        add_file(path, *parts)

    @routes.post("/page/segment")
    async def segment(request: Request) -> Response:
        return await _answer(worker, request, _for_the_page)

    return routes


def _for_the_page(prediction: Prediction) -> str:
    """Return all that the page shows and offers, so that the model runs once."""
    segments = [segment for segment in prediction.segments if segment.isthing or not is_background(segment.name)]
    rows = [dict(zip(OBJECT_COLUMNS, object_row(s, prediction.whole(s))[0], strict=True)) for s in segments]
    writer = csv.DictWriter(table := io.StringIO(), OBJECT_COLUMNS)
    writer.writeheader()
    writer.writerows(row | {"class": as_text(str(row["class"]))} for row in rows)
    overlay = base64.b64encode(encode(prediction.draw(), ".jpg")).decode()
    return json.dumps({"json": prediction.to_json(), "rows": rows, "csv": table.getvalue(), "overlay": overlay})


async def _answer(
    worker: Worker, request: Request, as_json: Callable[[Prediction], str], score_threshold: float | None = None
) -> Response:
    """Predict the image in a request's body."""
    with worker.place():
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
        if is_form or not (content := await request.body()):
            raise InputError("The body must be the image file itself, as `curl --data-binary @photo.jpg` sends it.")
        text = await worker.run(
            request, lambda: as_json(worker.predict(worker.model(), content, "The image", score_threshold))
        )
    return Response(text, media_type="application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # which nobody reads
    if isinstance(error, RequestValidationError):  # FastAPI's own answer would repeat the input, with any token in it
        problems = (f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}." for each in error.errors()[:5])
        status, detail = 422, " ".join(problems)
    else:
        status = 413 if isinstance(error, ImageTooLarge) else 400 if isinstance(error, InputError) else 500
        detail = str(error)
    if status == 500 or request.scope["path"].startswith(LABEL_STUDIO):  # which hides a failed prediction
        log.error("%s", detail)
    return refusal(request.scope["path"], status, detail)
