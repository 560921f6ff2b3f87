"""CSV and TSV tables, as Excel, pandas and R save them."""

import csv
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import LosslandError
from ..store.limits import check_claim
from .contents import Contents, numbered

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
# Numbers are the same in every code page, and escapes keep different names different.
_ENCODING, _ON_OTHER_BYTES = "utf-8-sig", "backslashreplace"
_LINES_FOR_HEADER = 50
_MAY_BE_MISSING = frozenset({"NA", "N/A", "#N/A", "NaN", "nan"})
_DECIMAL_COMMA = r"[-+]?\d*,?\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}[,.]\d{3}"


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read_table(path: Path, target: str | None, features: Sequence[str], classes: Sequence[str]) -> Contents:
    """Every other column is a feature, unless `features` names them. A target of text gives classes."""
    check_claim(path.stat().st_size)
    header = _header(path, target)
    table = _body(path, header, target)
    if missing := [name for name in features if name not in table]:
        raise LosslandError(f"has no column {missing[0]!r}, which the model was trained on")
    features = tuple(features or (name for name in table if name != target))
    if not features or table.empty:
        raise LosslandError(f"has no {'rows' if features else 'column'} beside the header and the target")
    used = table[[*features, target]]
    for name, column in used.items():
        if column.isna().any():
            raise LosslandError(f"line {column.isna().idxmax()} has no value for {name!r}; fill it in or drop the row")
    numbers = _numbers(used, header.separator)
    for name in features:
        if numbers[name].isna().any():
            line = numbers[name].isna().idxmax()
            raise LosslandError(
                f"line {line} has {str(table[name][line])!r} for {name!r}, which is not a plain number; write numbers "
                "without units or grouping, and encode or drop a column of text"
            )
    x = numbers[list(features)].to_numpy(float)
    is_number = numbers[target].notna()
    if is_number.all() and not classes:
        return Contents({"x_train": x, "y_train": numbers[target].to_numpy(float)}, features)
    if is_number.mean() > 0.5 and not classes:
        line = is_number.idxmin()
        raise LosslandError(f"line {line} has {table[target][line]!r} for {target!r}, whose other values are numbers")
    labels = table[target].str.strip().str.normalize("NFKC").tolist()
    # Single letters may well be classes in both cases.
    if alike := [name for name, count in Counter(map(str.casefold, set(labels))).items() if count > 1 < len(name)]:
        raise LosslandError(f"{target!r} has {alike[0]!r} in different letter cases; spell each class in one way")
    if unknown := _MAY_BE_MISSING.intersection(labels):
        raise LosslandError(
            f"{target!r} has {min(unknown)!r}, which may be a class or a gap; rename it or drop those rows"
        )
    classes = tuple(classes or sorted(set(labels)))
    return Contents({"x_train": x, "y_train": numbered(labels, classes)}, features, classes)


def _header(path: Path, target: str | None) -> _Header:
    """The first line that names the target. It also shows the separator."""
    with path.open(encoding=_ENCODING, errors=_ON_OTHER_BYTES) as file:
        lines = list(islice(file, _LINES_FOR_HEADER))
    if "\0" in "".join(lines):
        raise LosslandError('is UTF-16 or not text; in Excel, save it as "CSV UTF-8"')
    headers = [
        _Header(number, separator, [name.strip() for name in names])
        for separator in "\t;,"
        for number, names in enumerate(csv.reader(lines, delimiter=separator))
    ]
    headers.sort(key=lambda header: header.line)
    for header in headers:
        if target in header.names and len(header.names) > 1:
            return header
    columns = ", ".join(max(headers[:3], key=lambda header: len(header.names)).names[:12])
    lack = "needs --target, the column to predict" if target is None else f"has no column {target!r}"
    remedy = '. For letters beyond ASCII, save it as "CSV UTF-8"' * ("\\x" in columns)
    raise LosslandError(f"{lack}; its first line has {columns}{remedy}")


@contextmanager
def _refusing_long_rows() -> Iterator[None]:
    """pandas would drop their last cells."""
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            yield
    except pd.errors.ParserWarning:
        raise LosslandError("has rows that are longer than its header; from R, write it with row.names=FALSE") from None


def _body(path: Path, header: _Header, target: str | None) -> pd.DataFrame:
    """The named columns, with the file's line numbers as the index."""
    with _refusing_long_rows():
        table = pd.read_csv(
            path,
            sep=header.separator,
            skiprows=header.line + 1,
            names=range(len(header.names)),
            index_col=False,
            skipinitialspace=True,
            dtype=str if header.separator == ";" else {header.names.index(target or ""): str},
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            low_memory=False,
            encoding=_ENCODING,
            encoding_errors=_ON_OTHER_BYTES,
        )
    table.index += header.line + 2
    table = table.dropna(how="all")
    named = {place: name for place, name in enumerate(header.names) if name and not name.startswith("Unnamed: ")}
    # Unnamed columns before the named ones are the row index that pandas and R write.
    for place in range(min(named), len(header.names)):
        if place not in named and table[place].notna().any():
            raise LosslandError(f"column {place + 1} has values but no name; name it or drop it")
    if twice := [name for name in named.values() if header.names.count(name) > 1]:
        raise LosslandError(f"has two columns called {twice[0]!r}")
    return table[list(named)].rename(columns=named)


def _numbers(table: pd.DataFrame, separator: str) -> pd.DataFrame:
    """NaN where a cell is no number. A decimal comma is read only where it cannot be a mark for thousands."""
    texts = {name: column.astype(str).str.strip() for name, column in table.items() if column.dtype.kind not in "biuf"}
    commas = [name for name, text in texts.items() if text.str.contains(",").any()]
    commas = [name for name in commas if texts[name].str.fullmatch(_DECIMAL_COMMA).mean() > 0.5]
    marked = pd.concat([pd.Series(dtype=str), *(texts[name][texts[name].str.contains(",")] for name in commas)])
    points = pd.concat([pd.Series(dtype=str), *(text[text.str.fullmatch(r"[-+]?\d*\.\d+")] for text in texts.values())])
    has_points = len(points) or any(column.dtype.kind == "f" and (column % 1).any() for _, column in table.items())
    # Where semicolons part the cells, it is the point that may group thousands.
    grouping = points if separator == ";" else marked
    if (len(marked) and has_points) or (len(grouping) and grouping.str.fullmatch(_THOUSANDS).all()):
        cells = grouping if len(grouping) else marked
        raise LosslandError(
            f"line {cells.index[0]} has {cells.iloc[0]!r}, and commas or points may mark decimals or thousands here; "
            "save the numbers without grouping, and with commas between the cells"
        )
    texts |= {name: texts[name].str.replace(",", ".") for name in commas}
    texts = {name: text.str.upper().replace({"TRUE": "1", "FALSE": "0"}) for name, text in texts.items()}
    numbers = table.assign(**{str(name): pd.to_numeric(text, errors="coerce") for name, text in texts.items()})
    return numbers.astype(float).replace([np.inf, -np.inf], np.nan)
