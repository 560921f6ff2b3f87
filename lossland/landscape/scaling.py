"""How a direction was scaled. It is a bare pytree, but its norms show that."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from ..errors import LosslandError
from ..params.layout import Layout, Role
from ..params.marks import is_trained
from ..params.trees import Leaf, Tensor

# The norms of an unscaled direction pass for those of a scaled one about this often.
_BY_CHANCE = 1e-6
# What float32 leaves of a normalisation, and what storing it in bfloat16 does.
_TIGHTEST, _LOOSEST = 3e-6, 1e-2
_ALIKE = 1e-4
_ENOUGH_ENTRIES = 2**14


class _Squares:
    """Sums of the squares of a weight's entries and of a direction's. Large ones are read once for each sum."""

    def __init__(self, weight: Tensor, step: Tensor) -> None:
        arrays = map(np.asarray, (weight, step))
        self.weight, self.step = (np.abs(array) if np.iscomplexobj(array) else array for array in arrays)
        self._sums: dict[tuple[int, ...], list[np.ndarray]] = {}

    def sums(self, axes: Sequence[int]) -> list[np.ndarray]:
        """The weight's and the direction's, for each index of these axes."""
        if not axes and self._sums:
            return [sums.sum(keepdims=True) for sums in next(iter(self._sums.values()))]
        if tuple(axes) not in self._sums:
            every = list(range(self.weight.ndim))
            found = (np.einsum(one, every, one, every, list(axes), dtype=float) for one in (self.weight, self.step))
            self._sums[tuple(axes)] = [np.ravel(sums) for sums in found]
        return self._sums[tuple(axes)]

    def ratios(self, axes: Sequence[int]) -> np.ndarray:
        """The direction's norm over the weight's, for each index of these axes. Dead filters have none."""
        weight, step = self.sums(axes)
        alive = weight > 1e-12 * weight.max()
        return np.sqrt(step[alive] / weight[alive])

    def is_normalised(self, axes: Sequence[int]) -> bool:
        ratios = self.ratios(axes)
        return bool(np.all(np.abs(ratios - 1) <= _ALIKE))

    def is_in_proportion(self, axes: Sequence[int]) -> bool:
        """One filter alone is so however it was scaled, which shows nothing."""
        ratios = self.ratios(axes)
        return len(ratios) > 1 and bool(np.ptp(ratios) <= _ALIKE * ratios.mean())

    def shows_filters(self, axes: Sequence[int]) -> bool:
        """Whether the norms are in proportion along these axes, more exactly than chance would have them."""
        ratios = self.ratios(axes)
        if len(ratios) < 2 or not ratios.all():
            return False
        # Unscaled, the ratios would scatter by about this much.
        scatter = (len(ratios) / self.weight.size) ** 0.5
        tolerance = np.clip(scatter * _BY_CHANCE ** (1 / (len(ratios) - 1)) / 4, _TIGHTEST, _LOOSEST)
        return bool(np.ptp(ratios) <= 2 * tolerance * ratios.mean())

    @property
    def is_gaussian_times_weight(self) -> bool:
        ratios = self._some_entries.ratios([0])
        return not ratios.size or bool(abs(np.mean(ratios**2) - 1) < 5 * math.sqrt(2 / len(ratios)))

    @property
    def odds_of_weight(self) -> float:
        """The log-likelihood of being N(0, 1) times the weight, less that of being N(0, 1)."""
        weight, step = self._some_entries.sums([0])
        alive = weight > 0
        return float(np.sum(step[alive] - step[alive] / weight[alive] - np.log(weight[alive])) / 2)

    @cached_property
    def _some_entries(self) -> "_Squares":
        return _Squares(*(array.reshape(-1)[:_ENOUGH_ENTRIES] for array in (self.weight, self.step)))

    @property
    def follows_weight(self) -> bool:
        """Whether it is a multiple of the weight, whose norms are in proportion along any axes."""
        return bool(np.abs(self.weight * self.step).sum(dtype=float) > 0.9999 * math.sqrt(np.prod(self.sums(()))))


def scaling_of(leaves: Sequence[Leaf], steps: Sequence[Tensor | None], layout: Layout, what: str) -> str:
    """`filter`, `layer`, `weight`, `unit` or `other`. Filters along axes that the loss contradicts are refused."""
    kinds, total, odds, moves = {"filter", "layer", "weight"}, 0.0, 0.0, False
    for leaf, step in zip(leaves, steps, strict=True):
        if step is None or not is_trained(leaf) or not np.any(step):
            continue
        squares, roles, moves = _Squares(leaf.value, step), layout.allowed(leaf), True
        if roles is not None:
            _check_axes(squares, roles, what)
        kinds &= set(_kinds(squares, roles))
        total += squares.sums(())[1].item()
        odds += squares.odds_of_weight
    kinds -= set() if odds > 0 else {"weight"}
    if moves and kinds:
        return next(kind for kind in ("filter", "layer", "weight") if kind in kinds)
    return "unit" if math.isclose(total, 1, rel_tol=1e-4) else "other"


def _kinds(squares: _Squares, roles: Sequence[Role] | None) -> Iterator[str]:
    if roles is None:
        by_filter = [axes for axes in _some_axes(squares.weight.shape) if squares.shows_filters(axes)]
        by_filter += [()] * (sum(size > 1 for size in squares.weight.shape) < 2)
    else:
        by_filter = [role.filter_axes for role in roles if role.filter_axes is not None]
    if any(map(squares.is_normalised, by_filter)):
        yield "filter"
    if squares.is_normalised(()):
        yield "layer"
    if squares.is_gaussian_times_weight:
        yield "weight"


def _some_axes(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Every choice of some but not all of the axes that are longer than 1, the largest first."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    return [axes for count in range(len(long) - 1, 0, -1) for axes in combinations(long, count)]


def _check_axes(squares: _Squares, roles: Sequence[Role], what: str) -> None:
    leaf, right = roles[0].leaf, [role.filter_axes for role in roles if role.filter_axes is not None]
    if any(map(squares.is_in_proportion, right)) or any(map(squares.shows_filters, right)):
        return
    shown = next((axes for axes in _some_axes(leaf.shape) if squares.shows_filters(axes)), None)
    if shown is None or squares.follows_weight or any(_is_by_layer(shown, role) for role in roles):
        return
    has = f"has its filters along axes {right[-1]}" if right else f"has no filters there ({roles[-1].reason})"
    raise LosslandError(
        f"{what} is filter-normalised along axes {shown} of {leaf.path}, of shape {leaf.shape}, but the loss {has}; "
        f"pass loss= and data= to random_directions or, if it is meant, axes={{{leaf.path!r}: {shown}}} here too"
    )


def _is_by_layer(shown: tuple[int, ...], role: Role) -> bool:
    """Whether these axes index the layers of a stack: those that the loss takes in turn, or leading ones."""
    leading = shown == (role.filter_axes or ())[: len(shown)] and len(role.leaf.shape) - len(shown) > 1
    return role.filter_axes is not None and (set(shown) <= set(role.stack_axes) or leading)
