"""Self-contained pages about runs and evaluations."""

from upsnet.report.page import render_report, write_report

__all__ = ["render_report", "write_report"]
