"""Running an exported file with ONNX Runtime, without torch."""

import logging
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from upsnet.config import TestConfig
from upsnet.errors import InputError
from upsnet.inference.backends import Backend, Device
from upsnet.model.upsnet.panoptic_head import PanopticHead
from upsnet.structures.arrays import Size
from upsnet.structures.outputs import Detections, ModelOutput, Segmentation
from upsnet.weights.onnx_file import INSTALL, MIN_SCORE, NETWORK_OUTPUTS, RESIZED, ExportedModel, Session, gpu_index

if TYPE_CHECKING:
    from onnx import NodeProto

log = logging.getLogger(__name__)


class OnnxBackend(Backend):
    """Runs a whole image under the file's own settings through the whole graph, as any other program would.

    For tiles and other settings, the network is cut out of the graph on first use.
    """

    is_exported = True

    def __init__(self, exported: ExportedModel, device: Device = None) -> None:
        self.config, self.categories, self.can_tile = exported.config.model, exported.categories, exported.has_network
        self._exported, self._device = exported, device
        self._whole = exported.session if exported.session.gpu == gpu_index(device) else Session(exported.path, device)
        self._network: Session | None = None
        self._cutting = threading.Lock()
        self._classes = {category.id: index for index, category in enumerate(self.categories)}
        self._head = PanopticHead(self.categories, self.config.inclusive_boxes)
        self._detections = partial(Detections, has_margins=self.config.mask_head.kind == "dynamic")
        if exported.is_changed:
            log.warning("%s has been changed by `%s` since its export.", exported.source, exported.session.producer)

    def check(self, test: TestConfig) -> None:
        if test != self._exported.config.test:
            self._exported.check_settings(self._exported.config.model_copy(update={"test": test}))

    def segment_whole(self, image: np.ndarray, test: TestConfig) -> Segmentation | None:
        if test.unfitted != self._exported.config.test.unfitted:
            return None
        outputs = self._whole(image=np.ascontiguousarray(image))
        ids, category_ids, scores = outputs[:3]
        classes, things = np.array([self._classes[id_] for id_ in category_ids.tolist()], np.int64), None
        if test.keep_overlaps and self.categories.num_things:
            (boxes, masks), is_thing = outputs[4:6], classes >= self.categories.num_stuff
            things = self._detections(boxes, scores[is_thing], classes[is_thing], masks)
        return Segmentation(ids, classes, scores, things=things)

    def forward(
        self, images: Sequence[np.ndarray], test: TestConfig, for_ap: bool = False, with_instances: bool = True
    ) -> ModelOutput:
        with self._cutting:
            if self._network is None:
                self._network = Session(_cut_network(self._exported), self._device)
        (image,) = images  # the graph has no batch axis
        inputs = {RESIZED: image.astype(np.float32)}
        if self.categories.num_things:
            inputs[MIN_SCORE] = np.array(test.lowest_threshold if with_instances else 1, np.float32)
        semantic, *columns = self._network(**inputs)
        slots = self._detections(*columns) if columns else Detections.none(0)
        return ModelOutput(semantic[None], np.array([image.shape[:2]]), slots[None])

    def fuse(
        self, output: ModelOutput, test: TestConfig, sizes: Sequence[Size], with_semantic: bool
    ) -> list[Segmentation]:
        return self._head(output, test, sizes, with_semantic)


def _cut_network(exported: ExportedModel) -> bytes:
    """Return the part of a file's graph that lies between the resizing and the panoptic head, as a model.

    `onnx.utils.Extractor` would miss what the body of a loop reads.
    """
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise InputError(f"{exported.source}: tiles and other `test` settings need `onnx`. {INSTALL}") from error
    exported.check_in_place()
    model, has_things = onnx.load(exported.path, "protobuf"), exported.categories.num_things > 0
    inputs = {RESIZED: (None, None, exported.config.model.image_channels)} | ({MIN_SCORE: ()} if has_things else {})
    outputs, graph = NETWORK_OUTPUTS[: None if has_things else 1], model.graph
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    if missing := {*inputs, *outputs} - makers.keys():
        raise InputError(
            f"{exported.source}: tiles and other `test` settings need the value `{min(missing)}`, which the graph "
            "lacks. Export the model again, and use no tool on the file that removes Identity nodes."
        )

    needed, pending = set(), list(outputs)  # a tool that has rewritten the file may have changed the nodes' order
    while pending:
        if (name := pending.pop()) in makers and name not in inputs and makers[name] not in needed:
            needed.add(makers[name])
            pending.extend(_values_read(graph.node[makers[name]]))
    for index in sorted(set(range(len(graph.node))) - needed, reverse=True):
        del graph.node[index]
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in inputs.items())
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    return model.SerializeToString()


def _values_read(node: "NodeProto") -> Iterator[str]:
    """Yield the names of a node's inputs, and of those of the nodes in its loop or its branches."""
    yield from filter(None, node.input)  # an optional input that is left out has an empty name
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _values_read(inner)
