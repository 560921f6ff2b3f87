"""`lossland plot`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro

from ..errors import LosslandError
from ..store.files import Output, check_new, check_writable

# Kinds of result that are no surface, and the function of `lossland.plot` that draws each.
_CHARTS = {"spectrum": "spectrum", "layer curvature": "layers"}


@dataclass
class Plot:
    """Draw results, side by side on one scale, or export one."""

    files: tyro.conf.Positional[tuple[Path, ...]]
    """Results of lossland, finished or not, or surface files of Li et al.'s code."""
    out: Path | None = None
    """.png (the default), .pdf, .svg, .html, .gif (of a path), .vtp (ParaView) or .h5 (Li et al.'s code)."""
    view: Literal["both", "surface", "contour", "relief"] = "both"
    variable: str | None = None
    """Such as accuracy, loss_stderr, or a map's ratio or largest. By default the loss, if the file has it."""
    titles: tuple[str, ...] = ()
    """One a file; by default their names. $...$ is mathematics."""
    scale: Literal["auto", "log", "linear"] = "auto"
    vmin: float | None = None
    vmax: float | None = None
    figure_width: float | None = None
    """In inches. By default 5.5, a page's text width."""
    seed: int = 0
    """Unused: drawing is not random."""
    overwrite: bool = False
    """Replace an existing file."""

    def __call__(self) -> None:
        import lossland as ll

        from ..plot.style import IMAGE_SUFFIXES

        if not self.files:
            raise LosslandError("name one or more result files to plot")
        results = dict(zip(self._titles(), map(ll.load, self.files), strict=True))
        out = check_writable(
            self.out or self.files[0].with_suffix(".png"), *IMAGE_SUFFIXES, ".html", ".vtp", ".h5", ".gif"
        )
        if out.resolve() in [file.resolve() for file in self.files]:
            raise LosslandError(f"--out names the input {out}")
        check_new(out, self.overwrite)
        first = next(iter(results.values()))
        others = {result.attrs.get("kind") for result in results.values()} & {"experiment", "sweep", *_CHARTS}
        if others and (len(results) > 1 or out.suffix.lower() not in IMAGE_SUFFIXES):
            raise LosslandError("only surfaces can be compared or exported; draw this one alone, as an image")
        if first.attrs.get("kind") == "experiment":
            self._write_experiment(first, out)
        else:
            with ll.plot.paper_style():
                Output(out).write(partial(self._write, results))
            print(f"wrote {out}")

    def _write_experiment(self, result: Any, out: Path) -> None:
        from ..studies.modules import Experiment
        from ..studies.plates import drawn

        with drawn(Experiment.of(result), result, [out], self.figure_width) as figures:
            # Another format of the same figures has left the same captions.
            has_captions = figures.captions_file.exists() and figures.captions_file.read_bytes() == figures.captions
            writers = figures.images if has_captions else figures.writers
            for file in writers:
                check_new(file, self.overwrite)
            for file, output in {file: Output(file) for file in writers}.items():
                output.write(writers[file])
                print(f"wrote {file}")

    def _write(self, results: dict[str, Any], out: Path) -> None:
        import lossland as ll

        first, suffix = next(iter(results.values())), out.suffix.lower()
        if first.attrs.get("kind") == "sweep":
            raise LosslandError("a sweep has no one picture; draw its variables with lossland.plot.band")
        if first.attrs.get("kind") in _CHARTS:
            ll.plot.save(getattr(ll.plot, _CHARTS[first.attrs["kind"]])(first, width=self.figure_width), out)
        elif suffix in (".vtp", ".h5"):
            if len(results) > 1:
                raise LosslandError(f"a {suffix} file holds one surface; got {len(results)}")
            ll.export(first, out)
        elif suffix == ".gif":
            if len(results) > 1:
                raise LosslandError(f"an animation shows one path; got {len(results)} files")
            ll.plot.animate(first, out, width=self.figure_width)
        else:
            self._draw_surfaces(results, out)

    def _titles(self) -> list[str]:
        from ..plot.text import Verbatim

        stems = [file.stem for file in self.files]
        names = stems if len(set(stems)) == len(stems) else map(str, self.files)
        titles = list(self.titles or map(Verbatim, names))
        if len(set(titles)) != len(self.files) or len(titles) != len(self.files):
            raise LosslandError(f"{len(self.files)} files need as many different titles; got {titles}")
        return titles

    def _draw_surfaces(self, results: dict[str, Any], out: Path) -> None:
        import lossland as ll

        from ..plot.scales import chosen, values_of
        from ..plot.sheets import titled

        width, log = self.figure_width, {"auto": None, "log": True, "linear": False}[self.scale]
        variable = chosen(results.values(), self.variable)
        scale = ll.plot.shared_scale(list(results.values()), variable, log=log, vmin=self.vmin, vmax=self.vmax)
        options: dict[str, Any] = {"variable": variable, "scale": scale}
        is_map = {sum(size > 1 for size in values_of(result, variable).shape) > 1 for result in results.values()}
        if len(is_map) > 1:
            raise LosslandError("curves and surfaces cannot share a figure; plot them apart")
        if out.suffix.lower() == ".html":
            ll.plot.save_html(results, out, **options)
        elif len(results) == 1 and _has_training_path(*results.values()):
            ll.plot.save(ll.plot.trajectory(*results.values(), width=width, **options), out)
        elif is_map.pop():
            views: Any = ("surface", "contour") if self.view == "both" else (self.view,)
            ll.plot.save(ll.plot.compare(results, views=views, width=width, **options), out)
        else:
            ax = ll.plot.panels(1, 1, width=width, aspect=0.65)[1]
            for index, (title, result) in enumerate(titled(results).items()):
                note, dashes = result.attrs.get("scaling_note"), ll.plot.DASHES[1:] + ll.plot.DASHES[:1]
                name = type(title)(f"{title} ({note})") if note else title
                ll.plot.curve(result, ax, label=name, linestyle=dashes[index % len(dashes)], **options)
            # Unlike a colour scale, an axis has room for any range, so only the user cuts it.
            ax.autoscale(axis="y")
            ax.set_ylim(self.vmin, self.vmax)
            ll.plot.save(ax, out)


def _has_training_path(result: Any) -> bool:
    """Three checkpoints, or a curve, lie on their plane, so that the contours say it all."""
    return "path_y" in result and result.sizes["snapshot"] > 3 and "bend_x" not in result
