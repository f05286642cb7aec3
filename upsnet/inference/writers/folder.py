"""The folder of one format. It holds one model's predictions, and is the user's from their first correction on."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from upsnet.data.originals import ORIGINALS_KEY, Content, Originals
from upsnet.errors import InputError
from upsnet.inference.coco_format import Record, info_record
from upsnet.inference.json_text import json_pieces
from upsnet.inference.listing import Entry, Listing
from upsnet.inference.provenance import Provenance
from upsnet.inference.writers.image_copies import ImageCopier
from upsnet.inference.writers.results import Result
from upsnet.storage.ownership import PREDICTIONS_MARK, OutputFolder, written_files

_ELSEWHERE = "Choose another output folder, or move this one away."


class FormatFolder:
    """Where a writer puts its files. Names are relative to `path`. Each file appears whole or not at all."""

    def __init__(self, output: OutputFolder, name: str, origin: Provenance) -> None:
        self.path = output.root / name
        self._output, self._prefix, self._origin = output, f"{name}/", origin
        self._written: set[str] = set()
        self._copier = ImageCopier()
        self._earlier_copies: dict[tuple[str, str], str] = {}
        self._originals: dict[str, Record] = {}  # of the copies with other bytes, so that training can pair them
        self._originals_of_inputs = Originals()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes `name` if the block succeeds."""
        with self._output.writing(self._prefix + name) as partial:
            yield partial
        self._written.add(name)

    def write_text(self, name: str, text: str) -> None:
        self.write_pieces(name, [text])

    def write_pieces(self, name: str, pieces: Iterable[str]) -> None:
        """Write a text as its pieces come, so that it is never held whole."""
        with (
            self.writing(name) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.writelines(pieces)

    def write_json(self, name: str, content: Record) -> None:
        """Write what `json_pieces` takes."""
        self.write_pieces(name, chain(json_pieces(content), "\n"))

    def add_image(self, result: Result, subfolder: str = "", *, for_browser: bool = False) -> str:
        """Put the result's own image, upright, into a subfolder, and return its file name there."""
        if name := self._earlier_copies.get((Path(subfolder).as_posix(), result.name)):  # its source may be gone by now
            self._written.add(Path(subfolder, name).as_posix())
            return name
        suffix, write = self._copier.prepare(result.source, result.frame, for_browser)
        with self.writing(copy := Path(subfolder, result.name + suffix).as_posix()) as partial:
            write(partial)
        self._originals.pop(copy, None)
        if result.frame is None and (original := self._original(result.source, for_browser)):
            self._originals[copy] = original._asdict()
        return result.name + suffix

    def check(self, sources: Iterable[str]) -> None:
        """Refuse, before any work, if predictions of these inputs would cost corrections here or mix two models."""
        self._output.check([self._prefix + PREDICTIONS_MARK])
        present = self._files()
        changed = [name for name in present if not self._output.is_free(self._prefix + name)]
        mark = None if changed else read_mark(self.path)
        if mark is not None and mark["complete"]:  # removing a label file is a correction too
            changed = sorted(self._ever_written() - set(present))
        if changed:
            more = f" (and {len(changed) - 1} more)" if changed[1:] else ""
            raise InputError(
                f"{self.path / changed[0]}{more} was edited or removed since upsnet wrote it. "
                f"That may be a correction, so its folder is left as it is. {_ELSEWHERE}"
            )
        if mark is None:
            if self.path.is_dir() and any(not name.startswith(".") for name in os.listdir(self.path)):
                raise InputError(f"{self.path} holds files that are not upsnet's predictions. {_ELSEWHERE}")
        elif not self._origin.made(mark):
            self._refuse_to_lose({image["path"] for image in mark["images"].values()} - set(sources))

    @contextmanager
    def rewriting(self, listing: Listing) -> Iterator[list[Entry]]:
        """Yield the results to write: the new ones, and the same model's that are here already."""
        mark = read_mark(self.path)
        held = {} if mark is None else mark["images"]
        entries = [entry for entry in listing.current if entry.name in listing.added or entry.name in held]
        images = {entry.name: {"path": entry.source[0], "crc32": entry.checksum} for entry in entries}
        sources = {entry.source[0] for entry in entries}
        self.check(sources)  # again, as the user may have begun to correct while the model ran
        self._refuse_to_lose({image["path"] for name, image in held.items() if name not in images} - sources)
        if mark is not None and not self._origin.made(mark):
            self._remove_unwritten()
        elif mark is not None and mark["complete"]:
            unchanged = {name for name in images.keys() - listing.added.keys() if images[name] == held[name]}
            self._earlier_copies = {
                (path.parent.as_posix(), path.stem): path.name
                for path in map(Path, self._files())
                if path.suffix in ImageCopier.SUFFIXES and path.stem in unchanged
            }
            self._originals = mark.get(ORIGINALS_KEY, {})
        self._write_mark(images, complete=False)
        with self._copier:
            yield entries
        self._remove_unwritten()
        self._write_mark(images, complete=True)

    def _original(self, image: Path, for_browser: bool) -> Content | None:
        """The file that a copy goes back to, unless it has the same bytes. The input may be such a copy itself."""
        if earlier := self._originals_of_inputs.of(image.absolute()):
            return earlier
        return None if self._copier.keeps_bytes(image, for_browser) else Content.of(image)

    def _refuse_to_lose(self, sources: set[str]) -> None:
        if sources:
            more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
            raise InputError(
                f"{self.path} holds predictions for {min(sources)}{more} that this command does not make again, and "
                f"that cannot be matched with its weights and settings. {_ELSEWHERE}"
            )

    def _files(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._output.names if name.startswith(self._prefix)]

    def _ever_written(self) -> set[str]:
        """Our files here as the ledger has them, with those that the user has removed."""
        names = written_files(self._output.root)
        return {name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)}

    def _remove_unwritten(self) -> None:
        for name in self._ever_written() - self._written - {PREDICTIONS_MARK}:
            self._output.remove(self._prefix + name)

    def _write_mark(self, images: dict[str, Record], *, complete: bool) -> None:
        mark = info_record(self._origin.as_record()) | {"complete": complete, "images": images}
        if originals := {name: each for name, each in self._originals.items() if name in self._written or not complete}:
            mark[ORIGINALS_KEY] = originals
        self.write_text(PREDICTIONS_MARK, json.dumps(mark, indent=1) + "\n")


def read_mark(folder: Path) -> Record | None:
    """What a format's folder says of its predictions: their weights, settings and images."""
    path = folder / PREDICTIONS_MARK
    return json.loads(path.read_bytes()) if path.is_file() else None
