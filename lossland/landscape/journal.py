"""A result that is saved as it grows, and taken up again by the same call."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..engine.evaluation import Evaluator
from ..engine.workers import Workers
from ..errors import FilePath, LosslandError
from ..store import results
from ..store.files import sole_writer
from .grids import Mover

SECONDS_BETWEEN_SAVES = 10.0
_PROBED = 16


def refusal(path: FilePath, difference: str) -> LosslandError:
    return LosslandError(
        f"{path} holds another run ({difference}); choose another name, or replace it with --overwrite"
    )


def check_same_run(path: FilePath, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    changed = [name for name in wanted | stored if stored.get(name) != wanted.get(name)]
    if changed:
        raise refusal(path, f"changed: {', '.join(changed)}")


def check_same_loss(stored: xr.Dataset, path: FilePath, mover: Mover, evaluator: Evaluator, order: np.ndarray) -> None:
    """No hash can tell whether a function has changed, so the last exact point in `order` is computed again.

    So are a few examples at a corner, since different losses may well agree at the origin.
    """
    probe, weights = np.zeros(0), mover(len(order) - 1, evaluator.workers.devices[0])
    if not evaluator.data.source:
        probe = np.asarray(evaluator.means(weights, next(evaluator.data(_PROBED))), float)
    pairs = [(json.loads(stored.attrs.setdefault("probe", results.as_json(probe))), probe)]
    exact = (stored["examples"].values == evaluator.data.size) & np.isfinite(stored["loss"].values)
    for point in order[exact.flat[order]][-1:]:
        again = dict(zip(evaluator.names, evaluator.shared_mean(evaluator.means, mover.everywhere(point)), strict=True))
        pairs += [(stored[name].values.flat[point], value) for name, value in again.items() if name in stored]
    if not all(evaluator.contract.agree(*pair, scale=0) for pair in pairs):
        raise refusal(path, "changed: the loss function")


class Journal:
    """`result` is filled in place. Without a path nothing is saved."""

    def __init__(self, result: xr.Dataset, path: FilePath | None) -> None:
        self.result, self._path = result, path
        self._opened = self._saved = time.monotonic()
        self._seconds_before = result.attrs.get("seconds", 0.0)
        self._changed = False

    def pending(self, points: np.ndarray) -> np.ndarray:
        return points[self.result["examples"].values.flat[points] == 0]

    def record(self, point: int, values: dict[str, Any]) -> None:
        # The count goes last: it is what marks a point as done.
        for name in sorted(values, key="examples".__eq__):
            self.result.variables[name].values.flat[point] = values[name]
        self._changed = True

    def drop(self, *names: str) -> None:
        """Remove what only an unfinished run needs."""
        self._changed |= any(name in self.result.variables for name in names)
        self.result = self.result.drop_vars(names, errors="ignore")

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._changed:
            self.result.attrs["seconds"] = self._seconds_before + time.monotonic() - self._opened
            if self._path is not None:
                results.save(self.result, self._path)
            self._saved, self._changed = time.monotonic(), False


@contextmanager
def journal(blank: xr.Dataset, path: FilePath | None, overwrite: bool, workers: Workers) -> Iterator[Journal]:
    """Open the stored result if its fingerprint is that of `blank`. Only the first host writes."""
    written = path if workers.host == 0 else None
    with nullcontext() if written is None else sole_writer(written):
        result = blank
        if path is not None and Path(path).exists() and not overwrite:
            result = _stored(path, blank)
        done = workers.gather(np.array([np.count_nonzero(result["examples"])], float))
        if len(np.unique(done)) > 1:
            raise LosslandError(f"the hosts see different files at {path}; put it on a shared file system")
        opened = Journal(result, written)
        try:
            yield opened
        finally:
            opened.save()


def _stored(path: FilePath, blank: xr.Dataset) -> xr.Dataset:
    try:
        stored = results.load(path)
    except LosslandError:
        raise refusal(path, "not a lossland result") from None
    if stored.attrs.get("kind") != blank.attrs["kind"] or "fingerprint" not in stored.attrs:
        raise refusal(path, f"not a {blank.attrs['kind']} that lossland can resume")
    check_same_run(path, json.loads(stored.attrs["fingerprint"]), json.loads(blank.attrs["fingerprint"]))
    return stored
