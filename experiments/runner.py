"""Running an experiment, and writing its result, its claims and its figure."""

import dataclasses
import importlib
import json
import math
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text

import lossland as ll

from . import QUESTIONS


def module_of(name: str) -> ModuleType:
    if name not in QUESTIONS:
        raise ll.LosslandError(f"no experiment is called {name!r}; `lossland list` shows them")
    return importlib.import_module(f".{name}", __package__)


def configure(name: str, preset: str, **options: Any) -> Any:
    """A preset, with those of the options that this experiment has and that are not None."""
    config = module_of(name).PRESETS[preset]
    return dataclasses.replace(config, **{k: v for k, v in options.items() if v is not None and hasattr(config, k)})


def run(name: str, config: Any, out: Path) -> None:
    """Write out/NAME.{nc,json,png,pdf}, and print the claims."""
    module, stem = module_of(name), out.expanduser() / name
    stem.parent.mkdir(parents=True, exist_ok=True)
    stored = ll.check_writable(stem.with_suffix(".nc"))
    outputs = {suffix: ll.Output(stem.with_suffix(suffix)) for suffix in (".nc", ".json", ".png", ".pdf")}
    taken = [file for suffix in outputs if (file := stem.with_suffix(suffix)).exists()]
    if taken and not (stored.exists() and ll.load(stored).attrs.get("experiment") == name):
        raise ll.LosslandError(f"{taken[0]} is not from a run of {name}; move it, or choose another --out")
    # Instruments set this themselves, but an experiment also calls its nets directly.
    with jax.default_matmul_precision("highest"):
        result = module.run(config)
    # A folder says where one user keeps a file, which a shared result should not.
    settings = {k: v.name if isinstance(v, Path) else v for k, v in dataclasses.asdict(config).items()}
    result.attrs = ll.provenance("experiment", settings, "highest") | {"experiment": name}
    outputs[".nc"].write(partial(ll.save, result))
    claims = module.claims(result)
    rows = [{k: _json_number(v) for k, v in claim._asdict().items()} for claim in claims]
    text = f"{json.dumps(rows, indent=1, ensure_ascii=False)}\n"
    outputs[".json"].write(partial(ll.write_atomically, content=text.encode()))
    figure = draw(result)
    outputs[".png"].write(partial(ll.plot.save, figure, dpi=130))
    outputs[".pdf"].write(partial(ll.plot.save, figure))
    pyplot.close(figure)
    table = Table("claim", "value", "stderr", "expected", "holds", title=QUESTIONS[name])
    for claim, value, stderr, expected, holds in claims:
        table.add_row(Text(claim), f"{value:.3g}", f"{stderr:.2g}", expected, "yes" if holds else "[bold]NO")
    Console().print(table)
    print(f"wrote {stem}.png, .pdf, .json and .nc")


def _json_number(value: Any) -> Any:
    return (float(f"{value:.6g}") if math.isfinite(value) else None) if isinstance(value, float) else value


def draw(result: xr.Dataset) -> Figure:
    """An experiment's figure from its result alone, with the claims that fail written under it."""
    module = module_of(result.attrs["experiment"])
    figure: Figure = module.plot(result)
    failed = [
        f"Does not hold here: {c.claim} ({c.value:.3g} ± {c.stderr:.2g}; expected {c.expected})"
        for c in module.claims(result)
        if not c.holds
    ]
    if failed:
        figure.supxlabel("\n".join(failed), fontsize=9, color="#A03000", x=0.01, ha="left")
    return figure


def main(file: str) -> None:
    """`python -m experiments.NAME ...` is `lossland run NAME ...`."""
    from lossland.cli import main as command_line

    command_line(["run", Path(file).stem, *sys.argv[1:]])
