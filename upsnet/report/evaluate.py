"""Moved to `upsnet.evaluation.request`."""

from upsnet.evaluation.request import Evaluation, Request

__all__ = ["Evaluation", "Request"]
