"""Figures from results. Each function takes a result and an optional `ax` or `width`."""

from .colours import add_colorbar
from .comparisons import compare
from .contours import contour
from .graphs import network
from .lines import band, curve, trace
from .page import interactive, save_html
from .paths import animate, off_plane, trajectory
from .reliefs import relief
from .scales import Scale, shared_scale
from .spectra import layers, spectrum
from .style import COLOURS, DASHES, PLAIN, RESIDUAL, figure, figure_width, letter, panels, paper_style, save
from .surfaces import surface
from .text import small as small_text

__all__ = [
    "COLOURS",
    "DASHES",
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
    "figure_width",
    "interactive",
    "layers",
    "letter",
    "network",
    "off_plane",
    "panels",
    "paper_style",
    "relief",
    "save",
    "save_html",
    "shared_scale",
    "small_text",
    "spectrum",
    "surface",
    "trace",
    "trajectory",
]
