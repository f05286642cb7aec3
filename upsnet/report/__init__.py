"""Self-contained pages about runs and evaluations."""

from upsnet.report.page import write_report

__all__ = ["write_report"]
