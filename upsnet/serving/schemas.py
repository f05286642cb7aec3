"""The arguments and answers of the API, as its OpenAPI description states them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from upsnet.serving import Limits

Ring = list[tuple[int, int]]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Options(_Closed):
    shapes: Literal["polygons", "rle", "none"] = Field("polygons", description="How each segment's pixels are given")
    score_threshold: float | None = Field(None, ge=0, le=1, description="Replaces the model's own, for all classes")


class Polygon(_Closed):
    """One connected part. Points are x and y, along the edges of pixels."""

    outer: Ring
    holes: list[Ring]


class RunLengths(_Closed):
    """A mask in COCO's compressed RLE."""

    size: tuple[int, int] = Field(description="The image's height and width")
    counts: str


class Shape(_Closed):
    box: tuple[int, int, int, int] = Field(description="x1, y1, x2, y2; the second corner is just outside")
    area: int = Field(description="In pixels")
    polygons: list[Polygon] | None = None
    rle: RunLengths | None = None


class Segment(Shape):
    id: int
    category_id: int = Field(description="As in the training labels")
    name: str
    isthing: bool
    score: float
    whole: Shape | None = Field(None, description="Of a thing that another partly covers")


class Prediction(_Closed):
    """The segments of the image when it is upright. No two overlap."""

    format_version: int
    height: int
    width: int
    segments: list[Segment]


class Category(_Closed):
    id: int
    name: str
    isthing: bool
    color: tuple[int, int, int] = Field(description="In overlays, as red, green and blue")


class ModelInfo(_Closed):
    version: str = Field(description="Changes with the weights and the settings")
    warning: str = Field(description="Empty, unless the file of weights was replaced by one that cannot be loaded")
    categories: list[Category]
    limits: Limits


class Health(_Closed):
    status: Literal["ok"] = "ok"


class Error(_Closed):
    detail: str = Field(description="The cause and the remedy")


IMAGE_BODY = {
    "requestBody": {
        "required": True,
        "description": "An image file, such as a JPEG, PNG or TIFF",
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": Error, "description": description}
    for status, description in {
        400: "The image cannot be read, or does not suit the model",
        401: "The token is missing or wrong",
        403: "The Host or the Origin is foreign",
        408: "The upload stalled",
        413: "The body has too many bytes, or the image too many pixels",
        422: "A parameter is unknown, or has a bad value",
        503: "The queue is full",
    }.items()
}
