"""Compare the throughput of `upsnet serve` under several clients with that of `upsnet predict`, on the same images.

    python tools/bench_serving.py --weights runs/small/model.safetensors photos/

Neither figure counts the start of the process or the first few images. Answers are compared with what `predict` wrote.
"""

import json
import operator
import re
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx2

from upsnet.io.images import IMAGE_SUFFIXES

UPSNET = (sys.executable, "-m", "upsnet")
WARM_UP = 4  # images


def rate(finished: list[float]) -> float:
    """Return the images a second, from the times at which each was done."""
    times = sorted(finished)[WARM_UP - 1 :]
    return (len(times) - 1) / (times[-1] - times[0])


def summary(segments: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    return sorted((each["id"], each["name"], each["score"], each["area"]) for each in segments)


def time_predict(model: list[str], images: list[Path], output: Path) -> tuple[float, list[Any]]:
    """Return the rate of `predict` and each image's segments. Like the server, it draws no overlays."""
    subprocess.run([*UPSNET, "predict", *model, "--no-overlays", "--output", output, *images], check=True)
    records = sorted(json.loads((output / "panoptic.json").read_text())["annotations"], key=lambda r: r["file_name"])
    finished = [(output / "panoptic" / record["file_name"]).stat().st_mtime for record in records]
    return rate(finished), [summary(record["segments_info"]) for record in records]


def time_serve(model: list[str], images: list[Path], clients: int) -> tuple[float, list[Any], float]:
    """Return the server's rate, each image's segments, and the seconds of the slowest `/health` meanwhile."""
    command = [*UPSNET, "serve", *model, "--port", "0", "--queue", str(clients)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (\S+)", log)):
                if not (line := server.stderr and server.stderr.readline()):
                    sys.exit(log)
                log += line
            with httpx2.Client(base_url=found[1], timeout=600, trust_env=False) as http:

                def post(image: Path) -> tuple[float, httpx2.Response]:
                    answer = http.post("/v1/segment", content=image.read_bytes()).raise_for_status()
                    return time.monotonic(), answer

                http.get("/health")
                with ThreadPoolExecutor(clients) as threads:
                    requests, slowest = [threads.submit(post, image) for image in images], 0.0
                    while wait(requests, 0.5).not_done:
                        slowest = max(slowest, http.get("/health").raise_for_status().elapsed.total_seconds())
        finally:
            server.terminate()
    finished, answers = zip(*(request.result() for request in requests), strict=True)
    return rate(list(finished)), [summary(answer.json()["segments"]) for answer in answers], slowest


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--count", type=int, default=36, help="how many images to run; the folder's are repeated")
    parser.add_argument("--rounds", type=int, default=2, help="taking turns evens out a machine whose speed drifts")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("folder", type=Path, help="of images")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    args = parser.parse_args()
    sources = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not sources or args.count <= WARM_UP or args.rounds < 1:
        parser.error(f"give a folder with images, and a --count above {WARM_UP}, for at least one round")
    model = ["--weights", args.weights, *args.settings]
    with tempfile.TemporaryDirectory() as folder:
        numbered = zip(range(args.count), cycle(sources))
        images = [shutil.copyfile(source, Path(folder, f"{n:06}{source.suffix}")) for n, source in numbered]
        rounds = []
        for number in range(args.rounds):
            served, answers, health = time_serve(model, images, args.clients)
            predicted, expected = time_predict(model, images, Path(folder, f"out{number}"))
            rounds.append((predicted, served, health, sum(map(operator.eq, answers, expected))))
    of_predict, of_serve, slowest, alike = zip(*rounds, strict=True)
    predicted, served, health, equal = fmean(of_predict), fmean(of_serve), max(slowest), min(alike)
    print(f"upsnet predict: {predicted:.2f} images/s")
    print(f"upsnet serve, {args.clients} clients: {served:.2f} images/s, which is {served / predicted:.0%}")
    print(f"Answers with the segments of `predict`: {equal} of {args.count}. Slowest /health: {health * 1000:.0f} ms")
    sys.exit(equal < args.count)


if __name__ == "__main__":
    main()
