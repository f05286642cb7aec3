"""The former name of `measures`."""

from upsnet.inference.measures import measure

__all__ = ["measure"]
