"""An output format of your own: a text file for each image, with a line for each object's box.

UPSNET_PLUGINS=examples/box_writer.py upsnet predict --weights W --output out --format boxes photos/
"""

from upsnet.inference.writers import register_writer
from upsnet.inference.writers.folder import FormatFolder
from upsnet.inference.writers.results import Results


def write(results: Results, folder: FormatFolder) -> None:
    for result in results:
        objects = [segment for segment in result.segments if segment.isthing]
        lines = [f"{' '.join(map(str, found.box))} {found.score:.2f} {found.name}\n" for found in objects]
        folder.write_text(f"{result.name}.txt", "".join(lines))


register_writer("boxes", write)
