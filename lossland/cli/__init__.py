"""The command line. Heavy libraries are imported inside the commands, so that --help is quick."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from ..errors import LosslandError
from .between import Line, Plane, TrainingPath
from .caches import Cache
from .curvature import Layers, Map, Spectrum
from .drawing import Plot
from .experiments import List, Run, run
from .fetching import Fetch
from .inputs import Checkpoints
from .process import keep_compiled_programs
from .surfaces import Surface
from .training import Train

COMMANDS: dict[str, Any] = {
    "list": List,
    "run": Run,
    "train": Train,
    "surface": Surface,
    "line": Line,
    "plane": Plane,
    "path": TrainingPath,
    "spectrum": Spectrum,
    "layers": Layers,
    "map": Map,
    "plot": Plot,
    "fetch": Fetch,
    "cache": Cache,
}


def _one_line(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"lossland: warning: {message}", file=sys.stderr)


def _with_home_expanded(command: Any) -> Any:
    """A shell leaves the tilde of --out=~/file as it is."""

    def expanded(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(expanded, value))
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value

    return replace(command, **{name: expanded(value) for name, value in vars(command).items()})


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["run"]:
        run(arguments[1:])
        return
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="lossland",
        description="Loss landscapes, gradients and curvature of neural networks.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    if isinstance(command, Train | Checkpoints):
        keep_compiled_programs()
    _with_home_expanded(command)()


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("MPLBACKEND", "agg")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _one_line
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (LosslandError, OSError) as error:
        sys.exit(f"lossland: error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("lossland: interrupted", file=sys.stderr)
        sys.exit(130)
