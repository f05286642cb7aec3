"""The plugin that brings the faults into loader workers."""

from tests.training import faults

faults.install()
