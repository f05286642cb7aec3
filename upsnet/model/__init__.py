"""The network, behind the interface `PanopticModel`. It knows nothing of files, ranks or logging."""

from typing import TYPE_CHECKING

from upsnet.lazy import lazy_names

if TYPE_CHECKING:
    from upsnet.model.backbones import Backbone, ParameterGroup, register_backbone
    from upsnet.model.interface import PanopticModel
    from upsnet.model.upsnet.network import build_model

__all__ = ["Backbone", "PanopticModel", "ParameterGroup", "build_model", "register_backbone"]
_HOMES = {"PanopticModel": "interface", "build_model": "upsnet.network"}
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "backbones") | _HOMES)
