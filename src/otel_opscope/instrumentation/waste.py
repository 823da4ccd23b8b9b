"""Notices work that a model need not do. It raises the floor, so no roofline shows it."""

from torch import nn


def notice_waste(name: str, model: nn.Module, *, running: bool) -> None:
    """Called when the model is instrumented, and, `running`, before each detailed step."""
