"""A symmetric matrix's trace and spectral density, from random probes. Neither stores a Krylov basis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import eigh_tridiagonal

from .basis import Basis
from .lanczos import Product
from .vectors import Space, dot

DENSITY_STEPS = 40
_DENSITY_POINTS = 512
# Bumps half as wide as the gaps between evenly spread nodes.
_SMOOTHING = 1 / (2 * DENSITY_STEPS)
# A remainder this small beside the product is rounding: the probe has seen all that it can.
_EXHAUSTED = 1e-6


class Rule(NamedTuple):
    """Nodes and weights that stand for the spectrum."""

    nodes: np.ndarray
    weights: np.ndarray


class TraceSampler:
    """Hutchinson's (1990) estimate, with the known pairs, which hold most of its noise, taken out."""

    def __init__(self, product: Product, space: Space, values: Sequence[float], vectors: Sequence[np.ndarray]) -> None:
        self._product, self._space = product, space
        self._basis, self._known = Basis(space, len(values)), 0.0
        for value, vector in zip(values, vectors, strict=True):
            split = self._basis.split(space.from_host(vector))
            # In few dimensions, the two ends may share a pair.
            if split.norm > 0.5:
                self._basis.put(self._basis.used, split.direction)
                self._known += value

    def sample(self, rng: np.random.Generator) -> float:
        _, norm, probe = self._basis.split(self._space.signs(rng))
        return self._known + norm**2 * float(dot(probe, self._product(probe)))


def quadrature(product: Product, space: Space, rng: np.random.Generator) -> Rule:
    """The spectrum as one probe sees it (Golub and Meurant 2010), by the three-term recurrence.

    Lost orthogonality only repeats a node, and the copies share its weight. Steps that are not needed have none.
    """
    last_two, diagonal, beside = Basis(space, 2), [], []
    split = last_two.split(space.signs(rng))
    for step in range(min(DENSITY_STEPS, space.dimension)):
        last_two.put(step % 2, split.direction)
        split = last_two.split(product(split.direction))
        diagonal.append(split.coefficients[step % 2])
        beside.append(split.norm)
        if split.norm <= _EXHAUSTED * split.length:
            break
    nodes, vectors = eigh_tridiagonal(np.array(diagonal), np.array(beside[:-1]))
    spare = 0, DENSITY_STEPS - len(nodes)
    return Rule(np.pad(nodes, spare, "edge"), np.pad(vectors[0] ** 2, spare))


def density(rule: Rule) -> xr.Dataset:
    nodes, weights = rule.nodes, rule.weights / rule.weights.sum()
    width = _SMOOTHING * max(np.ptp(nodes), 1e-3 * np.abs(nodes).max()) or 1.0
    grid = np.linspace(nodes.min() - 5 * width, nodes.max() + 5 * width, _DENSITY_POINTS)
    bumps = np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) / (width * math.sqrt(2 * math.pi))
    variables = {
        "density": ("eigenvalue", bumps @ weights, {"smoothing_width": width}),
        "nodes": ("node", nodes),
        "weights": ("node", weights),
    }
    return xr.Dataset(variables, {"eigenvalue": grid})
