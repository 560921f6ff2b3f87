"""Running an experiment, and writing its result, its claims and its figure."""

import dataclasses
import importlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import xarray as xr
from matplotlib import pyplot
from rich.console import Console
from rich.table import Table
from rich.text import Text

import lossland as ll

from . import QUESTIONS
from .drawing import Plate

MOST_FIGURES = 9
_FAILED_COLOUR = "#A03000"


def module_of(name: str) -> ModuleType:
    if name not in QUESTIONS:
        raise ll.LosslandError(f"no experiment is called {name!r}; `lossland list` shows them")
    return importlib.import_module(f".{name}", __package__)


def configure(name: str, preset: str, **options: Any) -> Any:
    """A preset, with those of the options that this experiment has and that are not None."""
    config = module_of(name).PRESETS[preset]
    return dataclasses.replace(config, **{k: v for k, v in options.items() if v is not None and hasattr(config, k)})


def run(name: str, config: Any, out: Path, width: float | None = None) -> None:
    """Write out/NAME.{nc,json,txt,png,pdf} and any further figures, and print the claims."""
    module, stem = module_of(name), out.expanduser() / name
    ll.plot.figure_width(width)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stored = ll.check_writable(stem.with_suffix(".nc"))
    files = [stem.with_suffix(suffix) for suffix in (".nc", ".json", ".txt")]
    files += [numbered(stem.with_suffix(suffix), count) for count in range(MOST_FIGURES) for suffix in (".png", ".pdf")]
    outputs, taken = {file: ll.Output(file) for file in files}, list(filter(Path.exists, files))
    if taken and not (stored.exists() and ll.load(stored).attrs.get("experiment") == name):
        raise ll.LosslandError(f"{taken[0]} is not from a run of {name}; move it, or choose another --out")
    # Instruments set this themselves, but an experiment also calls its nets directly.
    with jax.default_matmul_precision("highest"):
        result = module.run(config)
    # A folder says where one user keeps a file, which a shared result should not.
    settings = {k: v.name if isinstance(v, Path) else v for k, v in dataclasses.asdict(config).items()}
    result.attrs = ll.provenance("experiment", settings, "highest") | {"experiment": name}
    outputs[stored].write(partial(ll.save, result))
    claims = module.claims(result)
    rows = [{k: _json_number(v) for k, v in claim._asdict().items()} for claim in claims]
    text = f"{json.dumps(rows, indent=1, ensure_ascii=False)}\n"
    outputs[stem.with_suffix(".json")].write(partial(ll.write_atomically, content=text.encode()))
    with writers_of_figures(result, [stem.with_suffix(".png"), stem.with_suffix(".pdf")], width) as writers:
        for file, write in writers.items():
            outputs[file].write(write)
    table = Table("claim", "value", "stderr", "expected", "holds", title=QUESTIONS[name])
    for claim, value, stderr, expected, holds in claims:
        table.add_row(Text(claim), f"{value:.3g}", f"{stderr:.2g}", expected, "yes" if holds else "[bold]NO")
    Console().print(table)
    print(f"wrote {', '.join(str(file) for file in writers if file.suffix == '.png')}, and .pdf, .txt, .json and .nc")


def _json_number(value: Any) -> Any:
    return (float(f"{value:.6g}") if math.isfinite(value) else None) if isinstance(value, float) else value


def draw(result: xr.Dataset, width: float | None = None) -> list[Plate]:
    """An experiment's figures from its result alone, with the claims that fail written under the first."""
    module = module_of(result.attrs["experiment"])
    plates: list[Plate] = module.plot(result, width)
    failed = [claim for claim in module.claims(result) if not claim.holds]
    if not failed:
        return plates
    figure, size = plates[0].figure, ll.plot.small_text()
    lines = [f"Does not hold here: {claim.claim}." for claim in failed]
    # A character is about 0.55 of the text's size wide, and a line 1.25 high.
    rows = sum(math.ceil(len(line) * 0.55 * size / 72 / figure.get_figwidth()) for line in lines)
    figure.set_figheight(figure.get_figheight() + rows * 1.25 * size / 72)
    figure.supxlabel("\n".join(lines), fontsize=size, color=_FAILED_COLOUR, x=0.01, ha="left")
    details = [
        f"Does not hold here: {c.claim} ({c.value:.3g} ± {c.stderr:.2g}; expected {c.expected})." for c in failed
    ]
    return [Plate(figure, " ".join([plates[0].caption, *details])), *plates[1:]]


def numbered(path: Path, index: int) -> Path:
    """NAME.png for the first figure, then NAME-2.png and so on."""
    return path.with_stem(f"{path.stem}-{index + 1}") if index else path


@contextmanager
def writers_of_figures(
    result: xr.Dataset, images: Sequence[Path], width: float | None
) -> Iterator[dict[Path, Callable[[Path], None]]]:
    """For each file of an experiment's figures and of their captions, the function that writes it."""
    with ll.plot.paper_style():
        plates = draw(result, width)
        writers: dict[Path, Callable[[Path], None]] = {
            numbered(image, index): partial(ll.plot.save, plate.figure)
            for image in images
            for index, plate in enumerate(plates)
        }
        captions = "\n".join(
            f"{numbered(images[0], index).stem}: {plate.caption}\n" for index, plate in enumerate(plates)
        )
        yield writers | {images[0].with_suffix(".txt"): partial(ll.write_atomically, content=captions.encode())}
    for plate in plates:
        pyplot.close(plate.figure)


def main(file: str) -> None:
    """`python -m experiments.NAME ...` is `lossland run NAME ...`."""
    from lossland.cli import main as command_line

    command_line(["run", Path(file).stem, *sys.argv[1:]])
