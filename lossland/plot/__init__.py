"""Figures from results. Each function takes a result and an optional `ax`."""

from .graphs import network
from .landscapes import add_colorbar, compare, contour, surface
from .lines import band, curve, trace
from .page import save_html
from .paths import animate, off_plane, trajectory
from .scales import Scale, shared_scale
from .spectra import spectrum
from .style import COLOURS, PLAIN, RESIDUAL, figure, letter, panels, save

__all__ = [
    "COLOURS",
    "PLAIN",
    "RESIDUAL",
    "Scale",
    "add_colorbar",
    "animate",
    "band",
    "compare",
    "contour",
    "curve",
    "figure",
    "letter",
    "network",
    "off_plane",
    "panels",
    "save",
    "save_html",
    "shared_scale",
    "spectrum",
    "surface",
    "trace",
    "trajectory",
]
