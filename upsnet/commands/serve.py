"""`upsnet serve`."""

import math
import os
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from upsnet.commands.arguments import add_model, add_settings, check_settings
from upsnet.errors import InputError
from upsnet.serving import LABEL_STUDIO_TOKEN, TOKEN, Limits

SUMMARY = "serve a model over HTTP, to programs, a browser and Label Studio"
_PACKAGES = ("fastapi", "uvicorn", "httpx2")


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="H", help=f"unless given, %(default)s; beyond loopback, set {TOKEN}"
    )
    parser.add_argument("--port", type=int, default=8000, metavar="P", help="unless given, 8000; 0 takes a free one")
    limits = parser.add_argument_group("limits")
    for flag, kind, default, meaning in [
        ("--max-megabytes", float, Limits.bytes / 1e6, "of a request's body"),
        ("--max-megapixels", float, Limits.pixels / 1e6, "of an image"),
        ("--queue", int, Limits.queue, "the most requests that wait or run"),
    ]:
        limits.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning}; unless given, {default:g}")
    studio = parser.add_argument_group("Label Studio")
    studio.add_argument(
        "--label-studio",
        metavar="URL",
        help=f"its address, the only one that images are fetched from; put its token in {LABEL_STUDIO_TOKEN}",
    )
    studio.add_argument(
        "--simplify",
        type=float,
        default=0,
        metavar="PIXELS",
        help="give its polygons fewer points, which may stray this far; unless given, they are exact",
    )
    add_settings(parser)


def run(args: Namespace) -> None:
    if not 0 <= args.port <= 0xFFFF:
        args.parser.error("--port takes a number from 0 to 65535")
    if not all(0 < limit < math.inf for limit in (args.max_megabytes, args.max_megapixels, args.queue)):
        args.parser.error("--max-megabytes, --max-megapixels and --queue take numbers above 0")
    if not 0 <= args.simplify < math.inf:
        args.parser.error("--simplify takes a number of pixels, such as 1")
    check_settings(args.settings)
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise InputError(
            f"`upsnet serve` needs {missing[0]}. Install it with `pip install 'upsnet[serve]'`, or with "
            "`pip install '.[serve]'` in a checkout."
        )
    from upsnet.io.images import MAX_PIXELS
    from upsnet.serving.app import create_app
    from upsnet.serving.label_studio.client import Client
    from upsnet.serving.server import listen, serve
    from upsnet.serving.worker import Worker

    limits = Limits(round(args.max_megabytes * 1e6), round(args.max_megapixels * 1e6), args.queue)
    if limits.pixels > MAX_PIXELS:
        args.parser.error(f"--max-megapixels can be at most {MAX_PIXELS / 1e6:g}")
    token, studio_token = (os.environ.get(name, "").strip() for name in (TOKEN, LABEL_STUDIO_TOKEN))
    studio = None if args.label_studio is None else Client(args.label_studio, studio_token, limits.bytes)
    listener, access = listen(args.host, args.port, token)
    with listener:
        worker = Worker(args.weights, args.device, args.settings, limits)
        serve(create_app(worker, access, studio, args.simplify), listener, args.weights)
