"""Figures from results. Each function takes a result and an optional `ax`."""

from .landscapes import add_colorbar, compare, contour, surface
from .lines import band, curve, trace
from .scales import Scale, shared_scale
from .style import COLOURS, PLAIN, RESIDUAL, figure, letter, panels, save

__all__ = [
    "COLOURS",
    "PLAIN",
    "RESIDUAL",
    "Scale",
    "add_colorbar",
    "band",
    "compare",
    "contour",
    "curve",
    "figure",
    "letter",
    "panels",
    "save",
    "shared_scale",
    "surface",
    "trace",
]
