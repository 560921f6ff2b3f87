"""What theory predicts for the gradients of a `ScalarNet`."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..errors import LosslandError, check_choice, check_counts

Architecture = Literal["plain", "residual", "residual_bn"]
Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


def paper_correlation(depth: int, architecture: Architecture, scale: float = 1.0) -> float:
    """The correlation of df/dx at two inputs, after Balduzzi et al. 2017.

    It assumes that half of the units are active and a quarter co-active, which nearby inputs do not meet.
    Plain: 2^-L. Residual without normalisation: (3/4)^L at scale 1. With batch norm: the product over
    l < L of (1 + u/2)/(1 + u), u = scale^2 / (scale^2 (l-1) + 1), which falls like 1/sqrt(L).

    >>> ll.theory.paper_correlation(3, "plain")
    0.125
    """
    check_choice("architecture", architecture, get_args(Architecture))
    check_counts(1, depth=depth)
    if architecture == "plain":
        return 0.5**depth
    shares = np.full(depth, scale**2)
    if architecture == "residual_bn":
        shares = scale**2 / (scale**2 * np.arange(depth - 1) + 1)
    return float(np.prod((1 + shares / 2) / (1 + shares)))


def infinite_width_covariance(
    xs: ArrayLike, depth: int, *, residual: bool = False, scale: float = 1.0, centred: bool = True
) -> np.ndarray:
    """E[df/dx(x_i) df/dx(x_j)] at infinite width, shaped (depth, points, points) for depths 1, 2, ...

    Exact for a ScalarNet with `norm="centre"` over the grid `xs`, or with `norm="none"` if not `centred`.
    It carries K = Cov(z, z), A = Cov(dz/dx, z) and G = Cov(dz/dx, dz/dx) through the layers.

    >>> ll.theory.infinite_width_covariance(axis, depth=3).shape
    (3, 5, 5)
    """
    x = np.asarray(xs, float)
    check_counts(1, depth=depth)
    if x.ndim != 1 or len(np.unique(x)) < 2:
        raise LosslandError("xs must be a grid of two or more different inputs")
    moments: Moments = np.outer(x, x) + 1, np.tile(x, (len(x), 1)), np.ones((len(x), len(x)))
    centring = np.eye(len(x)) - (1 / len(x) if centred else 0)
    outputs = []
    for layer in range(depth):
        k, a, g = moments
        new = _relu_layer(centring @ k @ centring, a @ centring, g) if layer else _relu_layer(k, a, g)
        outputs.append(new[2])
        moments = (k + scale**2 * new[0], a + scale**2 * new[1], g + scale**2 * new[2]) if residual else new
    return np.array(outputs)


def infinite_width_correlation(
    xs: ArrayLike, depth: int, *, residual: bool = False, scale: float = 1.0, centred: bool = True
) -> np.ndarray:
    """`infinite_width_covariance`, scaled to ones on the diagonal.

    >>> ll.theory.infinite_width_correlation(axis, depth=3, residual=True).shape
    (3, 5, 5)
    """
    matrices = infinite_width_covariance(xs, depth, residual=residual, scale=scale, centred=centred)
    deviations = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
    return matrices / (deviations[:, :, None] * deviations[:, None, :])


def _relu_layer(k: np.ndarray, a: np.ndarray, g: np.ndarray) -> Moments:
    q, slope = np.diag(k), np.diag(a) / np.diag(k)
    squared = np.outer(q, q) - k**2
    apart = squared > 1e-13 * np.outer(q, q)
    d = np.sqrt(np.where(apart, squared, 0))
    both_on = 1 - np.arctan2(d, k) / np.pi
    crossed = slope[:, None] * a.T
    at_kinks = np.outer(np.diag(a), np.diag(a)) + a * a.T - k * (crossed + crossed.T)
    return (
        both_on * k + d / np.pi,
        both_on * a + slope[:, None] * d / np.pi,
        both_on * g + np.divide(at_kinks, np.pi * d, out=np.zeros_like(d), where=apart),
    )
