"""A coarse lattice over a grid, and the cells between its points."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .grids import Grid

# Every fifth point, so that a cell's two dozen points share the cost of about one anchor...
_LEAST_STRIDE = 5
# ...and at most this many cells a side. On ResNet-56, anchors that close explain nine tenths of the variance.
_MOST_CELLS = 10


class Cell(NamedTuple):
    """`points` lie between the `corners`. `around` are the lattice's other points within one more step."""

    points: np.ndarray
    corners: np.ndarray
    around: np.ndarray


class Lattice:
    """Its lines pass through the grid's edges and through the point nearest the origin, where basins lie."""

    def __init__(self, grid: Grid) -> None:
        lines = [_line(size, centre) for size, centre in zip(grid.shape, grid.centre(), strict=True)]
        numbers = np.arange(grid.size).reshape(grid.shape)
        on_lattice = numbers[np.ix_(*lines)]
        order = grid.coarse_to_fine()
        self.points = grid.size
        # The origin comes first.
        self.anchors = order[np.isin(order, on_lattice)]
        self.cells = []
        for index in itertools.product(*(range(max(len(line) - 1, 1)) for line in lines)):
            inside = numbers[tuple(_span(line, step) for line, step in zip(lines, index, strict=True))]
            corners = on_lattice[tuple(slice(step, step + 2) for step in index)].ravel()
            near = on_lattice[tuple(slice(max(step - 1, 0), step + 3) for step in index)]
            points = np.setdiff1d(inside, corners)
            if len(points):
                self.cells.append(Cell(points, corners, np.setdiff1d(near, corners)))
        self.cells.sort(key=lambda cell: np.linalg.norm(grid.position(cell.corners).mean(axis=0)))


def _line(size: int, centre: int) -> np.ndarray:
    stride = max(_LEAST_STRIDE, (size - 1) / _MOST_CELLS)
    sides = [np.linspace(centre, end, math.ceil(abs(end - centre) / stride) + 1) for end in (0, size - 1)]
    return np.unique(np.concatenate(sides).round().astype(int))


def _span(line: np.ndarray, step: int) -> slice:
    """The points on a line of the lattice belong to the cell after it, or to the last."""
    is_last = step + 2 >= len(line)
    return slice(line[step], None if is_last else line[step + 1])
