"""Overlays of segments on their image."""
