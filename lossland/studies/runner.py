"""Running a study, and writing its result, its claims and its figures."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import xarray as xr
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..claims import Claim
from ..errors import FilePath, LosslandError
from ..params import trees
from ..plot import figure_width
from ..store import cache, results
from ..store.files import Output, sole_writer, write_atomically
from .modules import Experiment
from .plans import Plan, counted, plan_of
from .plates import MOST_FIGURES, drawn, numbered
from .settings import DataStudy, changed, recorded

_IMAGES = (".png", ".pdf")
_WORTH_COMPRESSING = 2**14


def run_experiment(
    name: FilePath,
    preset: str = "default",
    *,
    out: FilePath = "results",
    overwrite: bool = False,
    figure_width: float | None = None,
    **settings: Any,
) -> xr.Dataset:
    """`lossland run`: one of the experiments or a study's FILE.py, with any of its settings changed.

    It writes `out/NAME.{nc,json,txt,png,pdf}`, prints the claims and gives the result. A dict changes a part of a
    nested setting, as in `run_experiment("depth_sweep", depths=[8, 20], recipe={"steps": 500})`.

    >>> import contextlib, io
    >>> with contextlib.redirect_stdout(io.StringIO()):
    ...     found = ll.run_experiment("collapse", "smoke", seeds=2)
    >>> found.sizes["seed"]
    2
    """
    experiment = Experiment.find(name)
    config = changed(experiment.preset(preset), settings, experiment.name)
    return run(experiment, config, Path(out), overwrite, figure_width)


def plan_experiment(name: FilePath, preset: str = "default", **settings: Any) -> Plan:
    """What `run_experiment` would compute. Print it, or read its `.operations`, `.seconds` and `.rows`.

    >>> ll.plan_experiment("collapse", "smoke", seed=7).operations > 0
    True
    """
    experiment = Experiment.find(name)
    return plan(experiment, changed(experiment.preset(preset), settings, experiment.name))


def plan(experiment: Experiment, config: Any) -> Plan:
    return plan_of(planned(experiment, config))


def planned(experiment: Experiment, config: Any) -> cache.Ledger:
    with cache.keeping(is_plan=True) as ledger:
        _load_data(config)
        _computed(experiment, config)
    return ledger


def _load_data(config: Any) -> dict[str, str]:
    """Before any threads share it. Gives a result's attributes about it."""
    if not isinstance(config, DataStudy):
        return {}
    digest = trees.digest([config.dataset.train, config.dataset.test])
    return {"data": config.data_description, "data_digest": digest}


def _computed(experiment: Experiment, config: Any) -> xr.Dataset:
    # Instruments set this themselves, but a study also calls its nets directly.
    with jax.default_matmul_precision("highest"):
        result = experiment.module.run(config)
    if not isinstance(result, xr.Dataset):
        raise LosslandError(f"run must return an xarray.Dataset, as ll.repeat does; got {type(result).__name__}")
    return result


def run(experiment: Experiment, config: Any, out: Path, overwrite: bool, width: float | None) -> xr.Dataset:
    figure_width(width)
    attributes = results.provenance("experiment", recorded(config), "highest") | experiment.attributes
    attributes |= _load_data(config)
    stored = out.expanduser() / f"{experiment.name}.nc"
    stored.parent.mkdir(parents=True, exist_ok=True)
    images, verdicts = [stored.with_suffix(suffix) for suffix in _IMAGES], stored.with_suffix(".json")
    figures = [numbered(image, index) for index in range(MOST_FIGURES) for image in images]
    captions = stored.with_suffix(".txt")
    files = [stored, verdicts, captions, *figures]
    with sole_writer(stored):
        outputs, former = {file: Output(file) for file in files}, list(filter(Path.exists, files))
        if former and not overwrite:
            _check_replaceable(stored, former[0], attributes)
        with cache.keeping() as ledger:
            result = _computed(experiment, config)
        result.attrs = attributes
        outputs[stored].write(partial(results.save, _compressed(result)))
        # Left beside the new result, an earlier run's figures and verdicts would pass for this one's.
        for file in [*_captioned(figures, captions), captions, verdicts]:
            outputs[file].remove()
        claims = experiment.claims(result)
        outputs[verdicts].write(partial(write_atomically, content=_as_json(claims)))
        with drawn(experiment, result, images, width) as figures_drawn:
            for file, write in figures_drawn.writers.items():
                outputs[file].write(write)
    _print_claims(experiment.question, claims)
    computed, found = Counter(job.what for job in ledger.missing.values()), Counter(ledger.found.values())
    print(f"computed {counted(computed)}; from the cache, {counted(found)}")
    pictures = [str(file) for file in figures_drawn.images if file.suffix == ".png"]
    print(f"wrote {', '.join([*pictures, str(stored)])}, and {'.pdf, .txt and ' * bool(pictures)}.json")
    return result


def _compressed(result: xr.Dataset) -> xr.Dataset:
    """Without loss. A study's result is written once, and is often kept under version control."""
    result = result.copy()
    for values in result.data_vars.values():
        if values.dtype.kind in "biuf" and values.nbytes > _WORTH_COMPRESSING:
            values.encoding = {"zlib": True, "shuffle": True}
    return result


def _captioned(figures: list[Path], captions: Path) -> list[Path]:
    """Those that an earlier run wrote. Another file of such a name may be the user's."""
    lines = captions.read_bytes().splitlines() if captions.exists() else []
    return [file for file in figures if any(line.startswith(f"{file.stem}: ".encode()) for line in lines)]


def _check_replaceable(stored: Path, taken: Path, new: Mapping[str, Any]) -> None:
    """Only a run that holds all of the stored one replaces it unasked."""
    old = results.load(stored).attrs if stored.exists() else {}
    if any(old.get(name) != new.get(name) for name in ("experiment", "study_file")):
        raise LosslandError(f"{taken} is not from a run of {new['experiment']}; move it, or choose another --out")
    before, now = (json.loads(one["settings"]) | {"data": one.get("data_digest")} for one in (old, new))
    differences = [name for name in {**now, **before} if not _covers(name, now.get(name), before.get(name))]
    if old.get("design", 1) != new["design"]:
        differences = ["the experiment's design"]
    if differences:
        raise LosslandError(
            f"{stored} holds a run with other settings (changed: {', '.join(differences)}); choose another --out, or "
            "replace it with --overwrite, which keeps the cache"
        )


def _covers(name: str, now: Any, before: Any) -> bool:
    if name == "seeds" and isinstance(now, int) and isinstance(before, int):
        return now >= before
    if name == "depths" and isinstance(now, list) and isinstance(before, list):
        return set(now) >= set(before)
    return bool(now == before)


def _as_json(claims: list[Claim]) -> bytes:
    def rounded(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(rounded, value))
        return (float(f"{value:.6g}") if math.isfinite(value) else None) if isinstance(value, float) else value

    rows = [{name: rounded(value) for name, value in claim._asdict().items()} for claim in claims]
    return f"{json.dumps(rows, indent=1, ensure_ascii=False)}\n".encode()


def _print_claims(question: str, claims: list[Claim]) -> None:
    table = Table("claim", "value", "expected", "verdict", title=Text(question), show_lines=True)
    table.columns[3].no_wrap = True
    for claim in claims:
        value, verdict = f"{claim.value:.3g}, {claim.span}", Text(claim.verdict, "" if claim.holds else "bold")
        table.add_row(Text(claim.claim), Text(value), claim.expected, verdict)
    if claims:
        Console().print(table)
