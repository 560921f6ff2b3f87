import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import lossland as ll


def share(f, x, y):
    values = f(*np.meshgrid(x, y)).astype("f")
    return ll.measures.nonconvex_share(xr.Dataset({"loss": (("y", "x"), values)}, {"x": x, "y": y}))


@settings(max_examples=100)
@given(
    st.integers(0, 10**6), st.sampled_from(["smooth", "kinked", "steep", "flat"]), st.booleans(), st.integers(-12, 9)
)
def test_a_convex_function_has_no_nonconvex_share(seed, kind, even, exponent):
    rng = np.random.default_rng(seed)
    slopes, reach = rng.normal(size=(3, 5)), 10 ** rng.uniform(-3, 0.5)
    x, y = (reach * (np.linspace(-1, 1, size) if even else rng.uniform(-1, 1, size)) for size in (15, 11))
    combine = {
        "smooth": lambda planes: logsumexp(9 * planes, -1),
        "kinked": lambda planes: planes.max(-1),
        "steep": lambda planes: np.exp(2 * planes).sum(-1),
        "flat": lambda planes: planes[..., 0],
    }[kind]
    assert share(lambda x, y: 10.0**exponent * combine(np.stack([x, y, x**0], -1) @ slopes), x, y) == 0


def test_a_saddle_shows_along_an_axis_or_a_diagonal_at_any_scale():
    axis, uneven = np.linspace(-1, 1, 21), np.geomspace(1, 9, 9)
    assert share(lambda x, y: x**2 + 1.9 * x * y + y**2, axis, axis) == 0
    assert share(lambda x, y: 1e-12 * (x**2 + 1.9 * x * y + 0.8 * y**2), axis, axis) == 1
    assert share(lambda x, y: x**2 - 1.9 * x * y + 0.8 * y**2, axis, axis) == 1
    assert share(lambda x, y: 100 + x**2 - y**2, uneven, uneven[::-1]) == 1


def test_diverged_and_repeated_points_are_left_out():
    axis = np.array([-1, -0.5, 0, 0, 0.5, 1])
    assert share(lambda x, y: np.where(x > 0.9, np.inf, -(y**2)), axis, axis) == 1
    assert share(lambda x, y: x * np.nan, axis, axis) == pytest.approx(np.nan, nan_ok=True)
