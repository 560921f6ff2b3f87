"""A user's function is given those of our keywords that it names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def names_taken(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def named_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    taken = names_taken(function)
    return {name: value for name, value in offered.items() if name in taken}
