"""What a proofreader would mark on a figure."""

from itertools import combinations
from unittest import mock

from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.text import Text
from matplotlib.transforms import Bbox


def drawn_texts(figure):
    """Each text that reaches the page, with its size in points and its box. A slanted one has a box for each letter."""
    found, draw = {}, Text.draw

    def noting(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            found[text] = _boxes(text, renderer)

    figure.draw_without_rendering()
    with mock.patch.object(Text, "draw", noting):
        figure.draw(RendererAgg(*figure.bbox.size, figure.dpi))
    return found


def _boxes(text, renderer):
    box, angle = Text.get_window_extent(text, renderer), text.get_rotation() % 180
    if not angle % 90:
        return [box.padded(-0.5)]
    side, count = text.get_size() * renderer.dpi / 72, len(text.get_text())
    steps = [(index + 0.5) / count for index in range(count)]
    places = [(share, share if angle < 90 else 1 - share) for share in steps]
    corners = [(box.x0 + x * (box.width - side), box.y0 + y * (box.height - side)) for x, y in places]
    return [Bbox.from_bounds(x, y, side, side).padded(-side / 6) for x, y in corners]


def faults(figure):
    texts, page = drawn_texts(figure), figure.bbox.padded(0.5)
    found = [f"too small: {text.get_text()!r}" for text in texts if text.get_size() < 6]
    for text, boxes in texts.items():
        if any(page.count_contains(box.corners()) < 4 for box in boxes):
            found.append(f"off the page: {text.get_text()!r}")
    for (one, mine), (other, theirs) in combinations(texts.items(), 2):
        if any(box.count_overlaps(theirs) for box in mine):
            found.append(f"overlap: {one.get_text()!r} and {other.get_text()!r}")
    return found + ["taller than a page"] * int(figure.get_figheight() > 9)
