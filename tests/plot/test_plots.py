import numpy as np
import pytest
import xarray as xr
from matplotlib.collections import PathCollection

import lossland as ll
from lossland.landscape.grids import Grid


def surface_of(f, nx=21, ny=15):
    x, y = np.linspace(-1, 1, nx), np.linspace(-2, 2, ny)
    values = f(*np.meshgrid(x, y))
    return xr.Dataset(
        {"loss": (("y", "x"), values), "examples": (("y", "x"), np.ones(values.shape, int))}, {"x": x, "y": y}
    )


def test_contour_labels_stand_where_the_loss_has_their_value():
    ax = ll.plot.contour(surface_of(lambda x, y: 10 ** (x + 0.5 * y)).isel(x=slice(None, None, -1)))
    assert len(ax.texts) >= 5
    for text in ax.texts:
        x, y = text.get_position()
        assert float(text.get_text()) == pytest.approx(10 ** (x + 0.5 * y), rel=1e-6)


def test_the_basin_stays_readable_beside_a_loss_of_1e11():
    result = surface_of(lambda x, y: 0.002 + 3 * (x**2 + y**2) + 10 ** (11 * np.maximum(x, 0) ** 4) - 1, 51, 51)
    scale = ll.plot.shared_scale([result])
    assert scale.log and scale.norm(1) - scale.norm(0.01) > 0.25
    assert scale.ticks(7)[1][-1].startswith("≥")
    labels = [float(text.get_text()) for text in ll.plot.contour(result).texts]
    assert min(labels) <= 0.1 and max(labels) >= 1e5


def test_the_basin_keeps_its_colours_where_most_of_the_plane_is_chaotic():
    chaotic = surface_of(lambda x, y: 3 * 10 ** (20 * np.tanh(4 * np.hypot(x, y))))
    bowl = surface_of(lambda x, y: 0.002 + 2 * (x**2 + y**2))
    alone, shared = ll.plot.shared_scale([chaotic]), ll.plot.shared_scale([chaotic, chaotic, bowl])
    assert (alone.low, shared.low) == pytest.approx((3, 0.002))
    assert shared.norm(10) - shared.norm(0.002) > 0.4


def test_rounding_at_an_exact_minimum_does_not_set_the_scale():
    scale = ll.plot.shared_scale([surface_of(lambda x, y: 2e-15 + x**2 + y**2, 9, 9)])
    assert scale.low == pytest.approx(1 / 16) and scale.extend == "min"


def test_colours_stop_where_the_loss_passes_vmax():
    ramp = surface_of(lambda x, y: 10 * (x + 1), 3, 3)
    filled = ll.plot.contour(ramp, scale=ll.plot.shared_scale([ramp], log=False, vmax=2)).collections[0]
    assert filled.get_paths()[-1].vertices[:, 0].min() == pytest.approx(-0.8)


def test_a_lone_sampled_result_says_so_and_keeps_its_labels_inside_the_figure():
    result = surface_of(lambda x, y: 1e-4 + x**2 + y**2).sel(y=slice(-1.2, 1.2))
    figure = ll.plot.compare(result.assign(loss_stderr=0.01 * result["loss"], examples=96 * result["examples"]))
    figure.draw_without_rendering()
    assert figure.axes[0].get_title().replace("\n", " ") == "sampled: 96 examples per point"
    assert figure.axes[1].yaxis.label.get_window_extent().x0 >= 0


def test_curves_given_one_scale_have_one_range():
    curves = [surface_of(lambda x, y, k=k: 1 + k * x**2).isel(y=0) for k in (0.1, 10)]
    scale = ll.plot.shared_scale(curves)
    ((low, high),) = {ll.plot.curve(one, scale=scale).get_ylim() for one in curves}
    assert low < 1 and high > 11


def test_diverged_points_are_marked_and_uncomputed_ones_are_not():
    result = surface_of(lambda x, y: 1 + x**2 + y**2)
    result["loss"][0, 5], result["loss"][14, 20], result["loss"][3, 3] = np.nan, np.inf, np.nan
    result["examples"][3, 3] = 0
    ax = ll.plot.contour(result)
    (marks,) = [c for c in ax.collections if isinstance(c, PathCollection)]
    np.testing.assert_allclose(marks.get_offsets(), [[-0.5, -2], [1, 2]])
    for drawn, count in [(ax, 2), (ll.plot.surface(result), 2), (ll.plot.curve(result.isel(y=0)), 1)]:
        assert drawn.get_legend().get_texts()[0].get_text() == f"NaN or infinite ({count})"


@pytest.mark.parametrize("done", [5, 9, 40, 200])
def test_an_unfinished_surface_shows_the_whole_plane_early(done):
    result = surface_of(lambda x, y: 1 + x**2 + y**2)
    later = Grid(result.x, result.y).coarse_to_fine()[done:]
    result["examples"].values.flat[later], result["loss"].values.flat[later] = 0, np.nan
    sheet = ll.plot.sheets.Sheet.of(result, "loss")
    assert np.isfinite(sheet.z).all() and sheet.z.size >= done / 4
    assert (sheet.x[0], sheet.x[-1], sheet.y[0], sheet.y[-1]) == (-1, 1, -2, 2)
    assert "unfinished" in ll.plot.contour(result).get_title()


def test_panels_share_one_scale_and_titles_stay_text(tmp_path):
    title = r"_a $\nope$ </script>"
    low, high = (surface_of(lambda x, y, k=k: k * (1 + x**2 + y**2)) for k in (1, 100))
    figure = ll.plot.compare({title: low, "high": high})
    assert figure.axes[0].get_zlim() == figure.axes[2].get_zlim() == pytest.approx((0, np.log10(600)))
    ll.plot.save(figure, tmp_path / "a.png", dpi=30)
    ax = ll.plot.curve(low.isel(y=0), label=title)
    ll.plot.save(ax, tmp_path / "b.png", dpi=30)
    assert "</script>" in ax.get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize("value", [0.0, -3.0, np.nan])
def test_flat_and_wholly_diverged_surfaces_draw(value, tmp_path):
    ll.plot.save(ll.plot.compare({"flat": surface_of(lambda x, y: 0 * x + value, 3, 3)}), tmp_path / "a.png", dpi=30)
    assert (tmp_path / "a.png").stat().st_size


def test_measures_on_known_shapes():
    wave = surface_of(lambda x, y: np.sin(np.pi * x) + y**2, 101, 101)
    assert ll.measures.nonconvex_share(wave) == pytest.approx(0.5, abs=0.02)
    disc = surface_of(lambda x, y: x**2 + y**2, 201, 201)
    assert ll.measures.basin_area(disc, below=1) == pytest.approx(np.pi / 8, abs=0.01)
