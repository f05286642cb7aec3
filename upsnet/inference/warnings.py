"""Warnings about images that a model is run on in a way that costs it objects. It needs no torch."""

import logging

import numpy as np

from upsnet.config import ModelConfig, TestConfig
from upsnet.inference.fitting import PROPOSALS_AN_OBJECT, loses_objects
from upsnet.io.channels import check_units, is_nearly_black
from upsnet.structures.arrays import Size

log = logging.getLogger(__name__)

_SURVIVING = 0.8  # of the instances: the share that the panoptic head may keep of a full list
_BUILT_IN = " An ONNX file has both caps built in: export it again to raise them."


class InputWarnings:
    """Gives each kind of warning once, for the first image that earns it. Threads may share it."""

    def __init__(self, model: ModelConfig, exported: bool = False) -> None:
        self._model, self._exported = model, exported
        self._given: dict[str, object] = {}

    def check_values(self, pixels: np.ndarray, name: object) -> None:
        """Refuse [H, W, C] pixels in other units than those in training, and warn of an image that shows nothing."""
        if not (ranges := self._model.pixel_ranges):
            return
        check_units(pixels, ranges, name)
        if "range" not in self._given and is_nearly_black(pixels, ranges):
            listed = ", ".join(f"{low:g} to {high:g}" for low, high in ranges)
            self._warn(
                "range",
                f"{name} is black to a model that was trained on values of {listed} (`model.pixel_ranges`). Unless it "
                "is blank, check its units.",
            )

    def check_scale(self, size: Size, resized: Size, test: TestConfig, name: object) -> None:
        """Warn if an image of (height, width) is shrunk far more than the training images were."""
        factor, trained = max(resized) / max(size), test.trained_scale
        if not loses_objects(factor, test):
            return
        setting = "`test.size`" if test.scale is None else "`test.scale`"
        shrunk = f"{setting} shrinks {name} ({size[1]}x{size[0]} pixels) to {factor:.2g} times its size"
        if trained is not None:
            self._warn(
                "scale",
                f"{shrunk}, where training used {trained:.2g} times. Unless its objects are that much larger, most "
                "will be missed. If they are as large as in training, set `test.scale=trained` for tiles.",
            )
        else:
            self._warn(
                "scale",
                f"{shrunk}, so small objects may be missed. To work through it in tiles, set `test.scale` to "
                f"{test.size} divided by the shorter side of a typical training image.",
            )

    def check_count(
        self, count: int, test: TestConfig, name: object, in_tile: bool = False, is_fused: bool = False
    ) -> None:
        """Warn if a cap may have cut short the `count` objects found in an image, or in one of its tiles."""
        proposals = test.room * self._model.rpn.test_proposals
        if count >= test.max_instances:
            cap = "which is all that `test.max_instances` allows"
        elif is_fused and count >= _SURVIVING * test.max_instances:
            cap = "which is nearly all that `test.max_instances` allows"
        elif count * PROPOSALS_AN_OBJECT > proposals:
            cap = f"which is about all that `model.rpn.test_proposals`={proposals} can find"
        else:
            return
        place, tiles = (f"A tile of {name}", "smaller tiles") if in_tile else (name, "tiles")
        self._warn(
            "count",
            f"{place} has {count} objects, {cap}, so others may be missing. Raise `test.max_instances`, with "
            f"{PROPOSALS_AN_OBJECT} times as many `model.rpn.test_proposals`, or work in {tiles} with `test.tile`.",
        )

    def state_scale(self, factor: float | None, size: Size, name: object) -> None:
        """Say which scale the probes chose, for the first image that is resized and the first that is tiled."""
        choice = "is resized whole" if factor is None else f"is worked through in tiles, at {factor:.2g} times its size"
        if self._is_first("resized" if factor is None else "tiled"):
            log.info("%s (%dx%d pixels) %s, where the model is most confident.", name, size[1], size[0], choice)

    def _is_first(self, kind: str) -> bool:
        mine = object()
        return self._given.setdefault(kind, mine) is mine  # one atomic step; a lock might be held during a fork

    def _warn(self, kind: str, message: str) -> None:
        if self._is_first(kind):
            log.warning("%s", message + _BUILT_IN * (self._exported and kind == "count"))
