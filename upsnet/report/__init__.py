"""`report.html`: one self-contained page about a run."""

from upsnet.report.page import write_report

__all__ = ["write_report"]
