"""Figures as a paper takes them: any width, the user's style, real text and honest scales."""

import json
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_rgb
from plot.proofing import drawn_texts, faults
from plot.test_plots import surface_of

import lossland as ll
from lossland.plot import colours

FIXTURES = Path(__file__).parents[1] / "fixtures"
BOWL = surface_of(lambda x, y: 0.002 + 3 * (x**2 + y**2))
ROUGH = surface_of(lambda x, y: np.where(x + y > 2.5, np.inf, 10 ** (6 * np.hypot(x, y) + np.sin(9 * x) - 2)))
PATH = BOWL.assign({f"path_{name}": ("snapshot", np.geomspace(1, 0.01, 9)) for name in ("x", "y", "loss", "distance")})
RUNS = xr.DataArray(np.random.default_rng(0).lognormal(size=(3, 4)), {"depth": [50, 2, 10], "seed": range(4)})
MATRICES = [np.linspace(-1, 1, 6).reshape(2, 3), np.ones((1, 3))]


def version_1(kind):
    results = (ll.load(file) for file in sorted(FIXTURES.rglob("*.nc")))
    return next(result for result in results if result.attrs["kind"] == kind)


PLOTS = {
    "curve": lambda **width: ll.plot.curve(ROUGH.isel(y=-1), label="a net", **width),
    "contour": lambda **width: ll.plot.contour(
        ROUGH, title="a title that is a good deal longer than most are", **width
    ),
    "surface": lambda **width: ll.plot.surface(ROUGH, title="a net", **width),
    "relief": lambda **width: ll.plot.relief(ROUGH, title="a net", **width),
    "compare": lambda **width: ll.plot.compare({"without shortcuts": ROUGH, "with shortcuts": BOWL}, **width),
    "compare five": lambda **width: ll.plot.compare([BOWL] * 5, views=["contour"], **width),
    "trajectory": lambda **width: ll.plot.trajectory(PATH, **width),
    "off_plane": lambda **width: ll.plot.off_plane(PATH, **width),
    "spectrum": lambda **width: ll.plot.spectrum(version_1("spectrum"), **width),
    "stored surface": lambda **width: ll.plot.compare(version_1("surface"), **width),
    "trace": lambda **width: ll.plot.trace(np.linspace(-2, 2, 50), np.sin(np.arange(50)), **width),
    "band": lambda **width: ll.plot.band(RUNS, **width),
    "network": lambda **width: ll.plot.network(MATRICES, **width),
}


@pytest.mark.parametrize("name", PLOTS)
@pytest.mark.parametrize("width", [3.25, *(pytest.param(width, marks=pytest.mark.slow) for width in (5.5, 6.75))])
@pytest.mark.parametrize("style", [matplotlib.rc_context, ll.plot.paper_style], ids=["default", "paper"])
def test_each_plot_fits_a_papers_widths(name, width, style):
    with style():
        figure = PLOTS[name](width=width).get_figure(root=True)
        assert (figure.get_figwidth(), faults(figure)) == (width, [])


def test_the_proofreader_finds_each_fault():
    figure = ll.plot.figure(3, 10)
    for x, text, size in [(0.5, "one", 9), (0.52, "two", 9), (0.99, "edge", 9), (0.1, "tiny", 5)]:
        figure.text(x, 0.5, text, size=size)
    assert [fault.split(":")[0] for fault in faults(figure)] == [
        "too small",
        "off the page",
        "overlap",
        "taller than a page",
    ]


def test_the_users_style_wins():
    style = {"font.size": 13, "font.family": "serif", "figure.figsize": (4, 3), "xtick.labelsize": 9}
    with matplotlib.rc_context(style), ll.plot.paper_style():
        ax = ll.plot.contour(BOWL, title="a net")
        assert {text.get_family()[0] for text in drawn_texts(ax.figure)} == {"serif"}
        assert (ax.xaxis.label.get_size(), ax.get_xticklabels()[0].get_size()) == (13, 9)
        assert ax.figure.get_size_inches().tolist() == [4, 3]
    assert matplotlib.rcParams["font.size"] == 10


def test_files_hold_real_text_and_dense_surfaces_as_images(tmp_path):
    noise = np.random.default_rng(0).random((101, 101))
    dense = surface_of(lambda x, y: 0.01 + x**2 + y**2 + noise, 101, 101)
    figure = ll.plot.compare({"a net": dense}, views=["relief", "surface", "contour"])
    figure.savefig(tmp_path / "a.pdf", dpi=300)
    assert b"/Type3" not in (content := (tmp_path / "a.pdf").read_bytes()) and len(content) < 1e6
    ll.plot.save(ll.plot.contour(BOWL, title="a net"), tmp_path / "a.svg")
    assert all(f">{text}</text>" in (tmp_path / "a.svg").read_text() for text in ("a net", "direction x"))


def test_a_users_label_is_mathematics_and_a_files_text_is_not(cli):
    assert ll.plot.contour(BOWL, title=r"$\lambda_{max}$").get_title() == r"$\lambda_{max}$"
    assert ll.plot.contour(BOWL, title=r"$\nope$ for $5").get_title() == r"\$\nope\$ for \$5"
    assert ll.plot.band(RUNS, label=r"$\nope$").lines[0].get_label() == r"\$\nope\$"
    named = BOWL.copy(deep=True)
    named["x"].attrs["long_name"], named["loss"].attrs["long_name"] = "$a$", "$c$"
    ll.save(named, "$b$.nc")
    cli("plot $b$.nc --view contour --out a.svg")
    assert all(f">{text}" in Path("a.svg").read_text() for text in ("$a$", "$b$", "$c$"))


def picture(result, **options):
    return np.asarray(ll.plot.relief(result, colorbar=False, **options).images[0].get_array())


def test_a_relief_has_true_heights_and_hides_what_lies_behind():
    scale, front = ll.plot.Scale(0, 1, log=False), {"azimuth": -90, "elevation": 0.01}
    for height in (0.25, 0.5):
        wall = surface_of(lambda x, y, height=height: height * (np.abs(y) < 1) * (x > 0))
        opaque = picture(wall, scale=scale, **front)[..., 3] > 0
        # Seen from the front, the wall stands on the right, and the whole scale would be 0.72 of the width.
        assert opaque[:, -100].sum() / opaque.shape[1] == pytest.approx(0.72 * height, abs=0.01)
        assert opaque[:, 100].sum() < 3
    hidden = wall.assign(loss=wall["loss"].where((wall["y"] < 1.2) | (wall["x"] < 0.5), 0.2))
    np.testing.assert_array_equal(*(picture(one, scale=scale, **front)[:, -100] for one in (wall, hidden)))


def test_diverged_clipped_and_uncomputed_cells_each_have_a_colour():
    result = surface_of(lambda x, y: np.where(x > 0.5, np.nan, 5 + 5 * y))
    result["examples"][6:9, 2:4] = 0
    ax = ll.plot.contour(result, scale=ll.plot.Scale(0, 10, False, "both"))
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    expected = {
        (0.75, -1.3): colours.DIVERGED,
        (-0.75, 0): colours.NOT_COMPUTED,
        (0, -1.8): "k",
        (-0.5, 1.3): "#FFF8D0",
    }
    for place, colour in expected.items():
        column, row = ax.transData.transform(place).astype(int)
        np.testing.assert_allclose(pixels[row, column], to_rgb(colour), atol=0.01)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["NaN or infinite (75)", "not computed"]


@pytest.mark.parametrize("least", [-2.5, -1000, -1e-3])
def test_a_loss_that_goes_negative_uses_all_the_colours(least, tmp_path):
    result = surface_of(lambda x, y: least + np.expm1(3 * (x**2 + y**2)))
    scale = ll.plot.shared_scale([result])
    counts = np.histogram(scale.norm(result["loss"].values), 8, (0, 1))[0]
    assert scale.low == least and counts.max() < 0.4 * counts.sum()
    assert (np.diff(scale.levels(8)) > 0).all() and scale.low <= scale.levels(8)[0] < scale.levels(8)[-1] <= scale.high
    assert faults(ll.plot.compare(result, views=["relief", "contour"])) == []
    assert ll.plot.curve(result.isel(y=7)).get_ylim()[0] < least
    assert not ll.plot.shared_scale([surface_of(lambda x, y: least + x + y)]).log


def test_a_band_runs_along_its_axis():
    line = ll.plot.band(RUNS).lines[0]
    assert line.get_xdata().tolist() == [2, 10, 50]
    np.testing.assert_allclose(line.get_ydata(), RUNS.median("seed").sel(depth=[2, 10, 50]))


def test_surfaces_of_differently_scaled_directions_say_so():
    results = [BOWL.assign_attrs(settings=json.dumps({"scaling": [kind] * 2})) for kind in ("filter", "other")]
    with pytest.warns(ll.LosslandWarning, match="different units"):
        figure = ll.plot.compare(results, views=["contour"])
    assert [ax.get_title() for ax in figure.axes[:2]] == ["1\nfilter-normalised", "2\nnot normalised"]
    assert ll.plot.compare([results[0]] * 2, views=["contour"]).axes[0].get_title() == "1"


@pytest.mark.slow
def test_the_notebook_shows_each_figure_once_with_its_progress_and_its_page(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook, updates = nbformat.read(Path(__file__).parents[2] / "examples/surface.ipynb", 4), []

    class Client(NotebookClient):
        def process_message(self, message, *others):
            updates.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *others)

    Client(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    assert [sum("image/png" in one.get("data", {}) for one in cell) for cell in outputs] == [0, 0, 1, 1, 0]
    assert not [one for cell in outputs for one in cell if "Warning" in one.get("text", "")]
    assert any("<progress" in update for update in updates)
    assert outputs[-1][0]["data"]["text/html"].startswith("<iframe")
