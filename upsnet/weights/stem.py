"""Moved to `upsnet.weights.adapting`."""

from upsnet.weights.adapting import adapted

__all__ = ["adapted"]
