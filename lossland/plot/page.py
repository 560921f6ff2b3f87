"""One interactive page that needs no network."""

import html
import json
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np
import xarray as xr

from ..errors import FilePath
from ..store import refined
from ..store.files import check_writable, write_atomically
from .scales import Scale, chosen, number, shared_scale, values_of
from .sheets import Sheet, Titled, computed, notes_on, titled


def save_html(results: Titled, path: FilePath, *, variable: str | None = None, scale: Scale | None = None) -> None:
    """Titled surfaces or curves side by side, to rotate, hover over, and switch to a log scale.

    >>> ll.plot.save_html({"an MLP": result}, "surface.html")
    """
    check_writable(path, ".html")
    write_atomically(path, _page(results, variable, scale).encode())


@dataclass(frozen=True)
class Inline:
    """A page that a notebook shows in a frame of its own."""

    page: str = field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {self.height}px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'


def interactive(
    results: Titled, *, variable: str | None = None, scale: Scale | None = None, height: int = 600
) -> Inline:
    """The page of `save_html`, to be the value of a notebook's cell. It adds about 6 MB to the notebook.

    >>> page = ll.plot.interactive(result)
    """
    return Inline(_page(results, variable, scale), int(height))


def _page(results: Titled, variable: str | None, scale: Scale | None) -> str:
    from plotly.offline import get_plotlyjs

    results = titled(results)
    everything = list(results.values())
    variable = chosen(everything, variable)
    scale = scale or shared_scale(everything, variable)
    scales = {"log" if scale.log else "linear": scale}
    if scale.log or any((result[variable] > 0).any() for result in everything):
        scales["linear" if scale.log else "log"] = shared_scale(everything, variable, log=not scale.log)
    content = {
        "variable": html.escape(variable),
        "log": scale.log,
        "scales": {name: _axis(one) for name, one in scales.items()},
        "panels": [_panel(title, result, variable) for title, result in results.items()],
    }
    # With no "<" left in it, no title can end the script element.
    data = json.dumps(content, allow_nan=False).replace("<", "\\u003c")
    before, between, after = files(__package__).joinpath("page.html").read_text("utf-8").split("/*INSERT*/")
    return before + get_plotlyjs() + between + data + after


def _axis(scale: Scale) -> dict[str, Any]:
    values, texts = scale.ticks(8)
    return {"low": scale.low, "high": scale.high, "origin": scale.origin, "ticks": values.tolist(), "texts": texts}


def _panel(title: str, result: xr.Dataset, variable: str) -> dict[str, Any]:
    result = refined.as_curve(result.drop_duplicates([axis for axis in "xy" if axis in result.indexes]))
    values = values_of(result, variable)
    done = computed(result, values)
    counts = {"NaN or infinite": (done & ~np.isfinite(values)).sum(), "not computed": (~done).sum()}
    notes = [*notes_on(result), *(f"{what} ({int(count)})" for what, count in counts.items() if count)]
    dims = [dim for dim in ("y", "x") if values.sizes.get(dim, 1) > 1] or ["x"]
    names = [name for name, other in result.items() if set(other.dims) == set(values.dims)]
    shown = result[names].squeeze([dim for dim in values.dims if dim not in dims]).sortby(dims).transpose(*dims)
    if len(dims) == 2:
        sheet = Sheet.of(result, variable)
        if not np.isin(sheet.x, shown["x"]).all():
            shown, names = xr.Dataset({variable: (dims, sheet.z)}, {"x": sheet.x, "y": sheet.y}), [variable]
        shown = shown.sel(x=sheet.x, y=sheet.y)
    lines = [
        np.char.add(f"{dim}: ", np.vectorize(number)(shown[dim].broadcast_like(shown[variable]))) for dim in dims[::-1]
    ]
    for name in names:
        label = html.escape(str(name).replace("_stderr", " standard error"))
        lines.append(np.char.add(f"{label}: ", np.vectorize(number)(shown[name])))
    if len(dims) == 2 and refined.is_refined(result):
        lines[-1] = np.where(sheet.known, lines[-1], "interpolated")
    return {
        "title": title,
        "note": "; ".join(filter(None, notes)),
        "axes": [shown[dim].values.tolist() for dim in dims[::-1]],
        "labels": [html.escape(result[dim].attrs.get("long_name", f"direction {dim}")) for dim in dims[::-1]],
        "values": np.where(np.isfinite(shown[variable]), shown[variable], None).tolist(),  # type: ignore[call-overload]
        "hover": np.vectorize(lambda *parts: "<br>".join(parts), otypes=[object])(*lines).tolist(),
    }
