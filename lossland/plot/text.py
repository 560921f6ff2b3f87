"""Text in figures: what is mathematics, how large it is, and where it breaks."""

import re
from collections.abc import Callable

from matplotlib import rcParams
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import MathTextParser

_LEAST_POINTS = 6
_DOLLAR = re.compile(r"(?<!\\)\$")
# A word, in which mathematics may hold spaces.
_WORD = re.compile(r"(?:\\\$|\$(?:\\\$|[^$])*\$|\S)+")


class Verbatim(str):
    """Text from a file or from data, which is never mathematics."""


def literal(text: object) -> str:
    """So that matplotlib neither reads it as mathematics nor hides it from a legend."""
    return _shown_in_legends(str(text).replace("$", r"\$"))


def label(text: object) -> str:
    """A user's label, in which `$...$` is mathematics if it parses."""
    if isinstance(text, Verbatim) or not all(map(_parses, str(text).split("\n"))):
        return literal(text)
    return _shown_in_legends(str(text))


def _shown_in_legends(text: str) -> str:
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _parses(line: str) -> bool:
    dollars = len(_DOLLAR.findall(line))
    if dollars % 2 or not dollars or rcParams["text.usetex"]:
        return not dollars % 2
    try:
        MathTextParser("path").parse(line)
    except ValueError:
        return False
    return True


def em() -> float:
    """The size of the style's text, in inches."""
    return rcParams["font.size"] / 72


def small() -> float:
    """In points, for numbers inside a picture: a little under the tick labels, but still legible.

    >>> label = ll.plot.contour(result).text(0, 0, "minimum", size=ll.plot.small_text())
    """
    ticks = FontProperties(size=rcParams["xtick.labelsize"]).get_size_in_points()
    return max(0.85 * ticks, min(ticks, _LEAST_POINTS))


def wrapped(text: str, fits: Callable[[str], bool]) -> str:
    """With as few further line breaks as let each line fit."""
    lines = []
    for paragraph in text.split("\n"):
        words = [paragraph] if fits(paragraph) else _WORD.findall(paragraph)
        lines.append(words[0] if words else "")
        for word in words[1:]:
            if fits(f"{lines[-1]} {word}"):
                lines[-1] += f" {word}"
            else:
                lines.append(word)
    return "\n".join(lines)
