"""A study's module: one of lossland's experiments, or a user's file."""

from __future__ import annotations

import dataclasses
import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from ..errors import FilePath, LosslandError
from ..own_code import module_from

# `lossland list` needs neither, and they are slow to import.
if TYPE_CHECKING:
    import xarray as xr

    from ..claims import Claim

# By name, since this package is laid out as experiments/ in a checkout.
_PACKAGE = "lossland.experiments"


def questions() -> dict[str, str]:
    return dict(importlib.import_module(_PACKAGE).QUESTIONS)


@dataclass(frozen=True)
class Experiment:
    name: str
    module: ModuleType
    is_users: bool = False

    @classmethod
    def find(cls, name: FilePath) -> Self:
        if str(name).endswith(".py"):
            file = Path(name).expanduser()
            return cls(file.stem, _from_file(file), is_users=True)
        if name not in questions():
            raise LosslandError(f"no experiment is called {name!r}; `lossland list` shows them, or give FILE.py")
        return cls(str(name), importlib.import_module(f"{_PACKAGE}.{name}"))

    @classmethod
    def of(cls, result: xr.Dataset) -> Self:
        """The experiment that can draw this result. A result never makes a file's code run."""
        name = result.attrs["experiment"]
        if "study_file" in result.attrs or name not in questions():
            raise LosslandError(f"only its own file can draw this study: `lossland run {name}.py` does, from the cache")
        found = cls.find(name)
        if result.attrs.get("design", 1) != found.design:
            raise LosslandError(
                f"{name} has been redesigned since this result, which ll.load still opens; run it again with "
                f"`lossland run {name} --overwrite`"
            )
        return found

    @property
    def design(self) -> int:
        """It goes up when `plot` and `claims` can no longer read earlier results."""
        return int(getattr(self.module, "DESIGN", 1))

    @property
    def question(self) -> str:
        return (self.module.__doc__ or self.name).strip().splitlines()[0] if self.is_users else questions()[self.name]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"experiment": self.name, "design": self.design} | (
            {"study_file": f"{self.name}.py"} if self.is_users else {}
        )

    def preset(self, name: str) -> Any:
        presets = getattr(self.module, "PRESETS", {})
        if name not in presets and name != "default":
            raise LosslandError(f"{self.name} has no preset {name!r}; it has {', '.join({'default': 0} | presets)}")
        return presets[name] if name in presets else self.module.Config()

    def claims(self, result: xr.Dataset) -> list[Claim]:
        return list(self.module.claims(result)) if hasattr(self.module, "claims") else []


def _from_file(file: Path) -> ModuleType:
    module = module_from(file)
    if not dataclasses.is_dataclass(getattr(module, "Config", None)) or not callable(getattr(module, "run", None)):
        raise LosslandError(f"{file} must define a dataclass Config and a function run(config)")
    return module
