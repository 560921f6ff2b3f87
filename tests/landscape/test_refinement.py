import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from problems import Quadratic
from scipy.interpolate import RegularGridInterpolator

import lossland as ll
from lossland.engine.problem import Problem
from lossland.plot.sheets import Sheet

AXES = tuple(np.eye(2, dtype="f"))
Q = Quadratic(size=3000)


def square(points, reach=1):
    return dict.fromkeys("xy", np.linspace(-reach, reach, points))


def valley(slant, width):
    return lambda at, _: 1.2 + (at[0] ** 2 + at[1] ** 2) / 4 - jnp.exp(-(((at[0] - slant * at[1]) / width) ** 2))


def of(loss, **options):
    return ll.surface(loss, np.zeros(2, "f"), None, AXES, **options)


def errors(result, loss):
    """Of the surface as it is drawn, at random places."""
    sheet, places = Sheet.of(result, "loss"), np.random.default_rng(0).uniform(-1, 1, (100_000, 2))
    drawn = RegularGridInterpolator((sheet.y, sheet.x), sheet.z)(places[:, ::-1])
    misses = np.abs(drawn - loss(places.T, None))
    return np.array([np.sqrt(np.mean(misses**2)), misses.max()])


@pytest.mark.parametrize(("slant", "width"), [(0.3, 0.04), (-0.8, 0.05)])
def test_a_narrow_valley_takes_a_quarter_of_a_uniform_grids_points(slant, width):
    loss, side = valley(slant, width), 141
    refined = of(loss, **square(21), refine=side**2 // 4 - 21**2)
    assert refined["loss"].size + refined.sizes["added"] == side**2 // 4
    assert (errors(refined, loss) <= errors(of(loss, **square(side)), loss)).all()
    np.testing.assert_allclose(
        refined["added_loss"], loss([refined["added_x"].values, refined["added_y"].values], 0), 1e-4
    )


@pytest.fixture
def computed(monkeypatch):
    """Counts the points that are computed exactly."""
    counts, means = [], Problem.means
    monkeypatch.setattr(Problem, "means", lambda self, at, lane: counts.append(at.filled) or means(self, at, lane))
    monkeypatch.setattr(Problem, "means_at", None)
    return counts


def test_no_point_is_computed_twice(computed, tmp_path, schedule):
    loss, out = valley(0.3, 0.1), tmp_path / "s.nc"
    first = of(loss, **square(33))
    more = of(loss, **square(33), reuse=first, refine=600)
    assert len(set(zip(more["added_x"].values, more["added_y"].values, strict=True))) == 600
    zoomed = of(loss, **square(33, 0.5), reuse=more)
    known = sum(np.isin(more["added_x"], zoomed["x"]) & np.isin(more["added_y"], zoomed["y"]))
    if schedule.points_per_call == 1:
        assert known and sum(computed) == 33**2 + 600 + 33**2 - 17**2 - known
    np.testing.assert_allclose(zoomed["loss"], of(loss, **square(33, 0.5))["loss"], rtol=1e-6)
    again = of(loss, **square(33), reuse=more, refine=650, out=out)
    xr.testing.assert_equal(again.isel(added=slice(600)), more)
    xr.testing.assert_equal(ll.load(out), again)


def test_a_finished_file_is_refined_from_the_command_line(cli, checkpoint, refused):
    line = f"surface --checkpoint {checkpoint} --data digits --examples 64"
    cli(line, "--x=-1:1:5", "--y=-1:1:5", "--out=s.nc")
    cli(line, "--x=-1:1:5", "--y=-1:1:5", "--out=s.nc", "--refine=10")
    cli(line, "--x=-0.5:0.5:5", "--y=-0.5:0.5:5", "--out=zoom.nc", "--reuse=s.nc")
    assert ll.load("s.nc").sizes["added"] == 10 and ll.load("zoom.nc")["loss"][0, 0] == ll.load("s.nc")["loss"][1, 1]
    cli("plot s.nc --view relief")
    cli("plot s.nc --out s.html")
    for ending in ("h5", "vtp"):
        assert "would lose the added points" in refused(f"plot s.nc --out s.{ending}")


def test_a_sample_is_refined_and_reused_where_it_is_exact_enough():
    grid = square(7)
    rough = Q.surface(**grid, rtol=0.05, refine=12)
    truth = [Q.exact([x], [y]).item() for x, y in zip(rough["added_x"].values, rough["added_y"].values, strict=True)]
    assert (abs(rough["added_loss"] - truth) <= 4 * rough["added_loss_stderr"]).all()
    xr.testing.assert_equal(Q.surface(**grid, rtol=0.1, reuse=rough), rough)
    finer = Q.surface(**grid, rtol=0.005, reuse=rough)
    assert (finer["loss_stderr"] <= 0.005 * finer["loss"]).all()
    np.testing.assert_allclose(Q.surface(**grid, reuse=rough)["loss"], Q.exact(grid["x"], grid["y"]), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"loss": lambda p, b: 2 * Q.loss(p, b)}, "the loss function"),
        ({"directions": Q.directions[::-1]}, "directions"),
    ],
)
@pytest.mark.parametrize("hashed", [True, False])
def test_another_surface_is_not_reused(change, named, hashed):
    earlier = Q.surface().assign_attrs({} if hashed else {"loss_digests": "{}"})
    assert Q.surface(reuse=earlier)["loss"].equals(earlier["loss"])
    with pytest.raises(ll.LosslandError, match=f"another surface .changed: {named}"):
        Q.surface(reuse=earlier, **change)


def test_measures_stay_right():
    plain, refined = (of(valley(0.3, 0.1), **square(15), refine=count) for count in (0, 100))
    assert ll.measures.basin_area(refined, 1) == ll.measures.basin_area(plain, 1)
    assert ll.measures.nonconvex_share(refined) == ll.measures.nonconvex_share(plain)
    line = {"x": np.linspace(0, 1, 6), "refine": 30}
    bump = ll.surface(lambda at, _: jnp.exp(-(((at - 0.5) / 0.08) ** 2)), 0.0, None, (1.0,), **line)
    assert bump["loss"].max() < 0.25 and ll.measures.loss_barrier(bump) == pytest.approx(1)
    assert ll.plot.curve(bump).lines[0].get_ydata().max() == pytest.approx(1)
