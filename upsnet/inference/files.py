"""Predicting on files: read each input, run the `Predictor`, and hand the prediction to the writers.

The work goes in rounds, of one image or frame for each rank. Rank 0 gathers a round's results and writes them in order,
so the files do not depend on the number of ranks. While the model runs on one round, a second thread reads the next,
and a third encodes, gathers and writes the last.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from threading import Event
from typing import Any, Protocol, TypeVar

import numpy as np

from upsnet.console import progress
from upsnet.errors import InputError, TerminatedError, is_out_of_memory
from upsnet.inference.coco_format import PANOPTIC_JSON
from upsnet.inference.inputs import Frame, Input, Inputs
from upsnet.inference.predictor import Predictor
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers.folder import FormatWriter, warn_of_other_models
from upsnet.inference.writers.panoptic import Encoded, Options, PanopticWriter
from upsnet.inference.writers.results import Results
from upsnet.io.images import read_header, read_pixels
from upsnet.io.video import read_video
from upsnet.storage.disk_dict import DiskDict
from upsnet.storage.ownership import open_output

log = logging.getLogger(__name__)

T = TypeVar("T")
Outcome = Encoded | InputError | None  # of a frame; None if it was done before
Held = list[Any]  # a rank's `Prediction` or `InputError`, if any. Whoever pops it can free its pixels.

_FRAMES_A_SCALE = 100  # probing every frame would be slow and flicker, and the first alone may be blank
LARGE_PIXELS = 1 << 24  # an image with more is never held beside another such
_ROUNDS_AHEAD = 4  # how far a rank may run ahead of the others, which evens out slow and quick images
_SHARED_AT_A_TIME = 2000


class Ranks(Protocol):
    """The processes that share the work, as a `distributed.cluster.Cluster` has them."""

    rank: int
    size: int

    def allgather(self, value: T) -> list[T]: ...


class Alone:
    rank, size = 0, 1

    def allgather(self, value: T) -> list[T]:
        return [value]


def predict_files(
    predictor: Predictor,
    provenance: Provenance,
    inputs: Inputs,
    output: Path,
    options: Options,
    stop: Event,
    ranks: Ranks,
) -> int:
    """Write the results of every input that can be read, and return their number. The others join `inputs.problems`.

    All ranks call it, and only rank 0 brings `inputs`. Once `stop` is set on one, the work ends after that round.
    """

    def check_stop() -> None:
        if stop.is_set():
            raise TerminatedError(
                f"Ended by SIGTERM. {output / PANOPTIC_JSON} lists what is done. Run the command again to go on."
            )

    if len(set(ranks.allgather(provenance.checksum))) > 1:
        raise InputError(f"The ranks have different weights under {provenance.file}. Give every host the same file.")
    if ranks.rank:
        _Share(predictor, inputs, DiskDict(), options, ranks).run(lambda frame, outcome: None, stop)
        return 0

    with open_output(output, keep=(item.path for item in inputs.media)) as folder, ExitStack() as stack:
        panoptic = PanopticWriter(folder, provenance, predictor.categories, options, inputs.skipped)
        results = Results(
            output, predictor.categories, provenance, options.tolerance, check_stop, inputs.report, [panoptic.added]
        )
        writers = [stack.enter_context(FormatWriter(name, folder, results, inputs)) for name in options.formats]
        if panoptic.listing.done:
            log.info(
                "Going on from a command that was cut short (images and frames done: %d)", len(panoptic.listing.done)
            )

        def write(frame: Frame, outcome: Outcome) -> None:
            if isinstance(outcome, InputError):
                inputs.report(outcome)
                return
            with _naming(frame.input):
                entry = panoptic.add(frame, outcome)
                if writers:
                    result = results.result(entry)
                    for writer in writers:
                        writer.add(result)

        with panoptic:
            done = DiskDict[None]()
            done.update((key, None) for key in panoptic.listing.done)
            _Share(predictor, inputs, done, options, ranks).run(write, stop)
            check_stop()
        if panoptic.added:
            earlier = panoptic.earlier()
            for writer in writers:
                writer.publish(earlier)
            warn_of_other_models(folder, provenance, options.formats)
            folder.compact()
            panoptic.listing.finish()
    return len(panoptic.added)


@dataclass
class _Share:
    """One rank's part of the work. The frames whose keys are in `done` take their turns, but are not predicted."""

    predictor: Predictor
    inputs: Inputs
    done: DiskDict[None]
    options: Options
    ranks: Ranks

    def run(self, write: Callable[[Frame, Outcome], None], stop: Event) -> None:
        """Call `write` for the frames of all ranks, in order. `stop` gets set on all ranks if it is on one."""

        def finish(before: Future[bool] | None, frames: list[Frame], held: Held, is_last: bool) -> bool:
            if before and before.result():  # so that nothing is written after a failure
                return True
            keys = [frame.key for frame in frames]
            their_keys, outcomes, ends = zip(
                *self.ranks.allgather((keys, self._encoded(frames, held), is_last)), strict=True
            )
            if any(each != keys for each in their_keys):
                raise InputError("The ranks read different frames from a video. Give every host the same files.")
            for frame, outcome in zip(frames, outcomes, strict=False):
                write(frame, outcome)
            return any(ends)

        self._copy_from_rank_0(self.inputs.by_location)
        self._copy_from_rank_0(self.done)
        pending, last = deque[Future[bool]](), None
        with ThreadPoolExecutor(1) as thread, closing(self._rounds()) as rounds:
            for frames, held in rounds:
                is_large = any(not isinstance(each, InputError) and each.ids.size > LARGE_PIXELS for each in held)
                pending.append(last := thread.submit(finish, last, frames, held, is_last := stop.is_set()))
                ahead = 0 if is_large or is_last or not frames else _ROUNDS_AHEAD if self.ranks.size > 1 else 1
                while len(pending) > ahead:
                    if pending.popleft().result():
                        stop.set()
                        return

    def _copy_from_rank_0(self, items: DiskDict[Any]) -> None:
        batches = _batches(items.items() if self.ranks.size > 1 and not self.ranks.rank else (), _SHARED_AT_A_TIME)
        while batch := self.ranks.allgather(next(batches, []))[0]:
            items.update(batch if self.ranks.rank else ())

    def _rounds(self) -> Generator[tuple[list[Frame], Held], None, None]:
        """Yield the rounds of the images, those of each video, and at last an empty one."""
        count = sum(not item.is_video for item in self.inputs.media)
        images = _batches((Frame(item) for item in self.inputs.media if not item.is_video), self.ranks.size)
        with (
            progress(count, "Segmenting", visible=bool(count) and not self.ranks.rank) as bar,
            ThreadPoolExecutor(1) as thread,
        ):
            reading = None
            for frames, following in pairwise(chain(images, [[]])):
                pixels = reading.result() if reading else None
                reading = thread.submit(_read_ahead, ahead.input.path) if (ahead := self._own(following)) else None
                held = self._predict(self.predictor, self._own(frames), pixels)
                del pixels
                yield frames, held
                bar.advance(len(frames))
        for item in (item for item in self.inputs.media if item.is_video):
            with closing(self._video_frames(item)) as all_frames:
                for batch in _batches(all_frames, self.ranks.size):
                    own = self._own(frames := [frame for frame, _ in batch])
                    yield frames, self._predict(batch[self.ranks.rank][1], own, own.picture) if own else []
        yield [], []

    def _video_frames(self, item: Input) -> Generator[tuple[Frame, Predictor], None, None]:
        """Yield each frame with the predictor for it. All ranks decode them all, and so meet the same damage."""
        try:
            with (
                _naming(item),
                read_video(item.path) as video,
                progress(video.count or None, item.path.name, visible=not self.ranks.rank) as bar,
            ):
                for count, (number, time, picture) in enumerate(video.frames()):
                    if count % _FRAMES_A_SCALE == 0:
                        fitted = self.predictor.fitted_to(picture, item.path)
                    yield Frame(item, number, time, video.rate, picture), fitted
                    bar.update(number + 1)
        except InputError as error:
            if not self.ranks.rank:
                self.inputs.report(error)

    def _own(self, frames: list[Frame]) -> Frame | None:
        """Return the frame of a round that this rank is to predict, if there is one."""
        rank = self.ranks.rank
        return frames[rank] if rank < len(frames) and frames[rank].key not in self.done else None

    def _predict(self, predictor: Predictor, frame: Frame | None, pixels: np.ndarray | None) -> Held:
        if frame is None:
            return []
        try:
            with _naming(item := frame.input):
                return [predictor.predict(read_pixels(item.path) if pixels is None else pixels, item.path)]
        except InputError as error:
            return [InputError(str(error))]  # without the traceback, which holds the pixels

    def _encoded(self, frames: list[Frame], held: Held) -> Outcome:
        if not held or isinstance(held[0], InputError):
            return held[0] if held else None
        with _naming(item := frames[self.ranks.rank].input):
            return Encoded.of(held, None if item.is_video else self.options.style)


def _batches(values: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(values)
    return iter(lambda: list(islice(remaining, size)), [])


def _read_ahead(path: Path) -> np.ndarray | None:
    """Return an image's pixels, or None if it is large or fails. It is then read in its turn, with any error."""
    try:
        header = read_header(path)
        return read_pixels(path) if header.height * header.width <= LARGE_PIXELS else None
    except Exception as error:
        log.debug("%s could not be read ahead: %s", path, error)
        return None


@contextmanager
def _naming(item: Input) -> Iterator[None]:
    """Name the input if memory runs out in the block."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(f"It ran out on {item.path}.")
        raise
