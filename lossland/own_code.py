"""Running a user's file, when the user names it. Errors inside that code keep their traceback."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import LosslandError


def module_from(file: Path) -> ModuleType:
    """It may import its neighbours."""
    if not file.is_file():
        raise LosslandError(f"{file}: no such file")
    module = ModuleType(f"lossland_file_{file.stem}")
    module.__file__ = str(file.resolve())
    # Dataclasses and the flags' help look a module up by its name.
    sys.modules[module.__name__] = module
    _importable(file.resolve().parent)
    exec(compile(file.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def _importable(folder: Path) -> None:
    # First, since pandas would take a user's bottleneck.py for the package of that name.
    importlib.import_module("xarray")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def object_named(name: str, flag: str) -> Any:
    """What FILE.py:NAME or MODULE:NAME stands for."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise LosslandError(f"{flag} must be FILE.py:NAME or MODULE:NAME; got {name!r}")
    if source.endswith(".py"):
        module = module_from(Path(source).expanduser())
    else:
        _importable(Path.cwd())
        try:
            module = importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise LosslandError(f"{flag} {name}: {error}") from None
    if not hasattr(module, attribute):
        raise LosslandError(f"{source} has nothing called {attribute!r}")
    return getattr(module, attribute)
