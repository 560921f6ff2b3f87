"""`python -m tools.api_pages` writes the manual's API pages from the docstrings."""

import ast
import dataclasses
import inspect
import re
import textwrap
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import lossland as ll

DOCS = Path(__file__).parents[1] / "docs"
# File: its title, and the names on it. A module stands for all of its names.
PAGES = {
    "surfaces": (
        "Surfaces",
        "random_directions direction_table filter_weights surface evaluate recomputed measures",
    ),
    "between-models": (
        "Lines, planes and curves between models",
        "plane_through pca_plane project_path Plane match_weights Matched bezier_curve Curve",
    ),
    "curvature": (
        "Curvature",
        "spectrum eigen_directions curvature_map curvature_by_layer top_eigenpair Eigenpair adam_preconditioner "
        "mark_outputs",
    ),
    "gradients": (
        "Gradients and sweeps",
        "input_gradients gradient_norms autocorrelation power_spectrum covariance correlation effective_rank "
        "relative_effective_rank linear_probe theory sweep",
    ),
    "nets": ("Nets", "nets"),
    "training": (
        "Data and training",
        "load_data fetch fetched Objective Recipe train Checkpoint Sharpness Moment",
    ),
    "files": (
        "Files and errors",
        "save load settings export save_checkpoint load_checkpoint save_directions load_directions provenance "
        "check_writable write_atomically Output LosslandError MissingData LosslandWarning",
    ),
    "plots": ("Plots", "plot"),
    "studies": (
        "Experiments and studies",
        "run_experiment plan_experiment Study DataStudy repeat cached claims Claim Plate",
    ),
}
SETUP = """\
import jax
import numpy as np
import optax
import lossland as ll

data, key, axis = ll.load_data("digits").train, jax.random.key(0), np.linspace(-1, 1, 5)
loss = ll.Objective(ll.nets.MLP((64, 16, 10))).standardised(data[0])
run, other = (ll.train(loss, data, ll.Recipe(300), one, snapshots=5) for one in jax.random.split(key))
params = run.params
directions = ll.random_directions(key, params)
result = ll.surface(loss, params, data, directions, x=axis, y=axis)
"""
INTRODUCTION = f"""\
# API

These pages are made from the docstrings, by `make docs`. Each example runs after this code:

```python
{SETUP}```
"""


def names_on(page: str) -> list[str]:
    names = []
    for name in PAGES[page][1].split():
        module = getattr(ll, name)
        names += [f"{name}.{inner}" for inner in _public(module)] if inspect.ismodule(module) else [name]
    return names


def _public(module: Any) -> list[str]:
    """Without `__all__`, what the module defines and the package does not offer under a shorter name."""
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return getattr(module, "__all__", [name for name in own if name[0] != "_" and name not in dir(ll)])


def _signature(function: Any) -> str:
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    text = str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))
    return re.sub(r"<factory>|<function [^>]*>|Block\(shortcut[^)]*\)", "...", text)


def _prose(thing: Any) -> str:
    """Its docstring, with the example as a block of code."""
    text, prompt, example = inspect.cleandoc(thing.__doc__).partition(">>> ")
    return text.strip() + f"\n\n```pycon\n{prompt}{example}\n```" * bool(example)


def _members(kind: type) -> list[str]:
    """Its documented fields, then its documented methods and properties, inherited ones included."""
    lines, body = [], ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body  # type: ignore[attr-defined]
    for field, after in pairwise(body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            lines.append(f"- `{ast.unparse(field.target)}`: {ast.literal_eval(after.value)}")
    for name, member in inspect.getmembers_static(kind):
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(member, "__func__", member)
        if name[0] != "_" and inspect.isfunction(function) and function.__module__.startswith("lossland"):
            call = (
                _signature(getattr(kind, name))
                if inspect.isroutine(getattr(kind, name)) and not hasattr(member, "func")
                else ""
            )
            if text := inspect.getdoc(getattr(kind, name)):
                lines.append(f"- `.{name}{call}`: {' '.join(text.split())}")
    return lines


def _entry(name: str) -> str:
    thing = attrgetter(name)(ll)
    if not callable(thing):
        return f"## ll.{name}\n\n`{list(thing) if isinstance(thing, dict | tuple) else thing!r}`\n"
    is_called = not inspect.isclass(thing) or dataclasses.is_dataclass(thing) or "_fields" in vars(thing)
    call = textwrap.fill(f"ll.{name}{_signature(thing)}", 110, subsequent_indent="    ") if is_called else ""
    members = "\n".join(_members(thing)) if inspect.isclass(thing) else ""
    return "\n\n".join(filter(None, [f"## ll.{name}", call and f"```text\n{call}\n```", _prose(thing), members])) + "\n"


def pages() -> dict[Path, str]:
    found, rows = {}, ["| Page | Names |", "|---|---|"]
    for page, (title, _) in PAGES.items():
        heading = f"# {title}\n\nThe examples run after the code on the [API page](../api.md).\n"
        found[DOCS / f"api/{page}.md"] = "\n".join([heading, *map(_entry, names_on(page))])
        rows.append(f"| [{title}](api/{page}.md) | {', '.join(f'`ll.{name}`' for name in names_on(page))} |")
    return found | {DOCS / "api.md": "\n".join([INTRODUCTION, *rows, ""])}


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
