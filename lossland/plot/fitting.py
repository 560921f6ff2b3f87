"""A layout in which text keeps its size: long labels break, and crowded ticks and contour labels thin out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogFormatter, NullFormatter
from matplotlib.transforms import Bbox, BboxBase

from .scales import number
from .text import wrapped

# The id of a text that may be left out where there is no room for it.
OPTIONAL = "optional"
_MOST_PASSES, _MOST_MARGIN_A_PASS = 8, 0.03
# Between two labels, in points.
_GAP = 2.0


class FittingLayout(ConstrainedLayoutEngine):
    """It starts afresh at each drawing, so a figure may be resized or added to."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._unwrapped: dict[Text, tuple[str, str]] = {}
        self._hidden: list[Text] = []

    def execute(self, fig: Figure) -> None:
        for text in self._hidden:
            text.set_visible(True)
        for ax in fig.axes:
            _write_logarithms_plainly(ax)
        # At first only what is longer than its whole cell, which would squeeze the panels away.
        self._wrap(fig, roughly=True)
        self.set(rect=(0, 0, 1, 1))
        for _ in range(_MOST_PASSES):
            super().execute(fig)
            for ax in fig.axes:
                ax.apply_aspect()
            if not (self._wrap(fig) or self._keep_on_page(fig)):
                break
        self._hidden = [text for ax in fig.axes for text in _crowded(ax)]
        for text in self._hidden:
            text.set_visible(False)

    def _keep_on_page(self, figure: Figure) -> bool:
        """Whether margins had to grow. matplotlib leaves too little of them around axes of a fixed aspect."""
        # The text of 3-D axes has no place until it is drawn.
        boxes = [ax.get_tightbbox(for_layout_only=True) for ax in figure.axes if ax.name != "3d"]
        if not any(boxes):
            return False
        used = Bbox.union([box for box in boxes if box]).transformed(figure.transFigure.inverted())
        before, after = (used.get_points() * [[-1], [1]] - [[0], [1]]).clip(0, _MOST_MARGIN_A_PASS)
        if not (before.any() or after.any()):
            return False
        corner, size = np.reshape(self.get()["rect"], (2, 2))
        self.set(rect=(*(corner + 1.2 * before), *(size - 1.2 * (before + after))))
        return True

    def _wrap(self, figure: Figure, roughly: bool = False) -> bool:
        """Whether any text now breaks elsewhere."""
        changed = False
        for text, room in _long_texts(figure, roughly):
            original, last = self._unwrapped.get(text, ("", ""))
            shown = text.get_text()
            original = original if shown == last else shown
            text.set_text(wrapped(original, partial(_fits, text, room)))
            self._unwrapped[text] = original, text.get_text()
            changed |= text.get_text() != shown
        return changed


def _write_logarithms_plainly(ax: Axes) -> None:
    """A raised exponent would be the smallest text on the page."""
    for axis in (ax.xaxis, ax.yaxis):
        if isinstance(axis.get_major_formatter(), LogFormatter):
            axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        if isinstance(axis.get_minor_formatter(), LogFormatter):
            low, high = sorted(axis.get_view_interval())
            some = FuncFormatter(lambda value, _: number(value) * (f"{value:.0e}"[0] in "1235"))
            axis.set_minor_formatter(some if high < 20 * low else NullFormatter())


def _long_texts(figure: Figure, roughly: bool) -> Iterator[tuple[Text, float]]:
    """Titles and labels, each with the length in pixels that it may have."""
    page = figure.bbox
    for text in figure.texts:
        yield text, 0.97 * page.width
    for ax in figure.axes:
        box, gap = ax.bbox, 3 * _GAP * figure.dpi / 72
        if roughly and (cell := ax.get_subplotspec()) is not None:
            rows, columns = cell.get_gridspec().get_geometry()
            width, height = page.width * len(cell.colspan) / columns, page.height * len(cell.rowspan) / rows
            yield from ((text, width) for text in (*_titles(ax), ax.xaxis.label))
            yield ax.yaxis.label, height if ax.yaxis.label.get_rotation() else width
            continue
        row = [one.bbox for one in figure.axes if one is not ax and abs(one.bbox.y1 - box.y1) < box.height / 20]
        right = min((other.x0 for other in row if other.x0 > box.x0), default=None)
        left = max((other.x1 for other in row if other.x0 < box.x0), default=None)
        # A centred title shares each gap with its neighbour's.
        margins = [
            box.x0 if left is None else (box.x0 - left) / 2,
            page.x1 - box.x1 if right is None else (right - box.x1) / 2,
        ]
        for text in _titles(ax):
            is_left = text.get_horizontalalignment() == "left"
            yield text, ((right or page.x1) - box.x0 if is_left else box.width + 2 * min(margins)) - gap / 2
        if ax.name != "3d":
            yield ax.xaxis.label, _centred(box, page, 3 * gap)
        if ax.name != "3d" and ax.yaxis.label.get_rotation():
            yield ax.yaxis.label, box.height + min(3 * gap, 2 * (page.y1 - box.y1), 2 * box.y0)


def _titles(ax: Axes) -> list[Text]:
    return [one for one in ax.get_children() if isinstance(one, Text) and one.get_text() and one not in ax.texts]


def _centred(box: Bbox, page: BboxBase, gap: float) -> float:
    return box.width + min(gap, 2 * (page.x1 - box.x1), 2 * box.x0)


def _fits(text: Text, room: float, line: str) -> bool:
    if not line:
        return True
    probe = Text(text=line, fontproperties=text.get_fontproperties(), figure=text.get_figure(root=True))
    return probe.get_window_extent().width <= room


def _box(text: Text) -> Bbox:
    return text.get_window_extent().padded(_GAP / 2 * text.get_figure(root=True).dpi / 72)  # type: ignore[union-attr]


def tick_labels(axis: Axis) -> list[Text]:
    """Those that are drawn, in the order of their values."""
    if not axis.axes.axison or not axis.get_visible():
        return []
    low, high = sorted(axis.get_view_interval())
    slack = 1e-9 * (high - low) * (axis.get_scale() == "linear")
    axis.get_ticklabels(which="both")
    ticks = sorted([*axis.get_major_ticks(), *axis.get_minor_ticks()], key=lambda tick: tick.get_loc())
    labels = [
        one for tick in ticks if low - slack <= tick.get_loc() <= high + slack for one in (tick.label1, tick.label2)
    ]
    return [label for label in labels if label.get_visible() and label.get_text()]


def _crowded(ax: Axes) -> Iterator[Text]:
    if ax.name == "3d":
        return
    for axis in (ax.xaxis, ax.yaxis):
        labels = tick_labels(axis)
        boxes = list(map(_box, labels))
        stride = next(stride for stride in range(1, len(labels) + 2) if not _any_overlap(boxes[::stride]))
        titles = [one.get_window_extent() for one in (*_titles(ax), ax.get_legend()) if one]
        for index, label in enumerate(labels):
            if index % stride or label.get_window_extent().count_overlaps(titles):
                yield label
    taken = [_box(text) for text in ax.texts if text.get_gid() != OPTIONAL and text.get_text()]
    taken += [legend.get_window_extent() for legend in [ax.get_legend()] if legend]
    for text in ax.texts:
        if text.get_gid() == OPTIONAL:
            box = _box(text)
            if any(map(box.overlaps, taken)) or ax.bbox.count_contains(box.corners()) < 4:
                yield text
            else:
                taken.append(box)


def _any_overlap(boxes: Sequence[Bbox]) -> bool:
    return any(one.overlaps(other) for one, other in combinations(boxes, 2))
