"""`lossland list` and `lossland run`."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import tyro

from ..errors import LosslandError, MissingData
from .process import keep_compiled_programs, reuse_freed_memory

_HELP = {"-h", "--help"}


@dataclass
class List:
    """List the experiments."""

    def __call__(self) -> None:
        from ..studies.modules import questions

        for name, question in questions().items():
            print(f"{name:19}{question}")


@dataclass
class Run:
    """Run a study, and write DIR/NAME.{nc,json,txt,png,pdf}. `lossland run NAME --help` lists its own settings."""

    name: tyro.conf.Positional[str]
    """An experiment from `lossland list`, `all`, or your own FILE.py."""
    preset: str = "default"
    """smoke, default or paper: seconds, minutes on two cores, or the paper's own scale."""
    out: Path = Path("results")
    """The folder to write to."""
    plan: bool = False
    """Only say what would be computed, and how long that would take."""
    overwrite: bool = False
    """Replace the output of a run with other settings. The cache stays."""
    skip: tuple[str, ...] = ()
    """Experiments that `all` leaves out."""
    figure_width: float | None = None
    """In inches. By default 5.5, a page's text width."""


@dataclass
class Shared:
    """What `all` passes to each experiment that has such a setting."""

    seeds: int | None = None
    seed: int | None = None
    data: str | None = None
    target: str | None = None
    branch: str | None = None
    checkpoints: Path | None = None
    li_data: Path | None = None


def run(arguments: Sequence[str]) -> None:
    """The flags depend on the study, so its name is read first."""
    options: Any = {"prog": "lossland run", "config": (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)}
    if _HELP & set(arguments[:1]):
        tyro.cli(Run, args=arguments, **options)
    arguments = _name_first(list(arguments))
    asked = [one for one in arguments if one in _HELP]
    command, rest = tyro.cli(Run, args=[a for a in arguments if a not in _HELP], return_unknown_args=True, **options)
    reuse_freed_memory()
    keep_compiled_programs()
    from ..studies.modules import Experiment

    if command.name == "all":
        _run_all(command, tyro.cli(Shared, args=[*rest, *asked], prog="lossland run all"))
    elif command.skip:
        raise LosslandError("--skip is for `lossland run all`")
    else:
        experiment = Experiment.find(command.name)
        _run_one(command, experiment, _configured(experiment, command.preset, [*rest, *asked]))


def _name_first(arguments: list[str]) -> list[str]:
    """Otherwise the value of a setting that comes before it would be taken for the name."""
    from ..studies.modules import questions

    for index, (before, word) in enumerate(pairwise(["", *arguments])):
        is_value = before.startswith("--") and "=" not in before and before not in ("--plan", "--overwrite")
        if not is_value and (word in (*questions(), "all") or word.endswith(".py")):
            return [word, *arguments[:index], *arguments[index + 1 :]]
    return arguments


def _configured(experiment: Any, preset: str, flags: list[str]) -> Any:
    from ..studies.settings import names_of

    default = experiment.preset(preset)
    names = names_of(default)
    if taken := set(names) & set(names_of(Run)) - {"name"}:
        raise LosslandError(
            f"{experiment.name} has a setting {taken.pop()!r}, which is a flag of the command; rename it"
        )
    for flag in (one.partition("=")[0] for one in flags if one.startswith("--") and one not in _HELP):
        name = flag[2:].partition(".")[0].replace("-", "_")
        if name not in names and name.removeprefix("no_") not in names:
            known = " ".join(f"--{one.replace('_', '-')}" for one in names)
            raise LosslandError(f"{experiment.name} takes no {flag}; its settings are {known}")
    description = f"{experiment.question} `lossland run --help` has the flags that all studies share."
    program = f"lossland run {experiment.name}"
    with _refusals_unboxed():
        return tyro.cli(
            type(default), default=default, args=flags, prog=program, description=description, registry=_plain_values()
        )


def _plain_values() -> Any:
    """In Python a rate may also be traced, and an optimiser or a schedule may be optax's."""
    from ..params.trees import Scalar
    from ..training.recipes import Recipe

    registry, spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    named = [Recipe.__annotations__[name] for name in ("optimiser", "schedule")]

    @registry.primitive_rule
    def rule(info: Any) -> Any:
        if info.type == Scalar:
            return spec(1, "FLOAT", lambda texts: float(texts[0]), lambda v: isinstance(v, int | float), _as_texts)
        if info.type not in named:
            return None
        names = get_args(get_args(info.type)[0])
        return spec(1, f"{{{','.join(names)}}}", lambda texts: texts[0], lambda _: True, _as_texts)

    return registry


def _as_texts(value: object) -> list[str]:
    return [str(value)]


@contextmanager
def _refusals_unboxed() -> Iterator[None]:
    """tyro prints a Config's own refusal in a box, where the command line gives one line."""
    try:
        with redirect_stderr(printed := io.StringIO()):
            yield
    except SystemExit as stop:
        cause: BaseException | None = stop
        while cause is not None:
            if isinstance(cause, LosslandError):
                raise cause from None
            cause = cause.__context__
        sys.stderr.write(printed.getvalue())
        raise


def _run_one(command: Run, experiment: Any, config: Any) -> None:
    from ..studies import runner

    if command.plan:
        print(f"{experiment.name}, {command.preset} preset\n{runner.plan(experiment, config)}")
    else:
        runner.run(experiment, config, command.out, command.overwrite, command.figure_width)


def _run_all(command: Run, shared: Shared) -> None:
    from ..studies.modules import Experiment, questions
    from ..studies.settings import changed, names_of

    given = {name: value for name, value in vars(shared).items() if value is not None}
    for path in filter(None, (shared.li_data, shared.checkpoints)):
        if not path.expanduser().exists():
            raise LosslandError(f"{path}: no such file or folder")
    for name in command.skip:
        Experiment.find(name)
    remarks = []
    for experiment in (Experiment.find(name) for name in questions() if name not in command.skip):
        preset = experiment.preset(command.preset)
        if "data" in given and "data" not in names_of(preset):
            remarks.append(f"{experiment.name} makes its own data, and ran without --data")
        if "branch" in given and "branch" not in names_of(preset):
            remarks.append(f"{experiment.name} has no place for a branch, and ran without --branch")
        taken = {name: value for name, value in given.items() if name in names_of(preset)}
        try:
            _run_one(command, experiment, changed(preset, taken, experiment.name))
        except MissingData as lack:
            remarks.append(f"left out {experiment.name}: {lack}")
    for remark in remarks:
        print(remark)
